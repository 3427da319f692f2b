"""Streams that end early, by a cut or by rotation, and the resumes that follow."""

import pytest

from tests.support import OLD_REVISION, both_eras, wait_until
from tests.support.calls import disconnect, metric, outcome_and_repeat, resume, start_flash, wait_for_ending


def age(response):
    return response.ended_at - response.started_at


def follow_streams(call, count):
    """Keep resuming until `count` streams have ended."""
    call.follow_until(lambda: len(call.responses) > count, f"{count} streams")
    return call.responses[:count]


@both_eras
def test_every_stream_opens_with_an_id_a_retry_and_empty_data(upstream, start_proxy, connect, revision):
    client = connect(start_proxy(upstream, reconnect_seconds=0.25), revision)
    call, task = start_flash(client, upstream)
    call.wait_for_event_id()
    call.cut()
    resume(call)
    task.complete("flashed")

    assert call.text() == "flashed"
    openings = [response.events[0] for response in call.responses]
    assert [(event.retry, event.data) for event in openings] == [("250", ""), ("250", "")]
    assert len({event.id for event in call.events} - {None}) == len(call.events)
    assert call.response.headers["x-accel-buffering"] == "no"


def test_a_client_too_old_to_resume_is_sent_no_event_ids(upstream, proxy, connect):
    call, task = start_flash(connect(proxy, OLD_REVISION), upstream)
    task.complete("flashed")

    assert call.text() == "flashed"
    assert [(event.id, event.message) for event in call.events] == [(None, call.answer())]


@both_eras
def test_a_result_that_came_while_the_client_was_away_is_delivered_on_resuming(upstream, proxy, connect, revision):
    call, task = start_flash(connect(proxy, revision), upstream, id="0")
    disconnect(call, proxy)
    task.complete("flashed")
    wait_for_ending(proxy)

    assert (call.answer()["id"], call.text()) == ("0", "flashed")
    assert (upstream.executions, upstream.cancels) == (1, [])


def test_a_slow_tool_without_a_task_survives_a_cut(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    call = connect(proxy).call("slow")
    call.wait_for_event_id()
    disconnect(call, proxy)
    upstream.release()

    assert (call.text(), upstream.executions) == ("done", 1)


def test_a_cut_in_the_middle_of_the_final_event_loses_nothing(upstream, proxy, start_gateway, connect):
    gateway = start_gateway(proxy)
    call, task = start_flash(connect(gateway), upstream)
    gateway.cut_final_event()
    task.complete("flashed")

    assert (call.text(), gateway.cuts, upstream.executions) == ("flashed", 1, 1)


def test_a_resume_ends_the_stream_that_it_replaces(upstream, client):
    call, task = start_flash(client, upstream)
    call.wait_for_event_id()
    stale = call.response
    call.resume()

    assert stale.wait_for_end() == "clean"
    task.complete("flashed")
    assert (call.text(), stale.messages) == ("flashed", [])


def test_notifications_missed_during_a_cut_arrive_once_and_in_order(upstream, proxy, client):
    upstream.tool("chatty", lambda request: request.progress(1))
    call = client.call("chatty", progress=True)
    call.wait_for("notifications/progress")
    disconnect(call, proxy)
    request = upstream.wait_for_call()
    request.progress(2)
    request.progress(3)
    request.result({"content": []})

    assert call.result()["content"] == []
    assert [each["progress"] for each in call.progress] == [1, 2, 3]


@both_eras
def test_streams_end_cleanly_before_the_gateway_would_cut_them(upstream, start_proxy, start_gateway, connect, revision):
    gateway = start_gateway(start_proxy(upstream, max_stream_seconds=0.4), write_timeout=2)
    call, task = start_flash(connect(gateway, revision), upstream)
    streams = follow_streams(call, 7)
    task.complete("flashed")

    assert call.text() == "flashed"
    assert {stream.ending for stream in streams} == {"clean"}
    assert (gateway.timeouts, upstream.executions) == (0, 1)


def test_a_slow_tool_without_a_task_is_rotated_too(upstream, start_proxy, connect):
    call = connect(start_proxy(upstream, max_stream_seconds=0.2)).call("slow")
    streams = follow_streams(call, 3)
    upstream.release()

    assert (call.text(), upstream.executions) == ("done", 1)
    assert {stream.ending for stream in streams} == {"clean"}


def test_progress_keeps_rising_from_one_stream_to_the_next(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_stream_seconds=0.2, keepalive_seconds=0.05))
    call, _ = start_flash(client, upstream, progress=True)
    follow_streams(call, 4)

    values = [each["progress"] for each in call.progress]
    assert len(values) >= 4
    assert values == sorted(set(values))


