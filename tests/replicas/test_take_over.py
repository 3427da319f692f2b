"""One replica polls a task, and another goes on when it stops, dies or stalls."""

from tests.support import OLD_REVISION, wait_until
from tests.support.calls import disconnect, metric, outcome_and_repeat, rejoined_text, repeat_flash, resume, start_flash


def pollers(replicas, task):
    """The replicas that poll in the time of a few polls."""
    before = [metric(each, "polls_total") for each in replicas]
    task.wait_for_poll(5)
    return [each for each, count in zip(replicas, before, strict=True) if metric(each, "polls_total") > count]


def test_the_polling_follows_the_client(upstream, start_replicas, connect):
    replicas = start_replicas(3)
    call, task = start_flash(connect(replicas[0]), upstream)
    assert pollers(replicas, task) == replicas[:1]
    for replica in replicas[1:]:
        resume(call, url=replica.url)
        wait_until(lambda replica=replica: pollers(replicas, task) == [replica], "that replica alone to poll")

    assert sum(metric(each, "held_calls") for each in replicas) == 1


def test_one_replica_takes_over_from_a_killed_one(upstream, redis, spawn_proxy, start_replicas, connect):
    doomed = spawn_proxy(upstream, store_url=redis.url, keepalive_seconds=0.1)
    survivors = start_replicas()
    client = connect(doomed)
    slow = client.call("slow")
    slow.wait_for_event_id()
    flash, task = start_flash(client, upstream)
    doomed.kill()
    wait_until(lambda: any(metric(each, "polls_total") for each in survivors), "a take-over, with no client back")

    wait_until(lambda: len(pollers(survivors, task)) == 1, "the survivors to agree who polls")
    client.url = survivors[0].url
    task.complete("flashed")
    assert (flash.text(), outcome_and_repeat(slow)) == ("flashed", ("unknown", "runs_again"))
    assert (upstream.executions, upstream.cancels) == (2, [])


def test_a_replica_taken_for_dead_still_delivers_its_slow_call(
    upstream, redis, spawn_proxy, start_replicas, connect, stored
):
    owner = spawn_proxy(upstream, store_url=redis.url, keepalive_seconds=0.1)
    (other,) = start_replicas(1)
    call = connect(owner).call("slow")
    call.wait_for_event_id()
    disconnect(call, owner)
    wait_until(lambda: stored("state") == ["running"], "the call to be stored")
    with owner.paused():
        wait_until(lambda: stored("state") == ["unknown"], "the other replica to give the call up")
    upstream.release()
    wait_until(lambda: stored("state") == ["completed"], "the owner to take the call back")
    call.resume(url=other.url)

    assert (call.text(), upstream.executions) == ("done", 1)


def test_a_result_is_not_overwritten_by_the_replica_that_gave_it_up(
    upstream, redis, spawn_proxy, start_replicas, connect, stored
):
    owner = spawn_proxy(upstream, store_url=redis.url, keepalive_seconds=0.1)
    start_replicas(1)
    call = connect(owner).call("slow")
    wait_until(lambda: stored("state") == ["running"], "the call to be stored")
    with owner.paused():
        wait_until(lambda: stored("state") == ["unknown"], "the other replica to give the call up")
    wait_until(lambda: stored("state") == ["running"], "the owner to take the call back")
    upstream.release()
    assert call.text() == "done"
    _, clock = start_flash(connect(owner), upstream)
    clock.wait_for_poll(15)

    assert sorted(stored("state")) == ["completed", "running"]


def test_a_client_handed_off_by_a_stopping_replica_rejoins(upstream, redis, spawn_proxy, start_replicas, connect):
    leaving = spawn_proxy(upstream, store_url=redis.url, drain_seconds=2)
    (staying,) = start_replicas(1)
    old = connect(leaving, OLD_REVISION)
    call, task = start_flash(old, upstream)
    leaving.terminate()

    assert (outcome_and_repeat(call), leaving.wait()) == (("still_running", "joins"), 0)
    repeat = repeat_flash(old, staying, url=staying.url)
    task.complete("flashed")
    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)
