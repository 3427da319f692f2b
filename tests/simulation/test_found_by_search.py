"""Faults that the search found in keys, locks and large results, each as the shortest history that shows it."""

from math import inf

import pytest

from tests.simulation.kinds import MODERN, OLD, RESUMING
from tests.simulation.promises import check
from tests.simulation.test_scenarios import REDIS, call, repeat, statuses, told
from tests.simulation.troubles import Fault


@pytest.mark.parametrize("keying", [{"keys": "header"}, {"replay_seconds": 600}])
def test_a_key_outlives_a_replica_that_died_between_recording_a_call_and_sending_it(start_world, keying):
    world = start_world(**REDIS, **keying)
    first = call(world.client("alice", MODERN), seconds=1)
    world.clock.advance(2, until=lambda: any(key.startswith("call:") for key in world.database.entries))
    world.cause(Fault.KILLED, 0.1)
    world.clock.advance(6)
    second = repeat(first, replica=1)
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_call_is_recorded_first_as_soon_as_another_replica_has_found_its_tool_slow(start_world):
    world = start_world(**REDIS)
    client = world.client("alice", MODERN)
    world.clock.advance(0.1)  # This is between two of the replicas' own readings of the store.
    call(client, board="another board", seconds=1)
    world.clock.advance(2, until=lambda: any(key.startswith("slow-tool:") for key in world.database.entries))
    first = call(client, replica=1, seconds=5)
    world.clock.advance(2, until=lambda: first.executions)
    world.cause(Fault.KILLED, 20, replica=1)
    second = repeat(first, replica=2)
    world.clock.advance(10)
    assert (told(second), len(first.intent.executions)) == (["unknown"], 1)


def test_a_call_that_leaves_the_queue_during_its_hand_off_is_said_not_to_have_started(start_world):
    world = start_world(lock=["board"], lock_wait_seconds=5.2, max_stream_seconds=6, store_latency=0.1)
    call(world.client("alice", MODERN), seconds=20)
    world.clock.advance(2)
    queued = call(world.client("bob", OLD), seconds=1)
    world.clock.advance(7)
    assert (told(queued), queued.answers[0].facts["repeat"]) == (["not_started"], "safe")


def test_a_repeat_joins_the_call_that_ran_and_not_an_abandoned_copy_in_the_queue(start_world):
    world = start_world(**REDIS, lock=["board"], lock_wait_seconds=40)
    client = world.client("alice", OLD)
    call(world.client("bob", OLD), seconds=3)
    world.clock.advance(1)
    abandoned = call(client, seconds=4)
    sent = repeat(abandoned, replica=1)
    world.clock.advance(0.5)
    abandoned.cut(away=inf)
    world.clock.advance(10, until=lambda: sent.executions)
    sent.cut(away=inf)
    world.clock.advance(8)
    last = repeat(abandoned, replica=2)
    world.clock.advance(15)
    assert (told(last), len(abandoned.intent.executions)) == (["result"], 1)
    check(world)


def test_a_repeat_that_arrives_within_replay_seconds_joins_however_slow_the_store_is(start_world):
    world = start_world(replay_seconds=3)
    first = call(world.client("alice", MODERN), seconds=1)
    world.clock.advance(5, until=lambda: first.answers)
    world.clock.advance(2.8)
    world.cause(Fault.STORE_SLOW, 5)
    second = repeat(first)
    world.clock.advance(8)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_question_goes_to_the_client_that_still_waits_when_a_later_one_has_left(start_world):
    world = start_world(keys="header")
    client = world.client("alice", RESUMING)
    waiting = call(client, seconds=5, asks_after=3)
    world.clock.advance(1)
    gone = repeat(waiting)
    world.clock.advance(1)
    gone.cut(away=inf)
    world.clock.advance(15)
    assert told(waiting) == ["result"]
    check(world)


def test_a_hold_that_was_released_during_a_replicas_pause_stays_released(start_world):
    world = start_world(**REDIS, lock=["board"])
    world.spawn(world.operator.hold("board", 2))
    world.clock.advance(1)
    world.cause(Fault.PAUSED, 6)
    world.clock.advance(15)
    client = world.client("alice", MODERN)
    for replica in (0, 1):
        request = call(client, replica=replica, seconds=1)
        world.clock.advance(5)
        assert told(request) == ["result"]
    check(world)


def test_a_resume_is_let_in_if_another_request_confirmed_its_token_while_its_own_check_hung(start_world):
    world = start_world(poll_interval_ms=500)
    request = call(world.client("alice", RESUMING), seconds=30, asks_after=0.1)
    request.refuses_questions, request.thinks_for = True, 2
    world.clock.advance(1)
    world.users["alice"].refresh_token()
    world.cause(Fault.HANGS, 0.01)
    request.resume()
    world.clock.advance(20)
    assert (told(request), statuses(world)) == (["input_unavailable"], ["cancelled"])


def test_another_users_call_within_replay_seconds_does_not_hide_an_undelivered_one(start_world):
    world = start_world(replay_seconds=3)
    first = call(world.client("fred", OLD), seconds=1)
    world.clock.advance(0.5)
    first.cut(away=inf)
    world.clock.advance(6)
    call(world.client("fay", OLD), seconds=5)
    world.clock.advance(1)
    second = repeat(first)
    world.clock.advance(10)
    assert (told(second), len(first.intent.executions)) == (["result"], 1)
    check(world)
