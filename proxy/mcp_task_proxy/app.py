"""The parts put together, and the order in which they start and stop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from logging import ERROR
from time import time

from mcp_task_proxy.calls import events as on
from mcp_task_proxy.calls import table
from mcp_task_proxy.calls.cluster import TICK_SECONDS, Cluster
from mcp_task_proxy.calls.desk import Desk
from mcp_task_proxy.calls.model import Outcome
from mcp_task_proxy.calls.registry import Registry
from mcp_task_proxy.downstream import web
from mcp_task_proxy.downstream.authenticator import Authenticator
from mcp_task_proxy.downstream.endpoint import Endpoint
from mcp_task_proxy.downstream.exchange import Site
from mcp_task_proxy.downstream.pace import Pace
from mcp_task_proxy.downstream.sessions import Sessions
from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Store, store_at
from mcp_task_proxy.store.journal import Journal
from mcp_task_proxy.upstream.catalog import Catalog
from mcp_task_proxy.upstream.http import Transport
from mcp_task_proxy.upstream.server import Upstream

_LAST_WORDS_SECONDS = 2
_CHECK_SECONDS = 0.02


def create_app(settings: Settings) -> web.App:
    """The proxy as an ASGI app, for a server that runs the lifespan protocol."""
    return Proxy(settings).app


class Proxy:
    def __init__(self, settings: Settings, transport: Transport | None = None, store: Store | None = None) -> None:
        settings.check_servable()
        metrics = Metrics(Outcome)
        self.store = store or store_at(settings.store)
        self._settings = settings
        self._upstreams = [Upstream(route, metrics, transport) for route in settings.routes()]
        self._journal = Journal(self.store)
        self._registry = Registry(settings, self._journal)
        self._cluster = Cluster(self._registry, self._upstreams)
        self._desk = Desk(settings, self._registry, self._cluster)
        self._sessions = Sessions(settings.max_sessions, self._registry, self._cluster)
        self._pace = Pace(settings)
        self._endpoints = [
            (
                each,
                Endpoint(
                    Site(each, Catalog(each), self._desk, self._sessions, self._pace),
                    Authenticator(settings, each.route),
                ),
            )
            for each in self._upstreams
        ]
        metrics.held_calls.set_function(self._registry.count_held)
        metrics.store_up.set_function(lambda: self._journal.healthy and self._cluster.reachable)
        self.app = web.build(settings, self._endpoints, self._pace, metrics, self.running)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.store.close)
            for upstream in self._upstreams:
                stack.push_async_callback(upstream.http.close)
            try:
                await self.store.open()
            except StoreUnavailable as error:
                self._journal.warn(error)
            await self._cluster.tick()
            writer = _keep_running(self._journal.run)
            chores = [_keep_running(self._cluster.run), _keep_running(self._sessions.run)]
            try:
                if self._registry.peers:  # until they notice this one, they trust their own memory
                    await asyncio.sleep(2 * TICK_SECONDS)
                yield
            finally:
                await _cancel(*chores)
                for _, endpoint in self._endpoints:
                    endpoint.listeners.close_all()
                await self._desk.stop()
                await self._registry.stop()
                await self._journal.committed()
                await _cancel(writer)
                await self._last_write()

    async def drain(self) -> None:
        """End every response. Tasks go on upstream, for the next process or another replica to pick up."""
        registry, pace = self._registry, self._pace
        self._cluster.draining = True
        deadline = time() + self._settings.drain_seconds
        pace.drain(by=deadline + _LAST_WORDS_SECONDS)
        await _until(lambda: not pace.open_replies and not registry.unstored_work(), deadline)
        for live in registry.unstored_work():
            live.send(on.Ended(Outcome.UNKNOWN, table.INTERRUPTED))
        pace.drain(by=time())
        await _until(lambda: not pace.open_replies, time() + _LAST_WORDS_SECONDS)

    async def _last_write(self) -> None:
        try:
            if self._journal.has_work:
                await self._journal.flush()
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


async def _until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time() < deadline:
        await asyncio.sleep(_CHECK_SECONDS)


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
