"""What a caller is told when an upstream's message is past a limit, or its result is gone."""

from math import inf

from mcp_task_proxy import limits
from mcp_task_proxy.wire.values import MOST_OPENED
from tests.simulation import kinds
from tests.simulation.kinds import RESUMING
from tests.simulation.test_scenarios import call, repeat, statuses, told, words
from tests.simulation.troubles import Fault
from tests.simulation.upstream import Execution
from tests.support.protocol import text_result


def test_a_task_that_asks_without_end_is_cancelled(start_world):
    world = start_world(poll_interval_ms=500)
    request = call(world.client("alice", RESUMING))
    request.thinks_for = 0.01
    world.clock.advance(1)
    [run] = request.executions
    for number in range(limits.INPUT_ROUNDS + 1):
        run.question = f"question {number}"
        world.clock.advance(5, until=lambda: not run.question)
    assert (told(request), statuses(world)) == (["input_unavailable"], ["cancelled"])
    assert len(request.replies) == limits.INPUT_ROUNDS


def test_a_question_is_not_sent_as_an_event_that_the_client_would_refuse(start_world):
    world = start_world()
    request = call(world.client("alice", kinds.ADK_2_17))
    world.clock.advance(1)
    request.executions[0].question = "?" * kinds.MIB
    world.clock.advance(10)
    assert (told(request), statuses(world)) == (["input_unavailable"], ["cancelled"])


def test_a_result_with_too_many_members_to_translate_is_delivered_as_it_came(start_world, monkeypatch):
    world = start_world()
    result = text_result("flashed", _meta={f"note {number}": 0 for number in range(MOST_OPENED + 1)})
    monkeypatch.setattr(Execution, "ending", {"result": result})
    first = call(world.client("alice", RESUMING), seconds=3)
    world.clock.advance(1)
    first.cut(away=inf)
    second = repeat(first)  # a joiner's result gets a note in its `_meta`
    world.clock.advance(10)
    assert (second.answers[0].message["result"], statuses(world)) == (result, ["completed"])


def test_a_result_that_the_store_and_the_upstream_have_both_lost_is_said_to_be(start_world):
    world = start_world(lease=4)
    first = call(world.client("alice", RESUMING), seconds=2, forgets_after=5)
    world.clock.advance(1)
    first.cut(away=inf)
    world.clock.advance(10)
    world.cause(Fault.STORE_EMPTIED)
    world.clock.advance(10)
    second = repeat(first)
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["unknown"], ["completed"])
    assert "no longer available" in words(second)
