"""The memory for large messages, `max_buffered_mib`. Whoever is about to hold one takes a share first.

Requests and results each have half. A request may wait for its result's room, but never the other way round.
Within a half, messages of unknown length could fill it while each is still incomplete. So one share at a time,
the one that has waited longest, may overdraw. That also lets in a message that is larger than the budget.
"""

import asyncio
from typing import Self

from mcp_task_proxy.limits import MIB

SMALL_BYTES = 256 * 1024
"""A message of up to this size is not counted, and never waits."""

# How many times over a message can be in memory: as it came, as it is sent on, and for the store.
_REQUEST_COPIES = 3
_RESULT_COPIES = 4


class Budget:
    def __init__(self, mebibytes: int) -> None:
        half = mebibytes * MIB // 2
        self.requests = Pool(half // _REQUEST_COPIES)
        self.results = Pool(half // _RESULT_COPIES)


class Pool:
    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._overdrawn_by: Share | None = None
        self._waiting: dict[asyncio.Future[None], tuple[Share, int]] = {}

    def share(self) -> "Share":
        return Share(self)

    async def _grow(self, share: "Share", size: int) -> None:
        if not self._grant(share, size):
            turn = asyncio.get_running_loop().create_future()
            self._waiting[turn] = share, size
            try:
                await turn
            finally:
                del self._waiting[turn]

    def _grant(self, share: "Share", size: int) -> bool:
        more = max(size - share.size, 0)
        if more > max(self._free, 0):
            if self._overdrawn_by not in (None, share):
                return False
            self._overdrawn_by = share
        self._free -= more
        share.size += more
        return True

    def _release(self, share: "Share") -> None:
        self._free += share.size
        share.size = 0
        if self._overdrawn_by is share:
            self._overdrawn_by = None
        for turn, (waiter, size) in self._waiting.items():
            if not turn.done() and self._grant(waiter, size):
                turn.set_result(None)


class Share:
    """Room for one message. It begins empty, and can be used again once it is released."""

    __slots__ = ("_pool", "size")

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.size = 0

    async def cover(self, size: int) -> None:
        """Wait until there is room for the message to have `size` bytes in all."""
        if size > SMALL_BYTES and size > self.size:
            await self._pool._grow(self, size)

    def release(self) -> None:
        if self.size:
            self._pool._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
