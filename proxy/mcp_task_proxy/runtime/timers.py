"""Timers for limits that are seldom reached, such as those on each poll."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial


class Timers:
    """Timers of a few fixed lengths, which cost much less than the event loop's own while thousands of calls are held.

    Timers of one length expire in the order in which they were started. So they wait in a queue, and the event loop
    needs to time only the first.
    """

    def __init__(self) -> None:
        self._queues: dict[float, OrderedDict[Callable[[], None], float]] = {}
        """One queue for each timer length in seconds. A queue maps each running timer's callback to its due time."""

    def start(self, seconds: float, callback: Callable[[], None]) -> Callable[[], object]:
        """Start a timer, and return a function that cancels it. No two running timers may share a `callback`."""
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds
        if (queue := self._queues.get(seconds)) is None:
            queue = self._queues[seconds] = OrderedDict()
            loop.call_at(due, self._expire, seconds, due)
        queue[callback] = due
        return partial(queue.pop, callback, None)

    def _expire(self, seconds: float, set_for: float) -> None:
        loop, queue = asyncio.get_running_loop(), self._queues[seconds]
        now = max(loop.time(), set_for)  # The event loop may run a timer slightly early.
        while queue:
            if (due := next(iter(queue.values()))) > now:
                loop.call_at(due, self._expire, seconds, due)
                return
            queue.popitem(last=False)[0]()
        del self._queues[seconds]
