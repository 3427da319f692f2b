"""The promises hold however cuts, resumes, repeats, cancels, outages and restarts fall. See tests/simulation.

To search further: SIMULATION_SEED=7 SIMULATION_EXAMPLES=2000 pytest tests/test_promises.py -k however
"""

import os
from math import inf

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from mcp_task_proxy.calls import desk, events, table
from mcp_task_proxy.calls.access import Access
from mcp_task_proxy.calls.cluster import Cluster
from mcp_task_proxy.calls.registry import Registry
from tests.simulation import promises
from tests.simulation.clients import RESUMING, Request
from tests.simulation.machine import Promises
from tests.support.protocol import MODERN

EXAMPLES = int(os.environ.get("SIMULATION_EXAMPLES", 80))
SEED = int(os.environ.get("SIMULATION_SEED", 0))


def explore(*, examples, from_seed=0, phases=(Phase.generate,)):
    run_state_machine_as_test(
        seed(from_seed)(lambda: Promises()),
        settings=settings(
            max_examples=examples,
            stateful_step_count=25,
            phases=phases,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.timeout(600 + 2 * EXAMPLES)  # shrinking a failure takes up to five minutes
def test_the_promises_hold_however_events_fall():
    explore(examples=EXAMPLES, from_seed=SEED, phases=(Phase.generate, Phase.shrink))


# Histories too narrow for a short search to come across


def test_a_cancel_that_overtakes_its_request_is_passed_on(start_world):
    world = start_world()
    client = world.client("alice", RESUMING)
    first = Request(client, "flash", "board", replica=0)
    world.clock.advance(2)
    first.cut(away=inf)
    world.refresh_token("alice")  # so the repeat waits for the upstream to vouch for it
    world.clock.advance(1)
    repeat = Request(client, "flash", "board", replica=0)
    world.clock.advance(0.002)
    repeat.cancel(timed_out=False, hangs_up=True)
    world.clock.advance(10)
    assert [run.status for run in world.upstream.executions.values()] == ["cancelled"]


def test_a_client_that_resumes_where_the_store_is_down_has_not_abandoned_its_call(start_world):
    world = start_world(replicas=2)
    request = Request(world.client("alice", MODERN), "flash", "board", replica=0)
    world.clock.advance(2)
    world.database.outages.append((world.clock.now, world.clock.now + 40))
    request.replica = 1
    request.cut(away=1)
    world.clock.advance(50)
    world.settle()
    for promise in promises.IN_THE_END:
        promise(world)
    assert [answer.kind for answer in request.answers] == ["result"]


def test_a_token_refreshed_before_the_task_exists_still_gets_the_result(start_world):
    world = start_world()
    request = Request(world.client("alice", RESUMING), "flash_after_a_while", "board", replica=0)
    world.clock.advance(2.2)
    world.refresh_token("alice")
    request.cut(away=0.2)
    world.settle()
    assert [answer.kind for answer in request.answers] == ["result"]


# Planted faults


def a_repeat_never_finds_its_twin(monkeypatch):
    async def find(*args, **options):
        return []

    monkeypatch.setattr(Cluster, "find", find)


def a_cancel_is_not_recorded_as_sent(monkeypatch):
    apply = table.apply
    monkeypatch.setattr(
        table, "apply", lambda call, event, now: not isinstance(event, events.CancelSent) and apply(call, event, now)
    )


def a_disconnect_cancels_at_once(monkeypatch):
    monkeypatch.setattr(table, "ABANDON_SECONDS", 0)


def access_is_always_granted(monkeypatch):
    async def admit(*args, **options):
        return Access.GRANTED

    monkeypatch.setattr(desk, "admit", admit)


def a_call_is_never_stored(monkeypatch):
    monkeypatch.setattr(Registry, "save", lambda self, live: None)


def an_orphan_is_never_adopted(monkeypatch):
    async def adopt(self):
        pass

    monkeypatch.setattr(Cluster, "_adopt", adopt)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (a_repeat_never_finds_its_twin, "did not join"),
        (a_cancel_is_not_recorded_as_sent, "cancelled twice"),
        (a_disconnect_cancels_at_once, "cancelled unasked|untrue"),
        (access_is_always_granted, "leak"),
        (a_call_is_never_stored, "untrue|did not join|never answered"),
        (an_orphan_is_never_adopted, "never answered"),
    ],
)
def test_the_machine_catches_a_planted_fault(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=f"^({complaint}):"):
        explore(examples=300)
