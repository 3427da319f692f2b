"""`record_first` and `lock`, in one process. The simulation and the chaos run race replicas."""

import pytest

from mcp_task_proxy.cli import main
from tests.proxy.test_storage import locked, stored
from tests.support import MODERN, wait_until
from tests.support.calls import (
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    start_flash,
    wait_for_ending,
)
from tests.support.legacy_task_server import LegacyTaskServer

REFUSED = ("not_started", "safe")
SEVEN = {"board": "7"}


@pytest.fixture
def proxy(start_proxy, upstream):
    upstream.tool("erase", upstream.create_task)
    return start_proxy(upstream, lock=["board"])


def stored_when_sent(upstream, proxy, tool):
    """For each later call of the tool, how many calls the store had as it arrived."""
    counts = []

    def handle(request):
        counts.append(stored(proxy).count(b'"tools/call"'))
        return upstream.create_task(request) if tool == "flash" else "done"

    upstream.tool(tool, handle)
    return counts


@pytest.mark.parametrize(("record_first", "expected"), [("auto", [0, 2]), ("always", [1, 2]), ("never", [0, 1])])
def test_which_calls_are_stored_before_they_are_sent(upstream, start_proxy, connect, record_first, expected):
    proxy = start_proxy(upstream, record_first=record_first)
    counts, client = stored_when_sent(upstream, proxy, "flash"), connect(proxy)
    start_flash(client, upstream, {"board": "a"})
    proxy.restart()  # the store remembers which tools are slow
    start_flash(client, upstream, {"board": "b"})

    assert counts == expected


def test_a_kill_in_a_calls_first_moment_does_not_run_it_twice(upstream, spawn_proxy, connect):
    upstream.tool("flash", lambda request: None)
    proxy = spawn_proxy(upstream, record_first="always")
    client = connect(proxy)
    client.call("flash")
    upstream.wait_for_call()
    proxy.restart()

    assert (outcome_and_repeat(client.call("flash")), upstream.executions) == (("unknown", "runs_again"), 1)


def test_always_refuses_a_call_that_the_store_cannot_take(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, record_first="always")
    client = connect(proxy)
    with locked(proxy):
        assert outcome_and_repeat(client.call("flash")) == REFUSED
    assert upstream.executions == 0


def test_a_request_whose_client_has_gone_is_not_sent(upstream, start_proxy, connect):
    proxy = start_proxy(upstream)
    upstream.intercept("tools/list", lambda request: None)
    call = connect(proxy).call("flash")
    wait_until(lambda: upstream.received("tools/list"), "the call to wait for the tool list")
    call.cut()
    wait_for_ending(proxy)

    assert upstream.executions == 0


def test_a_board_takes_one_operation_whatever_the_tool_or_caller(upstream, proxy, connect):
    call, task = start_flash(connect(proxy, token="team-a"), upstream, SEVEN)
    other = connect(proxy, token="team-b")
    refused = other.call("erase", {"board": 7})

    assert outcome_and_repeat(refused) == REFUSED
    assert "in use by flash, started at 20" in refused.text()
    assert task.id not in str(refused.result())
    start_flash(other, upstream, {"board": "8"})
    start_flash(other, upstream)
    task.complete()
    call.answer()
    start_flash(other, upstream, SEVEN)


def test_a_repeat_joins_and_a_changed_argument_is_refused_across_a_restart(upstream, proxy, client):
    call, task = start_flash(client, upstream, SEVEN)
    disconnect(call, proxy)
    proxy.restart()

    assert outcome_and_repeat(client.call("flash", SEVEN | {"force": True})) == REFUSED
    repeat = repeat_flash(client, proxy, SEVEN)
    task.complete("flashed")
    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


def test_a_cancelled_task_keeps_its_board_until_the_upstream_has_ended_it(upstream, proxy, client):
    call, task = start_flash(client, upstream, SEVEN)
    task.obeys_cancel = False
    call.cancel()
    assert outcome_and_repeat(client.call("flash", SEVEN)) == REFUSED
    task.cancel()
    wait_for_ending(proxy)
    start_flash(client, upstream, SEVEN)


def test_an_unknown_outcome_keeps_the_lock_until_an_operator_releases_it(upstream, proxy, client, monkeypatch):
    upstream.intercept("tools/call", lambda request: request.drop())
    call = client.call("flash", SEVEN)
    assert outcome_and_repeat(call) == ("unknown", "runs_again")
    assert "An operator can release the lock" in client.call("flash", SEVEN).text()

    monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", proxy.settings["store_url"])
    wait_until(lambda: b'"unknown"' in stored(proxy), "the outcome to be stored")
    assert main(["calls", "release", call.result()["_meta"]["mcp-task-proxy/call"]["callId"]]) == 0
    start_flash(client, upstream, SEVEN)


def test_a_task_whose_handle_the_client_takes_is_followed_for_its_lock(upstream, proxy, connect):
    client = connect(proxy, MODERN, tasks=True)
    handle, task = client.call("flash", SEVEN).result(), upstream.wait_for_task()

    assert handle["taskId"] == task.id
    assert outcome_and_repeat(client.call("erase", SEVEN)) == REFUSED
    task.complete()
    wait_for_ending(proxy)
    assert client.call("erase", SEVEN).result()["resultType"] == "task"


@pytest.mark.parametrize("setting", ["lock", "audit_file"])
def test_no_spelling_takes_a_call_past_a_lock_or_the_audit(running, start_proxy, connect, tmp_path, setting):
    upstream, audit = running(LegacyTaskServer()), tmp_path / "audit.jsonl"
    guarded = {"tools": {"slow": {"lock": ["board"]}}} if setting == "lock" else {}
    proxy = start_proxy(
        None, upstreams={"default": {"url": upstream.url, **guarded}}, **({} if guarded else {"audit_file": audit})
    )
    client = connect(proxy.origin + "/default/mcp", "2025-03-26")
    call = '"jsonrpc":"2.0","method":"tools/call","params":{"name":"slow","arguments":{"board":7}}'
    miscased = call.replace("arguments", "Arguments")
    for body in ("{" + call + "}", "[{" + call + "}]", '{"id":1,' + miscased + "}"):
        assert client.post(body.encode()).status == 400
    client.post(b'{"id":1,%b,"method":"ping"}' % call.encode()).wait_for_end()

    assert [request for request in upstream.requests if b"tools/call" in request.body] == []
    if not guarded:
        wait_until(lambda: audit.read_text().count('"refused"') == 3, "a line for each refusal")


def test_a_handles_lock_is_freed_after_a_restart_though_only_its_client_has_a_token(upstream, proxy, connect):
    client = connect(proxy, MODERN, tasks=True, token="alice-1")
    handle, task = client.call("flash", SEVEN).result(), upstream.wait_for_task()
    proxy.restart()
    task.complete()

    assert client.request("tasks/get", {"taskId": handle["taskId"]}).result()["status"] == "completed"
    wait_for_ending(proxy)
    assert client.call("erase", SEVEN).result()["resultType"] == "task"
