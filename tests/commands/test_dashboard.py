"""`mcp-task-proxy dashboard` over HTTP. tests/browser has the page itself."""

import json
import os
import re
from urllib.parse import urlsplit

import psutil
import pytest

from mcp_task_proxy.cli import main
from tests.support import ROOT, wait_until
from tests.support.calls import start_flash
from tests.support.dashboard import Dashboard, multiply_call

LOCKED = {"lock": ["board"], "show_arguments": ["board"]}


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, **LOCKED)


@pytest.fixture
def start_dashboard(launch):
    return lambda proxy, **more: launch(Dashboard, store_url=proxy.settings["store_url"], **more).wait_until_ready()


@pytest.fixture
def dashboard(start_dashboard, proxy):
    return start_dashboard(proxy)


def test_nothing_is_shown_or_done_without_the_token_of_this_start(dashboard, client, upstream):
    client.call("flash", {"board": "7"})
    call = f"/api/calls/{dashboard.wait_for(state='running')['callId']}"
    earlier = dashboard.token
    token = dashboard.restart().token
    reads = ["/api/calls", call, f"{call}/parts", f"{call}/result"]
    wrong = [f"Bearer {earlier}", f"Bearer {token[:-1]}", "Bearer é".encode()]

    for path in [*reads, f"{call}/cancel", f"{call}/release", "/api/locks/hold", "/api/locks/release"]:
        for headers in [{}, {"cookie": f"token={token}"}, *({"authorization": each} for each in wrong)]:
            response = dashboard.request(path, "GET" if path in reads else "POST", headers, token=token)
            assert response.status_code == 401 and list(response.json()) == ["message"]
    assert all(dashboard.request(path).is_success for path in reads)
    assert not dashboard.request(call).json()["cancelOrdered"]


