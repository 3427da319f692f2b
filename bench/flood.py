"""Many large requests, and then many large results, at once: more than the memory budget has room for."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic

from bench.client import Call, Client, Failed
from bench.contract import TASK_TOOL, filler
from bench.large import PAUSE, REQUEST_MIB, RESULT_MIB
from bench.pulse import Pulse
from bench.report import MIB, TIMES, Row
from bench.servers import STORES, proxied

_SHAPES = ("text", "objects")
_RETRY_SECONDS = 1


async def measure(folder: Path, store: str, count: int, scale: float, budget_mib: int) -> list[Row]:
    request, result = int(REQUEST_MIB * MIB * scale), int(RESULT_MIB * MIB * scale)
    floods = {
        f"requests of {request / MIB:.3g} MiB": [{"filler": filler(shape, request)} for shape in _SHAPES],
        f"results of {result / MIB:.3g} MiB": [{"size": result, "shape": shape} for shape in _SHAPES],
    }
    rows = []
    for name, kinds in floods.items():
        calls = [kinds[number % len(kinds)] for number in range(count)]
        rows += await _flood(folder, store, budget_mib, f"{count} {name} on {STORES[store]}", calls)
    return rows


async def _flood(folder: Path, store: str, budget_mib: int, label: str, calls: list[dict]) -> list[Row]:
    async with proxied(folder, store, max_buffered_mib=budget_mib) as (proxy, upstream):
        with ExitStack() as stack:
            clients = [stack.enter_context(closing(await Client.connect(proxy.port))) for _ in calls]
            await clients[0].call(TASK_TOOL, seconds=0).check()
            proxy.announce(label)
            idle, began = proxy.memory(), monotonic()
            async with Pulse(proxy.port) as pulse:
                sent = [client.call(TASK_TOOL, seconds=1, **bulk) for client, bulk in zip(clients, calls, strict=True)]
                refusals = await asyncio.gather(*map(_see_through, sent))
            seconds = monotonic() - began
            await upstream.check_ran_once([call.key for call in sent])
            memory = (proxy.peak_memory() - idle) / (budget_mib * MIB)
    return [
        Row(f"{label}: peak memory over idle, against a budget of {budget_mib} MiB", memory, TIMES, must=1.5, aim=1.1),
        Row(f"{label}: longest pause", pulse.longest, **PAUSE),
        Row(f"{label}: time until all are answered", seconds, " s"),
        Row(f"{label}: refusals as not_started", sum(refusals)),
    ]


async def _see_through(call: Call) -> int:
    """Call again for as long as that is said to be safe. Returns how often it was."""
    refusals = 0
    while True:
        try:
            await call.check()
        except Failed as failure:
            if failure.facts.get("outcome") != "not_started":
                raise
        else:
            return refusals
        refusals += 1
        await asyncio.sleep(_RETRY_SECONDS)
        await call.client.reconnect()
        call = call.repeat()
