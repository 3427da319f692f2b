"""Letting a client go while its call goes on: hand-offs, timeouts, cancels and disconnects."""

import time

import pytest

from mcp_task_proxy import limits
from mcp_task_proxy.core import duties
from tests.support import MODERN, OLD_REVISION, both_eras, wait_until
from tests.support.calls import (
    disconnect,
    metric,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    resume,
    start_flash,
    verdict,
    wait_for_ending,
)

STILL_RUNNING = ("still_running", "joins")
GRACE_SECONDS = 1.5
POLLS_PAST_GRACE = 20  # at the floor of 0.1 s


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(duties, "ABANDON_SECONDS", GRACE_SECONDS)


def call_until_done(client, tool="flash"):
    """Do as a hand-off says."""

    def final_call():
        call = client.call(tool)
        return None if call.result().get("isError") and outcome_and_repeat(call) == STILL_RUNNING else call

    return wait_until(final_call, "an outcome")


@pytest.mark.parametrize("revision", [OLD_REVISION, "2025-11-25", MODERN])
def test_a_client_is_handed_off_at_its_deadline_and_its_repeat_gets_the_result(
    upstream, start_proxy, connect, revision
):
    def flash(request):
        task = upstream.create_task(request)
        task.status_message = "Writing block 7"
        return task

    upstream.tool("flash", flash)
    client = connect(start_proxy(upstream, client_deadline_seconds=4), revision)
    call, task = start_flash(client, upstream)

    assert outcome_and_repeat(call) == STILL_RUNNING
    for words in ("still running", task.id, "Writing block 7", "same arguments"):
        assert words in call.text()
    assert verdict(call)["taskId"] == task.id
    task.complete("flashed")
    assert rejoined_text(call_until_done(client)) == "flashed"
    assert (upstream.executions, upstream.cancels) == (1, [])


def test_each_repeat_has_a_deadline_of_its_own(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, client_deadline_seconds=0.4)
    client = connect(proxy)
    for _ in range(3):
        call = client.call("flash")
        assert outcome_and_repeat(call) == STILL_RUNNING
        assert call.events[-1].at - call.response.started_at > 0.2

    assert (metric(proxy, "handoffs_total"), upstream.executions) == (3, 1)


def test_rotation_does_not_put_the_deadline_off(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, client_deadline_seconds=2, max_stream_seconds=0.2, reconnect_seconds=0)
    call = connect(proxy).call("flash")

    assert outcome_and_repeat(call) == STILL_RUNNING
    assert len(call.responses) > 1


def test_a_client_that_would_reconnect_too_late_is_handed_off_instead_of_rotated(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, client_deadline_seconds=3, max_stream_seconds=0.3, reconnect_seconds=3)
    call = connect(proxy).call("flash")

    assert (outcome_and_repeat(call), len(call.responses)) == (STILL_RUNNING, 1)


@pytest.mark.parametrize(
    ("revision", "hold", "headers"),
    [
        pytest.param(OLD_REVISION, "sse", {}, id="old-revision"),
        pytest.param("2025-11-25", "json", {}, id="held-as-json"),
        pytest.param("2025-11-25", "sse", {"Accept": "application/json"}, id="accepts-only-json"),
    ],
)
def test_a_response_that_cannot_be_resumed_ends_in_a_hand_off(upstream, start_proxy, connect, revision, hold, headers):
    client = connect(start_proxy(upstream, max_stream_seconds=0.5, hold=hold), revision, headers=headers)
    call, task = start_flash(client, upstream)

    assert (outcome_and_repeat(call), len(call.responses)) == (STILL_RUNNING, 1)
    task.complete("flashed")
    assert (rejoined_text(call_until_done(client)), upstream.executions) == ("flashed", 1)


def test_a_call_is_handed_off_before_its_last_resumption(upstream, start_proxy, connect, monkeypatch):
    assert limits.RESUMPTIONS == 900  # Python clients resume by recursion, and overflow their stack at about 960
    monkeypatch.setattr(limits, "RESUMPTIONS", 20)  # the real 900 take half a minute on a busy machine
    client = connect(start_proxy(upstream, max_stream_seconds=0.01, reconnect_seconds=0))
    call, task = start_flash(client, upstream)

    assert (outcome_and_repeat(call), len(call.responses)) == (STILL_RUNNING, 20)
    task.complete("flashed")
    assert (rejoined_text(call_until_done(client)), upstream.executions, upstream.cancels) == ("flashed", 1, [])


@both_eras
def test_a_slow_tool_without_a_task_is_handed_off_and_rejoined(upstream, start_proxy, connect, revision):
    client = connect(start_proxy(upstream, client_deadline_seconds=0.4), revision)

    assert outcome_and_repeat(client.call("slow")) == STILL_RUNNING
    upstream.release()
    assert (rejoined_text(call_until_done(client, "slow")), upstream.executions) == ("done", 1)


def test_a_hand_off_warns_where_a_repeat_would_run_again(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, client_deadline_seconds=0.4, rejoin=False))
    call = client.call("flash")

    assert outcome_and_repeat(call) == ("still_running", "runs_again")
    assert "would run the operation again" in call.text()
    client.call("flash")
    upstream.wait_for_call(1)


