"""What the write buffer calls committed is in the store."""

import asyncio

import pytest

from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Entry
from mcp_task_proxy.store.formats import LARGE_VALUE_BYTES

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("size", [1, LARGE_VALUE_BYTES + 1], ids=["small", "large"])
async def test_a_write_that_is_refused_is_committed_only_once_it_is_merged_and_written(store, size):
    await store.heartbeat(1)
    await store.write([Entry("call", b"theirs", 60, version="1")])
    buffer = WriteBuffer(store)

    def merge(written, stored):
        if stored:
            buffer.put("call", lambda: written._replace(version="3", replaces=stored.version))

    buffer.put("call", lambda: Entry("call", b"x" * size, 60, version="2", replaces="0"), merge)
    async with asyncio.TaskGroup() as group:
        writers = [group.create_task(run()) for run in (buffer.run, buffer.run_large)]
        committed = await buffer.committed("call")
        is_pending = buffer.is_pending("call")
        for writer in writers:
            writer.cancel()
    assert (committed, is_pending, (await store.get("call")).version) == (True, False, "3")
