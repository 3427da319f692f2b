"""HTTP/1.1 on one connection.

A response's head is read here, because httptools refuses some that the SDKs accept, such as one that repeats its
`Content-Length`. httptools then reads the body. h11 could do both, but would add a fifth to the CPU of a quick call.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self, cast

import httptools
import httpx

from mcp_task_proxy import limits

_WRITE_BYTES = 256 * 1024
_UNREAD_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/(1\.[01]) +([1-9][0-9][0-9])(?![0-9])")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLDED_LINE = re.compile(rb"\r?\n[ \t]+")
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding", b"connection")
_NOT_HTTP = "what it sent is not HTTP/1.1"


class HeadTooLarge(httpx.RemoteProtocolError):
    def __init__(self) -> None:
        super().__init__(f"its headers are larger than the limit of {limits.UPSTREAM_HEADER_BYTES // 1024} KiB")


def request_head(method: str, target: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target), *map(b": ".join, headers), b"\r\n"]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines):
        raise httpx.LocalProtocolError("a header has a line break in it")
    return head


def _read_head(head: bytes) -> tuple[bytes, int, list[tuple[bytes, bytes]]]:
    """A response's HTTP version, status and headers. Names are put in lower case."""
    status_line, *lines = _FOLDED_LINE.sub(b" ", head).splitlines()
    if not (found := _STATUS_LINE.match(status_line)) or found[2] == b"101":
        raise httpx.RemoteProtocolError(_NOT_HTTP)
    fields = (line.partition(b":") for line in lines)
    headers = [(name.rstrip().lower(), value.strip(b" \t")) for name, colon, value in fields if name and colon]
    return found[1], int(found[2]), headers


def _framing_lines(headers: list[tuple[bytes, bytes]]) -> set[bytes]:
    """The header lines that say where the body ends and whether the connection lasts, each in one plain spelling."""
    lines = {
        b"%b: %b\r\n" % (name, token.strip().lower())
        for name, value in headers
        if name in _FRAMING_HEADERS
        for token in value.split(b",")
    }
    lengths = {line for line in lines if line.startswith(b"content-length")}
    if chunked := lines & {b"transfer-encoding: chunked\r\n"}:
        # Chunks overrule a length. A server that sends both is not trusted with another request on this connection.
        lengths = {b"connection: close\r\n"} if lengths else set()
    return chunked | lengths | (lines & {b"connection: close\r\n", b"connection: keep-alive\r\n"})


class Channel(asyncio.Protocol):
    """A connection. It carries one exchange at a time, and goes to `on_idle` when it can carry another."""

    transport: asyncio.Transport
    forward_proxy: httpx.URL | None = None
    """The forward proxy that reads this connection's requests. None if the server reads them, as through a tunnel."""
    lost_to: Exception | None = None
    """The error that ended the connection, if one did."""

    def __init__(self, on_idle: Callable[["Channel"], None], on_lost: Callable[["Channel"], None]) -> None:
        self._on_idle, self._on_lost = on_idle, on_lost
        self._response: Response | None = None
        self._unsent: memoryview | None = None
        self._writable = True

    def send(self, head: bytes, body: bytes, read_timeout: float | None) -> "Response":
        self._response = Response(self, read_timeout)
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
        while self._unsent and self._writable and not self.transport.is_closing():
            piece, self._unsent = self._unsent[:_WRITE_BYTES], self._unsent[_WRITE_BYTES:] or None
            self.transport.write(piece)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        asyncio.get_running_loop().call_soon(self._write)  # A TLS transport cannot be written to from this callback.

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:  # Data on an idle connection, such as a 408, means that the server is closing it.
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent, self.lost_to = None, exc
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
        self._unparsed_head = bytearray()
        self._ends_with_connection = False
        self._parser = httptools.HttpResponseParser(self)
        # Browsers and the SDKs accept these faults in chunks and trailers. None of them bears on where a body ends.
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
            del self._parser  # The parser refers back to this object, and the cycle would wait for the collector.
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
        if self._arrival and not self._arrival.done():  # Data may have come in the same turn of the loop.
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
            self._parser.feed_data(data if self.status else self._feed_head(data))
        except httpx.RemoteProtocolError as error:
            self._fail(error)
        except httptools.HttpParserError:
            self._fail(httpx.RemoteProtocolError(_NOT_HTTP))
        if self._bytes_since_body > limits.UPSTREAM_HEADER_BYTES:
            self._fail(HeadTooLarge())
        if self._error:
            self._channel.transport.abort()
        elif self._unread > _UNREAD_BYTES:
            self._channel.transport.pause_reading()
        self._wake()

    def _feed_head(self, data: bytes) -> bytes:
        """Returns nothing until the final head is whole. Then it returns, for httptools, a plain head and the rest."""
        unparsed = self._unparsed_head
        searched = max(len(unparsed) - 2, 0)
        unparsed += data if unparsed else data.lstrip(b"\r\n")
        while end := _END_OF_HEAD.search(unparsed, searched):
            if end.start() > limits.UPSTREAM_HEADER_BYTES:
                raise HeadTooLarge
            version, status, headers = _read_head(bytes(unparsed[: end.end()]))
            del unparsed[: end.end()]
            searched = 0
            if status >= 200:  # An interim response, such as 100 Continue, is skipped.
                framing = _framing_lines(headers)
                self.status, self.headers = status, headers
                self._ends_with_connection = all(line.startswith(b"connection") for line in framing)
                rest, self._unparsed_head = unparsed, bytearray()
                return b"HTTP/%b %d \r\n%b\r\n" % (version, status, b"".join(framing)) + rest
        if not b"HTTP/".startswith(unparsed[:5]):
            raise httpx.RemoteProtocolError(_NOT_HTTP)
        return b""

    def feed_end(self, error: Exception | None) -> None:
        self._complete |= self._ends_with_connection and not (error or self._error)
        self._fail(error or ConnectionResetError())

    def on_message_begin(self) -> None:
        if self._complete:
            raise httpx.RemoteProtocolError("a second response to one request")

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._unread += len(body)
        self._bytes_since_body = 0

    def on_message_complete(self) -> None:
        self._complete = True
        self._reusable = self._parser.should_keep_alive()
