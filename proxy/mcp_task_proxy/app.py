"""The parts put together, and the order in which they start and stop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from logging import ERROR, WARNING
from time import monotonic

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import INTERRUPTED, Outcome
from mcp_task_proxy.core.response import PROBE_SECONDS
from mcp_task_proxy.downstream import web
from mcp_task_proxy.downstream.authenticator import Authenticator
from mcp_task_proxy.downstream.endpoint import Endpoint
from mcp_task_proxy.downstream.exchange import RouteContext, client_table
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.sessions import Sessions
from mcp_task_proxy.errors import StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.logs import log
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers import Observers
from mcp_task_proxy.runtime.replicas import TICK_SECONDS
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.store import Store, store_at
from mcp_task_proxy.upstream.http import Transport
from mcp_task_proxy.upstream.legacy import LegacyDriver
from mcp_task_proxy.upstream.modern import ModernDriver
from mcp_task_proxy.upstream.server import Upstream

_LAST_WORDS_SECONDS = 2
_CHECK_SECONDS = 0.02
_TICKS_PER_WARNING = 120


def create_app(settings: Settings) -> web.App:
    """The proxy as an ASGI app, for a server that runs the lifespan protocol."""
    return Proxy(settings).app


class Proxy:
    def __init__(self, settings: Settings, transport: Transport | None = None, store: Store | None = None) -> None:
        settings.check_servable()
        self.store = store or store_at(settings.store)
        self._settings, self._transport = settings, transport
        self._metrics = metrics = Metrics(Outcome)
        self._service = service = CallService(settings, self.store)
        self._sessions = Sessions(settings.max_sessions, service)
        self._open_replies: dict[Reply, None] = {}
        self._endpoints = [self._serve(route) for route in settings.routes()]
        self.observers = Observers(service, metrics)
        service.membership.is_idle = lambda: not (service.repository.calls or self._open_replies)
        metrics.held_calls.set_function(lambda: sum(live.call.held for live in service.supervisor.unfinished))
        metrics.store_up.set_function(lambda: service.buffer.healthy and service.membership.beating)
        self.app = web.build(settings, self._endpoints, service.deadlines, metrics, self.running)

    def _serve(self, route: Route) -> tuple[Upstream, Endpoint]:
        upstream = Upstream(route, self._metrics, self._service.budget, self._transport)
        modern, legacy = ModernDriver(upstream), LegacyDriver(upstream, self._settings.upstream_outage_seconds)
        for driver in (modern, legacy):
            self._service.repository.drivers[upstream.id, driver.name] = driver
        clients = client_table(self._settings)
        context = RouteContext(upstream, modern, legacy, self._service, self._sessions, clients, self._open_replies)
        return upstream, Endpoint(context, Authenticator(self._settings, route))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        service = self._service
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.observers.running(self._settings.audit_file))
            stack.push_async_callback(self.store.close)
            stack.push_async_callback(self._last_write)
            await self._join()
            for chore in (service.membership.run, service.buffer.run, service.buffer.run_large):
                stack.push_async_callback(_cancel, _keep_running(chore))
            stack.push_async_callback(service.buffer.committed)
            stack.push_async_callback(self._close_upstreams)
            await service.feed.read()
            await service.membership.heartbeat()  # adopts what that has shown to be orphaned
            for chore in (service.feed.run, self._sessions.run):
                stack.push_async_callback(_cancel, _keep_running(chore))
            if service.membership.peers:  # until they notice this one, they trust their own memory
                await asyncio.sleep(2 * TICK_SECONDS)
            yield

    async def drain(self) -> None:
        """End every response. Tasks go on upstream, for the next process or another replica to pick up."""
        supervisor, seconds = self._service.supervisor, self._settings.drain_seconds
        supervisor.adopts = False
        self._end_responses(within=seconds + _LAST_WORDS_SECONDS)
        await _until(lambda: not self._open_replies and not supervisor.without_task(), seconds)
        for live in supervisor.without_task():
            live.apply(on.Ended(Outcome.UNKNOWN, INTERRUPTED))
        await _until(lambda: not self._open_replies, 3 * PROBE_SECONDS)  # those answers check the line first too
        self._end_responses(within=0)
        await _until(lambda: not self._open_replies, _LAST_WORDS_SECONDS)

    def _end_responses(self, within: float) -> None:
        self._service.deadlines.drain_by = self._service.clock.now() + within
        for reply in self._open_replies:
            reply.waker.wake()

    async def _join(self) -> None:
        """Open the store, and wait for any older release to leave it."""
        try:
            await self.store.open()
        except StoreUnavailable as error:
            self._service.buffer.warn(error)
        for tick in count():
            try:
                await self._service.membership.heartbeat()
            except UpgradeBlocked as error:
                if tick % _TICKS_PER_WARNING == 0:
                    log(WARNING, "waiting to upgrade the store", store=self.store.location, reason=error)
                await asyncio.sleep(TICK_SECONDS)
            else:
                return

    async def _close_upstreams(self) -> None:
        for _, endpoint in self._endpoints:
            endpoint.listeners.close_all()
        await self._service.supervisor.stop()
        for upstream, _ in self._endpoints:
            await upstream.close()

    async def _last_write(self) -> None:
        try:
            await self._service.buffer.flush_all()
        except StoreUnavailable as error:
            log(ERROR, "stopping with calls that the store never got", reason=error)


def _keep_running(chore: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Every call depends on these loops, so a bug in one must be loud and must not end it."""

    async def supervise() -> None:
        while True:
            try:
                await chore()
            except Exception:
                log(ERROR, "internal error", exc_info=True)
                await asyncio.sleep(1)

    return asyncio.create_task(supervise())


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(_CHECK_SECONDS)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
