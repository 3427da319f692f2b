"""The ways in which two operations could meet on one board."""

import pytest

from tests.commands.test_reload import reload
from tests.support import MODERN, ROOT, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, start_flash, wait_for_ending
from tests.support.environment import Runtime
from tests.support.observed import audit_lines
from tests.support.processes import Process
from tests.support.queues import images

REFUSED = ("not_started", "safe")
SEVEN = {"board": 7}
WITH_DEFAULT = {"type": "object", "properties": {"board": {"type": "integer", "default": 7}}}


def is_refused(client, arguments, tool="echo"):
    call = client.call(tool, arguments)
    return bool(call.result().get("isError")) and outcome_and_repeat(call) == REFUSED


def end_unknown(upstream, client):
    upstream.intercept("tools/call", lambda request: request.drop())
    assert outcome_and_repeat(client.call("flash", SEVEN))[0] == "unknown"


def test_a_lock_in_doubt_outlasts_retention_and_a_restart(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, lock=["board"], retention_seconds=0.05, keep_undelivered_seconds=0.05)
    end_unknown(upstream, client := connect(proxy, MODERN))
    proxy.restart()
    proxy.restart()

    assert is_refused(client, SEVEN)


def test_lock_expiry_frees_it_and_says_so(upstream, start_proxy, connect, tmp_path, caplog):
    audit = tmp_path / "audit.jsonl"
    proxy = start_proxy(upstream, lock=["board"], lock_expiry_seconds=0.5, lock_wait_seconds=60, audit_file=audit)
    end_unknown(upstream, client := connect(proxy))

    assert client.call("echo", SEVEN).text() == "echo"
    [line] = [line for line in audit_lines(audit, 5) if line["event"] == "release"]
    assert (line["tool"], line["outcome"], line["via"]) == ("flash", "unknown", "lock_expiry_seconds")
    assert "lock expired" in caplog.text


def test_spellings_lists_paths_and_order(upstream, start_proxy, connect):
    for tool in ("by_unit", "nested"):
        upstream.tool(tool, lambda request: "done")
    tools = {"by_unit": {"lock": ["rack", "unit"]}, "nested": {"lock": ["target.rack", "target.board"]}}
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url, "lock": ["rack", "board"], "tools": tools}})
    client = connect(proxy.url_of("lab"))
    start_flash(client, upstream, {"rack": "b2", "board": [7, 8]})

    assert is_refused(client, {"rack": "B2", "board": "07"})
    assert is_refused(client, {"rack": " b 2", "unit": 8}, "by_unit")
    assert is_refused(client, {"target": {"rack": "b2", "board": [9, 8]}}, "nested")
    assert not is_refused(client, {"rack": "b2", "board": 9})


def test_a_board_left_at_its_default_waits_for_a_slow_tool_list(upstream, start_proxy, connect):
    upstream.tool("erase", lambda request: "erased", inputSchema=WITH_DEFAULT)
    proxy, lists = start_proxy(upstream, lock=["board"]), []
    upstream.intercept("tools/list", lists.append)
    client = connect(proxy, MODERN)
    start_flash(client, upstream, SEVEN)  # It goes ahead once the proxy has given up waiting for the list.
    erase = client.call("erase")
    assert client.call("echo", {"board": 8}).text() == "echo"
    lists[0].result({"tools": list(upstream.tools.values())})

    assert outcome_and_repeat(erase) == REFUSED
    assert "in use by flash" in erase.text()


def test_without_a_tool_list_such_a_call_is_refused_or_challenged(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"good": "ada"})
    proxy = start_proxy(upstream, lock=["board"])
    upstream.intercept("tools/list", *[lambda request: request.respond(500, b"")] * 2)
    client = connect(proxy, MODERN, token="good")

    assert "cannot tell what to lock" in client.call("echo").text()
    assert connect(proxy, MODERN, token="expired").call("echo").response.status == 401
    assert (client.call("echo").text(), upstream.executions) == ("echo", 1)


@pytest.mark.parametrize(("after_cancel", "refused"), [("release", False), ("hold", True)])
def test_a_cancel_that_the_upstream_confirms_at_once(upstream, start_proxy, connect, after_cancel, refused):
    proxy = start_proxy(upstream, lock=["board"], lock_after_cancel=after_cancel)
    call, _ = start_flash(client := connect(proxy), upstream, SEVEN)
    call.cancel()
    wait_for_ending(proxy)

    assert is_refused(client, SEVEN) == refused


@pytest.mark.parametrize("environment", ["fastmcp-3.4", None], ids=["FastMCP 3.4", "FastMCP 4"])
def test_only_hold_keeps_calls_from_a_fastmcp_thread_that_outlives_its_cancel(
    cleanup, tmp_path, start_proxy, connect, environment
):
    server = Process(tmp_path)
    server.command = [*Runtime(ROOT / "tests/support/optional_task_server.py", environment).command(), server.port]
    cleanup.callback(server.spawn().kill)
    server.wait_until_ready()

    def call_after_a_cancel(board, after_cancel):
        proxy = start_proxy(server, lock=["board"], lock_after_cancel=after_cancel)
        call = (client := connect(proxy)).call("in_thread", {"board": board})
        wait_until((tmp_path / f"{board}.busy").exists, "the thread to start")
        call.cancel()
        wait_for_ending(proxy)
        return client.call("look", {"board": board})

    assert call_after_a_cancel("a", "release").text() == "busy"
    assert outcome_and_repeat(call_after_a_cancel("b", "hold")) == REFUSED
    assert connect(server).call("look", {"board": "b"}).text() == "busy"


