"""The soak's traffic: what clients do, well and badly, and the account of what became of it."""

import asyncio
from collections import Counter
from contextlib import closing
from random import Random
from time import monotonic

from bench.client import Call, Client, Failed, Refused, proxy_facts
from bench.contract import QUICK_TOOL, TASK_TOOL, Wrong
from bench.servers import Proxy, Upstream

_AWAY_SECONDS = 1
_TASK_SECONDS = (3, 6)
_PATIENCE_SECONDS = 90
_OUTAGE_MARGIN_SECONDS = 1
_RESULT_BYTES = 2000
_RUNS_IN_AN_OUTAGE = {"not_started": (0,), "unknown": (0, 1)}


class Visits:
    """Each visit is a new client with a new session."""

    def __init__(self, proxy: Proxy, upstream: Upstream) -> None:
        self._proxy, self._upstream = proxy, upstream
        self._random = Random(0)
        self._outage_ends_at = 0.0
        self._kinds = {
            "sessions of five quick calls": self._quick,
            "tasks awaited": self._await,
            "streams cut and resumed": self._cut,
            "repeats that rejoined": self._repeat,
            "calls cancelled": self._cancel,
            "calls abandoned": self._abandon,
            "sessions abandoned": self._idle,
        }
        self.tally: Counter[str] = Counter()
        self.faults: list[str] = []
        self.allowed_runs: dict[str, tuple[int, ...]] = {}
        """How often each call may have run, by its key."""
        self.cancelled: set[str] = set()

    async def visit(self, number: int) -> None:
        name, act = list(self._kinds.items())[number % len(self._kinds)]
        began = monotonic()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                with closing(await Client.connect(self._proxy.port)) as client:
                    await asyncio.sleep(_AWAY_SECONDS)  # so that an outage finds open sessions about to call
                    await act(client)
        except (Wrong, OSError) as error:
            if began < self._outage_ends_at and (excuse := self._excuse(error)):
                self.tally[excuse] += 1
            else:
                self.faults.append(f"{name}: {error!r}")
        else:
            self.tally[name] += 1

    async def outage(self, seconds: float) -> None:
        self._outage_ends_at = monotonic() + seconds + _OUTAGE_MARGIN_SECONDS
        await self._upstream.control("outage", seconds=seconds)
        await asyncio.sleep(seconds + _OUTAGE_MARGIN_SECONDS)
        self.tally["upstream outages"] += 1

    def _excuse(self, error: Exception) -> str | None:
        """An outage may keep a session or a call from starting, or hide whether it did. It may not lose a task."""
        if isinstance(error, Refused) and "the upstream" in str(error):  # in its own words, or the relay's
            return "sessions refused in an outage"
        if not isinstance(error, Failed) or "taskId" in error.facts:
            return None
        if (outcome := error.facts.get("outcome")) not in _RUNS_IN_AN_OUTAGE:
            return None
        self.allowed_runs[error.key] = _RUNS_IN_AN_OUTAGE[outcome]
        return f"calls answered {outcome} in an outage"

    def _call(self, client: Client, tool: str, **arguments: object) -> Call:
        call = client.call(tool, size=_RESULT_BYTES, **arguments)
        self.allowed_runs[call.key] = (1,)
        return call

    async def _hold(self, client: Client, seconds: float | None = None) -> Call:
        call = self._call(client, TASK_TOOL, seconds=seconds or self._random.uniform(*_TASK_SECONDS))
        await call.held()
        return call

    async def _hold_and_leave(self, client: Client) -> Call:
        call = await self._hold(client)
        client.close()
        await asyncio.sleep(_AWAY_SECONDS)
        return call

    async def _quick(self, client: Client) -> None:
        for _ in range(5):
            await self._call(client, QUICK_TOOL).check()
        await client.end_session()

    async def _await(self, client: Client) -> None:
        await (await self._hold(client)).check()

    async def _cut(self, client: Client) -> None:
        call = await self._hold_and_leave(client)
        await call.resume()
        await call.check()

    async def _repeat(self, client: Client) -> None:
        call = await self._hold_and_leave(client)
        await client.reconnect()
        if not proxy_facts(await call.repeat().check()).get("rejoined"):
            raise Wrong(f"{call.key} did not rejoin")

    async def _cancel(self, client: Client) -> None:
        call = await self._hold(client, seconds=30)
        with closing(await client.sibling()) as second:
            await second.notify("notifications/cancelled", {"requestId": call.id, "reason": "no longer wanted"})
        if proxy_facts(result := await call.result()).get("outcome") != "cancelled":
            raise Failed(call, result)
        self.cancelled.add(call.key)

    async def _abandon(self, client: Client) -> None:
        await self._hold(client)

    async def _idle(self, client: Client) -> None:
        await client.request("ping", {})
