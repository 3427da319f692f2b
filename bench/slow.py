"""A modest call beside clients that read large results, or send large requests, over slow links."""

import asyncio
from contextlib import ExitStack, closing, suppress
from math import inf
from pathlib import Path
from time import monotonic

from bench.client import Call, Client
from bench.contract import QUICK_TOOL, TASK_TOOL, filler
from bench.report import MIB, TIMES, Row
from bench.servers import proxied

_BUDGET_MIB = 64
_SLOW_CLIENTS = 4
_BYTES_PER_SECOND = 400_000
_LARGE_MIB = 12
_MODEST_BYTES = 400_000
_PATIENCE_SECONDS = 15


async def measure(folder: Path, scale: float) -> list[Row]:
    size = int(_LARGE_MIB * MIB * scale)
    loads = {
        f"{_SLOW_CLIENTS} clients that read {size / MIB:.3g} MiB at 400 kB/s": {"size": size},
        f"{_SLOW_CLIENTS} clients that send {size / MIB:.3g} MiB at 400 kB/s": {"filler": filler("text", size)},
    }
    return [row for label, bulk in loads.items() for row in await _beside(folder, label, bulk)]


async def _beside(folder: Path, label: str, bulk: dict) -> list[Row]:
    async with proxied(folder, max_buffered_mib=_BUDGET_MIB) as (proxy, upstream):
        with ExitStack() as stack:
            clients = [await Client.connect(proxy.port) for _ in range(_SLOW_CLIENTS + 1)]
            quick, *slow = (stack.enter_context(closing(client)) for client in clients)
            await quick.call(TASK_TOOL, seconds=0).check()
            proxy.announce(label)
            idle, calls = proxy.memory(), []
            for client in slow:
                client.connection.bytes_per_second = _BYTES_PER_SECOND
                calls.append(client.call(TASK_TOOL, seconds=0, **bulk))
                await asyncio.sleep(1)  # Large requests that ended together would be refused for lack of room.

            served = asyncio.gather(*map(Call.check, calls), return_exceptions=True)
            longest = await _time_modest_call(quick)
            while not served.done() and longest < inf:
                await asyncio.wait([served], timeout=1)
                longest = max(longest, await _time_modest_call(quick))
            whole = sum(not isinstance(each, BaseException) for each in await served)
            await upstream.check_ran_once([call.key for call in calls])
            memory = (proxy.peak_memory() - idle) / (_BUDGET_MIB * MIB)
    return [
        Row(f"Slowest call with a 400 kB request and result, beside {label}", longest, " s", must=2),
        Row(f"{label}: answered on their first connection", whole, must=_SLOW_CLIENTS, at_least=True),
        Row(f"{label}: peak memory over idle, against a budget of {_BUDGET_MIB} MiB", memory, TIMES, must=1.5),
    ]


async def _time_modest_call(client: Client) -> float:
    began, call = monotonic(), client.call(QUICK_TOOL, size=_MODEST_BYTES, filler=filler("text", _MODEST_BYTES))
    with suppress(TimeoutError):
        await asyncio.wait_for(call.check(), _PATIENCE_SECONDS)
        return monotonic() - began
    return inf
