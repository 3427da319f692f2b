"""A short task beside another caller's tasks, whose polls the upstream never answers."""

import asyncio
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from time import monotonic

from bench.client import Client
from bench.contract import TASK_TOOL
from bench.crowd import Crowd
from bench.report import Row
from bench.servers import proxied

_TASK_SECONDS = 1
_PATIENCE_SECONDS = 15
_CALLS_A_SECOND = 300


async def measure(folder: Path, count: int) -> list[Row]:
    rows = []
    for polls, words in (("hang", "hang"), ("ping", "only ping")):
        name = f"A {_TASK_SECONDS} s task beside another caller's {count} polls that {words}"
        rows.append(Row(name, await _time_task(folder, count, polls), " s", must=4, aim=1.5))
    return rows


async def _time_task(folder: Path, count: int, polls: str) -> float:
    async with proxied(folder) as (proxy, upstream):
        with closing(Crowd(proxy, upstream)) as crowd, closing(await Client.connect(proxy.port, token="us")) as client:
            await crowd.gather(count, _CALLS_A_SECOND, token="them", polls=polls)
            began = monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(client.call(TASK_TOOL, seconds=_TASK_SECONDS).check(), _PATIENCE_SECONDS)
                return monotonic() - began
            return inf
