"""A server at a URL, reached through the `mcp` SDK's two HTTP transports."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, cast

import httpx2
import mcp_types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import ClientMessageMetadata, SessionMessage

from mcp_task_proxy import limits
from mcp_task_proxy.adapter.failures import InDoubt, NotStarted, SessionForgotten
from mcp_task_proxy.adapter.session import Send, Session, Transport
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.settings import Route
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.upstream.own_headers import OwnHeaders
from mcp_task_proxy.wire import headers, jsonrpc
from mcp_task_proxy.wire.values import Object, encode

_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 5
_REFUSAL_SECONDS = 2
"""A 4xx proves that the request did not run only if it comes within this time.

A later one may be from a gateway that refused the tool's result, after the tool had run.
"""
_STOPPED_WAITING = (408, 499)
# A tool may be silent for hours, so there is no read timeout. TCP keepalive finds a peer that has vanished.
_TIMEOUT = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]
# Drop an idle connection after 1.5 s, before the server does (2 s or more). If a request were sent just as the server
# closed the connection, nobody could tell whether it had run.
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=1.5)
# The SDK makes up errors with these codes when an answer was cut off or could not be read.
_NO_ANSWER_CODES = (mcp_types.CONNECTION_CLOSED, mcp_types.PARSE_ERROR, mcp_types.INVALID_REQUEST)
# The SDK makes up errors with these codes for an HTTP error status whose body has no JSON-RPC error.
_BARE_STATUS_CODES = (mcp_types.METHOD_NOT_FOUND, mcp_types.INTERNAL_ERROR, mcp_types.INVALID_REQUEST)


@dataclass
class _Post:
    """What became of the POST that carried one message. The SDK's errors do not tell whether a request ran."""

    request_id: int | None
    status: int | None = None
    had_session: bool = False
    connect_error: str | None = None
    waited: float = 0

    @property
    def was_turned_away(self) -> bool:
        """Whether the response's status proves that the request did not run."""
        is_refusal = 400 <= (self.status or 0) < 500 and self.status not in _STOPPED_WAITING
        return is_refusal and self.waited <= _REFUSAL_SECONDS


# The record of the POST that is being sent. The SDK sends each message in the `contextvars` context of the task that
# wrote it, and returns that context with the reply. So this variable links a message, its POST and its reply.
_current_post: ContextVar[_Post | None] = ContextVar("post", default=None)


def transports(route: Route) -> list[Transport]:
    """The transports to try for a server at a URL, in order: Streamable HTTP, then the HTTP+SSE of 2024-11-05."""
    # Silence the SDK's log, whose lines quote URLs and messages that may be secret. The adapter logs each failure
    # itself.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    own_headers = OwnHeaders(route)
    return [partial(_connect, route, own_headers, over_sse=over_sse) for over_sse in (False, True)]


@asynccontextmanager
async def _connect(route: Route, own_headers: OwnHeaders, session: Session, *, over_sse: bool) -> AsyncIterator[Send]:
    connection = _Connection(route, own_headers, session, over_sse=over_sse)
    running = asyncio.create_task(connection.run())
    try:
        yield connection.send
    finally:
        running.cancel()
        await asyncio.wait((running,), timeout=_CLOSE_SECONDS)


