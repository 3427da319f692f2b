"""Virtual time, shared by several event loops: one for each process, so that one can be paused or killed."""

import asyncio
import random
import secrets
import sys
import time
from collections import deque
from contextlib import ExitStack
from heapq import heappop, heappush
from itertools import count
from unittest.mock import patch

from mcp_task_proxy.offload import offload

EPOCH = 1_800_000_000

_READING_SECONDS = 1e-6  # no two readings of a real clock are the same
_SLEEP_SECONDS = 5e-4  # a real loop oversleeps a little, so timers fire in batches and their tasks interleave
_LARGE_BYTES = 100_000
_MOST_TURNS = 100_000


class Clock:
    epoch = EPOCH
    """The Unix time at which `now` is 0."""

    def __init__(self):
        self.now = 0.0
        self.ready = deque()
        self.timers = []
        self.order = count()
        self.loops = []
        self.outside = self.running = Loop(self, on_error=_raise)
        """The loop of all that is not the proxy."""

    def later(self, seconds, action, *args):
        return self.outside.call_later(seconds, action, *args)

    def advance(self, seconds, until=lambda: False):
        end, ready, timers, turns = self.now + seconds, self.ready, self.timers, 0
        try:
            asyncio._set_running_loop(self.running)
            while ready or not until():
                turns += 1
                if not ready:
                    while timers and not timers[0][2].callback:
                        heappop(timers)
                    if not timers or timers[0][0] > end:
                        self.now = max(self.now, end)
                        return
                    if timers[0][0] > self.now + _SLEEP_SECONDS:
                        turns = 0
                    self.now = max(self.now, timers[0][0] + _SLEEP_SECONDS)
                assert turns < _MOST_TURNS, "a task spins without waiting"
                while timers and timers[0][0] <= self.now:
                    ready.append(heappop(timers)[2])
                self._run_ready()
        finally:
            self.running = self.outside
            asyncio._set_running_loop(None)

    def close(self):
        """Unwind every task, with no time passing."""
        for loop in self.loops:
            loop.on_error = lambda context: None
            loop.resume()
        while tasks := [task for loop in self.loops for task in asyncio.all_tasks(loop)]:
            self.timers.clear()
            for task in tasks:
                task.cancel()
            self.advance(0)

    def installed(self, seed):
        """Replace the time, chance and threads that the proxy's modules imported, so that a run can be repeated."""
        chance = random.Random(seed)
        fakes = {
            offload: _without_a_thread,
            time.monotonic: lambda: self.running.time(),
            time.time: lambda: self.running.unix_time(),
            time.time_ns: lambda: int(self.running.unix_time() * 1e9),
            random.uniform: chance.uniform,
            secrets.token_hex: lambda size: chance.randbytes(size).hex(),
            secrets.token_urlsafe: lambda size: chance.randbytes(size).hex(),
        }
        patches = ExitStack()
        for module in [module for name, module in sys.modules.items() if name.startswith("mcp_task_proxy.")]:
            for real, fake in fakes.items():
                if getattr(module, real.__name__, None) is real:
                    patches.enter_context(patch.object(module, real.__name__, fake))
        return patches

    def _run_ready(self):
        for _ in range(len(self.ready)):
            handle = self.ready.popleft()
            loop = handle.loop
            if not handle.callback:
                continue
            if loop.backlog is not None:
                loop.backlog.append(handle)
                continue
            if loop is not self.running:
                self.running = loop
                asyncio._set_running_loop(loop)
            try:
                if handle.context is None:
                    handle.callback(*handle.args)
                else:
                    handle.context.run(handle.callback, *handle.args)
            except Exception as error:
                loop.on_error({"message": "a callback raised", "exception": error})


class Loop(asyncio.AbstractEventLoop):
    """As much of an event loop as tasks and timers need. It has a machine's two clocks, neither of them true."""

    def __init__(self, clock, on_error, uptime=0, skew=0):
        self.on_error = on_error
        self.skew = skew
        self.backlog = None
        """While the loop is paused, what it would have run."""
        self._clock, self._uptime = clock, uptime
        clock.loops.append(self)

    def pause(self):
        self.backlog = self.backlog or []

    def resume(self):
        self._clock.ready.extend(self.backlog or ())
        self.backlog = None

    def time(self):
        self._clock.now += _READING_SECONDS
        return self._clock.now + self._uptime

    def unix_time(self):
        return self.time() - self._uptime + EPOCH + self.skew

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(self, callback, args, context)
        self._clock.ready.append(handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        clock, handle = self._clock, _Handle(self, callback, args, context)
        heappush(clock.timers, (clock.now + delay, next(clock.order), handle))
        return handle

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self._uptime - self._clock.now, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def run_in_executor(self, executor, function, *args):
        return self.create_task(_without_a_thread(0, function, *args))

    def call_exception_handler(self, context):
        self.on_error(context)

    def get_debug(self):
        return False

    def is_closed(self):
        return False


class _Handle:
    __slots__ = ("args", "callback", "context", "loop")

    def __init__(self, loop, callback, args, context):
        self.loop, self.callback, self.args, self.context = loop, callback, args, context

    def cancel(self):
        self.callback = self.args = None


async def _without_a_thread(size, function, *args):
    if size > _LARGE_BYTES:
        await asyncio.sleep(0.01)
    return function(*args)


def _raise(context):
    raise context.get("exception") or AssertionError(context["message"])
