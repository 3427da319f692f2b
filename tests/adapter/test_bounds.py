"""What the adapter keeps is bounded, and a result that nobody has fetched is the last thing to go."""

import asyncio
import socket
import sys

import httpx
import pytest

from mcp_task_proxy.adapter import calls as table
from mcp_task_proxy.spec import CLIENT_CAPABILITIES_META_KEY
from mcp_task_proxy.translate.handshake import envelope
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import encode
from tests.support import MODERN
from tests.support.adapters import Adapter
from tests.support.environment import LOOPBACK, PATIENCE


class Answering:
    """Stands for the supervisor and its server. Each call's result is as long as its tool's name says."""

    async def connected(self):
        return self

    async def perform(self, call):
        return {"result": {"text": "." * int(bytes(call.request.params["name"]).strip(b'"'))}}


async def held(calls, size):
    params = {"name": str(size), "_meta": envelope({})}
    call = calls.start(
        jsonrpc.decode(encode({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})), {}
    )
    if not call.ended:
        calls.publish(call)
        await call.changed.wait()
    return call


@pytest.mark.parametrize(("limit", "value"), [("MOST_CALLS", 2), ("MOST_BYTES", 15_000)])
def test_a_full_adapter_refuses_calls_until_a_result_is_fetched(monkeypatch, limit, value):
    monkeypatch.setattr(table, limit, value)

    async def scenario():
        calls = table.Calls(Answering())
        first, second, refused = [await held(calls, 10_000) for _ in range(3)]
        assert "not started: the adapter is full" in refused.message
        assert not refused.in_doubt
        calls.note_fetched(second)
        assert (await held(calls, 10_000)).status == "completed"
        assert (calls.find(first.id), calls.find(second.id)) == (first, None)

    asyncio.run(scenario())


def test_a_result_with_no_room_leaves_its_call_in_doubt(monkeypatch):
    monkeypatch.setattr(table, "MOST_BYTES", 15_000)

    async def scenario():
        call = await held(table.Calls(Answering()), 40_000)
        assert call.in_doubt and "no room" in call.message

    asyncio.run(scenario())


class HastyAdapter(Adapter):
    def __init__(self, folder):
        super().__init__(folder)
        hasty = "limits.REQUEST_SECONDS = limits.STALLED_READER_SECONDS = 1"
        program = f"from mcp_task_proxy import cli, limits; {hasty}; exit(cli.main())"
        self.command = [sys.executable, "-c", program, *self.command[1:]]


def test_a_client_that_pauses_in_reading_still_gets_its_whole_result(launch):
    """A proxy stops reading while it has no memory for a result, which the adapter keeps only if it is a task's."""
    adapter, padding = launch(HastyAdapter).wait_until_ready(), 24 * 1024 * 1024
    line = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"$PADDING"}]}}'
    without_tasks = envelope({}) | {CLIENT_CAPABILITIES_META_KEY: {}}
    params = {"name": "emit", "arguments": {"line": line, "padding": padding}, "_meta": without_tasks}
    body = encode({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"content-type": "application/json", "accept": "application/json", "mcp-protocol-version": MODERN}
    headers |= {"mcp-method": "tools/call", "mcp-name": "emit"}
    with httpx.stream("POST", adapter.url, content=body, headers=headers, timeout=PATIENCE) as response:
        for _ in range(2):  # Each silent connection is closed after as long as the limit on a stalled reader.
            with socket.create_connection((LOOPBACK, adapter.port), PATIENCE) as silent:
                assert silent.recv(1) == b""
        response.read()
    assert len(response.json()["result"]["content"][0]["text"]) == padding
