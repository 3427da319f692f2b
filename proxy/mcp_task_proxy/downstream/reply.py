"""One HTTP response: whole, or begun early and kept alive as an event stream or as padded JSON."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Receive, Send

from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.upstream.failures import HttpAnswer
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, JSON, Accepts, Headers
from mcp_task_proxy.wire.values import Json, encode

HAS_HUNG_UP = "mcp_task_proxy.has_hung_up"
"""In a request's ASGI state, under our own server: a function that tells at once."""

_SLICE_BYTES = 256 * 1024  # the server waits for the socket between slices, so a slow reader costs little
_HANG_UP_SECONDS = 0.25  # a gateway that swallows a write has hung up by then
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
        """The client hung up first."""
        self.on_gone: Callable[[], None] | None = None
        self.complete = False
        self.send = send
        self.writes_under_way = 0
        self._has_body = False
        self._watcher: asyncio.Task[None] | None = None
        self._has_hung_up: Callable[[], bool] | None = None

    @property
    def takes_status(self) -> bool:
        return not self.started

    @property
    def ends_with_others(self) -> bool:
        """Its answer is not complete until those of other calls have been written too."""
        return False

    @property
    def survived(self) -> float:
        """The response's age at the last write that is known to have got through."""
        outlived = self.clock.now() > self._unconfirmed_at + _HANG_UP_SECONDS
        return (self._unconfirmed_at if outlived else self._survived_at) - self.began_at

    def wait(self, until: float) -> Awaitable[None]:
        """Or until there is news."""
        return self.waker.sleep(until - self.clock.now())

    def watch(self, receive: Receive, has_hung_up: Callable[[], bool] | None) -> None:
        """Notice a disconnect, which writing does not reveal. Call it once the request is read."""
        self._has_hung_up = has_hung_up
        self._watcher = asyncio.create_task(self._watch(receive))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.gone = not self.complete
        if self.gone and self.on_gone:
            self.on_gone()
        self.waker.wake()

    def close(self) -> None:
        if self._watcher and not self.complete:
            self._watcher.cancel()

    async def whole(self, status: int, body: bytes = b"", headers: Headers | None = None) -> None:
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

    async def event(self, data: bytes | bytearray = b"", fields: bytes = b"", *, last: bool = False) -> None:
        await self.write(*sse.frame(sse.Event(data, fields)), last=last)

    def finish(
        self, message: Json, *, fields: bytes = b"", status: int = 200, headers: Headers | None = None
    ) -> Awaitable[None]:
        return self.finish_encoded(encode(message), fields=fields, status=status, headers=headers)

    async def finish_encoded(
        self, data: bytes, *, fields: bytes = b"", status: int = 200, headers: Headers | None = None
    ) -> None:
        """Send the answer in whichever form the response has taken."""
        if not self.started and (self.accepts.json or status != 200):
            await self.whole(status, data, (headers or {}) | {"content-type": JSON})
            return
        if not self.started:
            await self.begin(stream=True, headers=headers)
        await (self.event(data, fields, last=True) if self.streaming else self.write(data, last=True))

    async def write(self, *pieces: bytes | bytearray, last: bool = False, is_answer: bool = False) -> None:
        """Before the `last` write, or one that `is_answer`, it makes sure that `gone` is up to date."""
        self.writes_under_way += 1
        if sum(map(len, pieces)) <= _SLICE_BYTES:
            rest = b"".join(pieces)
        else:
            # One byte stays behind, or a client that has it all and hangs up would seem to have left.
            rest = bytes(pieces[-1][-1:])
            for piece in (*pieces[:-1], memoryview(pieces[-1])[:-1]):
                for start in range(0, len(piece), _SLICE_BYTES):
                    await self._body(bytes(piece[start : start + _SLICE_BYTES]), more=True)
                    await asyncio.sleep(0)
        if last or is_answer:
            if self._has_body:
                await self._body(b"", more=True)  # returns once the socket has taken all that went before
            self.gone |= bool(self._has_hung_up and self._has_hung_up())
        self.complete = last and not self.gone
        await self._body(rest, more=not last)
        self.writes_under_way -= 1
        self.written_at = self.clock.now()
        if self.written_at > self._unconfirmed_at + _HANG_UP_SECONDS:
            self._survived_at, self._unconfirmed_at = self._unconfirmed_at, self.written_at

    async def _start(self, status: int, headers: Headers) -> None:
        self.started = True
        await self.send({"type": "http.response.start", "status": status, "headers": http_headers.to_pairs(headers)})

    async def _body(self, body: bytes, *, more: bool) -> None:
        self._has_body = True
        await self.send({"type": "http.response.body", "body": body, "more_body": more})


def relayable(headers: Headers) -> Headers:
    """Those of an upstream's headers that are also true of the proxy's response."""
    passing = http_headers.end_to_end(headers)
    return {name: value for name, value in passing.items() if not name.startswith("access-control-")}
