"""Servers that bend the extension, or sit on more than one worker."""

from contextlib import suppress

import pytest

from tests.support import CONFIRMED, both_eras, elicitation, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, repeat_flash, start_flash


def not_found(request):
    request.error(-32602, "Task not found")


def test_a_few_polls_that_miss_the_task_do_not_end_it(upstream, client):
    upstream.intercept("tasks/get", not_found, not_found, not_found)
    call, task = start_flash(client, upstream)
    task.complete("flashed")

    assert call.text() == "flashed"


def test_a_cancel_that_misses_the_task_is_sent_again(upstream, client):
    upstream.intercept("tasks/cancel", not_found)
    call, task = start_flash(client, upstream)
    call.cancel()

    assert len(wait_until(lambda: task.cancels, "tasks/cancel")) == 1


def test_a_miss_does_not_make_a_refreshed_token_another_caller(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"old": "alice", "new": "alice"}, poll_interval_ms=600_000)
    proxy = start_proxy(upstream, early_polls=False)
    client = connect(proxy, token="old")
    call, _ = start_flash(client, upstream)
    disconnect(call, proxy)
    upstream.intercept("tasks/get", not_found)
    client.token = "new"
    repeat_flash(client, proxy)

    assert upstream.executions == 1


def test_after_a_429_polls_keep_to_the_hint(start_upstream, start_proxy, connect):
    upstream = start_upstream(poll_interval_ms=600)
    upstream.intercept("tasks/get", lambda request: request.respond(429))
    _, task = start_flash(connect(start_proxy(upstream)), upstream)
    task.wait_for_poll(2)
    refused, first, second, *_ = (each.at for each in upstream.polls)

    assert min(first - refused, second - first) >= 0.6


@both_eras
@pytest.mark.parametrize("result_type", [{"resultType": "task"}, {}], ids=["typed", "untyped"])
def test_a_handle_nested_under_task_is_followed(upstream, proxy, connect, revision, result_type):
    def flash(request):
        result = result_type | {"task": upstream.create_task(request).describe()}
        request.send({"jsonrpc": "2.0", "id": request.id, "result": result})

    upstream.tool("flash", flash)
    call, task = start_flash(connect(proxy, revision), upstream)
    task.complete("flashed")

    assert call.text() == "flashed"


def test_an_unknown_result_type_is_named_and_no_success(upstream, client):
    upstream.tool("flash", lambda request: {"resultType": "deferred"})
    call = client.call("flash")

    assert outcome_and_repeat(call) == ("unknown", "runs_again")
    assert "'deferred'" in call.text()


@both_eras
def test_a_request_for_input_that_asks_nothing_is_sent_once(upstream, proxy, connect, revision):
    upstream.tool("flash", lambda request: {"resultType": "input_required"})
    call = connect(proxy, revision).call("flash")

    assert outcome_and_repeat(call) == ("unknown", "runs_again")
    assert ("neither inputRequests nor requestState" in call.text(), upstream.executions) == (True, 1)


def test_an_error_in_reply_to_a_withdrawn_question_is_ignored(upstream, proxy, connect):
    client = connect(proxy, capabilities={"elicitation": {}})
    call, task = start_flash(client, upstream)
    task.ask(first=elicitation())
    withdrawn = call.wait_for("elicitation/create")
    task.ask(second=elicitation())
    current = call.wait_for("elicitation/create", 1)
    client.reply(withdrawn, error={"code": -32603, "message": "The dialog timed out"})
    client.reply(current, CONFIRMED)

    assert (wait_until(lambda: task.answers, "the answer"), task.cancels) == ({"second": CONFIRMED}, [])


def test_a_tool_list_that_is_always_refused_is_not_asked_for_on_every_call(upstream, client):
    upstream.methods["tools/list"] = lambda request: request.error(-32603, "No list")
    assert [client.call("echo").text() for _ in range(10)] == ["echo"] * 10
    assert len(upstream.received("tools/list")) <= 2


def test_a_tool_list_that_hangs_does_not_hold_up_calls(upstream, client):
    upstream.methods["tools/list"] = lambda request: None
    assert [client.call("echo").text() for _ in range(3)] == ["echo"] * 3
    assert [request.disconnected for request in upstream.received("tools/list")] == [False]


def test_at_max_held_calls_a_list_and_a_cancel_still_work(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_held_calls=1))
    call, task = start_flash(client, upstream)

    assert outcome_and_repeat(client.call("echo")) == ("not_started", "safe")
    assert client.request("tools/list").result()["tools"]
    call.cancel()
    assert wait_until(lambda: task.cancels, "tasks/cancel")


def test_a_poll_that_only_pings_is_given_up_and_tried_again(upstream, client, monkeypatch):
    monkeypatch.setattr("mcp_task_proxy.runtime.poller.POLL_SECONDS", 0.5)

    def ping(request):
        with suppress(OSError):
            wait_until(lambda: request.write(b": ping\n\n") or request.disconnected, "the proxy to hang up")

    upstream.intercept("tasks/get", ping)
    call, task = start_flash(client, upstream)
    task.complete("flashed")

    assert (call.text(), upstream.polls[0].disconnected) == ("flashed", True)
