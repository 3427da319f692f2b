"""`mcp-task-proxy adapt`: CPU for a quick call beside PyPI's mcp-proxy, and memory for running calls."""

import asyncio
import sys
from contextlib import AsyncExitStack, closing
from pathlib import Path
from statistics import median
from time import monotonic

from msgspec import json

from bench.client import Client
from bench.contract import QUICK_TOOL, TASK_TOOL, Wrong
from bench.report import MIB, TIMES, Row, ratio
from bench.servers import ROOT, Proxy, Server
from bench.stdio_server import LEDGER_TOOL

MCP_PROXY = ROOT / ".clients/mcp-proxy/bin/mcp-proxy"
_STDIO_SERVER = [sys.executable, "-m", "bench.stdio_server"]
_UNIT = " ms of CPU a call"
_POLLED_SECONDS = 2


def _adapter(folder: Path) -> Server:
    server = Server(folder, "adapt")
    server.command = [sys.executable, "-m", "mcp_task_proxy", "adapt", "--port", server.port, "--", *_STDIO_SERVER]
    server.environment["PYTHONPATH"] = str(ROOT / "proxy")
    return server


def _mcp_proxy(folder: Path) -> Server:
    if not MCP_PROXY.exists():
        raise Wrong(f"{MCP_PROXY} is missing: `make bench` installs it")
    server = Server(folder, "mcp-proxy")
    server.command = [MCP_PROXY, "--port", server.port, "--log-level", "WARNING", "--", *_STDIO_SERVER]
    return server


async def measure(folder: Path, at_once: int, rounds: int, seconds: float, running: int) -> list[Row]:
    return await _quick_calls(folder, at_once, rounds, seconds) + await _running_calls(folder, running)


async def _quick_calls(folder: Path, at_once: int, rounds: int, seconds: float) -> list[Row]:
    """The same legacy clients call the same stdio server, through `serve` and `adapt` or through mcp-proxy."""
    async with AsyncExitStack() as stack:
        adapter = await stack.enter_async_context(_adapter(folder))
        proxy = await stack.enter_async_context(Proxy(folder, adapter))
        peer = await stack.enter_async_context(_mcp_proxy(folder))
        ours, theirs = [
            [stack.enter_context(closing(await Client.connect(server.port))) for _ in range(at_once)]
            for server in (proxy, peer)
        ]
        costs = [
            await _costs(ours, [adapter, proxy], seconds) + await _costs(theirs, [peer], seconds)
            for _ in range(rounds + 1)
        ][1:]  # The first round only warms up.
    alone = median(ratio(adapt, other) for adapt, _, other in costs)
    together = median(ratio(adapt + serve, other) for adapt, serve, other in costs)
    adapt_cost, _, peer_cost = map(median, zip(*costs, strict=True))
    return [
        Row("CPU of adapt for a quick call, against mcp-proxy", alone, TIMES, must=1, aim=0.5),
        Row("CPU of adapt and serve together, against mcp-proxy", together, TIMES, must=1, aim=0.5),
        Row(f"adapt, {at_once} at once", adapt_cost * 1000, _UNIT),
        Row(f"mcp-proxy, {at_once} at once", peer_cost * 1000, _UNIT),
    ]


async def _costs(clients: list[Client], servers: list[Server], seconds: float) -> list[float]:
    """Each server's CPU seconds for a call, while every client calls again as soon as it is answered."""
    keys, deadline = [], monotonic() + seconds

    async def keep_calling(client: Client) -> None:
        await client.reconnect()  # mcp-proxy closes a connection that was idle during the other's turn.
        while not keys or monotonic() < deadline:
            await (call := client.call(QUICK_TOOL)).check()
            keys.append(call.key)

    before = [server.cpu_seconds() for server in servers]
    await asyncio.gather(*map(keep_calling, clients))
    spent = [server.cpu_seconds() - start for server, start in zip(servers, before, strict=True)]
    await _finish_and_check_runs(clients[0], keys)
    return [each / len(keys) for each in spent]


async def _running_calls(folder: Path, count: int) -> list[Row]:
    async with _adapter(folder) as adapter, Proxy(folder, adapter) as proxy, AsyncExitStack() as stack:
        first = stack.enter_context(closing(await Client.connect(proxy.port)))
        await first.call(QUICK_TOOL).check()
        await first.call(LEDGER_TOOL).result()
        idle = adapter.memory()
        calls = [stack.enter_context(closing(await first.sibling())).call(TASK_TOOL) for _ in range(count)]
        await asyncio.gather(*(call.held() for call in calls))
        while adapter.log.read_text().count("call held") < count:
            await asyncio.sleep(0.2)
        before = adapter.cpu_seconds()
        await asyncio.sleep(_POLLED_SECONDS)
        share, grown = (adapter.cpu_seconds() - before) / _POLLED_SECONDS, adapter.peak_memory() - idle
        await _finish_and_check_runs(first, [call.key for call in calls])
        await asyncio.gather(*(call.check() for call in calls))
    return [
        Row(f"Peak memory of adapt for {count:,} running calls, over idle", grown / MIB, " MiB", must=50, aim=25),
        Row("adapt: memory when idle", idle / MIB, " MiB"),
        Row(f"adapt with {count:,} running calls: share of one core", share * 100, "%"),
    ]


async def _finish_and_check_runs(client: Client, keys: list[str]) -> None:
    ledger = await client.call(LEDGER_TOOL).result()
    if json.decode(ledger["content"][0]["text"]) != dict.fromkeys(keys, 1):
        raise Wrong("a call to the stdio server did not run exactly once")
