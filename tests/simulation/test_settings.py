"""Calls under settings, and from clients, that the search does not draw."""

import pytest

from mcp_task_proxy.settings import Settings
from tests.simulation import kinds
from tests.simulation.kinds import MODERN, RESUMING
from tests.simulation.promises import check
from tests.simulation.test_scenarios import REDIS, call, repeat, statuses, told, words
from tests.simulation.troubles import Fault
from tests.support.protocol import CLIENT_CAPABILITIES, PROTOCOL_VERSION, TASKS


def test_an_operators_row_gives_a_deadline_only_to_the_client_that_it_names(start_world):
    world = start_world(clients={"hasty": {"match": ["RESUM*"], "deadline_seconds": 5}})
    named, other = (call(world.client("alice", kind), board=kind.name, seconds=8) for kind in (RESUMING, kinds.OLD))
    world.clock.advance(10)
    assert (told(named), told(other)) == (["still_running"], ["result"])


def test_a_client_is_not_asked_to_resume_under_a_revision_that_does_not_allow_it(start_world):
    world = start_world(max_stream_seconds=6)
    request = call(world.client("alice", kinds.PYTHON_2._replace(revision="2025-06-18", deadline=60)), seconds=8)
    world.clock.advance(10)
    assert told(request) == ["still_running"]


@pytest.mark.parametrize(("query", "runs"), [("slot=1&rack=7", 1), ("rack=8&slot=1", 2)])
def test_a_repeat_at_another_replica_joins_only_with_the_same_query(start_world, query, runs):
    world = start_world(**REDIS)
    client = world.client("alice", MODERN)
    client.query = "rack=7&slot=1"
    first = call(client, seconds=6)
    world.clock.advance(1)
    first.cancel()
    client.query = query
    second = repeat(first, replica=1)
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["result"], ["completed"] * runs)


def test_another_holder_of_the_proxys_tokens_cannot_resume_a_call(start_world):
    world = start_world(**REDIS, auth_tokens=["secret-alice-0", "secret-bob-0"])
    world.users["alice"].name = world.users["bob"].name = "nobody"  # the upstream never sees the proxy's tokens
    request = call(world.client("alice", MODERN), seconds=6)
    world.clock.advance(3)
    intrusion = world.client("bob", MODERN).send(1, None, {"last-event-id": request.event_ids[0]})
    world.clock.advance(10)
    [(_, answer)] = intrusion.answers
    assert "no such call for this caller" in answer["result"]["content"][0]["text"]
    assert (intrusion.mentions, told(request)) == (set(), ["result"])


def test_a_lock_on_a_long_value_holds_and_the_refusal_does_not_show_it(start_world):
    world = start_world(**REDIS, lock=["board"], show_arguments=["board"])
    board = "b" * 1000
    call(world.client("alice", RESUMING), board=board)
    world.clock.advance(1)
    rival = world.client("bob", RESUMING)
    refused, admitted = call(rival, replica=1, board=board), call(rival, replica=1, board=board + "2", seconds=1)
    world.clock.advance(5)
    assert (told(refused), told(admitted)) == (["not_started"], ["result"])
    assert "in use by flash" in words(refused) and board not in words(refused)
    assert not any(board.encode() in entry.value for entry, _ in world.database.entries.values())


def test_the_lock_of_a_task_that_its_client_polls_itself_outlasts_a_kill_and_is_then_freed(start_world):
    world = start_world(lock=["board"])
    client, rival = world.client("alice", MODERN), world.client("bob", RESUMING)
    client.capabilities = {"extensions": {TASKS: {}}}
    request = call(client, seconds=10)
    world.clock.advance(1)
    task_id = request.answers[0].message["result"]["taskId"]
    world.cause(Fault.KILLED, 1)
    world.clock.advance(15)
    refused = call(rival)  # the task has ended, but only its client's token could show that
    world.clock.advance(1)
    meta = {PROTOCOL_VERSION: MODERN.revision, CLIENT_CAPABILITIES: client.capabilities}
    poll = {"id": "poll", "method": "tasks/get", "params": {"taskId": task_id, "_meta": meta}}
    client.send(0, poll, {"mcp-method": "tasks/get", "mcp-name": task_id})
    world.clock.advance(3)
    admitted = call(rival, seconds=1)
    world.clock.advance(3)
    assert (told(refused), told(admitted)) == (["not_started"], ["result"])


def test_a_replica_leaves_another_upstreams_calls_alone_until_a_reload_gives_it_that_upstream(start_world):
    world = start_world(**REDIS | {"replicas": 2})
    world.replicas[1].reload(Settings(upstream_url="http://other.invalid/mcp"))
    world.clock.advance(1)
    first = call(world.client("nobody", MODERN), seconds=25)
    world.clock.advance(1)
    first.cancel()
    world.cause(Fault.KILLED, 100)
    world.clock.advance(10)
    assert world.replicas[1] not in first.executions[0].pollers
    world.replicas[1].reload(world.settings)
    world.clock.advance(1)
    second = repeat(first, replica=1)
    world.clock.advance(20)
    assert (told(second), statuses(world)) == (["result"], ["completed"])
    check(world)
