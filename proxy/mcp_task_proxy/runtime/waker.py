"""How one coroutine sleeps until there is news or its time is up."""

import asyncio
from math import inf


class Waker:
    """Unlike `asyncio.Event` under a timeout, it costs no exception and few bytes, which counts at 10,000."""

    __slots__ = ("_sleeper", "_woken")

    def __init__(self) -> None:
        self._woken = False
        self._sleeper: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self._woken = True
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    def clear(self) -> None:
        """For one who is about to look at everything, and need not be woken for what it will have seen."""
        self._woken = False

    async def sleep(self, seconds: float = inf) -> None:
        """Returns at once if woken since the last sleep, so news is never missed."""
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
