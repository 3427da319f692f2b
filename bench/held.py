"""Memory, CPU and promptness while tasks are held."""

import asyncio
from contextlib import closing
from pathlib import Path
from statistics import median
from time import monotonic
from typing import NamedTuple

from bench.client import Client
from bench.connection import get
from bench.contract import POLL_SECONDS, QUICK_TOOL, TASK_TOOL, Wrong
from bench.crowd import Crowd
from bench.report import KIB, MIB, TIMES, Row, ratio
from bench.servers import Proxy, Upstream, proxied, unpack
from mcp_task_proxy.settings import Settings

KEEPALIVE_SECONDS = Settings.model_fields["keepalive_seconds"].default
MEMORY = "memory per task"
WINDOWS = 3
_WARM_UP_CALLS = 10  # few, since the memory that they free would be reused unseen
_PROBE_PAUSE_SECONDS = 0.05


class Load(NamedTuple):
    memory: float
    """Bytes a task."""
    cpu: float
    """Seconds a task each second."""
    rows: list[Row]


class Window(NamedTuple):
    seconds: float
    cpu_seconds: float
    polls: int
    longest_poll_gap: float


async def measure(folder: Path, tasks: int, ramp: float, window: float, baseline: str) -> list[Row]:
    source = unpack(folder, baseline)
    tenth = max(tasks // 10, 1)
    few, many = [await _hold(folder, count, ramp, window) for count in (tenth, tasks)]
    before = await _hold(folder, tasks, ramp, window, source)
    against = f"{tasks:,} against {tenth:,}"
    return [
        Row(f"Memory per held task, at {tasks:,}", many.memory / KIB, " KiB", must=28, aim=21),
        Row(
            f"CPU for {tasks:,} held tasks, against {baseline}",
            ratio(many.cpu, before.cpu),
            TIMES,
            must=1,
            aim=0.5,
            on_page=False,
        ),
        Row(f"Memory per held task, {against}", ratio(many.memory, few.memory), TIMES, must=1.3, aim=1),
        Row(f"CPU per held task, {against}", ratio(many.cpu, few.cpu), TIMES, must=1.3, aim=1),
        *few.rows,
        *many.rows,
        Row(f"{tasks:,} held by {baseline}: memory for each", before.memory / KIB, " KiB"),
        Row(f"{tasks:,} held by {baseline}: share of one core", before.cpu * tasks * 100, "%"),
    ]


async def _hold(folder: Path, count: int, ramp: float, window: float, source: Path | None = None) -> Load:
    label = f"{count:,} held"
    async with proxied(folder, source=source) as (proxy, upstream):
        with closing(Crowd(proxy, upstream)) as crowd, closing(await Client.connect(proxy.port)) as client:
            for _ in range(_WARM_UP_CALLS):
                await client.call(TASK_TOOL, seconds=0).check()
            idle = proxy.memory()
            await crowd.gather(count, ramp)
            await asyncio.sleep(window)  # the early polls die down
            proxy.announce(f"{label}: steady")
            windows = [await _watch(proxy, upstream, window) for _ in range(WINDOWS)]
            memory = (proxy.memory() - idle) / count
            health, quick = await _probe(client, window / 2)
            delivery = await crowd.deliver(label)
            peak = proxy.peak_memory()

    silence = max(call.response.longest_silence for call in crowd.calls)
    cpu = median(each.cpu_seconds / each.seconds for each in windows) / count
    seconds, cpu_seconds, polls, _ = map(sum, zip(*windows, strict=True))
    details = [
        (MEMORY, memory / KIB, " KiB"),
        ("the process's peak memory", peak / MIB, " MiB"),
        ("CPU per task each second", cpu * 1e6, " µs"),
        ("share of one core", cpu * count * 100, "%"),
        ("CPU per poll, keepalives included", ratio(cpu_seconds * 1000, polls), " ms"),
        (f"mean poll interval, for a hint of {POLL_SECONDS} s", ratio(count * seconds, polls), " s"),
        ("longest poll interval", max(each.longest_poll_gap for each in windows), " s"),
        *_latencies("new session and held call, while ramping up", crowd.waits),
        *_latencies("/healthz", health),
        *_latencies("quick call", quick),
    ]
    keepalives = Row(f"{label}: longest gap between keepalives", silence, " s", must=2 * KEEPALIVE_SECONDS)
    return Load(memory, cpu, [keepalives, *(Row(f"{label}: {name}", *rest) for name, *rest in details), *delivery])


async def _watch(proxy: Proxy, upstream: Upstream, seconds: float) -> Window:
    await upstream.control("polls")
    began, cpu_before = monotonic(), proxy.cpu_seconds()
    await asyncio.sleep(seconds)
    polls = await upstream.control("polls")
    return Window(monotonic() - began, proxy.cpu_seconds() - cpu_before, polls["count"], polls["longestGap"])


async def _probe(client: Client, seconds: float) -> tuple[list[float], list[float]]:
    """Time health checks and quick calls, apart from the windows so as not to add to their CPU."""
    health, quick, deadline = [], [], monotonic() + seconds
    while (began := monotonic()) < deadline:
        if (status := (await get(client.port, "/healthz")).status) != 200:
            raise Wrong(f"/healthz gave HTTP {status}")
        health.append((checked := monotonic()) - began)
        await client.call(QUICK_TOOL).check()
        quick.append(monotonic() - checked)
        await asyncio.sleep(_PROBE_PAUSE_SECONDS)
    return health, quick


def _latencies(name: str, seconds: list[float]) -> list[tuple[str, float, str]]:
    return [(f"{name}, median", median(seconds) * 1000, " ms"), (f"{name}, slowest", max(seconds) * 1000, " ms")]
