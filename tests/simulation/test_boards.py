"""What the search found about queues and locks, each as the shortest history that shows it."""

from tests.simulation.edges import locks, outcomes
from tests.simulation.kinds import MODERN, OLD, RESUMING
from tests.simulation.promises import check
from tests.simulation.test_scenarios import REDIS, call, repeat, statuses, told, words
from tests.simulation.troubles import Fault


def park_a_delivered_call(world):
    """The store never hears that the task ended, and the next process has no token with which to find out."""
    first = call(world.client("alice", MODERN), seconds=1)
    world.clock.advance(1)
    world.cause(Fault.STORE_FULL, 4)
    world.clock.advance(3, until=lambda: first.answers)
    world.cause(Fault.KILLED, 4)
    world.clock.advance(8)
    assert told(first) == ["result"]


def test_an_operation_that_no_process_can_poll_is_not_said_to_be_running(start_world):
    world = start_world(lock=["board"])
    park_a_delivered_call(world)
    colleague = world.client("bob", MODERN)
    refused = call(colleague, seconds=1)
    world.clock.advance(1)
    assert told(refused) == ["not_started"]
    assert "until its caller returns. An operator can release it. It is safe" in words(refused)
    world.spawn(world.operator.release_if_idle("board"))
    world.clock.advance(1)
    call(colleague, seconds=1)
    world.clock.advance(5)
    assert statuses(world) == ["completed", "completed"]
    check(world)


def test_a_queued_call_whose_token_has_expired_is_not_started_and_frees_the_board(start_world):
    world = start_world(**REDIS, lock=["board"], lock_wait_seconds=40)
    call(world.client("alice", MODERN), seconds=4)
    world.clock.advance(1)
    expired = call(world.client("joe", RESUMING), replica=1, seconds=1)
    world.clock.advance(1)
    behind = call(world.client("bob", OLD), replica=2, seconds=1)
    world.users["joe"].refresh_token()
    world.clock.advance(10)
    assert (told(expired), told(behind), expired.executions) == (["not_started"], ["result"], [])
    check(world)


def test_a_call_is_passed_while_it_waits_for_the_list_of_tools(start_world):
    world = start_world(lock=["board"], lock_wait_seconds=40, keys="header")
    early, late = world.client("alice", OLD), world.client("bob", OLD)
    world.cause(Fault.HANGS, 0.1)
    first = call(early, seconds=1)
    world.clock.advance(0.5)
    second = call(late, seconds=1)
    world.clock.advance(20)
    assert [run.request for run in world.upstream.executions.values()] == [second, first]
    check(world, locks.the_waiting_call_was_held_up_by_the_list_of_tools)


def test_a_refusal_that_comes_after_a_gateways_unknown_limit_is_not_heard(start_world):
    world = start_world(lock=["board"], lock_wait_seconds=8, write_timeout=6)
    park_a_delivered_call(world)
    queued = call(world.client("bob", OLD), seconds=1)
    queued.intent.is_pursued = True
    world.clock.advance(10)
    assert (told(queued), queued.is_waiting, statuses(world)) == ([], False, ["completed"])
    check(world, outcomes.a_gateway_kept_cutting_it_behind_a_taken_board)


def test_a_model_hears_of_a_wait_that_ran_out_between_its_hand_off_and_its_repeat(start_world):
    world = start_world(lock=["board"], lock_wait_seconds=6, client_deadline_seconds=5)
    park_a_delivered_call(world)
    queued = call(world.client("bob", MODERN), seconds=1)
    world.clock.advance(8)
    again = repeat(queued)
    world.clock.advance(1)
    assert (told(queued), told(again), statuses(world)) == (["still_running"], ["not_started"], ["completed"])
    check(world)
