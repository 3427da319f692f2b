"""The gauges that are measured at each scrape of `/metrics`."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import nan

from mcp_task_proxy.core.record import TOOL_CALL, Phase
from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.runtime import records
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.upstream.server import Upstream

PING_SECONDS: float = 30
"""A scrape pings an upstream that has had no request for this long, so that `upstream_up` does not go stale."""
_STORE_SECONDS = 0.5


class Gauges:
    def __init__(self, service: CallService, served: Callable[[], list[Upstream]]) -> None:
        self._service, self._served = service, served
        self._upstreams: dict[str, Upstream] = {}
        """The upstreams, by name. One that a reload removed stays here, so that its gauges return to zero."""
        self._pinged_at: dict[str, float] = {}

    async def measure(self) -> None:
        served = self._served()
        self._upstreams |= {upstream.route.name: upstream for upstream in served}
        self._measure_calls()
        self._measure_upstreams(served)
        # While the store is slow or down, these gauges keep their last values, and the `store_up` metric shows why.
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_STORE_SECONDS):
                for upstream in self._upstreams.values():
                    count = await self._service.buffer.store.count(records.unknown_tag(upstream.id))
                    upstream.metrics.unknown_outcomes.set(count)

    def _measure_calls(self) -> None:
        """Set the gauges for running calls, undelivered results and locks that await an operator.

        Every replica has a copy of these calls, but only one counts each, so that the replicas' gauges can be summed.
        """
        service = self._service
        undelivered, locks = Counter[str](), Counter[str]()
        oldest_running, oldest_undelivered = dict[str, float](), dict[str, float]()
        now, alive = service.clock.now(), service.membership.alive
        for live in service.repository.calls.values():
            call, name = live.call, live.upstream.route.name
            if call.method != TOOL_CALL or call.phase is Phase.QUEUED or not service.supervisor.speaks_for(live):
                continue
            if call.outcome or call.phase in (Phase.PARKED, Phase.UNREACHABLE):
                locks[name] += call.holds_lock
            if not call.outcome:
                oldest_running[name] = max(oldest_running.get(name, 0), now - call.started_at)
            elif call.held and call.undelivered and call.awaited and not call.is_attached_at(alive):
                undelivered[name] += 1
                oldest_undelivered[name] = max(oldest_undelivered.get(name, 0), now - call.since)
        for name, upstream in self._upstreams.items():
            upstream.metrics.oldest_running_seconds.set(oldest_running.get(name, 0))
            upstream.metrics.undelivered_results.set(undelivered[name])
            upstream.metrics.oldest_undelivered_seconds.set(oldest_undelivered.get(name, 0))
            upstream.metrics.locks_awaiting_operator.set(locks[name])

    def _measure_upstreams(self, served: list[Upstream]) -> None:
        """Set `upstream_up` from each upstream's latest request, and ping idle upstreams for the next scrape."""
        for upstream in self._upstreams.values():
            is_up = upstream.http.is_up
            upstream.metrics.upstream_up.set(nan if is_up is None or upstream.retired else is_up)

        # Do not ping an upstream that is running a call with no task. Its tool may block the whole server, which would
        # then be reported as down.
        busy = {live.upstream for live in self._service.supervisor.unfinished if live.call.phase is Phase.SENDING}
        now = asyncio.get_running_loop().time()
        for upstream in served:
            idle_since = max(self._pinged_at.setdefault(upstream.id, now), upstream.http.contact_at or 0)
            if now >= idle_since + PING_SECONDS and upstream not in busy:
                self._pinged_at[upstream.id] = now
                upstream.in_background(upstream.ping())
