"""Histories that once broke a promise, and timers too long for a real clock. Each ends by checking them all."""

from itertools import pairwise
from math import inf
from types import SimpleNamespace

import pytest

from mcp_task_proxy import Settings
from mcp_task_proxy.core import events
from mcp_task_proxy.runtime.records import apply_in_store
from tests.simulation import kinds
from tests.simulation.clients import Intent, Request
from tests.simulation.edges import outcomes
from tests.simulation.kinds import MODERN, RESUMING
from tests.simulation.promises import check
from tests.simulation.store import Connection
from tests.simulation.troubles import Fault
from tests.simulation.upstream import Plan

REDIS = {"replicas": 3, "lease": 4}


def call(client, *, replica=0, tool="flash", board="board", **plan):
    return Request(client, tool, board, replica, Intent(Plan(**plan)))


def repeat(request, *, replica=0, client=None):
    return Request(client or request.client, request.tool, request.board, replica, request.intent)


def told(request):
    return [answer.kind for answer in request.answers]


def words(request):
    return request.answers[0].message["result"]["content"][0]["text"]


def statuses(world):
    return [run.status for run in world.upstream.executions.values()]


# Replicas


@pytest.mark.parametrize("fault", [Fault.PAUSED, Fault.CUT_OFF])
def test_clients_with_tokens_outlast_their_replicas_silence(start_world, fault):
    world = start_world(**REDIS)
    client = world.client("alice", RESUMING)
    requests = [call(client, board=f"board-{seconds}", seconds=seconds) for seconds in (3, 7, 12)]
    world.clock.advance(1)
    world.cause(fault, 6)
    world.clock.advance(15)
    assert [told(each) for each in requests] == [["result"]] * 3
    check(world)


def test_a_crowd_of_calls_on_a_distant_store_costs_no_replica_its_lease(start_world):
    world = start_world(**REDIS, store_latency=0.1)
    client = world.client("alice", RESUMING)
    bystander = call(client, tool="slow", seconds=12)
    world.clock.advance(3)
    crowd = [call(client, tool="quick", board=f"board-{number}", seconds=0) for number in range(300)]
    world.clock.advance(12)
    assert all(told(each) == ["result"] for each in [bystander, *crowd])
    assert not any(lease.settled_at for lease in world.database.leases.values())
    check(world)


@pytest.mark.parametrize("after", [0, 1, 3.9])
def test_a_repeat_joins_while_a_killed_replica_still_looks_alive(start_world, after):
    world = start_world(**REDIS)
    first = call(world.client("alice", kinds.OLD), seconds=12)
    world.clock.advance(4)
    world.cause(Fault.KILLED, 5)
    world.clock.advance(after)
    second = repeat(first, replica=1)
    world.clock.advance(15)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_parked_call_is_joined_at_another_replica_though_polls_are_slow(start_world):
    world = start_world(**REDIS)
    first = call(world.client("alice", RESUMING), seconds=20)
    world.clock.advance(1)
    first.cut(away=inf)
    first.client.user.refresh_token()
    world.clock.advance(10)
    world.cause(Fault.SLOW_POLLS, 20)
    second = repeat(first, replica=1)
    world.clock.advance(25)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


@pytest.mark.parametrize("survivor", [1, 2])
@pytest.mark.parametrize("after", [0.1, 8])
def test_a_cancel_is_sent_from_either_survivor(start_world, survivor, after):
    world = start_world(**REDIS)
    request = call(world.client("alice", kinds.OLD))
    world.clock.advance(1)
    world.cause(Fault.KILLED, 20)
    world.clock.advance(after)
    request.replica = survivor
    request.cancel()
    world.clock.advance(10)
    assert statuses(world) == ["cancelled"]
    check(world)


def test_a_cancel_that_was_turned_away_is_sent_after_a_kill(start_world):
    world = start_world()
    request = call(world.client("nobody", RESUMING))
    world.clock.advance(1)
    world.cause(Fault.REFUSES, 2)
    request.cancel()
    world.clock.advance(1)
    world.cause(Fault.KILLED, 1)
    world.clock.advance(10)
    assert statuses(world) == ["cancelled"]
    check(world)


def test_a_client_that_resumes_where_the_store_is_down_has_not_abandoned_its_call(start_world):
    world = start_world(replicas=2)
    request = call(world.client("alice", MODERN), seconds=50)
    world.clock.advance(2)
    world.cause(Fault.STORE_DOWN, 40)
    request.replica = 1
    request.cut(away=1)
    world.clock.advance(60)
    assert told(request) == ["result"]
    check(world)


