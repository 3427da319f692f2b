"""The memory budget lets every message through in the end, and never holds more than one past its capacity."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from mcp_task_proxy.budget import Allowance
from mcp_task_proxy.limits import MIB, SMALL_BYTES
from tests.unit.test_wire_properties import in_memory

messages = st.tuples(st.integers(1, 12), st.booleans(), st.none() | st.integers(0, 20))


@in_memory
@given(st.integers(1, 10), st.lists(messages, max_size=8))
def test_every_message_gets_through_within_the_capacity_and_one_more(capacity, plans):
    allowance = Allowance(capacity * MIB)
    shares = [allowance.share() for _ in plans]
    largest = max((size for size, *_ in plans), default=0)

    async def read(share, size, length_known):
        with share:
            for so_far in range(1, size + 1):
                await share.cover((size if length_known else so_far) * MIB)
                assert share.size >= so_far * MIB
                assert sum(each.size for each in shares) <= (capacity + largest) * MIB
                await asyncio.sleep(0)

    async def scenario():
        readers = [asyncio.create_task(read(share, *plan[:2])) for share, plan in zip(shares, plans, strict=True)]
        for step in range(200):
            await asyncio.sleep(0)
            for reader, (*_, given_up_at) in zip(readers, plans, strict=True):
                if step == given_up_at:
                    reader.cancel()
        assert all(reader.cancelled() or reader.result() is None for reader in readers)

    asyncio.run(scenario())


def test_when_it_is_full_a_large_message_waits_and_a_small_one_does_not():
    async def scenario():
        allowance = Allowance(MIB)
        await (first := allowance.share()).cover(2 * MIB)
        assert allowance.share().try_cover(MIB), "A message that overdraws leaves the room to others"
        second = asyncio.create_task(allowance.share().cover(SMALL_BYTES + 1))
        await allowance.share().cover(SMALL_BYTES)
        await asyncio.sleep(0)
        assert not second.done()
        first.release()
        await second

    asyncio.run(scenario())
