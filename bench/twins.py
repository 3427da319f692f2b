"""Calls with the same arguments, made at once. All must run, and none may cost more for the others."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from bench.client import Call, Client
from bench.contract import TASK_TOOL, Wrong
from bench.report import TIMES, Row, ratio
from bench.servers import STORES, Proxy, Upstream, proxied

_HINT_SECONDS = 2


async def measure(folder: Path, store: str, count: int) -> list[Row]:
    tenth, rows = max(count // 10, 1), []
    # Early polls would make the cost depend on how long the calls took to arrive.
    async with proxied(folder, store, early_polls=False) as (proxy, upstream):
        await _cost(proxy, upstream, "warm-up", tenth, one_session=False)
        for sessions, one_session in (("one session", True), ("a session each", False)):
            few, many = [
                await _cost(proxy, upstream, f"{each} in {sessions}", each, one_session=one_session)
                for each in (tenth, count)
            ]
            name = f"CPU per call for {count:,} identical calls in {sessions} on {STORES[store]}"
            rows += [
                Row(f"{name}, against {tenth:,}", ratio(many, few), TIMES, must=1.5, aim=1),
                Row(name, many * 1000, " ms"),
            ]
    return rows


async def _cost(proxy: Proxy, upstream: Upstream, key: str, count: int, *, one_session: bool) -> float:
    """CPU seconds a call, from its request to its answer."""
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(await Client.connect(proxy.port)))]
        while len(clients) < count:
            client = await (clients[0].sibling() if one_session else Client.connect(proxy.port))
            clients.append(stack.enter_context(closing(client)))
        before = proxy.cpu_seconds()
        calls = [client.call(TASK_TOOL, key=key, hint=_HINT_SECONDS) for client in clients]
        await asyncio.gather(*map(Call.held, calls))
        await upstream.control("finish")
        await asyncio.gather(*map(Call.check, calls))
        spent = proxy.cpu_seconds() - before
    if (runs := (await upstream.runs()).get(key)) != count:
        raise Wrong(f"{count} identical calls ran {runs} times")
    return spent / count