def test_a_task_is_found_to_have_vanished_though_polling_moves_between_replicas(start_world):
    world = start_world(**REDIS, poll_interval_ms=5000, early_polls=False)
    request = call(world.client("alice", RESUMING), seconds=1, status="forgotten")
    for replica in range(1, 6):
        world.clock.advance(3)
        if request.is_waiting:
            request.replica = replica
            request.resume()
    assert told(request) == ["vanished"]
    check(world)


def test_a_client_hears_that_its_token_is_refused_though_another_replica_tried_last(start_world):
    world = start_world(**REDIS, hold="json")
    first = call(world.client("alice", MODERN))
    world.clock.advance(1)
    first.cut(away=inf)
    second = repeat(first, replica=1)
    world.clock.advance(2)
    first.client.user.refresh_token()
    world.clock.advance(40)
    assert told(second) == ["out_of_contact"]
    check(world, outcomes.the_call_was_parked_and_its_caller_has_no_name_but_its_token)


@pytest.mark.parametrize(("outage", "outcome"), [(15, "result"), (40, "out_of_contact")])
def test_a_client_is_not_left_waiting_when_another_replica_loses_contact(start_world, outage, outcome):
    world = start_world(**REDIS, upstream_outage_seconds=10)
    first = call(world.client("alice", RESUMING), seconds=70)
    world.clock.advance(35)
    joiner = call(world.client("alice", RESUMING), replica=1)
    world.clock.advance(3)
    world.cause(Fault.REFUSES, outage)
    world.clock.advance(45)
    assert (told(first), told(joiner)) == ([outcome], ["out_of_contact"])
    check(world)


def test_a_client_does_not_wait_for_ever_for_a_result_that_cannot_be_fetched(start_world):
    world = start_world(**REDIS, upstream_outage_seconds=20)
    first = call(world.client("alice", kinds.OLD), tool="slow", seconds=5, padding=2_000_000)
    world.clock.advance(3)
    first.cut(away=inf)
    world.clock.advance(5)
    world.cause(Fault.STORE_EMPTIED)
    world.clock.advance(10)
    second = repeat(first, replica=1)
    world.clock.advance(25)
    assert (told(second), statuses(world)) == (["out_of_contact"], ["completed"])


def test_a_hop_is_not_told_that_its_call_was_not_started(start_world):
    world = start_world(**REDIS, hold="redirect", max_stream_seconds=6)
    request = call(world.client("alice", kinds.OLD), seconds=8)
    world.clock.advance(1)
    world.cause(Fault.STORE_DOWN, 10)
    world.cause(Fault.KILLED, 0.1, replica=1)  # its successor knows no session
    request.replica = 1
    world.clock.advance(6)
    assert told(request) == ["out_of_contact"]
    check(world, outcomes.a_round_or_a_redirect_could_not_be_matched_to_its_call)


def test_a_new_call_runs_though_its_replica_has_yet_to_hear_that_a_repeat_took_the_result(start_world):
    world = start_world(**REDIS, client_deadline_seconds=5, poll_interval_ms=60_000, early_polls=False)
    first = call(world.client("alice", RESUMING), seconds=1)
    world.clock.advance(5)
    world.cause(Fault.STORE_FULL, 1)
    second = repeat(first, replica=1)
    world.clock.advance(5, until=lambda: second.answers)
    third = call(first.client, replica=2, seconds=1)
    world.clock.advance(5)
    assert (told(first), told(second), len(third.executions)) == (["still_running"], ["result"], 1)


def test_a_result_comes_when_the_store_is_back_though_the_upstream_hangs(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), seconds=1)
    world.clock.advance(0.5)
    request.cut(away=4)
    world.clock.advance(3)
    world.cause(Fault.STORE_DOWN, 2)
    world.cause(Fault.HANGS, 20)
    world.clock.advance(9)
    assert told(request) == ["result"]
    check(world)


# Hang-ups


def test_a_quick_call_whose_stream_must_end_after_a_pause_is_held(start_world):
    world = start_world(max_stream_seconds=6, write_timeout=6)
    first = call(world.client("alice", kinds.TYPESCRIPT), tool="slow", seconds=1)
    world.clock.advance(5, until=lambda: statuses(world) == ["completed"])
    world.cause(Fault.PAUSED, 8)
    world.clock.advance(9)
    second = repeat(first)
    world.clock.advance(8)
    assert (told(second), statuses(world)) == (["result"], ["completed"])


