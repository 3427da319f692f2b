"""Clients that leave without wanting a cancel: at their own deadline, or because the proxy ended their stream."""

import tomllib
from math import inf
from pathlib import Path

import pytest

from tests.simulation import kinds
from tests.simulation.clients import Intent, Request
from tests.simulation.promises import check
from tests.simulation.troubles import Fault
from tests.simulation.upstream import Plan

LEAVING_CLIENTS = pytest.mark.parametrize("kind", [kinds.PYTHON_2_MODERN, kinds.CODEX], ids=["hangs up", "cancels"])


def statuses(world):
    return [run.status for run in world.upstream.executions.values()]


@LEAVING_CLIENTS
def test_leaving_at_a_default_deadline_is_a_timeout_whatever_the_reason_says(start_world, kind):
    world = start_world()
    client, intent = world.client("alice", kind), Intent(Plan(seconds=kind.deadline + 60))
    Request(client, "flash", "board", 0, intent)
    world.clock.advance(kind.deadline + 70)
    retry = Request(client, "flash", "board", 0, intent)
    world.clock.advance(2)

    assert (retry.outcome, statuses(world)) == ("result", ["completed"])
    check(world)


@LEAVING_CLIENTS
def test_leaving_at_another_time_cancels(start_world, kind):
    world = start_world()
    request = Request(world.client("alice", kind), "flash", "board", 0)
    world.clock.advance(kind.deadline / 2)
    request.cancel()
    world.clock.advance(40)

    assert statuses(world) == ["cancelled"]
    check(world)


@pytest.mark.parametrize("seconds", [299, 299.9, 300, 300.05, 301])
def test_a_task_that_ends_at_the_silent_deadline_of_adk_for_java_runs_once(start_world, seconds):
    world = start_world()
    adk = kinds.JAVA._replace(deadline=300)
    intent = Intent(Plan(seconds=seconds))
    first = Request(world.client("alice", adk), "flash", "board", 0, intent)
    world.clock.advance(300)
    if first.outcome != "result":
        # It retries by itself after 100 ms, once it has opened a new session.
        world.clock.advance(1.1)
        Request(world.client("alice", adk), "flash", "board", 0, intent)
    world.clock.advance(60)

    assert (intent.requests[-1].outcome, statuses(world)) == ("result", ["completed"])


def test_a_reissue_joins_the_slow_call_whose_stream_the_proxy_ended(start_world):
    world = start_world(max_stream_seconds=10)
    client, intent = world.client("alice", kinds.MODERN._replace(resumes=False)), Intent(Plan(seconds=45))
    while not intent.requests or intent.requests[-1].outcome is None:
        request = Request(client, "slow", "board", 0, intent)
        world.clock.advance(15, until=request.ending.done)
        assert request.ended_at < inf and len(intent.requests) < 10

    assert (request.outcome, statuses(world)) == ("result", ["completed"])
    check(world)


def test_the_example_file_lets_a_silent_clients_retry_join(start_world):
    settings = tomllib.loads((Path(__file__).parents[2] / "config.example.toml").read_text("utf-8"))
    del settings["upstream_url"]
    world = start_world(**settings)
    client, intent = world.client("alice", kinds.OPENAI_AGENTS), Intent(Plan(seconds=12))
    for _ in range(3):
        request = Request(client, "flash", "board", 0, intent)
        world.clock.advance(5.5)

    assert (request.outcome, statuses(world)) == ("result", ["completed"])
    check(world)


def test_a_cancel_is_timed_by_its_arrival_however_slow_the_store(start_world):
    world = start_world(replicas=2, lease=4)
    request = Request(world.client("alice", kinds.PYTHON_2), "flash", "board", 0, Intent(Plan(seconds=60)))
    world.clock.advance(5, until=lambda: request.streams)
    world.clock.advance(3)
    world.cause(Fault.CUT_OFF, 6)
    request.cancel()
    world.clock.advance(15)
    assert statuses(world) == ["cancelled"]


def test_a_round_that_the_upstream_asked_for_counts_against_the_clients_limit(start_world):
    world = start_world(max_stream_seconds=3)
    request = Request(world.client("alice", kinds.AI_SDK_2), "flash_if_confirmed", "board", 0, Intent(Plan(seconds=90)))
    world.clock.advance(60)
    assert request.outcome == "still_running"
