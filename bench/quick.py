"""CPU for a quick legacy `tools/call`, beside the peers."""

import asyncio
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from statistics import median
from time import monotonic

from bench import servers
from bench.client import Client
from bench.contract import QUICK_TOOL
from bench.report import TIMES, Row
from bench.servers import Proxy, Redis, Server, Upstream

PROXY = "mcp-task-proxy"
PEERS = {
    "echo": ("Starlette echo", servers.echo),
    "fastmcp": ("FastMCP as shipped", servers.fastmcp),
    "fastmcp-one-ca": ("FastMCP without CA loading", servers.fastmcp_with_one_certificate),
    "nginx": ("nginx", servers.nginx),
}
UNIT = " ms of CPU a call"


@dataclass
class Contestant:
    label: str
    server: Server
    clients: list[Client]
    costs: list[float] = field(default_factory=list)
    """CPU seconds a call, in each round."""

    @property
    def cost(self) -> float:
        return median(self.costs)

    async def play(self, upstream: Upstream, seconds: float) -> float:
        keys = await self._call_for(0)  # reopens the upstream connections that expired between rounds
        before = self.server.cpu_seconds()
        measured = await self._call_for(seconds)
        spent = self.server.cpu_seconds() - before
        if self.server.name != "echo":
            await upstream.check_ran_once(keys + measured)
        return spent / len(measured)

    async def _call_for(self, seconds: float) -> list[str]:
        """Each client calls at least once, and again as soon as it is answered."""
        keys, deadline = [], monotonic() + seconds

        async def keep_calling(client: Client) -> None:
            while True:
                call = client.call(QUICK_TOOL)
                await call.check()
                keys.append(call.key)
                if monotonic() >= deadline:
                    return

        await asyncio.gather(*map(keep_calling, self.clients))
        return keys


async def measure(
    folder: Path, peers: list[str], stores: list[str], at_once: int, rounds: int, seconds: float
) -> list[Row]:
    async with AsyncExitStack() as stack:

        async def enter(label: str, server: Server, clients: int) -> Contestant:
            session = server.name in ("proxy", "fastmcp")  # the others have no sessions to give
            connected = [await Client.connect(server.port, session=session) for _ in range(clients)]
            return Contestant(label, server, [stack.enter_context(closing(client)) for client in connected])

        upstream = await stack.enter_async_context(Upstream(folder))
        proxy = await stack.enter_async_context(Proxy(folder, upstream))
        contestants = {
            "proxy": await enter(PROXY, proxy, at_once),
            "crowded": await enter(PROXY, proxy, 10 * at_once),
        }
        if "redis" in stores:
            replica = Proxy(folder, upstream, await stack.enter_async_context(Redis(folder)))
            contestants["redis"] = await enter(f"{PROXY} on Redis", await stack.enter_async_context(replica), at_once)
        for name in peers:
            label, peer = PEERS[name]
            contestants[name] = await enter(label, await stack.enter_async_context(peer(folder, upstream)), at_once)

        for contestant in contestants.values():
            await contestant.play(upstream, seconds / 2)
        for number in range(1, rounds + 1):
            proxy.announce(f"quick calls: round {number} of {rounds}")
            for contestant in contestants.values():
                contestant.costs.append(await contestant.play(upstream, seconds))
    return _rows(contestants, at_once)


def _rows(contestants: dict[str, Contestant], at_once: int) -> list[Row]:
    def ratio(name: str, other: str) -> float:
        """Taken within each round, so that a drift in the machine's speed cancels out."""
        pairs = zip(contestants[name].costs, contestants[other].costs, strict=True)
        return median(cost / base if base else inf for cost, base in pairs)

    rows = []
    if "echo" in contestants:
        name = f"CPU for a quick call, {at_once} at once, against the echo"
        rows.append(Row(name, ratio("proxy", "echo"), TIMES, must=5, aim=4))
    if "redis" in contestants:
        name = "CPU for a quick call on Redis, against SQLite"
        rows.append(Row(name, ratio("redis", "proxy"), TIMES, must=1.4, aim=1.1))
    for peer, must, aim in (("fastmcp", 50, 100), ("fastmcp-one-ca", 8, 20)):
        if peer in contestants:
            name = f"Cheaper than {contestants[peer].label}"
            rows.append(Row(name, ratio(peer, "proxy"), TIMES, must, aim, at_least=True))
    name = f"CPU per call at {10 * at_once} at once, against {at_once}"
    rows.append(Row(name, ratio("crowded", "proxy"), TIMES, must=1.5, aim=1))
    return rows + [
        Row(f"{each.label}, {len(each.clients)} at once", each.cost * 1000, UNIT) for each in contestants.values()
    ]
