"""Named callers: what each may see and use, and what stays its own."""

import json

import pytest

from tests.support import MODERN
from tests.support.calls import disconnect, rejoined_text, repeat_flash, start_flash, verdict

CALLERS = {
    "firmware": {"tokens": ["fw-old", "fw-new"], "allow": ["default"], "max_held_calls": 2},
    "reader": {"tokens": ["rd"], "allow": ["default/ec*"]},
    "outsider": {"tokens": ["out"], "allow": ["other"]},
}
BATCHING = "2025-03-26"


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, upstreams={"other": {"url": upstream.url}}, callers=CALLERS, auth_tokens=["firmware"])


@pytest.fixture(params=["modern upstream", "legacy upstream", "legacy upstream that streams"])
def era(request, upstream):
    if "legacy" in request.param:
        make_legacy(upstream)
        upstream.sse = "streams" in request.param
    return request.param


def make_legacy(upstream):
    def serve(request):
        if request.http_method != "POST":
            return request.respond(405)
        if isinstance(request.message, list):
            listing = {"tools": list(upstream.tools.values())}
            return request.send([{"jsonrpc": "2.0", "id": each["id"], "result": listing} for each in request.message])
        if request.method == "server/discover":
            return request.error(-32000, "No session", status=400)
        if request.method == "initialize":
            request.response_headers["Mcp-Session-Id"] = "its-own"
            revision = request.params["protocolVersion"]
            return {"protocolVersion": revision, "capabilities": {}, "serverInfo": {"name": "old", "version": "1"}}
        return upstream.methods[request.method](request) if "id" in request.message else request.respond(202)

    upstream.routes["/mcp"] = serve


def names(result):
    return [tool["name"] for tool in result["tools"]]


def message(method, **fields):
    return {"jsonrpc": "2.0", "method": method, **fields}


def mentions(upstream, tool):
    return [request for request in upstream.requests if tool.encode() in request.body]


def test_a_refused_token_is_logged_but_not_shown(proxy, connect, caplog):
    connect(proxy, MODERN, token="left-over").call("echo").response.wait_for_end()
    assert "its token is not one of the proxy's" in caplog.text
    assert "left-over" not in caplog.text


def test_a_token_is_needed_and_goes_no_further(proxy, upstream, connect):
    for token in (None, "wrong", "reader"):
        assert connect(proxy, MODERN, token=token).call("echo").response.status == 401
    assert upstream.requests == []

    assert connect(proxy, token="rd").call("echo").text() == "echo"
    assert not any("authorization" in request.headers for request in upstream.requests)
    assert proxy.get("/.well-known/oauth-protected-resource/mcp").status_code == 404


def test_another_upstream_is_forbidden(proxy, upstream, connect, caplog):
    caplog.set_level("INFO", "mcp_task_proxy")
    client = connect(proxy, MODERN, token="out")
    responses = [client.call("flash").response, client.request("tools/list").response, client.get(), client.delete()]

    assert [response.status for response in responses] == [403] * 4
    assert b"callers.outsider.allow" in responses[0].body
    assert upstream.requests == []
    assert "tool=flash upstream=default caller=outsider" in caplog.text
    assert client.call("echo", url=proxy.url_of("other")).text() == "echo"


@pytest.mark.parametrize("tasks", [False, True])
def test_a_modern_client_sees_and_uses_only_its_tools(proxy, upstream, connect, tasks):
    upstream.methods["tools/list"] = lambda _: {"tools": [*upstream.tools.values()], "ttlMs": 9, "cacheScope": "public"}
    client = connect(proxy, MODERN, token="rd", tasks=tasks)

    assert verdict(client.call("flash"))["outcome"] == "not_started"
    assert upstream.requests == []
    listing = client.request("tools/list").result()
    assert (names(listing), listing["cacheScope"]) == (["echo"], "private")
    assert client.call("echo").text() == "echo"


def test_a_legacy_client_sees_and_uses_only_its_tools(proxy, upstream, connect, era):
    client = connect(proxy, token="rd")

    assert names(client.request("tools/list").result()) == ["echo"]
    for tool, params in [("flash", {}), ("flash", {"task": {"ttl": 1000}}), ("Echo", {})]:
        refused = client.call(tool, params=params)
        assert verdict(refused)["outcome"] == "not_started"
        assert "callers.reader.allow" in refused.text()
        assert verdict(refused)["repeat"] == "refused"
    assert client.call("echo", {"tools": [{"name": "slow"}]}).result()["structuredContent"]["tools"]
    assert mentions(upstream, "flash") == mentions(upstream, "Echo") == []


