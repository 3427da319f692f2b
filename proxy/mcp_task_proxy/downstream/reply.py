"""One HTTP response: whole, or begun early and kept alive as an event stream or as padded JSON."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import Any

from starlette.types import Receive, Send

from mcp_task_proxy.downstream.asgi_state import HAS_HUNG_UP, ON_HANG_UP, WATCH_RECEIPT, Receipt
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.spool import Spool
from mcp_task_proxy.upstream.failures import HttpAnswer
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, JSON, Accepts, Headers
from mcp_task_proxy.wire.values import Json, encode

_SLICE_BYTES = 256 * 1024
"""A large body is written in slices of this size, so that no more than one slice is buffered for a slow reader."""
_HANG_UP_SECONDS = 0.25
"""A write is taken to have got through if the connection is still open this long afterwards.

A gateway that has timed out may accept a write and discard it, but then hangs up within this time.
"""
_UNBUFFERED = {"cache-control": "no-cache, no-transform", "x-accel-buffering": "no"}
_ONLY_JSON = Accepts(json=True, events=False)


class Reply:
    def __init__(self, send: Send, clock: Clock, accepts: Accepts = _ONLY_JSON) -> None:
        self.accepts = accepts
        self.waker = Waker()
        self.clock = clock
        self.began_at = self.written_at = self._unconfirmed_at = clock.now()
        self._survived_at = self.began_at
        self.started = False
        self.streaming = False
        self.gone = False
        """The client hung up before the response was complete."""
        self.on_gone: Callable[[], None] | None = None
        self.complete = False
        self.send = send
        self.writes_under_way = 0
        self._has_body = False
        self._watcher: asyncio.Task[None] | None = None
        self._has_hung_up: Callable[[], bool] | None = None
        self._watch_receipt: Callable[[], Receipt] | None = None

    @property
    def takes_status(self) -> bool:
        return not self.started

    @property
    def ends_with_others(self) -> bool:
        """Whether this answer goes into a batch's JSON array, which the client cannot read until it is complete."""
        return False

    @property
    def survived(self) -> float:
        """How long the connection is known to have worked, in seconds from the request's arrival.

        That is up to the last write that was not soon followed by a hang-up. A gateway's timeout is estimated from it.
        """
        outlived = self.clock.now() > self._unconfirmed_at + _HANG_UP_SECONDS
        return (self._unconfirmed_at if outlived else self._survived_at) - self.began_at

    def wait(self, until: float) -> Awaitable[None]:
        """Sleep until that time, or until `waker` is woken."""
        return self.waker.sleep(until - self.clock.now())

    def watch(self, receive: Receive, asgi_state: Mapping[str, Any] | None) -> None:
        """Start watching for the client's disconnect, which a write alone does not reveal.

        Call this only after the request's body has been read.
        """
        if asgi_state:
            self._has_hung_up, self._watch_receipt = asgi_state.get(HAS_HUNG_UP), asgi_state.get(WATCH_RECEIPT)
            # Our own server can report the disconnect by a callback. That costs much less than the fallback below, a
            # task that waits on `receive`.
            if ON_HANG_UP in asgi_state and asgi_state[ON_HANG_UP](self._hang_up):
                return
        self._watcher = asyncio.create_task(self._watch(receive))

    def watch_receipt(self) -> Receipt | None:
        """Return a future that tells whether the client received the whole response. Call this before the last write.

        Returns None under any ASGI server but our own, since no other can tell.
        """
        return self._watch_receipt() if self._watch_receipt else None

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hang_up()

    def _hang_up(self) -> None:
        self.gone = not self.complete
        if self.gone and self.on_gone:
            self.on_gone()
        self.waker.wake()

    def close(self) -> None:
        if self._watcher and not self.complete:
            self._watcher.cancel()

    async def whole(self, status: int, body: bytes | Spool = b"", headers: Headers | None = None) -> None:
        length = {} if status == 204 else {"content-length": str(len(body))}
        await self._start(status, (headers or {}) | length)
        await self.write(body, last=True)

    async def text(self, status: int, words: str, headers: Headers | None = None) -> None:
        plain = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}
        await self.whole(status, words.encode() + b"\n", plain | (headers or {}))

    async def pass_on(self, answer: HttpAnswer) -> None:
        await self.whole(answer.status, answer.body, relayable(answer.headers))

    async def begin(self, *, stream: bool, headers: Headers | None = None) -> None:
        self.streaming = stream
        await self._start(200, (headers or {}) | _UNBUFFERED | {"content-type": EVENT_STREAM if stream else JSON})

    async def keep_alive(self) -> None:
        if self.writes_under_way:
            self.written_at = self.clock.now()
        else:
            await self.write(sse.KEEPALIVE if self.streaming else b" ")

    async def event(self, data: bytes | bytearray | Spool = b"", fields: bytes = b"", *, last: bool = False) -> None:
        if isinstance(data, Spool):
            # The data is in a temporary file, as JSON on one line. Format an event around the placeholder `{}` to get
            # the SSE text that goes before and after the data.
            before, _, after = sse.frame(sse.Event(b"{}", fields))
            await self.write(before, data, after, last=last)
        else:
            await self.write(*sse.frame(sse.Event(data, fields)), last=last)

    def finish(
        self, message: Json, *, fields: bytes = b"", status: int = 200, headers: Headers | None = None
    ) -> Awaitable[None]:
        return self.finish_encoded(encode(message), fields=fields, status=status, headers=headers)

    async def finish_encoded(
        self, data: bytes | Spool, *, fields: bytes = b"", status: int = 200, headers: Headers | None = None
    ) -> None:
        """Send the answer and end the response: as a whole JSON response, as a last event, or after JSON padding."""
        if not self.started and (self.accepts.json or status != 200):
            await self.whole(status, data, (headers or {}) | {"content-type": JSON})
            return
        if not self.started:
            await self.begin(stream=True, headers=headers)
        await (self.event(data, fields, last=True) if self.streaming else self.write(data, last=True))

    async def write(self, *pieces: bytes | bytearray | Spool, last: bool = False, is_answer: bool = False) -> None:
        """Write the pieces to the body, and end the response if `last` is set.

        With `last` or `is_answer`, the socket is first checked for a disconnect, so that `gone` shows whether the
        client was still there for the answer.
        """
        self.writes_under_way += 1
        if sum(map(len, pieces)) <= _SLICE_BYTES:
            rest = b"".join([piece[:] for piece in pieces])
        else:
            # Hold the last byte back until the check for a disconnect below. Otherwise a client that had read
            # everything and then hung up would seem to have left early.
            rest = bytes(pieces[-1][-1:])
            for number, piece in enumerate(pieces, 1):
                end = len(piece) - 1 if number == len(pieces) else len(piece)
                for start in range(0, end, _SLICE_BYTES):
                    await self._body(bytes(piece[start : min(start + _SLICE_BYTES, end)]), more=True)
                    await asyncio.sleep(0)
        if last or is_answer:
            if self._has_body:
                # An empty write returns once the socket has taken everything that was written before it.
                await self._body(b"", more=True)
            self.gone |= bool(self._has_hung_up and self._has_hung_up())
        self.complete = last and not self.gone
        await self._body(rest, more=not last)
        self.writes_under_way -= 1
        if last:
            self.waker.wake()
        self.written_at = self.clock.now()
        if self.written_at > self._unconfirmed_at + _HANG_UP_SECONDS:
            self._survived_at, self._unconfirmed_at = self._unconfirmed_at, self.written_at

    async def _start(self, status: int, headers: Headers) -> None:
        self.started = True
        await self.send({"type": "http.response.start", "status": status, "headers": http_headers.to_pairs(headers)})

    async def _body(self, body: bytes, *, more: bool) -> None:
        self._has_body = True
        await self.send({"type": "http.response.body", "body": body, "more_body": more})


def relayable(headers: Headers, withheld: Container[str] = ()) -> Headers:
    """The upstream's response headers that may be passed to the client: all but hop-by-hop, CORS and withheld ones."""
    one_hop = http_headers.one_hop(headers)
    return {
        name: value
        for name, value in headers.items()
        if not (name in one_hop or name in withheld or name.startswith("access-control-"))
    }
