"""One queue, whichever replica a call lands on."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import MODERN, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, rejoined_text, repeat_flash, start_flash
from tests.support.queues import enqueue, finish_in_turn, images, locks_command, place

QUEUE = {"lock": ["board"], "lock_wait_seconds": 60}


def flash(image):
    return {"board": 7, "image": image}


def test_order_holds_across_replicas_and_a_repeat_elsewhere_keeps_its_place(start_replicas, upstream, connect):
    one, two = start_replicas(**QUEUE)
    start_flash(connect(one), upstream, flash("a"))
    moved = enqueue(client := connect(two), flash("b"))
    rest = [enqueue(connect(replica), flash(image)) for replica, image in ((one, "c"), (two, "d"))]
    disconnect(moved, two)
    repeat = repeat_flash(client, one, flash("b"), url=one.url)

    finish_in_turn(upstream, 4)
    assert [rejoined_text(repeat), *(call.text() for call in rest)] == list("bcd")
    assert images(upstream) == list("abcd")


def test_calls_that_arrive_together_all_run_and_never_overlap(start_replicas, upstream, connect):
    clients = [connect(replica, MODERN) for replica in start_replicas(3, **QUEUE) * 2]
    with ThreadPoolExecutor(len(clients)) as pool:
        calls = list(pool.map(lambda pair: pair[1].call("flash", flash(str(pair[0]))), enumerate(clients)))

    finish_in_turn(upstream, len(calls))
    assert [call.text() for call in calls] == list("012345")


def test_a_repeat_takes_the_place_of_a_call_whose_replica_was_killed(spawn_replicas, redis, upstream, connect):
    doomed, survivor = spawn_replicas(2, upstream, store_url=redis.url, **QUEUE)
    _, task = start_flash(connect(survivor), upstream, flash("a"))
    lost = enqueue(client := connect(doomed), flash("b"))
    enqueue(connect(survivor), flash("c"))
    doomed.kill()
    task.complete()
    client.url = survivor.url
    repeat = client.call("flash", flash("b"))

    finish_in_turn(upstream, 2, start=1)
    assert (repeat.text(), images(upstream)) == ("b", list("abc"))
    assert outcome_and_repeat(lost) == ("not_started", "safe")


def test_a_queue_and_a_hold_outlast_a_redis_that_restarts_empty(spawn_proxy, redis, upstream, connect):
    proxy = spawn_proxy(upstream, store_url=redis.url, **QUEUE)
    _, task = start_flash(client := connect(proxy), upstream, flash("a"))
    waiting = enqueue(client, flash("b"))
    assert locks_command(proxy, "hold", "8", "--reason", "bent pins")[0] == 0
    assert "bent pins" in client.call("echo", {"board": 8}).text()
    redis.kill()
    task.complete()
    wait_until(lambda: "store unavailable" in proxy.log, "the proxy to miss its store")
    assert (upstream.executions, place(waiting)) == (1, 1)
    redis.start()

    finish_in_turn(upstream, 1, start=1)
    assert waiting.text() == "b"
    assert [lock["reason"] for lock in locks_command(proxy, "list")[1][0] if lock["name"] == "8"] == ["bent pins"]