@pytest.mark.parametrize("token", ["fw-old", "firmware"])
def test_a_whole_upstream_and_auth_tokens_hide_nothing(proxy, connect, era, token):
    assert names(connect(proxy, token=token).request("tools/list").result()) == ["flash", "echo", "slow"]


def test_each_member_of_a_batch_is_judged_alone(proxy, upstream, connect, era):
    client = connect(proxy, BATCHING, token="rd")
    calls = [message("tools/call", id=name, params={"name": name}) for name in ("flash", "echo")]
    for batch in ([*calls, message("tools/list", id="list")], [message("tools/list", id="list alone")]):
        client.post(batch).wait_for_end()
    answers = [each for response in client.responses[-2:] for each in response.messages]
    flat = [each for answer in answers for each in (answer if isinstance(answer, list) else [answer])]
    results = {each["id"]: each["result"] for each in flat}

    assert (results["flash"]["isError"], results["echo"]["content"][0]["text"]) == (True, "echo")
    assert names(results["list"]) == names(results["list alone"]) == ["echo"]
    assert mentions(upstream, "flash") == []


@pytest.mark.parametrize(
    "body",
    [
        json.dumps(message("tools/call", params={"name": "flash"})),
        json.dumps([message("tools/call", params={"name": "flash"})]),
        json.dumps(message("tools/call", id=1, params={"name": "echo", "Name": "flash"})),
        json.dumps(message("ping", id=1, Method="tools/call", params={"name": "flash"})),
    ],
)
def test_a_message_that_a_lenient_server_would_run_is_refused(proxy, upstream, connect, era, body):
    assert connect(proxy, BATCHING, token="rd").post(body.encode()).status == 400
    assert mentions(upstream, "flash") == []


def test_of_a_key_given_twice_the_upstream_sees_only_the_one_that_was_judged(proxy, upstream, connect, era):
    body = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"flash","name":"echo","task":{}}}'
    assert b"echo" in connect(proxy, token="rd").post(body).body
    assert mentions(upstream, "flash") == []


def test_a_list_that_a_legacy_upstream_replays_is_narrowed_too(proxy, upstream, connect):
    make_legacy(upstream)
    client = connect(proxy, token="rd")
    upstream.routes["/mcp"] = lambda request: (request.open_stream(), {"tools": [*upstream.tools.values()]})[1]
    replay = client.get("the-servers-own-id")
    replay.wait_for_end()

    assert names(replay.messages[0]["result"]) == ["echo"]


def test_the_name_is_the_identity_whichever_token_is_shown(proxy, upstream, connect):
    client = connect(proxy, token="fw-old")
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    client.token = "fw-new"
    assert client.call("echo").text() == "echo"

    repeat = repeat_flash(connect(proxy, MODERN, token="fw-new"), proxy)
    task.complete("flashed")
    assert (rejoined_text(repeat), len(upstream.tasks)) == ("flashed", 1)


def test_a_token_that_is_spelled_like_a_name_is_not_that_caller(proxy, upstream, connect):
    client = connect(proxy, token="fw-old")
    call, _ = start_flash(client, upstream)
    disconnect(call, proxy)
    client.token = "firmware"

    assert client.call("echo").response.status == 404
    start_flash(connect(proxy, token="firmware"), upstream)
    assert len(upstream.tasks) == 2


def test_the_quota_is_shared_by_a_callers_tokens_and_by_nobody_else(proxy, upstream, connect):
    first, task = start_flash(connect(proxy, token="fw-old"), upstream, {"board": 1})
    client = connect(proxy, token="fw-new")
    start_flash(client, upstream, {"board": 2})

    assert verdict(client.call("flash", {"board": 3}))["outcome"] == "not_started"
    assert connect(proxy, token="rd").call("echo").text() == "echo"
    task.complete()
    assert (first.text(), client.call("echo").text()) == ("done", "echo")


def test_a_named_caller_cannot_list_the_tasks_of_others(proxy, upstream, connect):
    make_legacy(upstream)
    client = connect(proxy, BATCHING, token="rd")
    for body in (message("tasks/list", id=1), [message("tasks/list", id=2)]):
        response = client.post(body)
        response.wait_for_end()
        assert [each["error"]["code"] for each in response.messages] == [-32601]
    assert mentions(upstream, "tasks/list") == []


def test_a_session_belongs_to_the_caller_that_opened_it(proxy, upstream, connect, era):
    client = connect(proxy, token="fw-old")
    client.token, seen = "rd", len(upstream.requests)
    responses = [client.call("echo").response, client.request("resources/list").response, client.get(), client.delete()]

    assert ([response.status for response in responses], upstream.requests[seen:]) == ([404] * 4, [])
    client.token = "fw-new"
    assert client.call("echo").text() == "echo"