@pytest.mark.parametrize("reason", ["timed out after 300.0s", "McpError: MCP error -32001: Request timed out"])
def test_a_clients_timeout_ends_its_stream_but_not_the_task(upstream, proxy, client, reason):
    call, task = start_flash(client, upstream)
    call.cancel(reason)

    assert outcome_and_repeat(call) == STILL_RUNNING
    repeat = repeat_flash(client, proxy)
    task.complete("flashed")
    assert (rejoined_text(repeat), upstream.executions, upstream.cancels) == ("flashed", 1, [])


def test_a_result_that_crossed_the_clients_timeout_is_kept_for_its_repeat(upstream, client):
    call, task = start_flash(client, upstream)
    task.complete("flashed")
    call.answer()
    call.cancel("timed out after 300.0s")
    repeat = client.call("flash")
    wait_until(lambda: repeat.answered or upstream.executions > 1)

    assert upstream.executions == 1
    assert rejoined_text(repeat) == "flashed"


def test_a_late_cancel_of_the_first_request_spares_its_repeat(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    repeat = repeat_flash(client, proxy)
    call.cancel("caller cancelled")
    task.wait_for_poll(3)
    task.complete("flashed")

    assert (rejoined_text(repeat), upstream.cancels) == ("flashed", [])


def test_a_repeat_can_cancel_the_call_that_it_joined(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    repeat_flash(client, proxy).cancel()

    assert len(wait_until(lambda: task.cancels, "tasks/cancel")) == 1


def test_on_cancel_keep_leaves_that_tools_task_to_be_rejoined(upstream, start_proxy, connect):
    upstream.tool("erase", upstream.create_task)
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url, "tools": {"flash": {"on_cancel": "keep"}}}})
    client = connect(proxy.url_of("lab"))
    flash, flashing = start_flash(client, upstream)
    erase, erasing = client.call("erase"), upstream.wait_for_task(1)
    flash.cancel()
    erase.cancel()

    assert outcome_and_repeat(flash) == ("still_running", "joins")
    wait_until(lambda: erasing.cancels, "tasks/cancel")
    flashing.wait_for_poll(2)
    repeat = repeat_flash(client, proxy)
    flashing.complete("flashed")
    assert (rejoined_text(repeat), flashing.cancels) == ("flashed", [])


@pytest.mark.usefixtures("short_grace")
def test_neither_a_legacy_disconnect_nor_a_delete_cancels(upstream, proxy, client, connect):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    assert client.delete().status == 200
    task.wait_for_poll(POLLS_PAST_GRACE)
    task.complete("flashed")
    wait_for_ending(proxy)

    assert (rejoined_text(connect(proxy).call("flash")), upstream.cancels) == ("flashed", [])


@pytest.mark.usefixtures("short_grace")
def test_a_modern_disconnect_cancels_only_after_the_grace(upstream, proxy, connect):
    call, task = start_flash(connect(proxy, MODERN), upstream)
    cut_at = time.monotonic()
    call.cut()
    wait_for_ending(proxy)

    (cancel,) = task.cancels
    assert cancel.at - cut_at >= GRACE_SECONDS


@pytest.mark.usefixtures("short_grace")
@pytest.mark.parametrize("way_back", ["resume", "repeat"])
def test_a_modern_client_that_returns_within_the_grace_keeps_its_task(upstream, proxy, connect, way_back):
    client = connect(proxy, MODERN)
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    if way_back == "resume":
        resume(call)
    else:
        call = repeat_flash(client, proxy)
    polls = len(task.polls)
    call.follow_until(lambda: len(task.polls) > polls + POLLS_PAST_GRACE, "the grace to pass")
    task.complete("flashed")

    assert call.text().startswith("flashed")
    assert (upstream.executions, upstream.cancels) == (1, [])


@pytest.mark.usefixtures("short_grace")
def test_a_modern_client_that_was_handed_off_has_not_disconnected(upstream, start_proxy, connect):
    call, task = start_flash(connect(start_proxy(upstream, client_deadline_seconds=0.3), MODERN), upstream)

    assert outcome_and_repeat(call) == STILL_RUNNING
    task.wait_for_poll(POLLS_PAST_GRACE)
    assert upstream.cancels == []


@pytest.mark.usefixtures("short_grace")
def test_on_cancel_keep_covers_a_modern_disconnect(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, on_cancel="keep")
    call, task = start_flash(connect(proxy, MODERN), upstream)
    disconnect(call, proxy)
    task.wait_for_poll(POLLS_PAST_GRACE)

    assert upstream.cancels == []


def test_a_client_is_handed_off_while_the_outcome_cannot_be_fetched(upstream, start_proxy, connect):
    def fail_and_go_down(request):
        upstream.methods["tasks/get"] = lambda request: request.respond(503)
        return upstream.tasks[0].describe() | {"status": "failed"}

    upstream.intercept("tasks/get", fail_and_go_down)
    call = connect(start_proxy(upstream, max_stream_seconds=1), OLD_REVISION).call("flash")

    assert outcome_and_repeat(call) == ("still_running", "joins")
