"""When a response counts as written whole."""

import asyncio

import pytest

from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.runtime.clock import Clock

SIZE = 600_000


@pytest.mark.parametrize(("read", "complete"), [(0, False), (SIZE - 50_000, False), (SIZE, True)])
def test_a_large_answer_is_not_complete_if_the_client_hangs_up_on_any_slice(read, complete):
    hung_up, written = asyncio.Event(), bytearray()

    async def receive():
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if len(written) > read:  # as uvicorn does, it waits for the socket before it writes
            hung_up.set()
            await asyncio.sleep(0)
        written.extend(message.get("body", b""))

    async def answer():
        reply = Reply(send, Clock())
        reply.watch(receive, None)
        await reply.finish_encoded(bytes(SIZE))
        return reply.complete

    assert asyncio.run(answer()) is complete


def test_a_small_answer_is_not_complete_if_the_client_hangs_up_on_the_event_before_it():
    hung_up, written = asyncio.Event(), bytearray()

    async def receive():
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if written:
            hung_up.set()
            await asyncio.sleep(0)
        written.extend(message.get("body", b""))

    async def answer():
        reply = Reply(send, Clock())
        reply.watch(receive, None)
        await reply.begin(stream=True)
        await reply.event(bytes(100_000))
        await reply.finish_encoded(b"{}")
        return reply.complete

    assert asyncio.run(answer()) is False
