"""A keep-alive HTTP/1.1 client connection that notes how long each response stays silent."""

import asyncio
from time import monotonic

import httptools

from bench.contract import LOOPBACK

_PACE_SECONDS = 0.1


class Response:
    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.complete = False
        """It ended as HTTP says, not by the connection breaking."""
        self.longest_silence = 0.0
        self.heard_at = monotonic()
        self.begun = asyncio.Event()
        """Some of the body has come, or none will."""
        self.ended = asyncio.Event()

    @property
    def is_stream(self) -> bool:
        return self.headers.get(b"content-type", b"").startswith(b"text/event-stream")

    def events(self) -> list[dict[bytes, bytes]]:
        """The fields of each whole server-sent event so far."""
        *events, _ = bytes(self.body).replace(b"\r\n", b"\n").split(b"\n\n")
        return [
            {name: value.removeprefix(b" ") for name, _, value in (line.partition(b":") for line in event.split(b"\n"))}
            for event in events
        ]

    def hear(self, data: bytes) -> None:
        now = monotonic()
        self.longest_silence = max(self.longest_silence, now - self.heard_at)
        self.heard_at = now
        self.body += data
        self.begun.set()

    def end(self, *, complete: bool) -> None:
        self.hear(b"")
        self.complete = complete
        self.ended.set()


class Connection(asyncio.Protocol):
    def __init__(self, port: int) -> None:
        self._port = port
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self.bytes_per_second: int | None = None
        """Makes this a slow link, in both directions."""

    @classmethod
    async def open(cls, port: int) -> "Connection":
        _, connection = await asyncio.get_running_loop().create_connection(lambda: cls(port), LOOPBACK, port)
        return connection

    def send(self, method: str, path: str, headers: str = "", body: bytes = b"") -> Response:
        """`headers` are whole lines. The last response must have ended."""
        response = self._response = Response()
        head = f"{method} {path} HTTP/1.1\r\nhost: {LOOPBACK}:{self._port}\r\ncontent-length: {len(body)}\r\n"
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._write(memoryview(f"{head}{headers}\r\n".encode() + body))
        return response

    def _write(self, data: memoryview) -> None:
        size = round(self.bytes_per_second * _PACE_SECONDS) if self.bytes_per_second else len(data)
        self._transport.write(data[:size])
        if len(data) > size and not self._transport.is_closing():
            asyncio.get_running_loop().call_later(_PACE_SECONDS, self._write, data[size:])

    async def fetch(self, method: str, path: str, headers: str = "", body: bytes = b"") -> Response:
        response = self.send(method, path, headers, body)
        await response.ended.wait()
        return response

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, _: Exception | None) -> None:
        if self._response and not self._response.ended.is_set():
            self._response.end(complete=False)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        if self.bytes_per_second:
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(len(data) / self.bytes_per_second, self._transport.resume_reading)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._response.hear(body)

    def on_message_complete(self) -> None:
        self._response.end(complete=True)


async def get(port: int, path: str) -> Response:
    """On a connection of its own, as a health check would."""
    connection = await Connection.open(port)
    try:
        return await connection.fetch("GET", path)
    finally:
        connection.close()
