"""Many held calls at once, each with a session, a connection and arguments of its own."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import TypeVar

from bench.client import Call, Client
from bench.contract import TASK_TOOL
from bench.report import Row
from bench.servers import Proxy, Upstream

_DELIVERY_SECONDS = 120

T = TypeVar("T")


async def paced(rate: float, action: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    """Start so many actions a second, whether or not the earlier ones have ended, and wait for them all."""
    began, running = monotonic(), []
    for number, item in enumerate(items):
        await asyncio.sleep(began + number / rate - monotonic())
        running.append(asyncio.create_task(action(item)))
    await asyncio.gather(*running)


class Crowd:
    def __init__(self, proxy: Proxy, upstream: Upstream) -> None:
        self._proxy, self._upstream = proxy, upstream
        self.calls: list[Call] = []
        self.waits: list[float] = []
        """For each call, the seconds from connecting until its stream began."""

    async def gather(self, count: int, rate: float, token: str = "", **arguments: object) -> None:
        async def hold(_: int) -> None:
            began = monotonic()
            call = (await Client.connect(self._proxy.port, token=token)).call(TASK_TOOL, **arguments)
            self.calls.append(call)
            await call.held()
            self.waits.append(monotonic() - began)

        await paced(rate, hold, range(count))

    async def deliver(self, label: str) -> list[Row]:
        """Complete every task, and count the calls that got the right answer from one run."""
        began = monotonic()
        await self._upstream.control("finish")
        checks = (asyncio.wait_for(call.check(), _DELIVERY_SECONDS) for call in self.calls)
        outcomes = await asyncio.gather(*checks, return_exceptions=True)
        seconds = monotonic() - began
        runs = await self._upstream.runs()
        faults = [
            f"{call.key} ran {runs.get(call.key, 0)} times, and gave {outcome!r}"
            for call, outcome in zip(self.calls, outcomes, strict=True)
            if isinstance(outcome, BaseException) or runs.get(call.key) != 1
        ]
        for fault in faults[:5]:
            print(fault, file=sys.stderr)
        count = len(self.calls)
        return [
            Row(f"{label}: delivered, each run once", count - len(faults), must=count, at_least=True),
            Row(f"{label}: time to deliver all, once complete", seconds, " s"),
        ]

    def close(self) -> None:
        for call in self.calls:
            call.client.close()
