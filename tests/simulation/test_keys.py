"""How long keys last, and keys across replicas."""

import pytest

from tests.simulation.kinds import MODERN, RESUMING
from tests.simulation.test_scenarios import REDIS, call, repeat, statuses, told
from tests.simulation.troubles import Fault

HOUR = 3600


def keyed_client(world):
    world.users["alice"].headers["idempotency-key"] = "job-41"
    return world.client("alice", MODERN)


def test_replay_seconds_count_from_the_delivery_and_a_replay_does_not_renew_them(start_world):
    world = start_world(replay_seconds=60)
    first = call(world.client("alice", MODERN), seconds=1)
    world.clock.advance(0.5)
    first.cancel()
    world.clock.advance(20)
    runs = []
    for _ in range(4):
        repeat(first)
        world.clock.advance(25)
        runs.append(len(statuses(world)))
    assert runs == [1, 1, 1, 2]


def test_a_key_lasts_a_day_at_a_replica_that_never_saw_the_call(start_world):
    world = start_world(**REDIS)
    first = call(keyed_client(world), tool="quick", seconds=0)
    world.clock.advance(60)
    for replica in range(3):
        world.cause(Fault.KILLED, 24 * HOUR - 120, replica)
    world.clock.advance(24 * HOUR - 100)
    late = repeat(first, replica=1)
    world.clock.advance(60)
    assert (told(late), len(statuses(world))) == (["result"], 1)

    repeat(first, replica=2)
    world.clock.advance(5)
    assert len(statuses(world)) == 2


@pytest.mark.parametrize("seed", range(5))
def test_calls_with_one_key_that_race_on_three_replicas_run_once(start_world, seed):
    world = start_world(**REDIS, store_latency=0.02, seed=seed)
    client = keyed_client(world)
    racers = [call(client, replica=replica, seconds=3) for replica in range(3)]
    world.clock.advance(10)
    repeats = [repeat(each, replica=each.replica) for each in racers if told(each) == ["not_started"]]
    world.clock.advance(5)

    assert statuses(world) == ["completed"]
    assert sum(told(each) == ["result"] for each in racers + repeats) == 3


@pytest.mark.parametrize("after", [2.6, 3, 4, 5])
def test_a_twin_runs_although_it_comes_between_two_short_streams(start_world, after):
    world = start_world(max_stream_seconds=3)
    first = call(world.client("alice", RESUMING), seconds=20)
    world.clock.advance(after)
    twin = call(first.client, seconds=20)
    world.clock.advance(40)
    assert (told(first), told(twin), statuses(world)) == (["result"], ["result"], ["completed"] * 2)


def test_a_repeat_joins_when_its_first_client_has_died_between_two_short_streams(start_world):
    world = start_world(max_stream_seconds=3)
    first = call(world.client("alice", RESUMING), seconds=20)
    world.clock.advance(2.7)
    first.cut(away=HOUR)
    second = repeat(first)
    world.clock.advance(28)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
