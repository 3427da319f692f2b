"""Assembles the proxy from its components, and starts, reloads and stops them in the right order."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from logging import ERROR, WARNING
from math import inf
from time import monotonic

from mcp_task_proxy.core import endings
from mcp_task_proxy.core.locks.turns import STOPPED_IN_QUEUE
from mcp_task_proxy.core.record import Call, Outcome, Phase
from mcp_task_proxy.core.response import PROBE_SECONDS
from mcp_task_proxy.downstream import web
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.sessions import Sessions
from mcp_task_proxy.errors import StartupError, StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.logs import log
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers import Observers
from mcp_task_proxy.observers.gauges import Gauges
from mcp_task_proxy.route_table import RouteTable
from mcp_task_proxy.runtime.left_behind import left_behind
from mcp_task_proxy.runtime.replicas import TICK_SECONDS
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.store import Store, store_at
from mcp_task_proxy.upstream.http import Transport

_LAST_WORDS_SECONDS = 2
_LEASE_OVER_SECONDS = 5
_CHECK_SECONDS = 0.02
_TICKS_PER_WARNING = 120
# The settings that a reload cannot change. `identity_headers` is one because those headers say whose call is whose:
# after a change, a client that came back for a running call would not be recognised as its owner.
_NEED_A_RESTART = ("host", "port", "store_url", "identity_headers", "max_sessions", "max_buffered_mib")


def create_app(settings: Settings) -> web.App:
    """The proxy as an ASGI app, for a server that runs the lifespan protocol."""
    return Proxy(settings).app


class Proxy:
    def __init__(self, settings: Settings, transport: Transport | None = None, store: Store | None = None) -> None:
        settings.check_servable()
        self.store = store or store_at(settings.store)
        self.settings = settings
        self._metrics = metrics = Metrics(Outcome)
        self._service = service = CallService(settings, self.store)
        self._sessions = Sessions(settings.max_sessions, service)
        self._open_replies: dict[Reply, None] = {}
        self._routes = routes = RouteTable(service, self._sessions, self._open_replies, metrics, transport)
        self.observers = Observers(service, metrics)
        metrics.before_render = Gauges(service, lambda: [upstream for upstream, _ in routes.endpoints]).measure
        service.membership.is_idle = lambda: not (service.repository.calls or self._open_replies)
        metrics.held_calls.set_function(lambda: sum(live.call.held for live in service.supervisor.unfinished))
        metrics.store_up.set_function(lambda: service.buffer.healthy and service.membership.beating)
        self.app = web.Web(service.deadlines, metrics, self.running)
        routes.apply(routes.plan(settings))
        self._publish_routes()

    @property
    def routes(self) -> list[Route]:
        return [upstream.route for upstream, _ in self._routes.endpoints]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        service = self._service
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.observers.running(self.settings.audit_file))
            stack.push_async_callback(self.store.close)
            stack.push_async_callback(self._last_write)
            await self._join()
            for chore in (service.membership.run, service.buffer.run, service.buffer.run_large):
                stack.push_async_callback(_cancel, _keep_running(chore))
            stack.push_async_callback(service.buffer.committed)
            stack.push_async_callback(self._close_upstreams)
            await service.feed.read()
            # `feed.read` has loaded the stored calls. The heartbeat now takes over any whose proxy process has died.
            await service.membership.heartbeat()
            for chore in (service.feed.run, self._sessions.run):
                stack.push_async_callback(_cancel, _keep_running(chore))
            stack.push_async_callback(_cancel, asyncio.create_task(self._warn_of_left_behind()))
            # Give the other replicas time to notice this one before it serves anything. Until they do, they may act as
            # if they were alone, without checking the store for this replica's calls.
            if service.membership.peers:
                await asyncio.sleep(2 * TICK_SECONDS)
            yield

    async def reload(self, settings: Settings) -> list[str]:
        """Apply new settings, and return the names of the changed ones that take effect only at a restart.

        Raises `StartupError` if they cannot be used, and then nothing has changed.
        """
        before = self.settings
        if before.requires_token and not (settings.requires_token or settings.allow_anonymous):
            raise StartupError("no token is left, which would let anyone in; give one, or set allow_anonymous")
        fixed = {name: getattr(before, name) for name in _NEED_A_RESTART}
        ignored = [name for name, value in fixed.items() if getattr(settings, name) != value]
        settings = settings.model_copy(update=fixed)
        plan = await asyncio.to_thread(self._routes.plan, settings)  # Loading many certificates takes seconds.
        await self.observers.reopen(settings.audit_file)

        self.settings = self._service.repository.settings = settings
        self._service.deadlines.configure(settings)
        old_clients = [upstream.http for upstream, _ in self._routes.endpoints]
        self._routes.apply(plan)
        await self._routes.load_calls()
        self._publish_routes()
        self._wake_responses()
        for upstream, endpoint in self._routes.endpoints:
            endpoint.feeds.announce_tools_changed(_callers_with_other_tools(before, settings, upstream.route.name))
        for upstream, calls in self._routes.outgoing().items():
            event = "an upstream's removal or new URL waits for its calls"
            log(WARNING, event, upstream=upstream.route.name, calls=calls)
        # Freeing a TLS context takes milliseconds, so the old ones go one at a time, and the loop runs in between.
        while old_clients:
            del old_clients[-1]
            await asyncio.sleep(0)
        return ignored

    def settle(self) -> bool:
        """Stop serving each upstream that a reload removed, once its calls are over.

        Returns whether any removed upstream still has calls, so that this must be called again.
        """
        if self._routes.settle():
            self.app.serve(self.settings, self._routes.endpoints)
        return bool(self._routes.outgoing())

    def _publish_routes(self) -> None:
        self._routes.settle()
        self.app.serve(self.settings, self._routes.endpoints)

    async def drain(self, is_hurried: Callable[[], bool] = lambda: False) -> None:
        """Prepare to stop, by ending every open response.

        A call with a task keeps running on the upstream, and the next proxy process or another replica resumes polling
        it. A call with no task would be lost, so it is given time to finish, unless `is_hurried` returns True.
        """
        supervisor, deadlines = self._service.supervisor, self._service.deadlines
        supervisor.adopts, deadlines.draining = False, True
        self._service.locks.wake_all()
        self._wake_responses()
        if "drain_seconds" not in self.settings.model_fields_set and (calls := self._count_must_finish()):
            remedy = "send the signal again to stop now, or set drain_seconds"
            log(WARNING, "waiting for calls that a hang-up could abort", calls=calls, remedy=remedy)
            await _until(lambda: is_hurried() or not self._count_must_finish(), inf)
        await _until(
            lambda: is_hurried() or not (self._open_replies or supervisor.without_task()), self.settings.drain_seconds
        )
        for live in supervisor.without_task():
            live.apply(endings.INTERRUPTED if live.times_sent else STOPPED_IN_QUEUE)
        # Let the open responses send the errors of the calls that were just ended. Each may first write a keepalive and
        # wait `PROBE_SECONDS`, to check that the gateway in front of the proxy has not hung up.
        await _until(lambda: not self._open_replies, 3 * PROBE_SECONDS)
        deadlines.drain_by = self._service.clock.now()
        self._wake_responses()
        await _until(lambda: not self._open_replies, _LAST_WORDS_SECONDS)

    def _count_must_finish(self) -> int:
        return sum(_must_finish(live.call) for live in self._service.supervisor.without_task())

    def _wake_responses(self) -> None:
        """Wake every open response, so that it rechecks when it must end. A reload or a shutdown changes that time."""
        for reply in self._open_replies:
            reply.waker.wake()

    async def _join(self) -> None:
        """Open the store and register this proxy in it, waiting while an older release's proxy blocks its upgrade."""
        # A failure to open the store is ignored here, since `feed.read`, later in startup, reports it.
        with suppress(StoreUnavailable):
            await self.store.open()
        for tick in count():
            try:
                await self._service.membership.heartbeat()
            except UpgradeBlocked as error:
                if tick % _TICKS_PER_WARNING == 0:
                    log(WARNING, "waiting to upgrade the store", store=self.store.location, reason=error)
                await asyncio.sleep(TICK_SECONDS)
            else:
                return

    async def _warn_of_left_behind(self) -> None:
        # Warn of stored calls whose upstream is no longer configured, unless another live proxy serves them. A proxy
        # that was just killed looks alive until its heartbeat expires, so with any peers, wait for that first.
        await asyncio.sleep(_LEASE_OVER_SECONDS if self._service.membership.peers else 0)
        with suppress(StoreUnavailable):
            for each in await left_behind(self.store, self.routes, self.settings.retention_seconds):
                log(WARNING, "calls are left behind", upstream=each.upstream, reason=each.sentence)

    async def _close_upstreams(self) -> None:
        for _, endpoint in self._routes.endpoints:
            endpoint.feeds.close_all()
        await self._service.supervisor.stop()
        for upstream, _ in self._routes.endpoints:
            await upstream.close()

    async def _last_write(self) -> None:
        try:
            await self._service.buffer.flush_all()
        except StoreUnavailable as error:
            log(ERROR, "stopping with calls that the store never got", reason=error)


def _must_finish(call: Call) -> bool:
    """Whether shutdown should wait for this call, since closing its upstream connection could abort the tool.

    That applies to a call that is running with no task, is not cancelled, and has a lock or `on_cancel = "keep"`.
    """
    return call.phase is Phase.SENDING and bool(call.keep_on_cancel or call.lock) and not call.cancelled_at


def _callers_with_other_tools(before: Settings, after: Settings, upstream: str) -> set[str]:
    """The names of the callers whose list of this upstream's tools differs between the two settings.

    The empty name stands for all callers that are not named under `callers`.
    """
    old, new = before.upstreams.get(upstream), after.upstreams.get(upstream)
    if old and new and old.jobs != new.jobs:
        return {"", *after.callers}
    return {
        name
        for name in before.callers.keys() & after.callers.keys()
        if set(before.callers[name].tool_patterns(upstream)) != set(after.callers[name].tool_patterns(upstream))
    }


def _keep_running(chore: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Run a background loop, and restart it with a logged error if it raises, since every call depends on it."""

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
