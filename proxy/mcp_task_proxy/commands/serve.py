"""`mcp-task-proxy serve`."""

import asyncio
import gc
import socket
from collections.abc import Callable
from logging import INFO
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics

from mcp_task_proxy import logs
from mcp_task_proxy.app import Proxy
from mcp_task_proxy.commands.reloading import Reloader
from mcp_task_proxy.downstream.connection import Connection
from mcp_task_proxy.downstream.http_server import (
    BACKLOG,
    listen,
    raise_descriptor_limit,
    report_loop_error,
    server_config,
)
from mcp_task_proxy.logs import log
from mcp_task_proxy.settings import Settings

# How long an idle client connection is kept open. It is longer than gateways keep theirs, so that the gateway closes
# first, and never sends a request on a connection that the proxy is closing.
_IDLE_CONNECTION_SECONDS = 620


def serve(settings: Settings, reread: Callable[[], Settings] | None = None) -> int:
    logs.configure(settings.log_level, settings.log_format)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    proxy = Proxy(settings)
    with listen(settings.host, settings.port) as listener:
        asyncio.run(_run(proxy, reread or (lambda: settings), listener))
    return 0


async def _run(proxy: Proxy, reread: Callable[[], Settings], listener: socket.socket) -> None:
    config = server_config(proxy.app, http=Connection, backlog=BACKLOG, timeout_keep_alive=_IDLE_CONNECTION_SECONDS)
    asyncio.get_running_loop().set_exception_handler(report_loop_error)
    announce = _Announcer(proxy, listener)
    reloader = Reloader(proxy, reread, on_change=announce)
    async with proxy.running(), asyncio.TaskGroup() as group:
        raise_descriptor_limit(proxy.settings.max_held_calls)
        _calm_garbage_collector()
        announce()
        reloading = group.create_task(reloader.run())
        await _Server(config, proxy).serve([listener])
        reloading.cancel()
    log(INFO, "stopped")


class _Announcer:
    """Logs each route when it begins to be served."""

    def __init__(self, proxy: Proxy, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self._proxy, self._origin = proxy, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._known: list[tuple[str, str]] = []

    def __call__(self) -> None:
        served = [(route.path, route.safe_url) for route in self._proxy.routes]
        store, public = self._proxy.store.location, self._proxy.settings.public_url
        for path, url in served:
            if (path, url) not in self._known:
                log(
                    INFO,
                    "serving",
                    url=self._origin + path,
                    upstream=url,
                    store=store,
                    public_url=public and public + path,
                )
        self._known = served


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, proxy: Proxy) -> None:
        super().__init__(config)
        self._proxy = proxy
        self._signals = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start to stop. Uvicorn's own handler would raise the signal again at the end, instead of exiting with 0."""
        self._signals += 1
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let the proxy end its responses cleanly first. Uvicorn alone would wait for them, and then cancel them."""
        log(INFO, "draining")
        # A load balancer keeps using its open connections even after this replica has left its pool. So close the idle
        # ones now, and the rest after their response. New connections are still accepted, for clients that resume a
        # stream and for health probes.
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.shutdown()
        await self._proxy.drain(is_hurried=lambda: self._signals > 1)
        await super().shutdown(sockets)


def _calm_garbage_collector() -> None:
    """Make full garbage collections rare, and exempt the objects that exist now, such as imported modules.

    A full collection visits the objects of every call in memory, and delays keepalives to clients while it runs.
    """
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
