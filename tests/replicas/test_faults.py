"""A replica is paused, cut off, slowed or killed, and no call hangs, runs twice or keeps running when cancelled."""

import time

import pytest

from tests.support import OLD_REVISION, wait_until
from tests.support.calls import disconnect, rejoined_text, repeat_flash, start_flash


@pytest.fixture
def upstream(start_upstream):
    """Polls need a client's token, which is never stored."""
    return start_upstream(tokens={"alice": "alice", "alice-refreshed": "alice", "bob": "bob"})


def start_flashes(clients, upstream):
    return [start_flash(client, upstream, {"board": board}) for board, client in enumerate(clients)]


@pytest.mark.parametrize("fault", ["paused", "cut off"])
def test_clients_of_a_replica_taken_for_dead_get_their_results(
    upstream, redis, start_link, spawn_proxy, start_replicas, connect, fault
):
    link = start_link(redis)
    stalled = spawn_proxy(upstream, store_url=link.url)
    start_replicas(1)
    flashes = start_flashes([connect(stalled, token=token) for token in ("alice", "bob")], upstream)
    wait_until(lambda: len(redis.leases()) == 2, "both leases")
    with stalled.paused() if fault == "paused" else link.cut():
        wait_until(lambda: len(redis.leases()) == 1, "the lease to run out")
        flashes[0][1].complete("flashed")
    wait_until(lambda: len(redis.leases()) == 2, "a new lease")
    flashes[1][1].complete("flashed")

    assert [call.text() for call, _ in flashes] == ["flashed"] * 2
    assert (upstream.executions, upstream.cancels) == (2, [])


def test_a_crowd_on_a_distant_redis_costs_no_lease(upstream, redis, start_link, spawn_proxy, start_replicas, connect):
    busy = spawn_proxy(upstream, store_url=start_link(redis, delay=0.1).url)
    start_replicas(1)
    bystander, task = start_flash(connect(busy, token="alice"), upstream)
    client = connect(busy, token="bob")
    crowd = [client.call("echo", {"n": n}) for n in range(300)]

    assert [call.result()["structuredContent"]["n"] for call in crowd] == list(range(300))
    task.complete("flashed")
    assert bystander.text() == "flashed"
    assert [lease["settled"] for lease in redis.leases()] == [0, 0]  # a lease that was lost has a time here


def test_a_repeat_joins_while_its_killed_replica_still_has_a_lease(
    upstream, redis, spawn_proxy, start_replicas, connect
):
    doomed = spawn_proxy(upstream, store_url=redis.url)
    (survivor,) = start_replicas(1)
    client = connect(doomed, token="alice")
    _, task = start_flash(client, upstream)
    doomed.kill()
    repeat = repeat_flash(client, survivor, url=survivor.url)
    task.complete("flashed")

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


def test_a_parked_call_is_joined_elsewhere_however_slowly_the_upstream_vouches(upstream, replicas, connect):
    def slowly(request):
        time.sleep(3)
        return upstream.dispatch(request)

    here, there = replicas
    client = connect(here, token="alice")
    call, task = start_flash(client, upstream)
    disconnect(call, here)
    upstream.expire("alice")
    wait_until(lambda: any(poll.status == 401 for poll in upstream.polls), "the call to be parked")
    upstream.intercept("tasks/get", slowly)
    client.token = "alice-refreshed"
    repeat = repeat_flash(client, there, url=there.url)
    task.complete("flashed")

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


def test_every_cancel_is_sent_after_a_replica_dies(upstream, redis, spawn_proxy, start_replicas, connect):
    doomed = spawn_proxy(upstream, store_url=redis.url)
    survivors = start_replicas()
    flashes = start_flashes([connect(doomed, token=token) for token in ("alice", "bob") * 4], upstream)
    doomed.kill()

    def cancel(some):
        for number, (call, _) in enumerate(some):
            assert call.cancel(url=survivors[number % 2].url).status == 202

    cancel(flashes[:4])
    wait_until(lambda: len(redis.leases()) == 2, "the lease to run out")
    cancel(flashes[4:])
    wait_until(lambda: all(task.status == "cancelled" for _, task in flashes), "every cancel")


def test_an_answer_is_not_delivered_to_a_client_that_left_during_a_stall(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream)
    client = connect(proxy, OLD_REVISION, token="alice")
    call, task = start_flash(client, upstream)
    task.wait_for_poll(25)  # only a response that is a second old is probed
    keepalives = len(call.response.comments)
    task.complete("flashed")
    wait_until(lambda: len(call.response.comments) > keepalives, "the probe before the answer", interval=0.001)
    with proxy.paused():
        call.cut()
        time.sleep(0.2)  # the proxy wakes to find both that the answer is due and that the client has gone
    if call.answered:
        pytest.skip("The pause came too late")
    repeat = client.call("flash")
    wait_until(lambda: repeat.answered or upstream.executions > 1, "the repeat to join or run")

    assert upstream.executions == 1
    assert rejoined_text(repeat) == "flashed"