def test_one_cut_teaches_the_proxy_to_end_that_calls_streams(upstream, proxy, start_gateway, connect, caplog):
    gateway = start_gateway(proxy, write_timeout=2.4)
    call, task = start_flash(connect(gateway), upstream)
    bystander, _ = start_flash(connect(proxy), upstream, {"board": "other"})
    first, *later = follow_streams(call, 3)
    task.complete("flashed")

    assert call.text() == "flashed"
    assert (first.ending, gateway.timeouts) == ("cut", 1)
    assert [stream.ending for stream in later] == ["clean", "clean"]
    assert "check --through" in caplog.text
    assert bystander.response.ending is None


def test_an_early_cut_never_teaches_a_limit_under_a_second(upstream, proxy, client):
    call, _ = start_flash(client, upstream)
    disconnect(call, proxy)
    _, learned = follow_streams(call, 2)

    assert learned.ending == "clean"
    assert age(learned) >= 1


def test_a_clean_rotation_is_not_taken_for_a_cut(upstream, start_proxy, connect, caplog):
    proxy = start_proxy(upstream, max_stream_seconds=0.2)
    call, _ = start_flash(connect(proxy), upstream)
    follow_streams(call, 3)

    assert metric(proxy, "resumes_total") >= 2
    assert metric(proxy, "cuts_total") == 0
    assert "max_stream_seconds" not in caplog.text


def test_every_id_of_a_call_replays_its_result(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_stream_seconds=0.2))
    call, task = start_flash(client, upstream)
    follow_streams(call, 3)
    task.complete("flashed")
    answer = call.answer()
    task.forget()

    for event in call.events[:-1]:
        replay = client.get(event.id)
        assert (replay.wait_for_end(), replay.messages) == ("clean", [answer])
    assert upstream.executions == 1


def test_an_old_id_resumes_a_call_that_is_still_running(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_stream_seconds=0.2))
    call, task = start_flash(client, upstream)
    follow_streams(call, 3)
    call.responses.append(client.get(call.events[0].id))
    wait_until(lambda: call.response.events)
    task.complete("flashed")

    assert (call.text(), upstream.executions) == ("flashed", 1)


def test_a_resume_after_the_answer_does_not_deliver_it_twice(upstream, client):
    call, task = start_flash(client, upstream)
    task.complete("flashed")
    call.answer()

    assert (call.resume().status, call.response.body) == (204, b"")


def test_an_id_past_retention_gets_a_final_answer(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, retention_seconds=0.5))
    call, task = start_flash(client, upstream, id="flash-1")
    first_id = call.wait_for_event_id()
    task.complete("flashed")
    assert call.text() == "flashed"

    def replay_has_expired():
        call.responses[:] = [client.get(first_id)]
        return call.text() != "flashed"

    wait_until(replay_has_expired, "the result to expire", interval=0.1)
    assert (call.answer()["id"], outcome_and_repeat(call)) == ("flash-1", ("unknown", "runs_again"))
    assert upstream.executions == 1


def test_a_running_call_outlives_retention(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, retention_seconds=0.5)
    call, task = start_flash(connect(proxy), upstream)
    disconnect(call, proxy)
    task.wait_for_poll(10)
    resume(call)
    task.complete("flashed")

    assert call.text() == "flashed"


@both_eras
@pytest.mark.parametrize("request_id", [0, "1", 2**70, "é \n"])
def test_an_id_from_a_lost_store_gets_a_final_answer(upstream, proxy, start_proxy, connect, revision, request_id):
    client = connect(proxy, revision)
    call, _ = start_flash(client, upstream, id=request_id)
    call.cut()
    client.url = start_proxy(upstream).url

    assert (call.answer()["id"], outcome_and_repeat(call)) == (request_id, ("unknown", "runs_again"))
    assert (call.response.status, upstream.executions) == (200, 1)


def test_an_id_that_names_no_request_is_refused_with_the_reason(client):
    response = client.get("made-up")

    assert response.status == 400
    assert b"Last-Event-ID" in response.body


def test_the_standalone_stream_is_rotated_and_misses_nothing_in_between(upstream, start_proxy, connect):
    listening = connect(start_proxy(upstream, max_stream_seconds=0.3)).listen()
    wait_until(lambda: upstream.listeners, "the proxy to subscribe")
    assert listening.response.wait_for_end() == "clean"
    upstream.publish("notifications/tools/list_changed")
    listening.wait_for("notifications/tools/list_changed")
    streams = follow_streams(listening, len(listening.responses) + 1)

    assert {(stream.ending, stream.events[0].data) for stream in streams} == {("clean", "")}
    assert len(listening.messages) == 1
    assert len(upstream.received("subscriptions/listen")) == 1
