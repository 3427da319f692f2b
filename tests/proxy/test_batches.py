"""Batches, which only 2025-03-26 has."""

import asyncio
import json

import pytest

from mcp_task_proxy import Settings
from mcp_task_proxy.app import Proxy
from tests.support import MODERN, text_result, wait_until
from tests.support.calls import metric, rejoined_text


def message(method, params, **fields):
    return {"jsonrpc": "2.0", "method": method, "params": params, **fields}


@pytest.mark.parametrize("accept", ["application/json, text/event-stream", "application/json"])
def test_each_request_of_a_2025_03_batch_is_answered(connect, proxy, upstream, accept):
    batch = [
        message("tools/call", {"name": "flash"}, id="task"),
        message("notifications/roots/list_changed", {}),
        message("ping", {}, id="ping"),
        message("no/such", {}, id="unknown"),
        {"jsonrpc": "2.0", "id": "malformed", "method": 5},
    ]
    response = connect(proxy, "2025-03-26").post(batch, headers={"Accept": accept})
    upstream.wait_for_task().complete("flashed")
    assert response.wait_for_end() == "clean" and len(response.messages) == 4
    answers = {each["id"]: each["error"]["code"] if "error" in each else each["result"] for each in response.messages}
    assert answers == {"task": text_result("flashed"), "ping": {}, "unknown": -32601, "malformed": -32600}


def test_a_batch_of_notifications_is_accepted_with_no_body(connect, proxy):
    response = connect(proxy, "2025-03-26").post([message("notifications/initialized", {})] * 2)
    assert (response.status, response.body) == (202, b"")


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25", MODERN])
def test_later_revisions_have_no_batches(connect, proxy, upstream, revision):
    response = connect(proxy, revision).post([message("tools/call", {"name": "echo"}, id=1)])
    assert (response.status, response.json()["error"]["code"], upstream.executions) == (400, -32600, 0)


def test_an_answer_in_an_array_that_was_cut_is_not_delivered(connect, proxy, upstream):
    client = connect(proxy, "2025-03-26")
    batch = [message("tools/call", {"name": "flash", "arguments": {"board": id}}, id=id) for id in "ab"]
    response = client.post(batch, headers={"Accept": "application/json"})
    upstream.wait_for_task(1)
    first = min(upstream.tasks, key=lambda task: task.request.arguments["board"])
    first.complete("flashed a")
    wait_until(lambda: b"flashed a" in response.received, "half the array")
    response.cut()
    wait_until(lambda: metric(proxy, "cuts_total") == 2, "both members to be cut")

    assert rejoined_text(client.call("flash", {"board": "a"})) == "flashed a"
    assert upstream.executions == 2


def test_an_answer_that_meets_a_disconnect_is_written_once(upstream, tmp_path):
    """At the ASGI interface, since no socket can place a disconnect inside a write."""
    proxy = Proxy(Settings(upstream_url=upstream.url, store_url=f"sqlite:///{tmp_path}/store.db"))

    async def post(body, *headers):
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(event):
            sent.append(event)
            assert len(sent) < 100, "the proxy writes for ever"
            if b'"result"' in event.get("body", b"") and len(sent) < 4 and incoming.empty():
                incoming.put_nowait({"type": "http.disconnect"})
                await asyncio.sleep(0)

        headers = [(b"host", b"localhost"), (b"accept", b"application/json, text/event-stream"), *headers]
        await proxy.app({"type": "http", "method": "POST", "path": "/mcp", "headers": headers}, incoming.get, send)
        return sent

    async def converse():
        async with proxy.running():
            head, _ = await post(message("initialize", {"protocolVersion": "2025-03-26", "capabilities": {}}, id=0))
            session = next(header for header in head["headers"] if header[0] == b"mcp-session-id")
            return await post([message("tools/call", {"name": "echo"}, id=1)], session)

    assert sum(b'"result"' in event.get("body", b"") for event in asyncio.run(converse())) == 1