def test_two_tries_that_wait_for_a_dead_replicas_call_both_join_it(start_world):
    world = start_world(**REDIS)
    first = call(world.client("alice", kinds.OLD), seconds=12)
    world.clock.advance(2)
    world.cause(Fault.KILLED, 20)
    repeat(first, replica=1)
    world.clock.advance(0.3)
    third = repeat(first, replica=1)
    world.clock.advance(15)
    assert (told(third), statuses(world)) == (["result"], ["completed"])


def test_a_cancel_is_sent_again_while_the_upstream_cannot_find_the_task(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), seconds=60)
    world.clock.advance(3)
    world.cause(Fault.LAGS, 2)
    request.cancel()
    world.clock.advance(15)
    assert statuses(world) == ["cancelled"]


def test_a_repeat_whose_client_has_left_does_not_undo_a_delivery(start_world):
    world = start_world(**REDIS)
    first = call(world.client("alice", RESUMING), seconds=3)
    world.clock.advance(1)
    first.cut(away=inf)
    world.clock.advance(0.5)
    world.cause(Fault.CUT_OFF, 12)
    world.clock.advance(5)
    second = repeat(first, replica=1)
    world.clock.advance(3)
    left = repeat(first)
    world.clock.advance(0.001)
    left.cut(away=inf)
    world.clock.advance(12)
    deliberate = call(first.client, replica=1, seconds=1)
    world.clock.advance(5)
    assert (told(second), told(deliberate), statuses(world)) == (["result"], ["result"], ["completed"] * 2)


@pytest.mark.parametrize("pause", [2, 3, 8])
def test_a_resume_whose_client_has_moved_on_does_not_undo_a_delivery(start_world, pause):
    world = start_world(**REDIS)
    first = call(world.client("alice", RESUMING), replica=1, seconds=4)
    world.clock.advance(3)
    world.cause(Fault.PAUSED, pause)
    for replica in (0, 1):
        first.replica = replica
        first.cut(away=0.1)
        world.clock.advance(0.5)
    world.clock.advance(12)
    deliberate = call(first.client, replica=1, seconds=1)
    world.clock.advance(8)
    assert (told(first), told(deliberate), statuses(world)) == (["result"], ["result"], ["completed"] * 2)
    check(world)


@pytest.mark.parametrize("kind", [kinds.OLD, kinds.ADK_2_7], ids=["cannot resume", "has no event id yet"])
def test_an_answer_after_a_pause_does_not_go_into_a_gateway_that_has_timed_out(start_world, kind):
    world = start_world(write_timeout=6)
    first = call(world.client("alice", kind), tool="slow", seconds=1)
    world.clock.advance(2, until=lambda: statuses(world) == ["completed"])
    world.cause(Fault.PAUSED, 8)
    world.clock.advance(9)
    second = repeat(first)
    world.clock.advance(2)
    assert (told(first), told(second), statuses(world)) == ([], ["result"], ["completed"])
    check(world)


def test_a_repeat_that_overtakes_the_hang_up_before_it_joins(start_world):
    world = start_world()
    first = call(world.client("alice", MODERN), seconds=5)
    world.clock.advance(1)
    first.cut(away=inf)
    second = repeat(first)
    world.clock.advance(8)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_hang_up_counts_at_once_though_the_response_waits_for_the_store(start_world):
    world = start_world(store_latency=0.2)
    first = call(world.client("alice", MODERN), seconds=5)
    world.clock.advance(0.05)
    first.cut(away=inf)
    world.clock.advance(0.05)
    second = repeat(first)
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


# Callers


def test_a_caller_told_apart_only_by_a_gateways_header_runs_its_own_call(start_world):
    world = start_world()
    first = call(world.client("fay", RESUMING), seconds=10)
    world.clock.advance(1)
    first.cut(away=6)
    world.clock.advance(1)
    second = call(world.client("fred", RESUMING), seconds=10)
    world.clock.advance(15)
    assert (told(first), told(second), statuses(world)) == (["result"], ["result"], ["completed"] * 2)
    check(world)


def test_a_task_that_the_upstream_has_forgotten_is_joined_though_a_header_varies(start_world):
    world = start_world(stamps_requests=True)
    first = call(world.client("alice", MODERN), seconds=2, forgets_after=3)
    world.clock.advance(1)
    first.cut(away=inf)
    world.clock.advance(10)
    second = repeat(first)
    world.clock.advance(5)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_token_refreshed_before_the_task_exists_still_gets_the_result(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), tool="flash_after_a_while", seconds=6)
    world.clock.advance(2.2)
    request.client.user.refresh_token()
    request.cut(away=0.2)
    world.clock.advance(15)
    assert told(request) == ["result"]
    check(world)


