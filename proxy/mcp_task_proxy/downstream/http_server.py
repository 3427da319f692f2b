"""The listening socket and uvicorn's settings, and what is done about a lack of file descriptors."""

import asyncio
import errno
import os
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from logging import WARNING
from typing import Any

import uvicorn

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import ThrottledLog, log

BACKLOG = 4096
_SPARE_DESCRIPTORS = 512
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_log_exhausted = ThrottledLog(lines=1)


class _ListeningSocket(socket.socket):
    """A listening socket that stops asyncio from retrying `accept` at once when file descriptors have run out.

    Asyncio pauses for a second after that error, but first retries, and logs the error, once for every place in the
    backlog. So the `accept` after a failed one reports that no connection is waiting.
    """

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


def report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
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
        listener = _ListeningSocket(fileno=socket.create_server((host, port), family=family, backlog=BACKLOG).detach())
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error
    # Accepted connections inherit this option. Asyncio would set it only if it had made the listening socket itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def raise_descriptor_limit(held_calls: int) -> None:
    """Raise the limit on open files, since each held call keeps its client's socket, and warn if it stays too low."""
    needed = held_calls + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 4 * needed) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if 0 <= soft < needed:
        remedy = f"raise the hard limit (ulimit -Hn) to {needed}, or lower max_held_calls"
        log(WARNING, "the file descriptor limit cannot cover max_held_calls", limit=soft, remedy=remedy)
