"""The memory for large messages, `max_buffered_mib`. Whoever is about to hold one takes a share first.

Each stage has its own pool, and no later stage waits for an earlier one, so they cannot deadlock. Within a pool,
messages could take all the room while each is still incomplete. So one share at a time, the one that has waited
longest, may overdraw. That also lets in a message that is larger than the budget.
"""

import asyncio
from typing import Self

from mcp_task_proxy.limits import MIB
from mcp_task_proxy.limits import SMALL_BYTES as SMALL_BYTES


class Budget:
    """A pool counts each message once. In memory, a request is there up to twice, and a result four times."""

    def __init__(self, mebibytes: int) -> None:
        capacity = mebibytes * MIB // (2 + 2 + 4)
        self.intake = Pool(capacity)
        """Requests that are being read. The next one waits."""
        self.sending = Pool(capacity)
        """Requests that the upstream has yet to answer. That may take hours, so the next one is refused."""
        self.results = Pool(capacity)
        """Answers, until they are stored and sent. The next one waits where it is."""


class Pool:
    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._overdrawn_by: Share | None = None
        self._waiting: dict[asyncio.Future[None], tuple[Share, int]] = {}

    @property
    def is_contended(self) -> bool:
        return bool(self._waiting)

    def share(self) -> "Share":
        return Share(self)

    def _has_room(self, share: "Share", size: int) -> bool:
        return size - share.size <= self._free or self._overdrawn_by in (None, share)

    def _grant(self, share: "Share", size: int) -> None:
        self._free -= size - share.size
        share.size = size
        if self._free < 0 and self._overdrawn_by is None:
            self._overdrawn_by = share

    async def _wait(self, share: "Share", size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = share, size
        try:
            await turn
        finally:
            del self._waiting[turn]

    def _release(self, share: "Share") -> None:
        self._free += share.size
        share.size = 0
        if self._overdrawn_by is share:
            self._overdrawn_by = None
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit)  # not now: the message's next holder comes first

    def _admit(self) -> None:
        for turn, (share, size) in self._waiting.items():
            if not turn.done() and self._has_room(share, size):
                self._grant(share, size)
                turn.set_result(None)


class Share:
    """Room for one message. It begins empty, and can be used again once it is released."""

    __slots__ = ("_pool", "size")

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.size = 0

    def try_cover(self, size: int) -> bool:
        """Take room for the message to have `size` bytes in all, if there is any."""
        if size > SMALL_BYTES and size > self.size:
            if not self._pool._has_room(self, size):
                return False
            self._pool._grant(self, size)
        return True

    async def cover(self, size: int) -> None:
        if not self.try_cover(size):
            await self._pool._wait(self, size)

    def take_over(self, size: int) -> None:
        """Count a message that is in memory already, and whose last share was released in this turn of the loop."""
        self._pool._grant(self, size)

    def release(self) -> None:
        if self.size:
            self._pool._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
