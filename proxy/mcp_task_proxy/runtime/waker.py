"""Lets one coroutine sleep until another wakes it, or until a timeout."""

import asyncio
from math import inf


class Waker:
    """Like an `asyncio.Event` whose wait can time out without raising. It uses little memory, as a call has several."""

    __slots__ = ("_sleeper", "_woken")

    def __init__(self) -> None:
        self._woken = False
        self._sleeper: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self._woken = True
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    def clear(self) -> None:
        """Forget earlier wake-ups. Call this just before checking the state whose changes they announced."""
        self._woken = False

    async def sleep(self, seconds: float = inf) -> None:
        """Sleep until woken, or for `seconds`. A wake-up since the last sleep ends this one at once."""
        if not self._woken:
            loop = asyncio.get_running_loop()
            self._sleeper = loop.create_future()
            timer = None if seconds == inf else loop.call_later(max(seconds, 0.001), self.wake)
            try:
                await self._sleeper
            finally:
                if timer:
                    timer.cancel()
        self._woken = False
