"""Calls queued for one board. They must run in order, and a long queue may cost no more a call than a short one."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import mean

from bench.client import Call, Client
from bench.contract import QUICK_TOOL, TASK_TOOL, Wrong
from bench.report import TIMES, Row, ratio
from bench.servers import STORES, Proxy, Upstream, proxied


async def measure(folder: Path, store: str, count: int) -> list[Row]:
    tenth = max(count // 10, 1)
    async with proxied(folder, store, lock_value="board", lock_wait_seconds=600) as (proxy, upstream):
        await _cost(proxy, upstream, tenth)
        # The short queue is measured several times, since the CPU clock is too coarse for one.
        few = mean([await _cost(proxy, upstream, tenth) for _ in range(3)])
        many = await _cost(proxy, upstream, count)
    name = f"CPU per call for {count:,} calls queued for one board on {STORES[store]}"
    return [Row(f"{name}, against {tenth:,}", ratio(many, few), TIMES, must=1.2, aim=1), Row(name, many * 1000, " ms")]


async def _cost(proxy: Proxy, upstream: Upstream, count: int) -> float:
    """CPU seconds a call, from its request to its answer. All are in the queue before the first leaves it."""
    with ExitStack() as stack:
        holder, *clients = [stack.enter_context(closing(await Client.connect(proxy.port))) for _ in range(count + 1)]
        calls = [holder.call(TASK_TOOL)]
        await calls[0].held()
        before = proxy.cpu_seconds()
        for client in clients:
            calls.append(client.call(QUICK_TOOL))
            await calls[-1].held()
        await upstream.control("finish")
        await asyncio.gather(*map(Call.check, calls))
        spent = proxy.cpu_seconds() - before
    if list((await upstream.runs()).items()) != [(call.key, 1) for call in calls]:
        raise Wrong(f"{count} queued calls did not each run once, in their order of arrival")
    return spent / count
