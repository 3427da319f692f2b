"""The upstreams that are served, by path. A reload changes them without cutting off any running call."""

from functools import partial
from logging import INFO
from typing import NamedTuple

from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.downstream.authenticator import Authenticator, Keyring
from mcp_task_proxy.downstream.endpoint import Endpoint
from mcp_task_proxy.downstream.exchange import RouteContext, client_table
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.sessions import Sessions
from mcp_task_proxy.errors import StartupError, StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.runtime.job_ids import end_calls_with_reused_id
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.upstream.driver import Driver
from mcp_task_proxy.upstream.http import Transport
from mcp_task_proxy.upstream.jobs import JobDriver
from mcp_task_proxy.upstream.legacy import LegacyDriver
from mcp_task_proxy.upstream.modern import ModernDriver
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.upstream.tls import TlsContexts
from mcp_task_proxy.upstream.transport import ConnectionPool


class Plan(NamedTuple):
    """Settings with all their files read, so that applying them cannot fail halfway."""

    settings: Settings
    keyring: Keyring
    upstreams: list[Upstream]


class _Mount(NamedTuple):
    upstream: Upstream
    drivers: tuple[Driver, ...]
    legacy: LegacyDriver
    authenticator: Authenticator
    endpoint: Endpoint


class RouteTable:
    def __init__(
        self,
        service: CallService,
        sessions: Sessions,
        open_replies: dict[Reply, None],
        metrics: Metrics,
        transport: Transport | None,
    ) -> None:
        self._service, self._sessions, self._open_replies = service, sessions, open_replies
        service.repository.on_task_created.append(partial(end_calls_with_reused_id, service.repository))
        self._metrics, self._transport = metrics, transport
        self._wanted: dict[str, _Mount] = {}
        """The upstreams that the current settings name, by path."""
        self._served: dict[str, _Mount] = {}
        """The upstreams that answer now, by path. One that was removed or replaced stays here while it has calls."""

    @property
    def endpoints(self) -> list[tuple[Upstream, Endpoint]]:
        return [(mount.upstream, mount.endpoint) for mount in self._served.values()]

    def plan(self, settings: Settings) -> Plan:
        """Read the files that the settings name. Raises `StartupError`.

        This changes nothing that is in use, so it may run on a thread.
        """
        settings.check_servable()
        budget, tls = self._service.budget, TlsContexts()
        try:
            upstreams = [
                Upstream(route, self._metrics, budget, self._transport or ConnectionPool(route, tls))
                for route in settings.routes()
            ]
            return Plan(settings, Keyring(settings), upstreams)
        except ValueError as error:
            raise StartupError(f"a secret's file changed while it was being read: {error}") from error

    def apply(self, plan: Plan) -> None:
        """Give the existing upstreams their new settings at once. Adding and removing upstreams is left to `settle`."""
        known = {mount.upstream.id: mount for mount in self._mounts()}
        # If no upstream is known yet, the process is starting. Mark every upstream as unread, so that the first read of
        # the store loads its stored calls.
        if not known:
            self._service.feed.unread.update(upstream.id for upstream in plan.upstreams)
        self._clients = client_table(plan.settings)
        self._wanted = {}
        for fresh in plan.upstreams:
            mount = self._wanted[fresh.route.path] = known.get(fresh.id) or self._mount(fresh, plan)
            # Switch to the new settings and HTTP client. A request that is under way keeps its connection from the old
            # client.
            mount.upstream.route, mount.upstream.http = fresh.route, fresh.http
        for mount in self._mounts():
            route = mount.upstream.route
            mount.upstream.retired = route.path not in self._wanted
            mount.legacy.outage_seconds = plan.settings.upstream_outage_seconds
            mount.authenticator.configure(plan.settings, route, plan.keyring, keeps_grants=mount.upstream.retired)
        self._register_drivers()

    async def load_calls(self) -> None:
        """Load each new upstream's stored calls before serving it, so that a client's repeat does not run again."""
        for path, mount in self._wanted.items():
            if self._served.get(path) is not mount:
                try:
                    await self._service.repository.load_unsettled(mount.upstream.id)
                except StoreUnavailable:
                    # Mark this upstream's calls to be loaded later, when the store is back.
                    self._service.feed.unread.add(mount.upstream.id)

    def settle(self) -> bool:
        """Serve the configured upstreams, and keep an old one only while it has calls. Returns whether any changed."""
        waiting = self.outgoing()
        served = self._wanted | {path: mount for path, mount in self._served.items() if mount.upstream in waiting}
        if served == self._served:
            return False
        for path, mount in self._served.items():
            if served.get(path) is not mount:
                mount.upstream.retired = True
                mount.endpoint.feeds.close_all()
                log(INFO, "no longer serving", path=path, upstream=mount.upstream.route.safe_url)
        self._served = served
        self._register_drivers()
        return True

    def outgoing(self) -> dict[Upstream, int]:
        """Each upstream that a reload removed but that still has calls, with their number.

        A call counts while it runs, holds a lock, or has a result that its client has not fetched.
        """
        calls = self._service.repository.calls.values()
        unwanted = (mount.upstream for path, mount in self._served.items() if self._wanted.get(path) is not mount)
        counts = {
            each: sum(live.call.upstream == each.id and not live.call.is_done for live in calls) for each in unwanted
        }
        return {upstream: count for upstream, count in counts.items() if count}

    def _mounts(self) -> list[_Mount]:
        return list(dict.fromkeys([*self._served.values(), *self._wanted.values()]))

    def _mount(self, upstream: Upstream, plan: Plan) -> _Mount:
        modern, legacy = ModernDriver(upstream), LegacyDriver(upstream, plan.settings.upstream_outage_seconds)
        service, authenticator = self._service, Authenticator(plan.settings, upstream.route, plan.keyring)
        jobs = {carrier.name: JobDriver(carrier) for carrier in (modern, legacy)}
        context = RouteContext(
            upstream, modern, legacy, jobs, service, self._sessions, self._client, self._open_replies
        )
        return _Mount(
            upstream, (modern, legacy, *jobs.values()), legacy, authenticator, Endpoint(context, authenticator)
        )

    def _client(self, name: str, agent: str, revision: str) -> Client:
        return self._clients(name, agent, revision)

    def _register_drivers(self) -> None:
        self._service.locks.configure([mount.upstream.route for mount in self._mounts()])
        self._service.repository.drivers = {
            (mount.upstream.id, driver.name): driver for mount in self._mounts() for driver in mount.drivers
        }
