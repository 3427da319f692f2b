"""HTTP/1.1 on one connection. httptools does the parsing."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self, cast

import httptools
import httpx

from mcp_task_proxy import limits

_WRITE_BYTES = 256 * 1024
_UNREAD_BYTES = 64 * 1024


class HeadTooLarge(httpx.RemoteProtocolError):
    def __init__(self) -> None:
        super().__init__(f"its headers are larger than the limit of {limits.UPSTREAM_HEADER_BYTES // 1024} KiB")


def request_head(method: str, target: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers), b"\r\n"]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines):
        raise httpx.LocalProtocolError("a header has a line break in it")
    return head


class Channel(asyncio.Protocol):
    """A connection. It carries one exchange at a time, and goes to `on_idle` when it can carry another."""

    transport: asyncio.Transport
    forward_proxy: httpx.URL | None = None
    """If that is who reads its requests. Through a tunnel, the server does."""

    def __init__(self, on_idle: Callable[["Channel"], None], on_lost: Callable[["Channel"], None]) -> None:
        self._on_idle, self._on_lost = on_idle, on_lost
        self._response: Response | None = None
        self._unsent: memoryview | None = None
        self._writable = True

    def send(self, head: bytes, body: bytes, read_timeout: float | None) -> "Response":
        self._response = Response(self, read_timeout)
        if len(body) <= _WRITE_BYTES:
            self.transport.write(head + body)
        else:  # in pieces, or the transport would keep a copy of it all
            self.transport.write(head)
            self._unsent = memoryview(body)
            self._write()
        return self._response

    def release(self, *, reusable: bool) -> None:
        self._response = None
        if reusable and not self._unsent and not self.transport.is_closing():
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.transport.abort()

    def _write(self) -> None:
        while self._unsent and self._writable and not self.transport.is_closing():
            piece, self._unsent = self._unsent[:_WRITE_BYTES], self._unsent[_WRITE_BYTES:] or None
            self.transport.write(piece)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        asyncio.get_running_loop().call_soon(self._write)  # a TLS transport cannot be written to from this callback

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:  # such as a 408 before an idle connection is closed
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent = None
        if self._response:
            self._response.feed_end(exc)
        self._on_lost(self)


class Response(httpx.AsyncByteStream):
    """One response as it arrives. Await `head`, iterate over the body, and close it."""

    def __init__(self, channel: Channel, read_timeout: float | None) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._channel = channel
        self._read_timeout = read_timeout
        self._parser = httptools.HttpResponseParser(self)
        # What browsers and the SDKs' own clients accept. None of it bears on where a message ends.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True, lenient_headers=True
        )
        self._chunks: deque[bytes] = deque()
        self._unread = 0
        self._bytes_since_body = 0
        self._complete = self._reusable = self._closed = False
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None

    async def head(self) -> None:
        while not self.status:
            await self._more()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._chunks:
            if self._complete:
                raise StopAsyncIteration
            await self._more()
        chunk = b"".join(self._chunks)
        self._chunks.clear()
        if self._unread > _UNREAD_BYTES and not self._channel.transport.is_closing():
            self._channel.transport.resume_reading()
        self._unread = 0
        return chunk

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self._parser  # it refers back to this object
            self._channel.release(reusable=self._reusable)
            self._chunks.clear()
            if not self._complete:
                self._fail(ConnectionResetError())

    async def _more(self) -> None:
        if self._error:
            raise self._error
        loop = asyncio.get_running_loop()
        self._arrival = loop.create_future()
        timer = None if self._read_timeout is None else loop.call_later(self._read_timeout, self._time_out)
        try:
            await self._arrival
        finally:
            if timer:
                timer.cancel()

    def _time_out(self) -> None:
        if self._arrival and not self._arrival.done():  # data may have come in the same turn of the loop
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._reusable = False
        self._wake()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def feed(self, data: bytes) -> None:
        self._bytes_since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(httpx.RemoteProtocolError("what it sent is not HTTP/1.1"))
        if self._bytes_since_body > limits.UPSTREAM_HEADER_BYTES:
            self._fail(HeadTooLarge())
        if self._error:
            self._channel.transport.abort()
        elif self._unread > _UNREAD_BYTES:
            self._channel.transport.pause_reading()
        self._wake()

    def feed_end(self, error: Exception | None) -> None:
        framed = any(
            name.lower() == b"content-length" or (name.lower() == b"transfer-encoding" and b"chunked" in value.lower())
            for name, value in self.headers
        )
        self._complete |= bool(self.status) and not (framed or error or self._error)
        self._fail(error or ConnectionResetError())

    def on_message_begin(self) -> None:
        if self.status:
            raise httpx.RemoteProtocolError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else a trailer
            self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
        elif (
            self._bytes_since_body > limits.UPSTREAM_HEADER_BYTES  # but that counts the start of the body too
            and sum(len(name) + len(value) + 4 for name, value in self.headers) > limits.UPSTREAM_HEADER_BYTES
        ):
            self._fail(HeadTooLarge())
        else:
            self.status = status

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._unread += len(body)
        self._bytes_since_body = 0

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            self._reusable = self._parser.should_keep_alive()
