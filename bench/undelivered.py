"""Many results whose clients are away. Each is too small to wait for the memory budget, but together they exceed it."""

import asyncio
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.client import Call, Client
from bench.connection import get
from bench.contract import QUICK_TOOL, TASK_TOOL
from bench.crowd import paced
from bench.report import MIB, TIMES, Row
from bench.servers import STORES, Proxy, proxied

_BUDGET_MIB = 64
_RESULT_BYTES = 240_000
_TASKLESS_SECONDS = 5
_COLLECTORS = 10
_KINDS = {
    "tasks that end together": (TASK_TOOL, {"hint": 1}, 200),
    "50 calls a second with no task": (QUICK_TOOL, {"seconds": _TASKLESS_SECONDS}, 50),
    # Each answer that waits for the store keeps a connection and its first bytes, so this depends on the store's speed.
    "200 calls a second with no task": (QUICK_TOOL, {"seconds": _TASKLESS_SECONDS}, 200),
}
"""Each has a tool, its arguments, and the calls a second."""


async def measure(folder: Path, store: str, count: int) -> list[Row]:
    rows = []
    for kind, (tool, arguments, rate) in _KINDS.items():
        label = f"{count:,} undelivered results of 240 kB on {STORES[store]}, from {kind}"
        memory = await _leave_results(folder, store, count, tool, arguments, rate) / (_BUDGET_MIB * MIB)
        rows.append(Row(f"{label}: peak memory over idle, against {_BUDGET_MIB} MiB", memory, TIMES, must=1.5))
    return rows


async def _leave_results(folder: Path, store: str, count: int, tool: str, arguments: dict, rate: float) -> int:
    """Make the calls and hang up, let them end, and then collect every result. Returns the growth in memory."""
    calls: list[Call] = []
    async with proxied(folder, store, max_buffered_mib=_BUDGET_MIB) as (proxy, upstream):

        async def call_and_leave(_: int) -> None:
            calls.append(call := (await Client.connect(proxy.port)).call(tool, size=_RESULT_BYTES, **arguments))
            await call.held()
            call.client.close()

        idle = proxy.memory()
        await paced(rate, call_and_leave, range(count))
        await upstream.control("finish")
        while await _undelivered(proxy) < count:
            await asyncio.sleep(0.2)
        await asyncio.gather(*(_collect(calls[start::_COLLECTORS]) for start in range(_COLLECTORS)))
        await upstream.check_ran_once([call.key for call in calls])
        return proxy.peak_memory() - idle


async def _collect(calls: list[Call]) -> None:
    for call in calls:
        await call.resume()
        await call.check()
        call.client.close()


async def _undelivered(proxy: Proxy) -> float:
    families = text_string_to_metric_families((await get(proxy.port, "/metrics")).body.decode())
    return sum(each.samples[0].value for each in families if each.name == "mcp_task_proxy_undelivered_results")