class _Connection:
    def __init__(self, route: Route, own_headers: OwnHeaders, session: Session, *, over_sse: bool) -> None:
        self._route, self._session, self._over_sse = route, session, over_sse
        self._outbox: asyncio.Queue[tuple[SessionMessage, _Post | None]] = asyncio.Queue()
        # After a failed POST, the SDK's HTTP+SSE transport silently stops sending for good. So close the session then,
        # which makes the adapter open a new one.
        on_failed_post = session.close if over_sse else lambda _: None
        self._client = httpx2.AsyncClient(transport=_Http(own_headers, on_failed_post), timeout=_TIMEOUT)

    def send(self, message: Object) -> None:
        try:
            parsed = mcp_types.jsonrpc_message_adapter.validate_json(encode(message), by_name=False)
        except ValueError:
            raise NotStarted("the request holds JSON that the MCP SDK cannot send") from None
        revision, fields = self._session.revision, {}
        if revision == MODERN.name and isinstance(parsed, mcp_types.JSONRPCRequest):
            fields = headers.routing(revision, parsed.method, message["params"])
            fields |= self._session.param_headers(message["id"])
        elif revision:
            fields = {headers.VERSION: revision}
        post = _Post(message["id"]) if isinstance(parsed, mcp_types.JSONRPCRequest) else None
        self._outbox.put_nowait((SessionMessage(parsed, ClientMessageMetadata(headers=fields)), post))

    async def run(self) -> None:
        reason = "the server closed the connection"
        try:
            async with self._open() as (incoming, outgoing), asyncio.TaskGroup() as group:
                writing = group.create_task(self._write(outgoing))
                async for item in incoming:
                    if isinstance(item, SessionMessage):
                        self._take(item.message, incoming.last_context.get(_current_post))
                writing.cancel()
        except Exception as error:
            reason = f"the connection to {self._route.safe_url} failed ({type(error).__name__})"
        finally:
            self._session.close(reason)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Any, Any]]:
        url, most = self._route.url, limits.UPSTREAM_MESSAGE_BYTES
        opening: AbstractAsyncContextManager[tuple[Any, Any]]
        if self._over_sse:
            opening = sse_client(url, httpx_client_factory=lambda *_, **__: self._client, max_sse_event_size=most)
        else:
            opening = streamable_http_client(
                url, http_client=self._client, max_sse_event_size=most, keep_open_on_network_error=True
            )
        try:
            async with opening as streams:
                yield streams
        finally:
            await self._client.aclose()

    async def _write(self, outgoing: Any) -> None:
        while True:
            item, post = await self._outbox.get()
            _current_post.set(post)
            await outgoing.send(item)

    def _take(self, message: mcp_types.JSONRPCMessage, post: _Post | None) -> None:
        if post and isinstance(message, mcp_types.JSONRPCError) and (failure := self._failure(message.error, post)):
            self._session.fail(post.request_id, failure)
            if isinstance(failure, SessionForgotten):
                self._session.close(str(failure))
            return
        fields = message.model_dump(by_alias=True, mode="json", exclude_unset=True)
        try:
            [decoded] = jsonrpc.decode_from_upstream(json.dumps(fields).encode())
            self._session.receive(decoded, post.request_id if post else None)
        except Malformed as error:
            if "method" not in fields:
                self._session.fail(fields["id"], InDoubt(f"the server's answer cannot be read: {error}"))

    def _failure(self, error: mcp_types.ErrorData, post: _Post) -> NotStarted | InDoubt | None:
        """Turn an error from the SDK into `NotStarted` or `InDoubt`, by what happened to the request's POST.

        Returns None if the error is the server's own answer, which is passed on as it is.
        """
        url, status = self._route.safe_url, post.status or 0
        if post.connect_error:
            return NotStarted(f"cannot connect to {url}: {post.connect_error}")
        # The specification says 404 for an unknown session, but the TypeScript SDK's examples answer 400.
        denies_session = status == 404 or (status == 400 and "session" in error.message.lower())
        if post.had_session and denies_session and post.was_turned_away:
            return SessionForgotten("the server has forgotten the session")
        # A modern server sends some of its own JSON-RPC errors with HTTP 400 or 404. But if such a status comes late
        # and has no JSON-RPC error in its body, a gateway may have sent it after the tool ran.
        is_own_error = status in (400, 404) and (post.was_turned_away or error.code not in _BARE_STATUS_CODES)
        if is_own_error and self._session.revision == MODERN.name:
            return None
        if post.was_turned_away:
            return NotStarted(f"{url} answered with HTTP {status}")
        if status >= 300:
            return InDoubt(f"{url} answered with HTTP {status}")
        return InDoubt(f"no answer came from {url} ({error.message})") if error.code in _NO_ANSWER_CODES else None


class _Http(httpx2.AsyncHTTPTransport):
    """Adds the configured headers, limits the size of a response, and notes what became of each POST."""

    def __init__(self, own_headers: OwnHeaders, on_failed_post: Callable[[str], None]) -> None:
        super().__init__(limits=_POOL, socket_options=_KEEPALIVE)
        self._own_headers, self._on_failed_post = own_headers, on_failed_post

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request.headers.update(self._own_headers.over({"accept-encoding": "identity"}))
        # `post` records whether the request reached the server. A GET only resumes the stream of a request that was
        # already sent, so a failed GET must not mark that request as unsent. It gets a throwaway record.
        post = (request.method == "POST" and _current_post.get()) or _Post(None)
        sent_at = monotonic()
        try:
            response = await super().handle_async_request(request)
        except httpx2.TransportError as error:
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                post.connect_error = str(error) or "timed out"
            if request.method == "POST":
                self._on_failed_post(f"a message could not be sent to the server ({type(error).__name__})")
            raise
        post.status, post.had_session = response.status_code, headers.SESSION in request.headers
        post.waited = monotonic() - sent_at
        if request.method == "POST" and response.is_error:
            self._on_failed_post(f"the server answered a message with HTTP {response.status_code}")
        if headers.media_type(response.headers.get("content-type", "")) != headers.EVENT_STREAM:
            response.stream = _LimitedBody(cast(httpx2.AsyncByteStream, response.stream))
        return response


class _LimitedBody(httpx2.AsyncByteStream):
    """A response body that fails past `UPSTREAM_MESSAGE_BYTES`, since the SDK sets no limit on a JSON body."""

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            size += len(chunk)
            if size > limits.UPSTREAM_MESSAGE_BYTES:
                raise httpx2.ReadError("the response is too large")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
