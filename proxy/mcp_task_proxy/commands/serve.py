"""`mcp-task-proxy serve`."""

import asyncio
import errno
import gc
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from logging import INFO, WARNING
from typing import Any

import uvicorn
from prometheus_client import disable_created_metrics

from mcp_task_proxy import logs
from mcp_task_proxy.app import Proxy
from mcp_task_proxy.commands.reloading import Reloader
from mcp_task_proxy.downstream.connection import Connection
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import ThrottledLog, log
from mcp_task_proxy.settings import Settings

_BACKLOG = 4096
_SPARE_DESCRIPTORS = 512
# Longer than gateways keep an idle connection, so that they close first and never post into a closing one.
_IDLE_CONNECTION_SECONDS = 620
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_log_exhausted = ThrottledLog(lines=1)


def serve(settings: Settings, reread: Callable[[], Settings] | None = None) -> int:
    logs.configure(settings.log_level, settings.log_format)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    proxy = Proxy(settings)
    with listen(settings.host, settings.port) as listener:
        asyncio.run(_run(proxy, reread or (lambda: settings), listener))
    return 0


async def _run(proxy: Proxy, reread: Callable[[], Settings], listener: socket.socket) -> None:
    connection = partial(Connection, proxy.budget.results)
    config = server_config(proxy.app, http=connection, backlog=_BACKLOG, timeout_keep_alive=_IDLE_CONNECTION_SECONDS)
    asyncio.get_running_loop().set_exception_handler(_report)
    announce = _Announcer(proxy, listener)
    reloader = Reloader(proxy, reread, on_change=announce)
    async with proxy.running(), asyncio.TaskGroup() as group:
        _raise_descriptor_limit(proxy.settings.max_held_calls)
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn would wait for open streams, and then die of the signal instead of exiting with 0."""
        log(INFO, "draining")
        await self._proxy.drain()
        await super().shutdown(sockets)
        self._captured_signals.clear()


class _Listener(socket.socket):
    """Out of descriptors, asyncio pauses for a second, but first fails once for every place in the backlog."""

    _just_failed = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._just_failed:
            self._just_failed = False
            raise BlockingIOError
        try:
            return super().accept()
        except OSError as error:
            self._just_failed = error.errno in _EXHAUSTED
            raise


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if "socket" in context and isinstance(error, OSError) and error.errno in _EXHAUSTED:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        _log_exhausted(WARNING, "new connections must wait", reason=error.strerror, descriptor_limit=limit)
    else:
        loop.default_exception_handler(context)


def server_config(app: Callable[..., Any], **options: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
        **options,
    )


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = _Listener(fileno=socket.create_server((host, port), family=family, backlog=_BACKLOG).detach())
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def _raise_descriptor_limit(held_calls: int) -> None:
    """Each held call has a client's socket."""
    needed = held_calls + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 4 * needed) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if 0 <= soft < needed:
        remedy = f"raise the hard limit (ulimit -Hn) to {needed}, or lower max_held_calls"
        log(WARNING, "the file descriptor limit cannot cover max_held_calls", limit=soft, remedy=remedy)


def _calm_garbage_collector() -> None:
    """A full collection walks every held call, and stalls the keepalives. Make them rare, and skip the imports."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
