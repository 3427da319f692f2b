"""Only a client's own word cancels its task."""

import pytest

from tests.support import LEGACY_REVISIONS, MODERN, text_result, wait_until
from tests.support.calls import outcome_and_repeat, start_flash, verdict


def wait_for_cancel(task):
    wait_until(lambda: task.cancels, "tasks/cancel")


@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_a_cancel_reaches_the_task_once_and_ends_the_response(proxy, upstream, connect, revision):
    call, task = start_flash(connect(proxy, revision), upstream)
    assert call.cancel("caller cancelled").status == 202
    wait_for_cancel(task)

    assert verdict(call).items() >= {"outcome": "cancelled", "taskId": task.id}.items()
    assert call.response.wait_for_end() == "clean"
    assert (task.status, len(upstream.cancels), upstream.rejections) == ("cancelled", 1, [])


def test_a_cancel_does_not_wait_for_the_next_poll(start_upstream, start_proxy, connect):
    upstream = start_upstream(poll_interval_ms=600_000)
    call = connect(start_proxy(upstream, early_polls=False)).call("flash")
    call.wait_for_event_id()
    call.cancel()
    wait_for_cancel(upstream.wait_for_task())


@pytest.mark.parametrize("reason", [None, "caller cancelled", "AbortError: This operation was aborted"])
@pytest.mark.parametrize("obeys", [True, False], ids=["task stops", "task runs on"])
def test_many_cancels_send_one_and_a_repeat_runs_anew(client, upstream, obeys, reason):
    call, task = start_flash(client, upstream)
    task.obeys_cancel = obeys
    call.cancel(reason)
    call.cancel(reason)
    assert outcome_and_repeat(call) == ("cancelled", "runs_again")
    wait_for_cancel(task)
    call.cancel(reason)  # and once more, now that the first has gone upstream

    repeat, new_task = start_flash(client, upstream)
    (new_task if obeys else task).wait_for_poll(3)
    new_task.complete()
    assert repeat.result() == text_result("done")
    assert (len(upstream.cancels), upstream.executions) == (1, 2)


def test_a_cancel_during_an_outage_is_sent_when_the_upstream_is_back(client, upstream):
    call, task = start_flash(client, upstream)
    task.wait_for_poll()
    upstream.stop()
    call.cancel()
    assert verdict(call)["outcome"] == "cancelled"
    upstream.start()
    wait_for_cancel(task)


@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_cancel_that_a_gateway_turns_away_is_sent_again(client, upstream, status):
    upstream.intercept("tasks/cancel", lambda request: request.respond(status))
    call, task = start_flash(client, upstream)
    call.cancel()
    wait_for_cancel(task)
    assert (task.status, len(upstream.cancels)) == ("cancelled", 2)


def test_cancelling_a_tool_with_no_task_hangs_up_on_the_upstream(client, upstream):
    call = client.call("slow")
    request = upstream.wait_for_call()
    call.cancel()
    assert verdict(call)["outcome"] == "cancelled"
    wait_until(lambda: request.disconnected, "the proxy to hang up")


def test_cancelling_another_kind_of_request_hangs_up_too(client, upstream):
    upstream.methods["resources/read"] = lambda request: None
    call = client.request("resources/read", {"uri": "lab://a"})
    [request] = wait_until(lambda: upstream.received("resources/read"), "the request")
    call.cancel()
    wait_until(lambda: request.disconnected, "the proxy to hang up")
    assert "cancelled" in call.error()["message"]


def test_two_calls_with_one_id_take_a_cancel_each(client, upstream):
    flashes = [start_flash(client, upstream, {"board": board}, id=7) for board in "ab"]
    for count, (call, _) in enumerate(flashes, 1):
        call.cancel()
        wait_until(lambda count=count: len(upstream.cancels) == count, "one more cancel")
    assert [verdict(call)["taskId"] for call, _ in flashes] == [task.id for _, task in flashes]


def test_another_sessions_cancel_reaches_nothing(proxy, client, upstream, connect):
    call, task = start_flash(client, upstream)
    assert connect(proxy).notify("notifications/cancelled", {"requestId": call.id}).status == 202
    task.wait_for_poll(3)
    task.complete()
    assert (call.text(), upstream.cancels) == ("done", [])


@pytest.mark.parametrize("params", [{"requestId": "unknown"}, {"requestId": None}, {}])
def test_a_cancel_that_names_no_call_is_ignored(client, upstream, params):
    call, task = start_flash(client, upstream)
    assert client.notify("notifications/cancelled", params).status == 202
    task.wait_for_poll(3)
    task.complete()
    assert (call.text(), upstream.cancels) == ("done", [])


def test_keep_lets_the_task_run_on(start_proxy, upstream, connect):
    call, task = start_flash(connect(start_proxy(upstream, on_cancel="keep")), upstream)
    call.cancel()
    assert outcome_and_repeat(call) == ("still_running", "joins")
    assert "goes on" in call.text()
    task.wait_for_poll(3)
    assert not upstream.cancels


def test_ending_a_session_whose_stream_is_still_open_never_cancels(client, upstream):
    _, task = start_flash(client, upstream)
    assert client.delete().status == 200
    task.wait_for_poll(5)
    assert not upstream.cancels


def test_shutdown_never_cancels(spawn_proxy, upstream, connect):
    proxy = spawn_proxy(upstream)
    _, task = start_flash(connect(proxy), upstream)
    task.wait_for_poll()
    assert proxy.stop() == 0
    assert not upstream.cancels


def test_a_cancel_stops_a_flash_on_fastmcp(start_proxy, hardware, board, connect):
    call = connect(start_proxy(hardware)).call("flash_firmware", {"board": board, "seconds": 100})
    hardware.wait_for(board)
    call.cancel()
    hardware.wait_for(board, "cancelled")
    assert hardware.operations(board) == ["cancelled"]


def test_a_modern_cancel_notification_does_not_go_upstream_where_its_id_is_anothers(proxy, upstream, connect):
    assert connect(proxy, MODERN).notify("notifications/cancelled", {"requestId": 1}).status == 202
    assert upstream.received("notifications/cancelled") == []
