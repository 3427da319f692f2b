"""A result that is no longer in memory, and is slow or impossible to get back."""

import asyncio
from itertools import pairwise
from math import inf

from mcp_task_proxy.upstream.modern import ModernDriver
from tests.simulation import kinds
from tests.simulation.promises import check
from tests.simulation.test_scenarios import call, repeat, statuses, told
from tests.simulation.troubles import Fault


def finished_unseen(world, kind):
    request = call(world.client("alice", kind), seconds=4)
    world.clock.advance(2.2)
    request.cut(away=inf)
    world.clock.advance(5)
    return request


def test_a_slowly_fetched_result_does_not_go_into_a_gateway_that_has_timed_out(start_world):
    world = start_world(write_timeout=2.5)
    first = finished_unseen(world, kinds.OLD)
    world.cause(Fault.STORE_DOWN, 4)
    world.cause(Fault.SLOW_POLLS, 4)
    second = repeat(first)
    world.clock.advance(6)
    third = repeat(first)
    world.clock.advance(2)
    assert (told(second), told(third), statuses(world)) == ([], ["result"], ["completed"])
    check(world)


def test_a_slowly_fetched_result_is_delivered_if_the_line_is_good(start_world):
    world = start_world()
    first = finished_unseen(world, kinds.OLD)
    world.cause(Fault.STORE_DOWN, 6)
    world.cause(Fault.SLOW_POLLS, 6)
    second = repeat(first)
    world.clock.advance(4)
    assert told(second) == ["result"]
    check(world)


def test_a_fetch_from_an_upstream_that_only_pings_has_a_deadline(start_world, monkeypatch):
    world = start_world(upstream_outage_seconds=20)
    first = finished_unseen(world, kinds.OLD)
    world.cause(Fault.STORE_EMPTIED)
    world.clock.advance(10)
    monkeypatch.setattr(ModernDriver, "watch", lambda driver, link: asyncio.Event().wait())
    second = repeat(first)
    world.clock.advance(70)
    assert (told(second), statuses(world)) == (["out_of_contact"], ["completed"])


def test_keepalives_go_on_during_a_fetch(start_world):
    world = start_world(lease=4, keepalive_seconds=3)
    request = finished_unseen(world, kinds.RESUMING)
    world.cause(Fault.STORE_EMPTIED)
    world.clock.advance(6)
    world.cause(Fault.HANGS, 1)
    request.resume()
    world.clock.advance(40)
    written_at = [at for at, _ in request.streams[-1].writes]
    assert [each.kind for each in request.written_answers] == ["result"]
    assert written_at[-1] - written_at[0] > 10
    assert max(later - earlier for earlier, later in pairwise(written_at)) < 3.1
