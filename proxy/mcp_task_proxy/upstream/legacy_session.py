"""Requests within a session of a legacy upstream: a client's session, or one of the proxy's own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from itertools import count
from secrets import randbelow
from typing import Any

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.translate.revisions import LATEST_LEGACY
from mcp_task_proxy.upstream.failures import (
    ClientCredentialRefused,
    HttpAnswer,
    Oversized,
    Rejected,
    Unanswered,
    UpstreamFailure,
)
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.upstream.responses import POSTING, Answer, OnMessage, answer_in_stream, answer_to, has_id
from mcp_task_proxy.upstream.server import OWN_INFO, READ_TIMEOUT_SECONDS, Upstream
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, LAST_EVENT_ID, SESSION, VERSION, Headers, with_cookies
from mcp_task_proxy.wire.values import Object, encode, text, without

_LOWEST_ID = 2**30
_request_counter = count(randbelow(_LOWEST_ID))
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_LIVELY_SECONDS = 1
# How long a resumed stream is read before it is opened again, doubling each time up to the longest. Some servers replay
# their stored events on a resume, and then deliver nothing more on that stream.
_FIRST_STREAM_SECONDS = 10
_LONGEST_STREAM_SECONDS = 120
_WORTH_RETRYING = (408, 409, 425, 429)  # A 409 means that the server has yet to notice that the old stream is dead.
_ACCEPTED = 202
_CLIENT_STREAM_WAIT_SECONDS = 0.25


def new_request_number() -> int:
    """Return a JSON-RPC id for a request that the proxy sends in a client's session, unlike any of the client's ids.

    Some servers take only integers of 32 bits. Clients count up from 0 or 1, so the proxy uses the upper half of the
    positive ones. Each process starts at a random place there, so that replicas are unlikely to use the same id.
    """
    return _LOWEST_ID + next(_request_counter) % _LOWEST_ID


class LegacySession:
    def __init__(self, upstream: Upstream, headers: Callable[[], Headers], outage_seconds: float = 0) -> None:
        """`headers` is called for each request, since the client may renew its token.

        `outage_seconds` is how long the opening of a stream may keep failing before its answer is given up.
        """
        self._upstream, self._headers, self._outage_seconds = upstream, headers, outage_seconds

    async def request(
        self,
        method: str,
        params: Object,
        *,
        id: int = 0,
        fields: Object | None = None,
        read_timeout: float | None = READ_TIMEOUT_SECONDS,
        on_message: OnMessage | None = None,
        on_resumable: Callable[[str], None] | None = None,
    ) -> Answer:
        """Send a request, once. Its answer may come in the response, on a resumed stream or on the session's stream."""
        id, position = id or new_request_number(), sse.Position(on_first_id=on_resumable)
        headers, streams = POSTING | self._headers(), self._upstream.session_streams
        body = encode((fields or {}) | {"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        try:
            # Watch the session's GET stream for the answer before sending the POST, since the answer may arrive there
            # even before the POST's own response.
            with streams.expecting(headers.get(SESSION, ""), id, self.answer_ping, on_message) as expected:
                incoming = await self._upstream.http.open("POST", headers, body, read_timeout=read_timeout)
                del body
                try:
                    if incoming.is_stream:
                        answer = await answer_in_stream(incoming, id, self._answering_pings(on_message), position)
                    else:
                        as_answer = partial(_answer_to, id, method, incoming.status)
                        answer = await self._upstream.answer_in_body(incoming, as_answer)
                except Unanswered as failure:
                    await incoming.close()
                    if expected.done() or incoming.status == _ACCEPTED:
                        answer = await self._await_on_session_stream(expected, headers, incoming, read_timeout)
                    elif position.event_id and not isinstance(failure, Oversized):
                        resuming = self.resume(
                            id, position, on_message, incoming.cookies(), read_timeout, failure.unread
                        )
                        answer = await _first_answer(resuming, expected)
                    else:
                        raise
                finally:
                    await incoming.close()
        except UpstreamFailure as failure:
            self._upstream.metrics.errors[failure.kind].inc()
            raise
        return Answer(answer, incoming.status, incoming.headers, incoming.cookies())

    async def notify(self, method: str, params: Object) -> None:
        """Send a notification. A failure is ignored, since no client waits for an answer to it."""
        await self._send("POST", encode(jsonrpc.notification(method, params)))

    async def delete(self) -> None:
        await self._send("DELETE")

    async def _send(self, method: str, body: bytes = b"") -> None:
        with suppress(UpstreamFailure):
            headers = POSTING | self._headers()
            await (await self._upstream.http.open(method, headers, body, read_timeout=READ_TIMEOUT_SECONDS)).close()

    def answer_ping(self, ping: jsonrpc.Request) -> None:
        self._upstream.in_background(self._send("POST", encode(jsonrpc.response(ping.id, {"result": {}}))))

    def _answering_pings(self, on_message: OnMessage | None) -> OnMessage:
        """Wrap `on_message`, so that the proxy answers the server's pings itself.

        The client may be disconnected, or waiting on a JSON response, which cannot carry a ping. A server that gets no
        answer to its ping ends the session, and the call with it.
        """

        async def handle(message: jsonrpc.Request) -> None:
            if jsonrpc.is_ping(message):
                self.answer_ping(message)
            elif on_message:
                await on_message(message)

        return handle

    async def _await_on_session_stream(
        self, expected: asyncio.Future[Object], sent: Headers, accepted: Incoming, timeout: float | None
    ) -> Object:
        """Wait for an answer that the server sends on the session's GET stream, after accepting the POST."""
        session_id, readers = sent.get(SESSION, ""), self._upstream.session_streams.own_readers
        if not (reader := readers.get(session_id)) or reader.done():
            reading = self._read_session_stream(session_id, accepted.cookies())
            reader = readers[session_id] = self._upstream.in_background(reading)
        await asyncio.wait((expected, reader), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if expected.done():
            return expected.result()
        why = reader.result() if reader.done() else "timed out"
        raise Unanswered(f"the upstream answered HTTP {_ACCEPTED}, and nothing more on the session's stream ({why})")

    async def _read_session_stream(self, session_id: str, cookies: Headers) -> str:
        """Keep reading the session's GET stream whenever no client of this process has it open.

        Returns, with the reason, only when opening the stream has failed for good.
        """
        streams, position = self._upstream.session_streams, sse.Position()
        now = asyncio.get_running_loop().time
        open_at = now()
        while True:
            # Most servers allow one GET stream per session. Pause, so that a client that is opening its own gets it.
            await asyncio.sleep(_CLIENT_STREAM_WAIT_SECONDS)
            try:
                if not streams.is_open(session_id):
                    incoming = await self._open_stream(position.event_id, cookies, None)
                    try:
                        async with aclosing(
                            streams.events(incoming, {SESSION: session_id}, has_client=False)
                        ) as events:
                            async for event in events:
                                position.advance(event)
                    finally:
                        open_at = now()
                        await incoming.close()
                open_at = now()
            except UpstreamFailure as failure:
                if _is_final(failure) or now() >= open_at + self._outage_seconds:
                    return str(failure)

    async def resume(
        self,
        id: int | str,
        position: sse.Position,
        on_message: OnMessage | None,
        cookies: Headers | None = None,
        read_timeout: float | None = None,
        unread: bytes = b"",
    ) -> Object:
        """Resume a request's broken stream from `position`, as often as needed, and return the answer.

        `unread` is any unreadable part of the answer so far, kept for the error. The request has reached the server by
        now, so every failure is raised as `Unanswered`.
        """
        on_message = self._answering_pings(on_message)
        now = asyncio.get_running_loop().time
        heard_at, backoff, stream_seconds = now(), _FIRST_PAUSE_SECONDS, _FIRST_STREAM_SECONDS
        while True:
            await asyncio.sleep(max(backoff, min(position.retry_seconds, _LONGEST_PAUSE_SECONDS)))
            asked_at, asked_from, backoff = now(), position.event_id, min(2 * backoff, _LONGEST_PAUSE_SECONDS)
            try:
                incoming = await self._open_stream(asked_from, cookies or {}, read_timeout)
                try:
                    async with asyncio.timeout(stream_seconds):
                        return await answer_in_stream(incoming, id, on_message, position)
                except TimeoutError:
                    stream_seconds = min(2 * stream_seconds, _LONGEST_STREAM_SECONDS)
                finally:
                    await incoming.close()
                    if position.event_id != asked_from or now() > asked_at + _LIVELY_SECONDS:
                        heard_at, backoff = now(), _FIRST_PAUSE_SECONDS
            except Oversized:
                raise
            except UpstreamFailure as failure:
                unread = failure.unread or unread
                if _is_final(failure) or now() >= heard_at + self._outage_seconds:
                    problem = f"the upstream's stream ended early, and resuming it failed: {failure}"
                    raise Unanswered(problem, unread=unread) from failure

    async def _open_stream(self, event_id: str, cookies: Headers, read_timeout: float | None) -> Incoming:
        """GET the stream that follows `event_id` or, if that is empty, the session's own stream."""
        headers = with_cookies(self._headers(), cookies) | {"accept": EVENT_STREAM}
        if event_id:
            headers[LAST_EVENT_ID] = event_id
        incoming = await self._upstream.http.open("GET", headers, read_timeout=read_timeout)
        if incoming.is_stream:
            return incoming
        await incoming.close()
        answer = HttpAnswer(incoming.status, incoming.headers)
        raise self._upstream.failure(f"the upstream answered HTTP {answer.status}", answer)


async def _first_answer(resuming: Coroutine[Any, Any, Object], on_session_stream: asyncio.Future[Object]) -> Object:
    """Return the answer from the resumed stream or from the session's GET stream, whichever brings it first.

    A server may send the answer on the session's stream once the request's own stream has broken.
    """
    resumed = asyncio.create_task(resuming)
    try:
        await asyncio.wait((resumed, on_session_stream), return_when=asyncio.FIRST_COMPLETED)
        return (on_session_stream if on_session_stream.done() else resumed).result()
    finally:
        resumed.cancel()


def _answer_to(id: int | str, method: str, status: int, message: jsonrpc.Request | jsonrpc.Response) -> Object:
    """Return the body of `message` if it answers the request, and otherwise raise `Malformed`.

    With an HTTP error status, a message counts as the answer only if it has the request's id, or is a 400 for
    `initialize`. Any other error, such as "session not found", comes from the server's HTTP layer. The caller then
    classifies the failure by its HTTP status.
    """
    if status == 200 or (status == 400 and method == "initialize") or has_id(message, id):
        return answer_to(id, message)
    raise Malformed("its message does not answer the request")


def _is_final(failure: UpstreamFailure) -> bool:
    """Whether asking for a stream again is of no use. A refused token is not final, as the client may renew it."""
    if failure.answer is None or isinstance(failure, ClientCredentialRefused):
        return False
    return failure.answer.status < 500 and failure.answer.status not in _WORTH_RETRYING


def is_session_gone(failure: UpstreamFailure) -> bool:
    """Whether the failure may mean that the server does not know the session.

    The specification says 404 for that, but the TypeScript SDK's examples, which many servers follow, give 400.
    """
    return isinstance(failure, Rejected) and failure.answer.status in (400, 404)


@asynccontextmanager
async def own_session(
    upstream: Upstream, headers: Headers, read_timeout: float | None = READ_TIMEOUT_SECONDS
) -> AsyncIterator[tuple[LegacySession, Answer]]:
    """Open a session of the proxy's own, yield it with the answer to its `initialize`, and delete it afterwards.

    Raises `Malformed` if the result of `initialize` names no usable protocol version.
    """
    headers = without(headers, SESSION, VERSION)
    session = LegacySession(upstream, lambda: headers)
    hello = {"protocolVersion": LATEST_LEGACY.name, "capabilities": {}, "clientInfo": OWN_INFO}
    answer = await session.request("initialize", hello, read_timeout=read_timeout)
    headers = with_cookies(headers, answer.cookies)
    if SESSION in answer.headers:
        headers[SESSION] = answer.headers[SESSION]
    try:
        if "result" in answer.body:
            headers[VERSION] = revision = text(answer.result.get("protocolVersion")) or ""
            if not (revision.isascii() and revision.replace("-", "").isalnum()):
                del headers[VERSION]
                raise Malformed("its answer to initialize names no protocol version")
            await session.notify("notifications/initialized", {})
        yield session, answer
    finally:
        if SESSION in headers:
            await session.delete()
