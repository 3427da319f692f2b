"""Repeats that could belong to more than one call, and records that outlive their calls."""

from math import inf

import pytest

from tests.simulation.kinds import MODERN, RESUMING
from tests.simulation.test_scenarios import call, repeat, statuses, told
from tests.simulation.troubles import Fault


@pytest.mark.parametrize("dies_after", [1, 2.7], ids=["on a stream", "between two streams"])
def test_a_repeat_joins_its_own_call_while_a_twin_is_between_two_streams(start_world, dies_after):
    world = start_world(max_stream_seconds=3)
    client = world.client("alice", RESUMING)
    twin = call(client, seconds=20)
    world.clock.advance(0.1)
    first = call(client, seconds=20)
    world.clock.advance(dies_after)
    first.cut(away=inf)
    world.clock.advance(2.8 - dies_after)
    second = repeat(first)
    world.clock.advance(40)
    assert (told(twin), told(second), len(first.intent.executions)) == (["result"], ["result"], 1)


def test_a_timeout_that_crosses_the_result_of_a_moved_request_takes_its_delivery_back(start_world):
    world = start_world(max_stream_seconds=3)
    first = call(world.client("alice", RESUMING), seconds=10)
    world.clock.advance(2.7)
    first.cut(away=inf)
    moved = repeat(first, client=world.client("alice", RESUMING))
    world.clock.advance(20, until=lambda: moved.answers)
    moved.cancel(timed_out=True)
    world.clock.advance(1)
    last = repeat(moved)
    world.clock.advance(20)
    assert (told(last), statuses(world)) == (["result"], ["completed"])


def test_a_call_that_expired_while_asking_does_not_get_its_board_back_at_a_restart(start_world):
    world = start_world(lock=["board"], retention_seconds=60)
    abandoned = call(world.client("alice", RESUMING), tool="flash_if_confirmed", seconds=1)
    abandoned.thinks_for = 1000
    world.clock.advance(1)
    abandoned.cut(away=inf)
    world.clock.advance(70)
    world.cause(Fault.KILLED, 1)
    world.clock.advance(10)
    later = call(world.client("bob", MODERN), seconds=1)
    world.clock.advance(10)
    assert told(later) == ["result"]


def test_a_queued_call_is_sent_for_the_client_that_still_waits_when_a_later_one_has_left(start_world):
    world = start_world(keys="header", lock=["board"], lock_wait_seconds=60)
    call(world.client("bob", RESUMING), seconds=8)
    world.clock.advance(1)
    waiting = call(world.client("alice", RESUMING), seconds=1)
    world.clock.advance(1)
    gone = repeat(waiting)
    world.clock.advance(1)
    gone.cut(away=inf)
    world.clock.advance(15)
    assert (told(waiting), statuses(world)) == (["result"], ["completed"] * 2)


def test_a_call_that_never_started_is_not_unknown_to_a_client_with_a_renewed_token(start_world):
    world = start_world(max_stream_seconds=6, lock=["board"], lock_wait_seconds=7)
    call(world.client("bob", RESUMING), seconds=30)
    world.clock.advance(1)
    queued = call(world.client("alice", RESUMING), seconds=1)
    world.clock.advance(6)
    world.users["alice"].refresh_token()
    world.clock.advance(5)
    assert told(queued) == ["not_started"]
