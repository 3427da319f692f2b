"""The official Python client gets the same generated answers directly and through the proxy.

DIFFERENTIAL_SEEDS=5000 searches further than the default.
"""

import json
import os
import queue
from contextlib import suppress

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.calls import OWN_META
from tests.support.environment import PATIENCE
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.odd_answers import OddAnswer
from tests.support.task_server import TaskServer

pytestmark = pytest.mark.anyio

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 60))
TOOL_RESULT = b'{"resultType": "complete", "content": [{"type": "text", "text": "TEXT"}], "_meta": {"n": NUMBER}}'
RESOURCE = b'{"contents": [{"uri": "odd://log", "text": "TEXT"}], "_meta": {"n": NUMBER}}'


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def call_tool(client):
    # Otherwise the client lists the tools after the call, and that request races with the server's early close.
    await client.list_tools()
    result = await client.call_tool("odd", {})
    return result.content[0].text, result.meta


async def read_resource(client):
    result = await client.read_resource("odd://log")
    return result.contents[0].text, result.meta


async def ask(url, mode, request):
    """The text and `_meta` that a new client gets, or None if it raises."""
    got = None
    with suppress(Exception):
        async with (
            httpx2.AsyncClient(verify=False, trust_env=False, timeout=PATIENCE) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            got = await request(client)
    return got


@pytest.mark.timeout(300 + SEEDS)
@pytest.mark.parametrize(
    ("kind_of_server", "mode", "send", "result", "first_seed"),
    [
        pytest.param(TaskServer, "auto", call_tool, TOOL_RESULT, 0, id="modern call"),
        pytest.param(LegacyTaskServer, "legacy", call_tool, TOOL_RESULT, 1_000_000, id="legacy call"),
        pytest.param(LegacyTaskServer, "legacy", read_resource, RESOURCE, 2_000_000, id="relayed read"),
    ],
)
async def test_whatever_result_arrives_directly_arrives_through_the_proxy(
    running, start_proxy, kind_of_server, mode, send, result, first_seed
):
    def answer_oddly(request):
        answer = OddAnswer(seed, request.id, result)
        with suppress(OSError):  # A client may hang up on an answer that it cannot read.
            answer.send(request._handler.connection)
        request.finished = True
        sent.put(answer)

    upstream, sent = running(kind_of_server()), queue.Queue()
    upstream.tool("odd", answer_oddly)
    upstream.methods["resources/read"] = answer_oddly
    proxy = start_proxy(upstream, rejoin=False)
    read_directly, differences = 0, []

    for seed in range(first_seed, first_seed + SEEDS):
        direct = await ask(upstream.url, mode, send)
        oddities = sent.get(timeout=PATIENCE).oddities
        proxied = await ask(proxy.url, mode, send)
        sent.get(timeout=PATIENCE)
        assert sent.empty(), f"seed {seed} ran twice"

        read_directly += direct is not None
        if direct:
            is_right = json.dumps(proxied) == json.dumps(direct)  # As text, because NaN is not equal to itself.
        elif proxied and OWN_META in proxied[1]:
            is_right = proxied[1][OWN_META]["outcome"] == "unknown"
        else:
            is_right = proxied is None or proxied[0].startswith(f"answer {seed} ")
        if not is_right:
            differences.append(f"seed {seed}, {oddities}:\n  directly {direct!r:.200}\n  proxied {proxied!r:.300}")

    print(f"{read_directly} of {SEEDS} were read directly")
    assert not differences, "\n".join(differences)
    assert SEEDS / 3 < read_directly < SEEDS
