"""What a legacy upstream sends on a session's GET stream for the proxy, and not for the session's client.

Some servers answer a POST with 202, and send the response on that stream. Others send their pings there.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import NamedTuple

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.upstream.responses import OnMessage, decode_messages
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import SESSION, Headers
from mcp_task_proxy.wire.values import Object


class _Pending(NamedTuple):
    """A request of the proxy's that has not been answered yet."""

    answer: asyncio.Future[Object]
    on_ping: Callable[[jsonrpc.Request], None]
    on_message: OnMessage | None
    """Passes a server's message to the client that made the request. It is None for the proxy's own, such as polls."""


class SessionStreams:
    """Connects the proxy's pending requests with the GET streams that this process reads. Keyed by session id."""

    def __init__(self) -> None:
        self._pending: dict[str, dict[str, _Pending]] = {}
        self._open_streams: Counter[str] = Counter()
        self.own_readers: dict[str, asyncio.Task[str]] = {}
        """By session id, the asyncio task that reads the session's GET stream while no client has it open.

        The task is cancelled once the proxy has no unanswered request in that session.
        """

    @contextmanager
    def expecting(
        self,
        session_id: str,
        request_id: int | str,
        on_ping: Callable[[jsonrpc.Request], None],
        on_message: OnMessage | None,
    ) -> Iterator[asyncio.Future[Object]]:
        """Gives a future that gets the request's answer, should that come on the session's GET stream."""
        pending = self._pending.setdefault(session_id, {})
        request = pending[str(request_id)] = _Pending(asyncio.get_running_loop().create_future(), on_ping, on_message)
        try:
            yield request.answer
        finally:
            del pending[str(request_id)]
            if not pending:
                del self._pending[session_id]
                if reader := self.own_readers.pop(session_id, None):
                    reader.cancel()

    def is_open(self, session_id: str) -> bool:
        return session_id in self._open_streams

    async def events(
        self, incoming: Incoming, request_headers: Headers, *, has_client: bool = True
    ) -> AsyncGenerator[sse.Event, None]:
        """Yield the events of a session's GET stream, and hand each to any request of the proxy's that it concerns.

        With `has_client`, the stream is being relayed to a client, and events that were handed over are not yielded.
        """
        session_id = request_headers.get(SESSION, "")
        self._open_streams[session_id] += 1
        try:
            async with aclosing(incoming.events()) as events:
                async for event in events:
                    is_taken = session_id in self._pending and await self._take(session_id, event, has_client)
                    if not (is_taken and has_client):
                        yield event
        finally:
            self._open_streams[session_id] -= 1
            if not self._open_streams[session_id]:
                del self._open_streams[session_id]

    async def _take(self, session_id: str, event: sse.Event, has_client: bool) -> bool:
        """Give the event's messages to the pending requests that they concern. Returns whether all were taken."""
        with suppress(Malformed):
            messages = await decode_messages(event.data)
            taken = [await self._take_message(session_id, message, has_client) for message in messages]
            return all(taken)
        return False

    async def _take_message(
        self, session_id: str, message: jsonrpc.Request | jsonrpc.Response, has_client: bool
    ) -> bool:
        pending = self._pending.get(session_id, {})
        if isinstance(message, jsonrpc.Response):
            request = pending.get(jsonrpc.id_text(message.id))
            if request and not request.answer.done():
                request.answer.set_result(message.body)
            return request is not None
        if pending and jsonrpc.is_ping(message):
            next(iter(pending.values())).on_ping(message)
            return True
        # A server's request or notification normally reaches the client on this GET stream. If the client has none
        # open, pass the message on through a pending call instead. A notification does not say which call it is about,
        # so it is passed on only if just one is pending.
        calls = [] if has_client else [each.on_message for each in pending.values() if each.on_message]
        if calls and (message.id is not None or len(calls) == 1):
            await calls[0](message)
            return True
        return False
