"""Keeps one session with the server, and opens another when it ends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from logging import INFO, WARNING
from time import monotonic
from typing import NoReturn

from mcp_task_proxy.adapter.failures import InDoubt, NotStarted
from mcp_task_proxy.adapter.legacy import LegacyServer
from mcp_task_proxy.adapter.modern import ModernServer
from mcp_task_proxy.adapter.server import Server
from mcp_task_proxy.adapter.session import Session, Transport
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import log
from mcp_task_proxy.wire import jsonrpc

WAIT_SECONDS = 15
"""How long a request waits for a server that is starting again."""

_HANDSHAKE_SECONDS = 120  # `npx` and `uvx` download the server when they first run it.
_SLOW_HANDSHAKE_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30


class Supervisor:
    def __init__(self, transports: Sequence[Transport], *, modern_only: bool) -> None:
        """The transports are tried in order, and the first on which the server answers is used."""
        self.server: Server | None = None
        """The server as of the latest successful handshake, even if that session has since closed."""
        self.on_change: Callable[[jsonrpc.Request], None] = lambda _: None
        self.on_connect: Callable[[], None] = lambda: None
        self._transports = transports
        # Try `initialize` (MCP up to 2025-11-25) before `server/discover` (2026-07-28). Most servers ask for input by
        # sending the client a request, which is possible only in a session that began with `initialize`.
        self._kinds: Sequence[type[Server]] = (ModernServer,) if modern_only else (LegacyServer, ModernServer)
        self._connected = asyncio.Event()
        self._problem = "it has not started yet"

    @property
    def is_connected(self) -> bool:
        return self.server is not None and not self.server.session.closed.done()

    async def connected(self, seconds: float | None = WAIT_SECONDS) -> Server:
        try:
            while not (self.server and self.is_connected):
                self._connected.clear()
                await asyncio.wait_for(self._connected.wait(), seconds)
        except TimeoutError:
            raise NotStarted(f"the server is down ({self._problem})") from None
        return self.server

    async def run(self) -> NoReturn:
        """Keep the server connected, reconnecting with growing pauses whenever its session ends.

        Raises `StartupError` if the very first attempt fails, since that is most likely a mistake in the command or
        URL.
        """
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                async with self._connection() as server:
                    self.server, connected_at = server, monotonic()
                    log(INFO, "server ready", revision=server.session.revision)
                    self._connected.set()
                    self.on_connect()
                    self._problem = await asyncio.shield(server.session.closed)
                    if monotonic() - connected_at > _LONGEST_PAUSE_SECONDS:
                        pause = _FIRST_PAUSE_SECONDS
            except NotStarted as failure:
                if self.server is None:
                    raise StartupError(str(failure)) from failure
                self._problem = str(failure)
            log(WARNING, "server down", reason=self._problem, next_attempt_seconds=pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Server]:
        problems = []
        for transport in self._transports:
            session = Session(self._note_change)
            async with AsyncExitStack() as stack:
                try:
                    session.send = await stack.enter_async_context(transport(session))
                    stack.callback(session.close, "the adapter stopped")
                    server = await _greet(session, self._kinds)
                except NotStarted as failure:
                    problems.append(str(failure))
                    continue
                yield server
                return
        raise NotStarted(problems[0])

    def _note_change(self, notification: jsonrpc.Request) -> None:
        if self.server and notification.method == "notifications/tools/list_changed":
            self.server.tools_changed()
        self.on_change(notification)


async def _greet(session: Session, kinds: Sequence[type[Server]]) -> Server:
    """Try each kind of server's handshake. If the server refuses all, the first refusal is raised."""
    refusals = []
    reminder = asyncio.get_running_loop().call_later(
        _SLOW_HANDSHAKE_SECONDS, log, WARNING, "still waiting for the server to answer the handshake"
    )
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            for kind in kinds:
                try:
                    return await kind.greet(session)
                except NotStarted as refusal:
                    refusals.append(refusal)
        raise refusals[0]
    except InDoubt as failure:
        raise NotStarted(f"the handshake got no answer: {failure}") from failure
    except TimeoutError:
        raise NotStarted(f"the server did not answer the handshake within {_HANDSHAKE_SECONDS} s") from None
    finally:
        reminder.cancel()
