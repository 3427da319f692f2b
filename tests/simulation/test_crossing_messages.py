"""Messages that come twice, late, or to two replicas at once."""

from math import inf

import pytest

from mcp_task_proxy.core import events
from mcp_task_proxy.runtime.supervisor import _SETTLED_SECONDS
from tests.simulation import kinds
from tests.simulation.edges import outcomes
from tests.simulation.kinds import RESUMING
from tests.simulation.promises import check
from tests.simulation.test_scenarios import REDIS, as_operator, call, repeat, statuses, told, words
from tests.simulation.troubles import Fault


def test_a_cancel_that_is_sent_twice_reaches_the_upstream_once(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING))
    world.clock.advance(1)
    request.cancel()
    request.cancel()
    world.clock.advance(10)
    assert (len(request.executions[0].cancels), statuses(world)) == (1, ["cancelled"])


@pytest.mark.parametrize("store_latency", [0.001, 0.015])
def test_a_cancel_right_behind_its_request_keeps_it_from_being_sent(start_world, store_latency):
    world = start_world(**REDIS, record_first="always", store_latency=store_latency)
    request = call(world.client("alice", RESUMING))
    world.clock.advance(0.001)
    request.cancel(hangs_up=False)
    world.clock.advance(10)
    assert statuses(world) == []


def test_a_cancel_with_a_renewed_token_is_sent_as_soon_as_there_is_a_task(start_world):
    world = start_world(client_deadline_seconds=5)
    request = call(world.client("alice", RESUMING), tool="flash_after_a_while", seconds=60)
    world.clock.advance(0.2)
    request.client.user.refresh_token()
    request.cancel(hangs_up=False)
    world.clock.advance(10)
    assert statuses(world) == ["cancelled"]


def test_an_operator_who_cancels_after_the_client_is_not_named_as_the_cause(start_world):
    world = start_world()
    first = call(world.client("alice", RESUMING))
    world.clock.advance(1)
    first.cancel()
    world.clock.advance(1)
    as_operator(world, events.CancelOrdered())
    world.clock.advance(10)
    assert statuses(world) == ["cancelled"]
    assert not any(b"cancelled_by_operator" in entry.value for entry, _ in world.database.entries.values())


def test_a_users_cancel_that_crosses_the_result_leaves_the_next_call_to_run(start_world):
    world = start_world()
    first = call(world.client("alice", RESUMING), seconds=3)
    world.clock.advance(10, until=lambda: first.answers)
    first.cancel()
    world.clock.advance(1)
    deliberate = call(first.client, seconds=1)
    world.clock.advance(5)
    assert (told(deliberate), statuses(world)) == (["result"], ["completed"] * 2)


def test_a_reply_that_is_sent_twice_is_passed_on_once(start_world, monkeypatch):
    world = start_world()
    taken, take_answer = [], world.upstream.take_answer
    monkeypatch.setattr(world.upstream, "take_answer", lambda *answer: (taken.append(answer), take_answer(*answer)))
    request = call(world.client("alice", RESUMING), seconds=5, asks_after=0.1)
    world.clock.advance(5, until=lambda: request.replies)
    request.client.send(0, request.replies[0].message)
    world.clock.advance(10)
    assert (told(request), len(taken)) == (["result"], 1)


def test_a_question_is_asked_again_if_the_upstream_could_not_find_its_task_for_the_answer(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), seconds=5, asks_after=0.1)
    world.clock.advance(0.4)  # it has the question, and is thinking
    world.cause(Fault.LAGS, 1)
    world.clock.advance(15)
    assert (told(request), len(request.replies)) == (["result"], 2)


def test_a_result_is_replayed_to_a_resume_that_was_being_admitted_as_its_call_left_memory(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING), seconds=3)
    world.clock.advance(10, until=lambda: request.answers)
    world.clock.advance(_SETTLED_SECONDS - 1)
    request.client.user.refresh_token()
    world.cause(Fault.SLOW_POLLS, 1)
    slow = request.client.send(0, None, {"last-event-id": request.event_ids[0]})
    world.clock.advance(2)
    quick = request.client.send(0, None, {"last-event-id": request.event_ids[0]})
    world.clock.advance(10)
    deliberate = call(request.client, seconds=1)
    world.clock.advance(5)
    assert [len(each.answers) for each in (slow, quick)] == [1, 1]
    assert (told(deliberate), statuses(world)) == (["result"], ["completed"] * 2)


