"""Redis is down, full or restarted under running replicas."""

import pytest

from tests.support import MODERN, wait_until
from tests.support.calls import (
    disconnect,
    metric,
    outcome_and_repeat,
    rejoined_text,
    resume,
    start_flash,
    wait_for_ending,
)

WITH_AND_WITHOUT_PERSISTENCE = pytest.mark.parametrize("redis", ["volatile", "persistent"], indirect=True)


def wait_for_store(replicas, *, up):
    wait_until(lambda: all(metric(each, "store_up") == up for each in replicas), "the replicas to notice Redis")


def test_while_redis_is_down_attached_calls_finish_and_known_sessions_work(upstream, redis, replicas, connect):
    here, there = replicas
    client = connect(here)
    client.request("ping", url=there.url).result()
    stayed, stayed_task = start_flash(client, upstream, {"board": "a"})
    moved, moved_task = start_flash(client, upstream, {"board": "b"})
    resume(moved, url=there.url)
    redis.kill()

    for replica in replicas:
        assert client.call("echo", url=replica.url).text() == "echo"
    new, new_task = start_flash(client, upstream, {"board": "c"})
    for call, task in ((stayed, stayed_task), (moved, moved_task), (new, new_task)):
        task.complete("flashed")
        assert call.text() == "flashed"
    assert len(upstream.tasks) == 3


def test_while_redis_is_down_a_session_out_of_sight_is_not_a_404(upstream, redis, replicas, connect):
    here, there = replicas
    client = connect(here)
    call, task = start_flash(client, upstream)
    redis.kill()
    client.url = there.url

    refused = client.call("echo")
    assert (refused.response.status, outcome_and_repeat(refused)) == (200, ("not_started", "safe"))
    assert (client.get().status, client.delete().status) == (503, 503)
    call.cut()
    assert (call.resume().status, call.response.wait_for_end(), call.answered) == (200, "clean", False)
    client.url = here.url
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)


@WITH_AND_WITHOUT_PERSISTENCE
def test_a_redis_restart_loses_no_attached_call_and_no_session(upstream, redis, replicas, connect):
    here, there = replicas
    client = connect(here)
    call, task = start_flash(client, upstream)
    redis.kill()
    wait_for_store(replicas, up=False)
    redis.start()
    wait_for_store(replicas, up=True)
    task.wait_for_poll(5)
    here.stop()
    client.url = there.url

    assert client.call("echo").text() == "echo"
    task.complete("flashed")
    assert (call.text(), len(upstream.tasks)) == ("flashed", 1)


@WITH_AND_WITHOUT_PERSISTENCE
def test_a_redis_restart_loses_no_call_whose_streams_rotate(upstream, redis, start_replicas, start_gateway, connect):
    replicas = start_replicas(3, max_stream_seconds=0.3)
    client = connect(start_gateway(*replicas))
    call, task = start_flash(client, upstream)

    def follow_more_streams(count):
        target = len(call.responses) + count
        call.follow_until(lambda: call.answered or len(call.responses) >= target, "more streams")

    follow_more_streams(3)
    redis.kill()
    follow_more_streams(3)
    redis.start()
    follow_more_streams(6)
    task.complete("flashed")

    assert (call.text(), upstream.executions, upstream.cancels) == ("flashed", 1, [])


def test_a_replica_that_is_first_back_at_an_emptied_redis_denies_nothing(upstream, redis, replicas, connect):
    here, there = replicas
    client = connect(here)
    call, task = start_flash(client, upstream)
    redis.restart()
    client.url = there.url
    ping = client.request("ping")
    resume(call)

    assert ping.response.status != 404
    task.complete("flashed")
    assert call.text() == "flashed"


def test_a_repeat_joins_a_call_made_before_redis_was_emptied(upstream, redis, replicas, start_replicas, connect):
    here, _ = replicas
    client = connect(here, MODERN)
    call, task = start_flash(client, upstream)
    redis.kill()
    wait_for_store(replicas, up=False)
    redis.start()
    wait_for_store(replicas, up=True)
    (newcomer,) = start_replicas(1)
    disconnect(call, here)
    task.wait_for_poll(5)
    repeat = client.call("flash", url=newcomer.url)
    repeat.wait_for_event_id()
    task.complete("flashed")

    assert upstream.executions == 1
    assert rejoined_text(repeat) == "flashed"


@WITH_AND_WITHOUT_PERSISTENCE
def test_a_result_delivered_during_an_outage_stays_delivered(
    upstream, redis, spawn_proxy, start_replicas, connect, stored
):
    late = spawn_proxy(upstream, store_url=redis.url)
    (first,) = start_replicas(1)
    client = connect(late)
    call, task = start_flash(client, upstream)
    disconnect(call, late)
    client.url = first.url
    resume(call)
    wait_until(lambda: metric(first, "polls_total"), "the polling to follow the client")
    redis.kill()
    disconnect(call, first)
    resume(call, url=late.url)
    wait_until(lambda: metric(late, "held_calls"), "both replicas to poll")
    disconnect(call, late)
    resume(call)
    task.complete("first")
    assert call.text() == "first"
    wait_for_ending(late)  # now both replicas have the result
    with late.paused():
        redis.start()
        wait_for_store([first], up=True)
    wait_for_store([late], up=True)
    wait_until(lambda: "result" in client.request("ping").answer(), "the late replica to write back what it has")
    wait_until(lambda: stored("delivered") == [True], "the late replica to hear of the delivery")
    later = client.call("flash")
    wait_until(lambda: later.answered or upstream.executions == 2)

    assert upstream.executions == 2, later.text()


def test_while_redis_is_full_a_call_is_resumed_on_another_replica(upstream, redis, replicas, connect):
    here, there = replicas
    client = connect(here)
    call, task = start_flash(client, upstream)
    redis.limit_memory(1)
    disconnect(call, here)
    client.url = there.url
    resume(call)
    task.complete("flashed")

    assert (call.text(), upstream.executions) == ("flashed", 1)


def test_what_a_full_redis_could_not_store_is_not_denied(upstream, redis, replicas, connect):
    here, there = replicas
    redis.limit_memory(1)
    client = connect(here)
    call, task = start_flash(client, upstream)
    client.url = there.url

    assert client.request("ping").response.status != 404
    call.cut()
    assert (call.resume().status, call.response.wait_for_end(), call.answered) == (200, "clean", False)
    redis.limit_memory(None)
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)


def test_a_result_too_large_for_redis_holds_up_nothing_else(
    upstream, redis, spawn_proxy, start_replicas, connect, stored, caplog
):
    doomed = spawn_proxy(upstream, store_url=redis.url)
    stuck, healthy = start_replicas()
    redis.limit_memory(6 << 20)
    start_flash(connect(doomed), upstream, {"board": "a"})
    large, task = start_flash(connect(stuck), upstream, {"board": "b"})
    task.complete("x" * (8 << 20))
    large.answer()
    wait_until(lambda: "has not taken a large result" in caplog.text, "the write to fail")
    wait_until(lambda: True in stored("delivered"), "the call's own record to be stored")
    assert metric(stuck, "store_up") == 1
    doomed.kill()

    wait_until(lambda: metric(stuck, "held_calls") + metric(healthy, "held_calls") == 1, "a take-over")
    assert len(upstream.tasks) == 2