# Cancels and questions


def test_an_error_in_reply_to_a_withdrawn_question_is_ignored(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), seconds=15, asks_after=0.1, withdraws_after=3)
    request.thinks_for, request.refuses_questions = 8, True
    world.clock.advance(20)
    assert (len(request.replies), told(request)) == (1, ["result"])
    check(world)


def test_a_replica_that_is_cut_off_does_not_take_a_withdrawn_question_for_open(start_world):
    world = start_world(**REDIS)
    request = call(world.client("alice", RESUMING), seconds=15, asks_after=0.1, withdraws_after=3)
    request.replica, request.thinks_for, request.refuses_questions = 1, 8, True
    world.clock.advance(2)
    world.cause(Fault.CUT_OFF, 10, 1)
    world.clock.advance(20)
    assert (len(request.replies), told(request)) == (1, ["result"])


def test_a_poll_that_is_older_than_a_question_does_not_withdraw_it(start_world):
    world = start_world(**REDIS, early_polls=False)
    request = call(world.client("alice", RESUMING), seconds=3, asks_after=2.5)
    world.clock.advance(1.9)
    world.cause(Fault.SLOW_POLLS, 0.5)
    world.clock.advance(0.7)
    request.replica = 1
    request.resume()
    request.replica = 0
    world.clock.advance(12)
    assert (len(request.replies), told(request)) == (1, ["result"])
    check(world)


def test_a_reply_waits_at_a_replica_that_has_not_heard_of_its_question(start_world):
    world = start_world(**REDIS)
    request = call(world.client("alice", RESUMING), seconds=3, asks_after=0.5)
    request.replica, request.thinks_for = 1, 0.01
    world.clock.advance(0.3)
    world.cause(Fault.STORE_FULL, 3)
    world.clock.advance(15)
    assert (len(request.replies), told(request)) == (1, ["result"])
    check(world)


