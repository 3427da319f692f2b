"""What one large message costs: the rise of the proxy's peak memory, and its longest pause."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from bench.client import Client
from bench.contract import LEGACY, OLDEST, QUICK_TOOL, TASK_TOOL, filler
from bench.pulse import Pulse
from bench.report import MIB, TIMES, Row
from bench.servers import proxied

REQUEST_MIB = 24
RESULT_MIB = 20
PAUSE = {"unit": " s", "must": 0.3, "aim": 0.05}


class Cost(NamedTuple):
    memory: float
    """Against the message's size."""
    pause: float


async def measure(folder: Path, scale: float) -> list[Row]:
    request, result = int(REQUEST_MIB * MIB * scale), int(RESULT_MIB * MIB * scale)
    texts = {
        "a task's result of one text": await _cost(folder, TASK_TOOL, size=result),
        "a quick result of one text": await _cost(folder, QUICK_TOOL, size=result),
        "arguments of one text": await _cost(folder, TASK_TOOL, filler=filler("text", request)),
    }
    arguments = {
        f"arguments of small {shape}": await _cost(folder, TASK_TOOL, filler=filler(shape, request))
        for shape in ("numbers", "objects", "keys")
    }
    results = {
        f"a result of small {shape}, for {revision}": await _cost(folder, TASK_TOOL, revision, size=result, shape=shape)
        for shape, revision in (("objects", LEGACY), ("keys", OLDEST), ("blocks", OLDEST))
    }

    def memory(name: str, costs: dict[str, Cost], must: float) -> Row:
        worst = max(cost.memory for cost in costs.values())
        return Row(f"Peak memory for {name}, against their size", worst, TIMES, must, aim=3)

    def pause(name: str, size: int, costs: dict[str, Cost]) -> Row:
        worst = max(cost.pause for cost in costs.values())
        return Row(f"Longest pause for a {size / MIB:.3g} MiB {name} of small values", worst, **PAUSE)

    rows = [
        memory("arguments or results of one text", texts, must=5),
        memory("arguments of many small values", arguments, must=6),
        memory("results of many small values", results, must=6),
        pause("request", request, arguments),
        pause("result", result, results),
    ]
    for name, cost in (texts | arguments | results).items():
        rows += [Row(f"Peak memory: {name}", cost.memory, TIMES), Row(f"Longest pause: {name}", cost.pause, " s")]
    return rows


async def _cost(folder: Path, tool: str, revision: str = LEGACY, **bulk: object) -> Cost:
    """In a new process, whose high-water mark nothing else has raised."""
    async with proxied(folder) as (proxy, upstream):
        with closing(await Client.connect(proxy.port, revision=revision)) as client:
            await client.call(tool, seconds=0).check()
            before, stored_before = proxy.memory(), proxy.store_bytes()
            async with Pulse(proxy.port) as pulse:
                call = client.call(tool, seconds=0.2, **bulk)
                await call.check()
                while tool == TASK_TOOL and proxy.store_bytes() < stored_before + bulk.get("size", 0) * 0.9:
                    await asyncio.sleep(0.05)
            await upstream.check_ran_once([call.key])
            return Cost((proxy.peak_memory() - before) / (bulk.get("size") or len(bulk["filler"])), pulse.longest)
