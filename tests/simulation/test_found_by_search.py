"""Faults that the search found in keys, locks and large results, each as the shortest history that shows it."""

import pytest

from tests.simulation.kinds import MODERN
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