def test_it_listens_on_loopback_and_prints_its_token_once_in_a_fragment(start_dashboard, proxy):
    dashboard = start_dashboard(proxy, log_level="debug")
    assert dashboard.calls() == []
    assert dashboard.request("/api/nothing").status_code == 404
    listening = [each.laddr for each in psutil.Process(dashboard.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", dashboard.port)]
    assert re.fullmatch(r"token=[\w-]{43}", urlsplit(dashboard.url).fragment)
    dashboard.stop()
    assert dashboard.log.count(dashboard.token) == 1 and "store.db" in dashboard.log


def test_a_foreign_host_or_origin_is_refused_even_with_the_token(start_dashboard, proxy, client):
    dashboard = start_dashboard(proxy, allowed_hosts="*.lab.test")
    client.call("flash")
    cancel = f"/api/calls/{dashboard.wait_for(state='running')['callId']}/cancel"

    def status(path, method="GET", **headers):
        response = dashboard.request(path, method, {"authorization": f"Bearer {dashboard.token}", **headers})
        assert "access-control-allow-origin" not in response.headers
        return response.status_code

    for host in ("other.test", "127.0.0.1.other.test", "localhost.other.test:80", "[::1", ""):
        assert status("/", host=host) == status(cancel, "POST", host=host) == 403
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        assert status(cancel, "POST", origin=origin) == status(cancel, "OPTIONS", origin=origin) == 403
    assert status(cancel) == 405
    assert not dashboard.request(cancel.removesuffix("/cancel")).json()["cancelOrdered"]
    for host in ("localhost:9000", "[::1]:9000", "calls.lab.test:8081"):  # a tunnel has a port of its own
        assert status("/api/calls", host=host, origin=f"http://{host}") == 200


def test_every_file_and_answer_comes_under_a_strict_policy(dashboard):
    files = [f"/{file.name}" for file in (ROOT / "proxy/mcp_task_proxy/dashboard/static").iterdir()]
    for path, status in dict.fromkeys(["/", "/api/calls", *files], 200).items() | {("/%2e%2e/app.py", 404)}:
        response = dashboard.request(path)
        policy = response.headers["content-security-policy"]
        assert response.status_code == status
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|\*|http", policy)
        assert response.headers["referrer-policy"] == "no-referrer" and response.headers["cache-control"] == "no-store"


def test_unknown_and_undelivered_calls_come_first_and_filters_narrow_them(dashboard, client, upstream):
    upstream.tool("broken", lambda request: request.drop())
    client.call("broken", {"board": "unknown"}).result()
    for index, board in enumerate(("undelivered", "running", "delivered")):
        call = client.call("flash", {"board": board})
        task = upstream.wait_for_task(index)
        if board == "undelivered":
            dashboard.wait_for(taskId=task.id)
            call.cut()
            dashboard.wait_for(taskId=task.id, attached=False)
        if board != "running":
            task.complete()
    dashboard.wait_for(client="undelivered")
    dashboard.wait_for(state="completed", client="answered")

    def boards(**query):
        return [call["arguments"][0].removeprefix("board=") for call in dashboard.calls(**query)]

    assert (
        boards() == boards(page=9) == boards(upstream="default") == ["unknown", "undelivered", "running", "delivered"]
    )
    assert boards(view="attention") == ["unknown", "undelivered"]
    assert boards(view="active") == boards(search="FLASH board=Running") == ["running"]
    assert boards(view="locks") == ["unknown", "running"]
    assert boards(state="completed") == ["undelivered", "delivered"]
    assert boards(caller="nobody") == boards(upstream="other") == []
    for name, value in {"view": "some", "page": "0"}.items():
        response = dashboard.request("/api/calls", **{name: value})
        assert response.status_code == 400 and name in response.json()["message"]


def test_a_download_is_exact_and_is_not_delivery(dashboard, client, upstream):
    call = client.call("flash", {"board": "7", "key": "hunter2"})
    path = f"/api/calls/{dashboard.wait_for(attached=True)['callId']}"
    call.wait_for_event_id()
    call.cut()
    dashboard.wait_for(attached=False)
    upstream.wait_for_task().complete("flashed", structuredContent={"serial": 10**30})
    dashboard.wait_for(client="undelivered")

    result = dashboard.request(f"{path}/result").json()["result"]
    assert (result["content"][0]["text"], result["structuredContent"]) == ("flashed", {"serial": 10**30})
    words, rest = dashboard.request(f"{path}/parts").json()
    assert words["text"] == "flashed" and str(10**30) in rest["text"]
    assert "hunter2" not in dashboard.request(path).text + dashboard.request("/api/calls").text
    assert call.text() == "flashed"


def test_an_action_that_cannot_be_done_says_why(dashboard, client, upstream):
    client.call("flash", {"board": "7"})
    path = f"/api/calls/{dashboard.wait_for(lock='held', state='running')['callId']}"

    def refusal(path):
        response = dashboard.request(path, "POST")
        return f"{response.status_code} {response.json()['message']}"

    assert re.match("409 .*still running", refusal(f"{path}/release"))
    upstream.wait_for_task().complete()
    dashboard.wait_for(state="completed")
    assert re.match("409 .*already ended", refusal(f"{path}/cancel"))
    assert re.match("404 .*not in the store", refusal("/api/calls/nothing/cancel"))


def test_a_search_of_old_calls_follows_those_that_end_later(dashboard, proxy, client, upstream):
    def tools(**query):
        return [call["tool"] for call in dashboard.calls(search="board=7", **query)]

    call, task = start_flash(client, upstream, {"board": 0})
    task.complete()
    call.result()
    call_id = dashboard.wait_for(delivered=True)["callId"]
    call, task = start_flash(client, upstream, {"board": 7})
    multiply_call(proxy.settings["store_url"], call_id, 600)
    wait_until(lambda: (tools(), tools(state="running")) == (["flash", "tool-7"], ["flash"]), "the search")

    task.complete()
    call.result()
    wait_until(lambda: tools(state="running") == [], "the call to leave the running ones")
    assert sorted(tools()) == ["flash", "tool-7"]
    multiply_call(proxy.settings["store_url"], call_id, 600)
    wait_until(lambda: len(tools()) == 3, "a call among many new ones to be found", interval=0.1)


def test_a_lock_is_released_only_as_the_operator_saw_it(start_dashboard, proxy, client, upstream):
    dashboard = start_dashboard(proxy, upstream_url=upstream.url, lock="board")
    start_flash(client, upstream, {"board": 7})
    (lock,) = wait_until(lambda: dashboard.request("/api/calls", view="locks").json()["locks"], "the lock")
    seen = {name: lock[name] for name in ("id", "upstream", "state", "callId")}

    for order, refusal in [
        (seen | {"force": True, "callId": "another"}, "409 The lock has changed"),
        (seen | {"force": False}, "409 .*still running"),
        (seen, "400 .*force"),
    ]:
        response = dashboard.request("/api/locks/release", "POST", body=order)
        assert re.match(refusal, f"{response.status_code} {response.json()['message']}")
    assert client.call("echo", {"board": 7}).result()["isError"]


def test_a_cancel_is_audited_without_the_token(start_dashboard, proxy, client, tmp_path):
    dashboard = start_dashboard(proxy, audit_file=tmp_path / "audit.jsonl")
    client.call("flash")
    call_id = dashboard.wait_for(state="running")["callId"]
    assert dashboard.request(f"/api/calls/{call_id}/cancel", "POST").json()["cancelOrdered"]

    written = (tmp_path / "audit.jsonl").read_text()
    assert {"event": "cancel", "via": "dashboard", "callId": call_id}.items() <= json.loads(written).items()
    assert "@" in json.loads(written)["operator"] and dashboard.token not in written


def test_it_sees_every_replica_and_outlasts_the_store(start_dashboard, start_proxy, start_redis, upstream, connect):
    redis = start_redis(persistent=True)
    replicas = [start_proxy(upstream, store_url=redis.url, **LOCKED) for _ in range(2)]
    dashboard = start_dashboard(replicas[0])
    for board, replica in enumerate(replicas):
        connect(replica).call("flash", {"board": board})
        dashboard.wait_for(arguments=[f"board={board}"], state="running", attached=True)

    redis.kill()
    wait_until(lambda: dashboard.request("/api/calls").status_code == 503, "the outage to show", interval=0.1)
    assert "is unavailable" in dashboard.request("/api/calls").json()["message"]
    redis.start()
    wait_until(lambda: dashboard.request("/api/calls").is_success, "the store to be back", interval=0.1)
    assert dashboard.request(f"/api/calls/{dashboard.calls()[0]['callId']}/cancel", "POST").is_success
    dashboard.wait_for(state="cancelled")
    assert len(upstream.cancels) == 1


def test_it_does_not_start_without_a_store_or_a_port(proxy, tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith("MCP_TASK_PROXY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("mcp_task_proxy.logs.configure", lambda *settings: None)  # it would displace pytest's handlers
    monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", f"sqlite:///{tmp_path}/store.db")
    for port, problem in {0: "there is no store at", proxy.port: "cannot listen on 127.0.0.1"}.items():
        assert main(["dashboard", "--port", str(port)]) == 1
        printed = capsys.readouterr()
        assert problem in printed.err and not printed.out
    assert not list(tmp_path.iterdir())
    with pytest.raises(SystemExit):
        main(["dashboard", "--port", "65536"])
    assert "should be a port" in capsys.readouterr().err
