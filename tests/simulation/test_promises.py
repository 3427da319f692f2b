"""The promises hold however the troubles fall, and the search notices when they do not.

To search further: python -m tests.simulation --calls 100000 --seed 1000
"""

import pytest

from mcp_task_proxy.core import access, duties, rejoin, response
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.locks import turns
from mcp_task_proxy.runtime import client_messages, repository
from mcp_task_proxy.runtime.replicas import RollCall
from tests.simulation import agents, kinds
from tests.simulation.search import Conditions, explore
from tests.simulation.troubles import Fault

REDIS = {"replicas": 3, "lease": 4, "early_polls": False}


@pytest.mark.parametrize("seed", range(16))
def test_the_promises_hold_however_events_fall(seed):
    report = explore(seed)
    assert not report.broken, "\n\n".join(report.examples.values())
    assert not report.excesses


def returning(value):
    async def constant(*args, **options):
        return value

    return constant


def the_first_byte_does_not_wait_for_the_store(monkeypatch):
    begin = response._begin
    monkeypatch.setattr(response, "_begin", lambda *args: [each for each in begin(*args) if each != response.Do.COMMIT])
    return "lost", REDIS | {"store_latency": 0.15}, [Fault.KILLED] * 6, agents.waits, kinds.RESUMING


def a_repeat_never_joins(monkeypatch):
    monkeypatch.setattr(rejoin, "decide", lambda *args: rejoin.Run())
    return "doubled", {}, [], agents.gives_up_and_repeats, kinds.RESUMING


def a_lease_counts_as_a_sign_of_life(monkeypatch):
    async def view(self):
        return rejoin.View(self._membership.alive)

    monkeypatch.setattr(RollCall, "view", view)
    return "doubled", REDIS, [Fault.KILLED] * 2, agents.waits, kinds.OLD


def a_delivery_is_not_recorded(monkeypatch):
    monkeypatch.setattr("mcp_task_proxy.core.record.Call.delivered_to", lambda call, ticket: False)
    return "stale", {}, [], agents.calls_again_on_purpose, kinds.RESUMING


def a_merge_forgets_what_this_replica_knew(monkeypatch):
    monkeypatch.setattr(repository, "merge", lambda ours, stored, replica: stored)
    return "hung", REDIS, [Fault.STORE_UNSURE] * 2, agents.waits, kinds.RESUMING


def an_emptied_store_is_not_written_again(monkeypatch):
    reload = repository.Repository._reload

    async def reload_without_writing(self, **options):
        if not self.calls:
            await reload(self, **options)

    monkeypatch.setattr(repository.Repository, "_reload", reload_without_writing)
    return "lost", REDIS | {"replicas": 1}, [Fault.STORE_EMPTIED, Fault.KILLED], agents.waits, kinds.RESUMING


def a_lock_is_only_looked_for_in_memory(monkeypatch):
    monkeypatch.setattr(turns, "confirm", lambda *args: turns.Send([]))
    return "overlap", REDIS | {"lock": ["board"]}, [], agents.calls_twice_at_once, kinds.RESUMING


def access_is_always_granted(monkeypatch):
    monkeypatch.setattr(access, "by_record", lambda *args: access.Access.GRANTED)
    return "leak", {}, [], agents.has_an_intruder, kinds.RESUMING


def a_disconnect_cancels_at_once(monkeypatch):
    monkeypatch.setattr(duties, "ABANDON_SECONDS", 0)
    return "cancelled unasked", {}, [], agents.is_cut, kinds.MODERN


def a_cancel_is_dropped(monkeypatch):
    monkeypatch.setattr(client_messages, "cancel", returning(True))
    return "not cancelled", {}, [], agents.cancels, kinds.RESUMING


def the_line_is_not_checked(monkeypatch):
    monkeypatch.setattr(response, "_should_probe", lambda *args: False)
    return "doubled", {"write_timeout": 5}, [], agents.waits, kinds.OLD


def a_result_does_not_wait_for_a_silent_clients_retry(monkeypatch):
    monkeypatch.setattr(Client, "safe_age", lambda client, age: 0)
    return "doubled", {"poll_interval_ms": 5000, "early_polls": False}, [], agents.waits, kinds.OPENAI_AGENTS


@pytest.mark.parametrize(
    "plant",
    [
        the_first_byte_does_not_wait_for_the_store,
        a_repeat_never_joins,
        a_lease_counts_as_a_sign_of_life,
        a_delivery_is_not_recorded,
        a_merge_forgets_what_this_replica_knew,
        an_emptied_store_is_not_written_again,
        a_lock_is_only_looked_for_in_memory,
        access_is_always_granted,
        a_disconnect_cancels_at_once,
        a_cancel_is_dropped,
        the_line_is_not_checked,
        a_result_does_not_wait_for_a_silent_clients_retry,
    ],
)
def test_the_search_catches_a_planted_fault(monkeypatch, plant):
    """In small worlds of the kind where it matters. The same world breaks nothing without the fault."""
    promise, surroundings, faults, story, kind = plant(monkeypatch)

    def broken(seed):
        return explore(seed, Conditions(surroundings, faults, [kind]), agents=40, stories={story: 1}).broken

    caught_by = next((seed for seed in range(12) if promise in broken(seed)), None)
    assert caught_by is not None
    monkeypatch.undo()
    assert not broken(caught_by)
