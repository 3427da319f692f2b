"""The search as `make simulate` runs it catches faults that a wide excuse would hide. Nothing is tailored to them."""

from collections import Counter
from itertools import count, islice

import pytest

from mcp_task_proxy.core import answers
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.upstream.modern import ModernDriver
from tests.simulation import promises
from tests.simulation.edges import cancels, doubled, outcomes
from tests.simulation.edges.ceilings import CEILINGS
from tests.simulation.search import Conditions, Report, explore
from tests.simulation.troubles import Fault

MOST_WORLDS = 16


def a_finished_call_keeps_its_lock(monkeypatch):
    monkeypatch.setattr(Call, "holds_lock", property(lambda call: bool(call.lock) and not call.released))
    return "kept lock", lambda world, faults: "lock" in world


def a_503_counts_as_a_sent_cancel(monkeypatch):
    cancel = ModernDriver.cancel

    async def cancel_and_take_503_for_an_answer(self, link):
        try:
            return await cancel(self, link)
        except UpstreamFailure as failure:
            if failure.answer and failure.answer.status == 503:
                return True
            raise

    monkeypatch.setattr(ModernDriver, "cancel", cancel_and_take_503_for_an_answer)
    return "not cancelled", lambda world, faults: Fault.UNAVAILABLE in faults and not world["legacy"]


def a_hand_off_promises_a_join_while_the_store_is_down(monkeypatch):
    closing = answers.closing
    monkeypatch.setattr(answers, "closing", lambda *args, **options: closing(*args, **options | {"findable": True}))

    def can_show(world, faults):
        return Fault.STORE_DOWN in faults and world["replicas"] > 1 and "max_stream_seconds" in world

    return "doubled after a promised join", can_show


@pytest.mark.parametrize(
    "plant",
    [a_finished_call_keeps_its_lock, a_503_counts_as_a_sent_cancel, a_hand_off_promises_a_join_while_the_store_is_down],
)
def test_the_ordinary_search_catches_a_planted_fault(monkeypatch, plant):
    """To save time, this skips the worlds that never run the faulty code."""
    promise, can_show = plant(monkeypatch)
    seeds = islice((seed for seed in count() if can_show(*Conditions.draw(seed)[:2])), MOST_WORLDS)
    caught_by = next((seed for seed in seeds if promise in explore(seed).broken), None)
    assert caught_by is not None
    monkeypatch.undo()
    assert promise not in explore(caught_by).broken


def test_an_edge_may_excuse_only_so_many():
    def excesses(edge, times):
        return Report(Counter(operations=10_000), Counter({("doubled", edge): times})).excesses

    assert not excesses("the_answer_was_lost_on_the_wire", 100)
    assert excesses("the_answer_was_lost_on_the_wire", 1000)
    assert excesses("an_edge_with_no_ceiling_of_its_own", 100)


def test_each_ceiling_belongs_to_an_edge():
    assert set(CEILINGS) <= {name for module in (doubled, outcomes, cancels, promises) for name in vars(module)}
