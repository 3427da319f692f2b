"""Replicas that start on what a release of format 1 left in the store."""

import json
import sqlite3
from contextlib import closing
from math import inf

import pytest

from mcp_task_proxy.store import Entry
from tests.simulation.kinds import RESUMING
from tests.simulation.test_scenarios import REDIS, call, repeat, statuses, told
from tests.simulation.troubles import Fault
from tests.stores.test_store_format import FOR_EVER, STORED, UPSTREAM_URL

SAMPLE = json.loads((STORED / "format-1.json").read_text())
RUNNING_CALL, ITS_TICKET = SAMPLE["running"].split(".")[:2]


@pytest.fixture
def upgrade(start_world):
    """Gives the request whose task stands for the sample's running one. The sample names the board and token."""

    def upgrade(*more_entries):
        world = start_world(**REDIS, upstream_url=UPSTREAM_URL, retention_seconds=FOR_EVER)
        world.users["alice"].headers = {"authorization": "Bearer sample-token"}
        world.upstream.users["Bearer sample-token"] = "alice"
        request = call(world.client("alice", RESUMING), board="running", seconds=20)
        world.clock.advance(1)
        [run] = request.executions
        run.name, world.upstream.executions = "running", {"running": run}
        request.cut(away=inf)
        for replica in range(3):
            world.cause(Fault.KILLED, 1, replica)
        restore(world.database, more_entries)
        request.client.session = SAMPLE["session"]
        world.clock.advance(8)
        return world, request

    return upgrade


def restore(database, more_entries):
    database.empty()
    with closing(sqlite3.connect(":memory:")) as sample:
        sample.executescript((STORED / "format-1.sql").read_text())
        [(database.secret,)] = sample.execute("SELECT secret FROM meta")
        for key, value, tags, owner in sample.execute("SELECT key, value, tags, owner FROM entries"):
            database.put(Entry(key, value, FOR_EVER, tuple(json.loads(tags)), owner), owner)
    for entry in more_entries:
        database.put(entry, "operator")


def mail(call_id, *events):
    """As `calls cancel`, or a replica with a client, left it for the call's owner."""
    values = (json.dumps([event, 1798221270.0]).encode() for event in events)
    return [Entry(f"mail:{call_id}:{number}:0", value, 300, ("mail",)) for number, value in enumerate(values)]


@pytest.mark.parametrize("replica", range(3))
def test_a_repeat_joins_a_running_call_at_any_replica(upgrade, replica):
    world, first = upgrade()
    second = repeat(first, replica=replica)
    world.clock.advance(20)
    assert (told(second), statuses(world)) == (["result"], ["completed"])


def test_an_operators_cancel_that_no_proxy_took_is_carried_out(upgrade):
    order = {"type": "CancelOrdered"}
    world, first = upgrade(*mail(RUNNING_CALL, order), *mail("expired", order))
    second = repeat(first)  # it brings the credentials
    world.clock.advance(10)
    assert (told(second), statuses(world)) == (["cancelled"], ["cancelled"])


def test_a_clients_cancel_is_carried_out_though_its_mail_came_late_and_twice(upgrade):
    ticket = {"id": ITS_TICKET, "request_id": "6", "revision": "2025-11-25", "asked_at": 1798221268.9}
    attached = {"type": "Attached", "ticket": ticket, "stream": 1, "replica": "gone"}
    cancelled = {"type": "Closed", "ticket": ITS_TICKET, "closing": "withdrawn"}
    world, first = upgrade(*mail(RUNNING_CALL, cancelled, attached, cancelled))
    first.client.send(0, None, {"last-event-id": SAMPLE["running"]})
    world.clock.advance(10)
    assert (len(first.executions[0].cancels), statuses(world)) == (1, ["cancelled"])
