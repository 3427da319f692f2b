"""The memory for messages, `max_buffered_mib`.

The budget is divided into *allowances*, one for each stage that a large message passes through. Code that is about to
hold a large message takes a *share* of that stage's allowance first, and waits if there is no room. No stage waits for
an earlier one, so the stages cannot deadlock.

Within an allowance, messages that are still arriving could take all the room and then wait for each other. So one share
at a time may *overdraw*: its bytes are not counted, so that its message can always finish arriving. That also lets
through a message that is larger than the whole allowance.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self

from mcp_task_proxy.limits import MIB, SMALL_BYTES, SPOOL_BYTES


class Budget:
    def __init__(self, mebibytes: int) -> None:
        # `intake`, `sending` and `results` get equal capacities, which count each message once. In memory there are up
        # to 2 copies of a request being read, 2 of one being sent, and 4 of a result, hence the divisor.
        capacity = mebibytes * MIB // (2 + 2 + 4)
        self.intake = Allowance(capacity)
        """For requests that are being read. When it is full, the next request waits."""
        self.sending = Allowance(capacity)
        """For requests that the upstream has yet to answer.

        When it is full, the next large request is refused instead of waiting, since room may not come for hours.
        """
        self.results = Allowance(capacity)
        """For upstreams' answers, until they are stored and sent. When it is full, the next answer is left unread."""
        self.spool = Allowance(SPOOL_BYTES)
        """For the temporary files of messages that a client sends or reads while memory is short."""


class Allowance:
    """A pool of bytes for the large messages at one stage of handling, such as the requests that are being read."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self.throttle: Callable[[], Awaitable[None]] | None = None
        """An optional function that waits while too many small results are yet to be stored. They use no `capacity`."""
        self._overdrawn_by: Share | None = None
        self._waiting: dict[asyncio.Future[None], tuple[Share, int]] = {}

    @property
    def is_contended(self) -> bool:
        """Whether a message is waiting for room."""
        return bool(self._waiting)

    def is_short(self, more: int = 0) -> bool:
        """Whether over half of the capacity would be in use, with `more` bytes added.

        If so, messages that a client is still sending or reading are moved to temporary files, so that slow clients
        cannot make others wait for memory.
        """
        return self._overdrawn_by is not None or self._free - more < self.capacity / 2

    async def wait_for_backlog(self) -> None:
        """Wait while too many small results are yet to be stored.

        Call this before reading another, since small results reserve no memory and nothing else limits them.
        """
        if self.throttle:
            await self.throttle()

    def share(self) -> "Share":
        return Share(self)

    def _has_room(self, share: "Share", size: int) -> bool:
        return size - share.size <= self._free or self._overdrawn_by in (None, share)

    def _grant(self, share: "Share", size: int) -> None:
        if size - share.size > self._free and self._overdrawn_by is None:
            self._free += share.size
            self._overdrawn_by = share
        if self._overdrawn_by is not share:
            self._free -= size - share.size
        share.size = size

    async def _wait(self, share: "Share", size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = share, size
        try:
            await turn
        finally:
            del self._waiting[turn]

    def _release(self, share: "Share") -> None:
        if self._overdrawn_by is share:
            self._overdrawn_by = None
        else:
            self._free += share.size
        share.size = 0
        if self._waiting:
            # Give the freed room to waiting messages only in the next turn of the event loop. The released message may
            # still be in memory, with a new owner. That owner reserves the room for it in this turn, with `take_over`.
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        for turn, (share, size) in self._waiting.items():
            if not turn.done() and self._has_room(share, size):
                self._grant(share, size)
                turn.set_result(None)


class Share:
    """One message's reservation of memory in an `Allowance`. It begins empty, and can be reused after `release`."""

    __slots__ = ("allowance", "size")

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.size = 0

    def try_cover(self, size: int) -> bool:
        """Raise this reservation to `size` bytes if there is room now, and return whether there was.

        A message of up to `SMALL_BYTES` needs no reservation, and always succeeds.
        """
        if size > SMALL_BYTES and size > self.size:
            if not self.allowance._has_room(self, size):
                return False
            self.allowance._grant(self, size)
        return True

    async def cover(self, size: int) -> None:
        """Raise this memory reservation to `size` bytes, waiting for room if necessary."""
        if not self.try_cover(size):
            await self.allowance._wait(self, size)

    def take_over(self, size: int) -> None:
        """Reserve `size` bytes at once, even if there is no room, for a message that is already in memory.

        Call this in the same turn of the event loop in which the message's previous reservation was released, before
        a waiting message is given that room.
        """
        self.allowance._grant(self, size)

    def release(self) -> None:
        if self.size:
            self.allowance._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
