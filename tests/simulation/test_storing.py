"""What must be in the store before the next step is taken."""

import pytest

from mcp_task_proxy.store.formats import LARGE_VALUE_BYTES
from tests.simulation.kinds import MODERN
from tests.simulation.test_scenarios import call, statuses, told
from tests.simulation.troubles import Fault


@pytest.mark.parametrize(("full_for", "outcome", "runs"), [(0, "result", ["completed"]), (3, "not_started", [])])
def test_a_large_record_is_stored_first_like_any_other(start_world, full_for, outcome, runs):
    world = start_world(record_first="always")
    client = world.client("alice", MODERN)
    client.info["description"] = "x" * LARGE_VALUE_BYTES
    world.clock.advance(1)
    world.cause(Fault.STORE_FULL, full_for)
    request = call(client, seconds=3)
    world.clock.advance(10)
    assert (told(request), statuses(world)) == ([outcome], runs)