def test_a_client_that_resumes_twice_with_a_new_token_that_is_refused_is_challenged_each_time(start_world):
    world = start_world()
    request = call(world.client("alice", RESUMING))
    world.clock.advance(3)
    request.cut(away=inf)
    request.client.user.refresh_token()
    request.client.user.expire_token()
    streams = [request.client.send(0, None, {"last-event-id": request.event_ids[-1]}) for _ in range(2)]
    world.clock.advance(5)
    assert [each.status for each in streams] == [401, 401]


def test_a_repeat_is_refused_while_a_silent_replica_may_have_sent_the_result(start_world):
    world = start_world(**REDIS)
    first = call(world.client("nobody", kinds.OLD), seconds=3)
    first.client.send(1, {"id": "ping", "method": "ping"})  # so that this replica knows the session
    world.clock.advance(10, until=lambda: any(line.startswith("ended") for _, _, line in world.log))
    world.clock.advance(0.05)  # the outcome is stored, and the line is being checked
    world.cause(Fault.STORE_FULL, 30)
    world.clock.advance(0.5)
    second = repeat(first, replica=1)
    world.clock.advance(10)
    assert (told(first), told(second), statuses(world)) == (["result"], ["not_started"], ["completed"])
    assert "whether its result arrived" in words(second)


def test_a_session_that_got_the_result_runs_again_though_a_joiner_elsewhere_never_did(start_world):
    world = start_world(**REDIS)
    first = call(world.client("nobody", RESUMING), seconds=8)
    other_session = world.client("nobody", RESUMING)
    world.clock.advance(1)
    world.cause(Fault.CUT_OFF, 12)
    joiner = repeat(first, replica=1, client=other_session)
    world.clock.advance(5)
    joiner.cut(away=inf)
    world.clock.advance(15)
    deliberate = call(first.client, replica=1, seconds=1)
    world.clock.advance(5)
    assert (told(first), told(deliberate), statuses(world)) == (["result"], ["result"], ["completed"] * 2)


def test_a_legacy_upstreams_question_outlasts_a_take_over_by_a_replica_that_never_heard_it(start_world):
    world = start_world(**REDIS, legacy="with resumable streams")
    request = call(world.client("alice", RESUMING), seconds=20, asks_after=4)
    request.thinks_for = 12
    world.clock.advance(3)
    world.cause(Fault.CUT_OFF, 8)
    world.clock.advance(40)
    assert (told(request), statuses(world)) == (["result"], ["completed"])


def test_a_question_that_two_pollers_numbered_differently_is_answered(start_world):
    world = start_world(**REDIS, poll_interval_ms=500)
    request = call(world.client("nobody", RESUMING), seconds=20)
    request.thinks_for = 12
    world.clock.advance(1)
    world.cause(Fault.CUT_OFF, 10)
    for question in ("seen by one poller", "seen by both"):
        request.executions[0].question = question
        world.clock.advance(2)
    world.clock.advance(40)
    assert (told(request), statuses(world)) == (["result"], ["completed"])


def test_a_reply_on_a_new_session_is_lost_at_a_replica_that_has_not_heard_of_its_question(start_world):
    world = start_world(**REDIS, legacy="with tasks", poll_interval_ms=500)
    first = call(world.client("bob", RESUMING), seconds=8, asks_after=5)
    new_session = world.client("bob", RESUMING)
    world.clock.advance(1)
    first.cut(away=inf)
    world.clock.advance(1)
    second = repeat(first, client=new_session)
    world.clock.advance(1)
    second.replica = 1
    world.cause(Fault.STORE_FULL, 8)
    world.clock.advance(20)
    assert ([each.status for each in second.replies], told(second)) == ([202], [])
    check(world, outcomes.its_reply_came_on_a_new_session_before_the_news_of_the_question)
