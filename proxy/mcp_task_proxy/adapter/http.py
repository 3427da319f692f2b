"""The adapter's HTTP layer: checks a client's token, reads its request, and answers with JSON or an SSE stream."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from hmac import compare_digest
from logging import WARNING
from math import inf
from typing import Any, TypeAlias

from mcp_task_proxy import limits
from mcp_task_proxy.downstream.asgi_state import HAS_HUNG_UP, ON_HANG_UP
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.wire import headers, jsonrpc, sse
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object, encode

PATH = "/mcp"
_KEEPALIVE_SECONDS = 10

_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]


class Reply:
    """The response to one request: plain JSON, or an SSE stream if a notification or keepalive precedes the answer."""

    def __init__(self, scope: _Message, receive: _Receive, send: _Send, *, takes_stream: bool) -> None:
        self.client_left = False
        """Whether the client has hung up. It is always False before the first `wait`, which starts the watching."""
        self._receive, self._send, self._takes_stream = receive, send, takes_stream
        self._call_on_hang_up: Callable[[Callable[[], None]], bool] = scope["state"][ON_HANG_UP]
        self._has_hung_up: Callable[[], bool] = scope["state"][HAS_HUNG_UP]
        self._is_stream = self._is_watching = False
        self._disconnect: asyncio.Future[_Message] | None = None

    async def wait(self, changed: asyncio.Event, seconds: float = inf) -> None:
        """Wait until `changed` is set, the client hangs up or `seconds` pass.

        If a keepalive falls due first, this sends it and returns early.
        """
        if not self._is_watching:
            self._watch(changed)
        try:
            async with asyncio.timeout(min(seconds, _KEEPALIVE_SECONDS)):
                await changed.wait()
        except TimeoutError:
            if seconds > _KEEPALIVE_SECONDS:
                await self._stream(sse.KEEPALIVE)

    def _watch(self, changed: asyncio.Event) -> None:
        def note_hang_up(*_: object) -> None:
            self.client_left = True
            changed.set()

        self._is_watching = True
        # The connection can usually report a hang-up by a callback, which is cheaper than a task that waits for it.
        if not self._call_on_hang_up(note_hang_up):
            self._disconnect = asyncio.ensure_future(self._receive())
            self._disconnect.add_done_callback(note_hang_up)

    async def notify(self, message: Object) -> None:
        await self._stream(_event(message))

    async def finish(self, message: Object, status: int = 200) -> None:
        if self._is_stream:
            await self._end(_event(message))
        else:
            await self.whole(status, encode(message), {"content-type": headers.JSON})

    async def deliver(self, message: Object) -> bool:
        """Answer with plain JSON, and return whether the client was still connected when the JSON had been written.

        A client may hang up as soon as it has the whole body, which would look like a lost answer. So the body ends
        with a newline, which is sent only after the connection has been checked.
        """
        body = encode(message)
        await self._begin(200, {"content-type": headers.JSON, "content-length": str(len(body) + 1)})
        # The server makes each write wait until its buffer has drained, so the empty write waits for the body to go
        # out.
        for data in (body, b""):
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        is_connected = not self._has_hung_up()
        await self._end(b"\n")
        return is_connected

    async def whole(self, status: int, body: bytes, fields: Headers) -> None:
        await self._begin(status, fields | {"content-length": str(len(body))})
        await self._end(body)

    async def _stream(self, data: bytes) -> None:
        if not self._takes_stream:
            return
        if not self._is_stream:
            self._is_stream = True
            await self._begin(200, {"content-type": headers.EVENT_STREAM, "cache-control": "no-cache"})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _begin(self, status: int, fields: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers.to_pairs(fields)})

    async def _end(self, data: bytes) -> None:
        """Write `data` and end the response, returning only once the data has been handed to the socket.

        Uvicorn lets its buffer drain before each write, so the empty second write is what waits for the first.
        """
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        await self._send({"type": "http.response.body"})


def _event(message: Object) -> bytes:
    return b"".join(sse.frame(sse.Event(encode(message))))


class _TurnedAway(Exception):
    def __init__(self, status: int, words: str, fields: Headers | None = None) -> None:
        self.answer = status, f"{words}\n".encode(), {"content-type": "text/plain; charset=utf-8"} | (fields or {})


class HttpApp:
    """The ASGI app. It hands each well-formed request to `handle`."""

    def __init__(self, handle: Callable[[jsonrpc.Request, Headers, Reply], Awaitable[None]], tokens: Sequence[str]):
        self._handle = handle
        self._tokens = [token.encode() for token in tokens]
        self._log_refusal = ThrottledLog()

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        received = headers.from_pairs(scope["headers"])
        reply = Reply(scope, receive, send, takes_stream=headers.accepts(received.get("accept", "")).events)
        try:
            self._screen(scope, received)
            message = jsonrpc.decode(await _read_body(receive))
        except _TurnedAway as refusal:
            await reply.whole(*refusal.answer)
        except Malformed as error:
            await reply.finish(jsonrpc.response(error.request_id, jsonrpc.error(error.code, str(error))), 400)
        else:
            if jsonrpc.wants_answer(message):
                await self._handle(message, received, reply)
            else:
                # The message is a notification or a response, and is accepted but ignored. Passing it on could affect
                # other clients, since all of them share one session with the server.
                await reply.whole(202, b"", {})

    def _screen(self, scope: _Message, received: Headers) -> None:
        if scope["path"].removesuffix("/") != PATH:
            raise _TurnedAway(404, f"Not found. MCP is served at {PATH}.")
        if self._tokens and not self._has_token(received.get("authorization", "")):
            self._log_refusal(WARNING, "request refused", reason="its token is missing or wrong")
            raise _TurnedAway(401, "Send the adapter's token as Authorization: Bearer.", {"www-authenticate": "Bearer"})
        if scope["method"] != "POST":
            raise _TurnedAway(405, "Only POST is served.", {"allow": "POST"})
        if headers.media_type(received.get("content-type", "")) != headers.JSON:
            raise _TurnedAway(415, f"Send the body as {headers.JSON}.")
        _check_size(int(received.get("content-length", 0)))

    def _has_token(self, authorization: str) -> bool:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and any(compare_digest(given.strip(), each) for each in self._tokens)


async def _read_body(receive: _Receive) -> bytearray:
    """Read the whole body. No timeout is needed here, since `Connection` hangs up on a client that sends too slowly."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        _check_size(len(body))
        if not message.get("more_body"):
            return body
    raise _TurnedAway(408, "The request's body did not arrive.")


def _check_size(size: int) -> None:
    if size > limits.REQUEST_BYTES:
        raise _TurnedAway(413, f"The request is larger than the limit of {limits.REQUEST_BYTES // limits.MIB} MiB.")