def test_a_question_is_asked_again_if_its_answer_was_dropped_while_the_sender_seemed_dead(start_world):
    world = start_world(**REDIS)
    request = call(world.client("alice", RESUMING), tool="flash_if_confirmed", seconds=1)
    request.replica = 1
    world.clock.advance(0.3)
    world.cause(Fault.PAUSED, 6)
    world.clock.advance(20)
    assert (told(request), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_joiners_cancel_leaves_the_task_to_the_first_client(start_world):
    world = start_world()
    first = call(world.client("alice", RESUMING), seconds=45)
    world.clock.advance(35)
    joiner = call(world.client("alice", RESUMING))
    world.clock.advance(2)
    joiner.cancel()
    world.clock.advance(15)
    assert (told(first), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_cancelled_task_that_the_upstream_only_denies_keeps_its_lock(start_world):
    world = start_world(lock=["board"])
    first = call(world.client("alice", RESUMING), seconds=60)
    world.clock.advance(1)
    world.cause(Fault.LAGS, 15)
    first.cancel()
    world.clock.advance(16)
    second = call(world.client("fay", RESUMING), seconds=1)
    world.clock.advance(5)
    assert (told(second), statuses(world)) == (["not_started"], ["working"])


def test_a_joiners_cancel_spares_a_first_client_whose_replica_is_silent(start_world):
    world = start_world(**REDIS, rejoin_after_seconds=1)
    first = call(world.client("alice", RESUMING), seconds=15)
    world.clock.advance(2)
    joiner = call(world.client("alice", RESUMING), replica=1)
    world.clock.advance(2)
    world.cause(Fault.PAUSED, 3)
    world.clock.advance(2.5)
    joiner.cancel()
    world.clock.advance(15)
    assert (told(first), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_timeout_that_reaches_another_replica_before_the_call_does_is_heeded_soon_after(start_world):
    world = start_world(**REDIS, record_first="never")
    first = call(world.client("alice", RESUMING), tool="slow", seconds=8)
    world.clock.advance(1.4)
    first.replica = 1
    first.cancel(timed_out=True, hangs_up=False)
    world.clock.advance(1.4)
    second = repeat(first)
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_cancel_that_overtakes_its_request_is_passed_on(start_world):
    world = start_world()
    first = call(world.client("alice", RESUMING))
    world.clock.advance(2)
    first.cut(away=inf)
    first.client.user.refresh_token()  # so the repeat waits for the upstream to vouch for it
    world.clock.advance(1)
    second = repeat(first)
    world.clock.advance(0.002)
    second.cancel()
    world.clock.advance(10)
    assert statuses(world) == ["cancelled"]
    check(world)


def test_a_request_for_input_that_names_none_is_not_sent_again(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), tool="stammer")
    world.clock.advance(30)
    [answer] = request.answers
    assert request.times_sent == 1
    assert answer.message["result"]["isError"]
    assert "input" in answer.message["result"]["content"][0]["text"]


def test_a_client_that_cannot_be_asked_has_its_task_cancelled(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING._replace(takes_questions=False)), asks_after=0.1)
    world.clock.advance(5)
    assert (told(request), statuses(world)) == (["input_unavailable"], ["cancelled"])


def test_a_cancel_after_contact_was_lost_is_sent_when_the_upstream_is_back(start_world):
    world = start_world(upstream_outage_seconds=10)
    call(world.client("nobody", RESUMING))
    world.clock.advance(1)
    world.cause(Fault.REFUSES, 15)
    world.clock.advance(20)
    as_operator(world, events.CancelOrdered())
    world.clock.advance(5)
    assert statuses(world) == ["cancelled"]


# Operators and limits


def as_operator(world, event):
    """As `calls` does: through the store, from a process that serves nothing."""
    [key] = (each for each in world.database.entries if each.startswith("call:"))
    store = Connection(world.database, SimpleNamespace(name="operator", gone=False))
    world.spawn(apply_in_store(store, key.removeprefix("call:"), event, Settings()))


def test_an_operators_cancel_outlasts_the_death_of_the_poller(start_world):
    world = start_world(**REDIS)
    request = call(world.client("alice", RESUMING))
    world.clock.advance(1)
    world.cause(Fault.KILLED, 20)
    as_operator(world, events.CancelOrdered())
    world.clock.advance(12)
    assert (told(request), statuses(world)) == (["cancelled"], ["cancelled"])
    assert "An operator cancelled" in words(request)


def test_a_board_whose_outcome_is_unknown_stays_locked_on_every_replica_until_it_is_released(start_world):
    world = start_world(**REDIS, lock=["board"])
    first = call(world.client("alice", RESUMING), tool="slow", seconds=5)
    rival = world.client("bob", RESUMING)
    world.clock.advance(3)
    world.cause(Fault.KILLED, 1)
    world.clock.advance(12)
    refused = [call(rival, replica=replica) for replica in range(3)]
    world.clock.advance(1)
    as_operator(world, events.Released())
    world.clock.advance(1)
    admitted = call(rival, seconds=1)
    world.clock.advance(3)
    assert [told(each) for each in (first, *refused, admitted)] == [["unknown"], *[["not_started"]] * 3, ["result"]]


def test_a_callers_quota_counts_its_calls_on_every_replica(start_world):
    world = start_world(**REDIS, callers={"team": {"tokens": ["secret-alice-0"], "allow": ["*"], "max_held_calls": 1}})
    client = world.client("alice", RESUMING)
    call(client, tool="slow", board="one")
    world.clock.advance(3)
    second = call(client, replica=1, board="two")
    world.clock.advance(1)
    assert (told(second), statuses(world)) == (["not_started"], ["working"])


def test_a_client_that_renews_its_token_only_when_it_is_refused_gets_its_result(start_world):
    world = start_world(**REDIS)
    request = call(world.client("alice", kinds.TYPESCRIPT), seconds=5)
    world.clock.advance(1)
    request.client.user.expire_token()
    world.clock.advance(20, until=lambda: request.streams[-1].status == 401)
    assert not request.answers
    request.client.user.refresh_token()
    world.clock.advance(5)
    assert (401 in [each.status for each in request.streams], told(request)) == (True, ["result"])


# Legacy upstreams


@pytest.mark.parametrize(
    ("legacy", "outcome"), [("with tasks", "result"), ("with resumable streams", "result"), ("plain", "unknown")]
)
def test_a_legacy_upstreams_call_outlasts_a_kill_if_the_upstream_can_be_asked_again(start_world, legacy, outcome):
    world = start_world(**REDIS, legacy=legacy)
    request = call(world.client("alice", RESUMING), seconds=10)
    world.clock.advance(3)
    world.cause(Fault.KILLED, 20)
    world.clock.advance(20)
    assert (told(request), statuses(world)) == ([outcome], ["completed"])


# Timers


@pytest.mark.parametrize("stop", [Fault.KILLED, Fault.TERMINATED])
def test_a_modern_client_that_left_before_a_restart_has_its_task_cancelled(start_world, stop):
    world = start_world()
    request = call(world.client("nobody", MODERN))
    world.clock.advance(1)
    request.cancel()
    world.clock.advance(5)
    world.cause(stop, 1)
    world.clock.advance(24)
    assert statuses(world) == ["working"]
    world.clock.advance(20)
    assert statuses(world) == ["cancelled"]
    check(world)


def test_a_wall_clock_that_steps_back_delays_neither_polls_nor_keepalives(start_world):
    world = start_world(keepalive_seconds=3)
    request = call(world.client("alice", RESUMING), seconds=40)
    world.clock.advance(5)
    world.cause(Fault.CLOCK_STEP, -30)
    world.clock.advance(40)
    [run], [stream] = request.executions, request.streams
    assert max(later - earlier for earlier, later in pairwise(run.polls)) < 2.3
    assert max(later - earlier for (earlier, _), (later, _) in pairwise(stream.writes)) < 3.1
    assert told(request) == ["result"]
    check(world)


SILENT_CLIENTS = pytest.mark.parametrize(
    "kind", [kinds.OPENAI_AGENTS, kinds.CREWAI, kinds.ADK_2_7], ids=["5", "30", "300"]
)


@SILENT_CLIENTS
def test_a_result_just_past_a_silent_deadline_waits_for_the_retry(start_world, kind):
    world = start_world(poll_interval_ms=100 * kind.deadline // 5)
    first = call(world.client("alice", kind), seconds=1.01 * kind.deadline)
    world.clock.advance(1.12 * kind.deadline)
    assert (statuses(world), first.written_answers) == (["completed"], [])
    second = repeat(first)
    world.clock.advance(1)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


def test_a_retry_that_comes_as_the_hold_ends_joins_at_another_replica(start_world):
    world = start_world(**REDIS, poll_interval_ms=100)
    first = call(world.client("alice", kinds.OPENAI_AGENTS), seconds=5.1)
    world.clock.advance(5.7)
    second = repeat(first, replica=1)
    world.clock.advance(2)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


@SILENT_CLIENTS
def test_a_client_with_a_longer_deadline_gets_that_result_a_little_late(start_world, kind):
    world = start_world(poll_interval_ms=100 * kind.deadline // 5)
    request = call(world.client("alice", kind._replace(deadline=inf)), seconds=1.01 * kind.deadline)
    world.clock.advance(1.15 * kind.deadline + 0.2)
    assert told(request) == ["result"]
    assert request.ended_at - request.sent_at == pytest.approx(1.15 * kind.deadline, abs=0.2)
    check(world)


def test_a_task_whose_status_does_not_change_for_a_week_is_kept(start_world, monkeypatch):
    monkeypatch.setattr("mcp_task_proxy.runtime.replicas.TICK_SECONDS", 600)  # or else millions of heartbeats
    world = start_world(poll_interval_ms=3_600_000)
    first = call(world.client("nobody", RESUMING))
    world.clock.advance(1)
    first.cut(away=inf)
    world.clock.advance(8 * 24 * 3600)
    world.cause(Fault.KILLED, 1)
    world.upstream.end(*first.executions, "completed")
    world.clock.advance(2)
    second = repeat(first, client=world.client("nobody", RESUMING))
    world.clock.advance(5)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)


@pytest.mark.parametrize(("after", "runs"), [(55, 1), (65, 2)])
def test_an_undelivered_result_is_kept_for_the_retention(start_world, after, runs):
    world = start_world(**REDIS, retention_seconds=60)
    first = call(world.client("alice", RESUMING), seconds=1)
    world.clock.advance(0.5)
    first.cut(away=inf)
    world.clock.advance(after)
    second = repeat(first, replica=1)
    world.clock.advance(5)
    assert (told(second), statuses(world)) == (["result"], ["completed"] * runs)


def test_a_repeat_starts_the_polls_again_after_contact_was_lost(start_world):
    world = start_world(upstream_outage_seconds=20)
    first = call(world.client("alice", RESUMING), seconds=5)
    world.clock.advance(1)
    world.cause(Fault.REFUSES, 30)
    world.clock.advance(35)
    second = repeat(first)
    world.clock.advance(1)
    assert (told(first), told(second), statuses(world)) == (["out_of_contact"], ["result"], ["completed"])
    check(world)