def test_upstreams_of_one_group_share_boards(upstream, start_upstream, start_proxy, connect):
    power = start_upstream()
    upstreams = {
        "flasher": {"url": upstream.url, "lock": ["board"], "lock_group": "rack"},
        "power": {"url": power.url, "lock_value": "07", "lock_group": "Rack"},
        "elsewhere": {"url": power.url, "lock": ["board"]},
    }
    proxy = start_proxy(upstreams=upstreams)
    start_flash(connect(proxy.url_of("flasher")), upstream, SEVEN)

    assert is_refused(connect(proxy.url_of("power")), {})
    assert not is_refused(connect(proxy.url_of("elsewhere")), SEVEN)


@pytest.mark.parametrize(("name", "key"), [("renamed", "one"), ("lab", "rotated")])
def test_a_renamed_upstream_keeps_its_locks_and_is_warned_of(upstream, start_proxy, connect, caplog, name, key):
    upstream.routes["/mcp"] = upstream.dispatch  # whatever the query string
    proxy = start_proxy(upstreams={"lab": {"url": f"{upstream.url}?key=one"}}, lock=["board"])
    start_flash(connect(proxy.url_of("lab")), upstream, SEVEN)
    proxy.settings["upstreams"] = {name: {"url": f"{upstream.url}?key={key}"}}
    proxy.restart()

    assert is_refused(connect(proxy.url_of(name)), SEVEN, "flash")
    wait_until(lambda: "calls are left behind" in caplog.text, "the warning")
    assert upstream.executions == 1


def test_a_call_left_behind_is_warned_of_however_many_finished_since(
    upstream, start_proxy, connect, caplog, monkeypatch
):
    monkeypatch.setattr("mcp_task_proxy.runtime.left_behind._MOST_READ", 1)
    busy = {"busy": {"url": upstream.url}}
    proxy = start_proxy(upstreams=busy | {"lab": {"url": upstream.url}})
    start_flash(connect(proxy.url_of("lab")), upstream, SEVEN)
    for board in "123":
        call, task = start_flash(connect(proxy.url_of("busy")), upstream, {"board": board})
        task.complete()
        call.result()
    proxy.settings["upstreams"] = busy
    proxy.restart()

    wait_until(lambda: "calls are left behind" in caplog.text, "the warning")


@pytest.mark.parametrize("change", ["reload", "restart"])
def test_a_flash_in_flight_when_the_lock_is_first_configured(upstream, spawn_proxy, connect, change):
    upstreams = {"shown": {"url": upstream.url, "show_arguments": ["board"]}, "hidden": {"url": upstream.url}}
    proxy = spawn_proxy(upstreams=upstreams, drain_seconds=0)
    clients = {name: connect(proxy.url_of(name)) for name in upstreams}
    (_, task), _ = (start_flash(client, upstream, SEVEN) for client in clients.values())
    proxy.settings["lock"] = ["board"]
    reload(proxy) if change == "reload" else proxy.restart()

    assert is_refused(clients["shown"], {"board": "07"})
    [warning] = [line for line in proxy.log.splitlines() if "began before its lock" in line]
    assert "upstream=hidden" in warning
    task.complete()
    wait_for_ending(proxy)
    assert not is_refused(clients["shown"], SEVEN)


def test_an_old_result_is_not_passed_off_as_the_boards_state(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, lock=["board"])
    ours = SEVEN | {"image": "ci"}
    crashed, task = start_flash(connect(proxy, token="ci"), upstream, ours)
    disconnect(crashed, proxy)
    task.complete("flashed ci")
    wait_for_ending(proxy)
    assert connect(proxy, token="qa").call("echo", SEVEN | {"image": "qa"}).text() == "echo"
    proxy.restart()

    repeat = (ci := connect(proxy, token="ci")).call("flash", ours)
    warning, old = (block["text"] for block in repeat.result()["content"])
    assert (outcome_and_repeat(repeat), old) == (("superseded", "runs_again"), "flashed ci")
    assert "has been used by another call since" in warning
    start_flash(ci, upstream, ours)
    assert images(upstream) == ["ci", "qa", "ci"]


@pytest.mark.parametrize("restarts", [False, True])
def test_nor_is_a_result_that_counted_as_delivered_when_the_board_was_taken(upstream, start_proxy, connect, restarts):
    proxy = start_proxy(upstream, lock=["board"])
    missed, task = start_flash(ci := connect(proxy, token="ci"), upstream, SEVEN)
    task.complete("flashed ci")
    missed.result()
    if restarts:
        proxy.restart()
    assert connect(proxy, token="qa").call("echo", SEVEN).text() == "echo"
    missed.cancel("Request timed out")

    assert outcome_and_repeat(ci.call("flash", SEVEN)) == ("superseded", "runs_again")
