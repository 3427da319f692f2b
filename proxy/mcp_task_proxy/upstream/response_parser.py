"""The bytes of one HTTP/1.1 response, read at least as tolerantly as the official SDKs read them. No I/O.

httptools refuses legal responses, such as one that repeats its `Content-Length` or has a space in a chunk's extension.
h11 refuses some that Node accepts, and would add a fifth to the CPU of a quick call.
"""

import re
import sys
from collections.abc import Callable

import httpx

from mcp_task_proxy import limits

_STATUS_LINE = re.compile(rb"HTTP/(\d\.\d) +([1-9]\d\d)(?!\d)")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLDED_LINE = re.compile(rb"\r?\n[ \t]+")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,20})[ \t]*(;|\r?\n)")
_SWITCHING_PROTOCOLS = 101
_WITHOUT_BODY = (204, 304)
_LONGEST_LENGTH_DIGITS = 20


class NotHttp(httpx.RemoteProtocolError):
    def __init__(self) -> None:
        super().__init__("what it sent is not HTTP/1.1")


class HeadTooLarge(httpx.RemoteProtocolError):
    def __init__(self) -> None:
        super().__init__(f"its headers are larger than the limit of {limits.UPSTREAM_HEADER_BYTES // 1024} KiB")


class ResponseParser:
    """Feed it bytes, cut anywhere. `status` is set once the head is whole, and the body then goes to `on_body`."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        """The response's headers, with their names in lower case."""
        self.is_complete = False
        self.keeps_connection = False
        """Whether the connection may carry another request once this response is complete."""
        self.ends_with_connection = False
        self._on_body = on_body
        self._partial = bytearray()
        """A head, or a line between chunks, whose end has yet to come."""
        self._body_left = 0
        """The bytes still to come of the body or, if that is chunked, of the current chunk."""
        self._is_chunked = self._in_trailer = False
        self._bytes_since_body = 0

    def feed(self, data: bytes) -> None:
        if not self.status:
            data = self._feed_head(data)
        at = 0
        while at < len(data) and not self.is_complete:
            at = self._feed_body(data, at) if self._body_left else self._feed_line(data, at)
        # The server sent extra bytes after the response. They would be mistaken for the next one, so do not reuse the
        # connection.
        if data[at:].strip():
            self.keeps_connection = False

    def _feed_head(self, data: bytes) -> bytes:
        """Collect the response's head. Once it is complete, return the bytes after it, and until then none.

        Interim responses, such as 100 Continue, are skipped.
        """
        head = self._partial
        searched = max(len(head) - 2, 0)
        head += data if head else data.lstrip(b"\r\n")
        while end := _END_OF_HEAD.search(head, searched):
            self._count(end.end())
            self._read_head(bytes(head[: end.end()]))
            del head[: end.end()]
            if self.status:
                self._partial = bytearray()
                return bytes(head)
            searched = 0
        if not b"HTTP/".startswith(head[:5]):
            raise NotHttp
        if len(head) > limits.UPSTREAM_HEADER_BYTES:
            raise HeadTooLarge
        return b""

    def _read_head(self, head: bytes) -> None:
        status_line, *lines = _FOLDED_LINE.sub(b" ", head).splitlines()
        if not (found := _STATUS_LINE.match(status_line)) or (status := int(found[2])) == _SWITCHING_PROTOCOLS:
            raise NotHttp
        if status >= 200:
            for line in lines:
                name, colon, value = line.partition(b":")
                if name and colon:
                    self.headers.append((name.strip().lower(), value.strip()))
            self._choose_framing(status, is_http_10=found[1] < b"1.1")
            self.status, self._bytes_since_body = status, 0

    def _choose_framing(self, status: int, *, is_http_10: bool) -> None:
        """Find how the body ends, by RFC 9112, section 6.3."""
        lengths: set[bytes] = set()
        codings = options = b""
        for name, value in self.headers:
            if name == b"content-length":
                lengths.update(value.replace(b",", b" ").split() or [b""])
            elif name == b"transfer-encoding":
                codings += value.lower()
            elif name == b"connection":
                options += value.lower()
        self.keeps_connection = b"close" not in options and (b"keep-alive" in options or not is_http_10)
        if status in _WITHOUT_BODY:
            self.is_complete = True
        elif b"chunked" in codings:
            self._is_chunked = True
            # A response with both `Content-Length` and chunked encoding is ambiguous, so its connection is not reused.
            self.keeps_connection &= not lengths
        elif lengths:
            length, *others = lengths
            if others or not length.isdigit() or len(length) > _LONGEST_LENGTH_DIGITS:
                raise NotHttp
            self._body_left = int(length)
            self.is_complete = not self._body_left
        else:
            self._body_left, self.ends_with_connection = sys.maxsize, True

    def _feed_body(self, data: bytes, at: int) -> int:
        piece = data[at : at + self._body_left]
        self._body_left -= len(piece)
        self._bytes_since_body = 0
        self.is_complete = not (self._body_left or self._is_chunked)
        self._on_body(piece)
        return at + len(piece)

    def _feed_line(self, data: bytes, at: int) -> int:
        """Take a line of a chunked body: a chunk's size, the line break after a chunk, or a line of the trailer."""
        end = data.find(b"\n", at) + 1 or len(data)
        self._count(end - at)
        self._partial += data[at:end]
        if not self._partial.endswith(b"\n"):
            return end
        line, self._partial = self._partial, bytearray()
        if line.isspace():
            self.is_complete = self._in_trailer
        elif not self._in_trailer:
            if not (size := _CHUNK_SIZE.match(line)):
                raise NotHttp
            self._body_left = int(size[1], 16)
            self._in_trailer = not self._body_left
        return end

    def _count(self, size: int) -> None:
        """Count `size` more bytes of heads, chunk lines or trailers, and fail if too many come with no body between."""
        self._bytes_since_body += size
        if self._bytes_since_body > limits.UPSTREAM_HEADER_BYTES:
            raise HeadTooLarge
