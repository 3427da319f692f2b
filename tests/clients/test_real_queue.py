"""Real ADK agents that want the same board."""

import re

import pytest

from tests.support import wait_until
from tests.support.queues import finish_in_turn, images
from tests.support.real_clients import START_SECONDS, Driver, Job

AGENTS = 5


@pytest.mark.parametrize("name", ["adk-2.17", "adk-2.7"])
def test_five_agents_each_flash_one_board_with_one_call_in_order_of_arrival(upstream, spawn_proxy, launch, name):
    proxy = spawn_proxy(upstream, lock=["board"], lock_wait_seconds=600, show_arguments=["image"])
    wanted = [f"image-{number}" for number in range(AGENTS)]
    # Each agent's model would call again if it were refused.
    agents = launch(Driver, name, [Job(proxy.url, "flash", {"board": 7, "image": each}, attempts=9) for each in wanted])

    def queued():
        return re.findall(r" queued .*(image-\d)", proxy.log)

    wait_until(lambda: len(queued()) == AGENTS - 1, "the agents to queue", timeout=START_SECONDS)
    finish_in_turn(upstream, AGENTS)

    outcomes = [agents.outcome(number) for number in range(AGENTS)]
    assert [(len(each.attempts), each.text) for each in outcomes] == [(1, each) for each in wanted]
    assert images(upstream)[1:] == queued()
