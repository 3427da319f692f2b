"""HTTP/1.1 on one connection: a request is written, and its response is read as it arrives."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Self, cast

import httpx

from mcp_task_proxy.upstream.response_parser import ResponseParser
from mcp_task_proxy.wire.headers import Headers

_WRITE_BYTES = 256 * 1024
_READ_BYTES = 256 * 1024
_UNREAD_BYTES = 12 * 1024
"""Reading from the socket pauses once this many bytes are waiting to be consumed.

An answer that must wait for memory then stays in TCP's buffers, and slows the upstream down.
"""
_FIRST_READ_BYTES = 16 * 1024


def request_head(method: str, target: bytes, headers: Headers) -> bytes:
    lines = [f"{name}: {line}\r\n" for name, value in headers.items() for line in value.split("\n")]
    fields = "".join(lines)
    if not fields.count("\r") == fields.count("\n") == len(lines):
        raise httpx.LocalProtocolError("a header has a line break in it")
    return b"%b %b HTTP/1.1\r\n%b\r\n" % (method.encode(), target, fields.encode("latin-1"))


def read_buffer() -> memoryview:
    """A buffer for small reads. The channels of one event loop can share it, since each read is copied out at once."""
    return memoryview(bytearray(_FIRST_READ_BYTES))


class Channel(asyncio.BufferedProtocol):
    """One connection, which carries one request and response at a time. It calls `on_idle` when it can be reused."""

    transport: asyncio.Transport
    forward_proxy: httpx.URL | None = None
    """The forward proxy to which requests are addressed. None on a direct connection, or one through a tunnel."""

    def __init__(
        self, small_buffer: memoryview, on_idle: Callable[["Channel"], None], on_lost: Callable[["Channel"], None]
    ) -> None:
        self._small_buffer, self._on_idle, self._on_lost = small_buffer, on_idle, on_lost
        self._response: Response | None = None
        self._unsent: memoryview | None = None
        self._writable = True
        self._written_at = 0.0
        self.lost: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """Resolves when the connection has ended, with the error that ended it or None."""

    @property
    def seconds_since_request(self) -> float:
        """How long ago the request's last byte was written, or 0 while some of it has yet to be."""
        return 0 if self._unsent else monotonic() - self._written_at

    def send(self, head: bytes, body: bytes, read_timeout: float | None) -> "Response":
        self._response, self._written_at = Response(self, read_timeout), monotonic()
        if len(body) <= _WRITE_BYTES:
            self.transport.write(head + body)
        else:  # A large body is written in pieces, or the transport would keep a copy of all of it.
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
        """Write the next piece of a large body: one for each turn of the event loop, so that other work can run too."""
        if self._unsent and self._writable and not self.transport.is_closing():
            piece, self._unsent = self._unsent[:_WRITE_BYTES], self._unsent[_WRITE_BYTES:] or None
            self.transport.write(piece)
            self._written_at = monotonic()
            asyncio.get_running_loop().call_soon(self._write)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        # Go on writing in the next turn of the loop, because a TLS transport cannot be written to from this callback.
        asyncio.get_running_loop().call_soon(self._write)

    def get_buffer(self, sizehint: int) -> memoryview:
        """Give asyncio a buffer for the next read: a small one, until a long body is being consumed steadily.

        Before that, the consumer may be waiting for room in the memory budget, so little should be read ahead.
        """
        is_flowing = self._response and self._response.is_flowing
        self._buffer = memoryview(bytearray(_READ_BYTES)) if is_flowing else self._small_buffer
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        del self._buffer
        if self._response:
            self._response.feed(data)
        else:  # Data on an idle connection, such as a 408, means that the server is closing it.
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent = None
        self.lost.set_result(exc)
        if self._response:
            self._response.feed_end(exc)
        self._on_lost(self)


class Response:
    """One response as it arrives. Await `with_head`, iterate over the body, and close it."""

    def __init__(self, channel: Channel, read_timeout: float | None) -> None:
        self.waited = 0.0
        """The seconds from the end of the request to the head of the response."""
        self._channel = channel
        self._read_timeout = read_timeout
        self._chunks: list[bytes] = []
        self._parser = ResponseParser(self._chunks.append)
        self.status, self.headers = 0, self._parser.headers
        self.is_flowing = False
        """Whether a long body is being consumed steadily: the consumer took a large chunk, and came back for more."""
        self._unread = self._last_chunk_bytes = 0
        self._closed = False
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None

    async def with_head(self) -> Self:
        """Wait for the head, and close the response if none comes."""
        try:
            while not self._parser.status:
                await self._more()
        except BaseException:
            self.close()
            raise
        self.status = self._parser.status
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self.is_flowing = self._last_chunk_bytes > _UNREAD_BYTES
        while not self._chunks:
            if self._parser.is_complete:
                raise StopAsyncIteration
            await self._more()
        chunk = b"".join(self._chunks)
        self._chunks.clear()
        if self._unread > _UNREAD_BYTES and not self._channel.transport.is_closing():
            self._channel.transport.resume_reading()
        self._unread, self._last_chunk_bytes = 0, len(chunk)
        return chunk

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed, parser = True, self._parser
            self._channel.release(reusable=parser.is_complete and parser.keeps_connection and not self._error)
            self._chunks.clear()
            if not parser.is_complete:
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
        if self._arrival and not self._arrival.done():  # Do not time out if data arrived just before this timer ran.
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def feed(self, data: bytes) -> None:
        if not self._parser.status:
            self.waited = self._channel.seconds_since_request
        try:
            self._parser.feed(data)
        except httpx.RemoteProtocolError as error:
            self._fail(error)
        self._unread += len(data) if self._chunks else 0
        if self._error:
            self._channel.transport.abort()
        elif self._unread > _UNREAD_BYTES:
            self._channel.transport.pause_reading()
        self._wake()

    def feed_end(self, error: Exception | None) -> None:
        self._parser.is_complete |= self._parser.ends_with_connection and not (error or self._error)
        self._fail(error or ConnectionResetError())
