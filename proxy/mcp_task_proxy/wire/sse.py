"""Server-sent events. Lines are split as bytes, because `str.splitlines` also breaks at U+2028 and U+0085."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mcp_task_proxy.errors import OverLimit

KEEPALIVE = b": keepalive\n\n"
_LONGEST_EVENT_ID = 8192  # An event id is sent back in a header, so a longer one is ignored.


class Event(NamedTuple):
    data: bytes | bytearray
    fields: bytes = b""
    """The `id`, `retry` and `event` lines, as they were sent."""


def frame(event: Event) -> tuple[bytes, bytes | bytearray, bytes]:
    """Format an event for sending, as the bytes before its data, the data, and the bytes after it.

    They are not joined, so that large data is not copied. The data must be JSON, or empty.
    """
    data = one_line(event.data)
    # An event with data and no name gets `event: message`, because some clients drop an event that has no name.
    named = not data or b"event:" in event.fields
    return event.fields + (b"data: " if named else b"event: message\ndata: "), data, b"\n\n"


def one_line(data: bytes | bytearray) -> bytes | bytearray:
    """The JSON with its line breaks removed, to fit on one `data:` line. JSON allows them only as whitespace."""
    return data.translate(None, b"\r\n") if b"\n" in data or b"\r" in data else data


def fields(event_id: str | None, retry_seconds: float | None = None) -> bytes:
    lines = "" if event_id is None else f"id: {event_id}\n"
    if retry_seconds is not None:
        lines += f"retry: {round(retry_seconds * 1000)}\n"
    return lines.encode()


class Position:
    """The last event id and `retry` time that a stream has given, which say where and how soon to resume it."""

    def __init__(self, event_id: str = "", on_first_id: Callable[[str], None] | None = None) -> None:
        self.event_id = event_id
        self.retry_seconds = 0.0
        self._on_first_id = on_first_id

    def advance(self, event: Event) -> None:
        for line in event.fields.splitlines():
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name == b"id" and b"\0" not in value and len(value) <= _LONGEST_EVENT_ID:
                self.event_id = value.decode("latin-1")
            elif name == b"retry" and value.isdigit():
                self.retry_seconds = float(value) / 1000
        if self.event_id and self._on_first_id:
            on_first_id, self._on_first_id = self._on_first_id, None
            on_first_id(self.event_id)


class Decoder:
    """Turns chunks, cut anywhere, into events."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data: bytearray | None = None
        self._fields = bytearray()
        self._at_start = True
        self._after_cr = False

    @property
    def size(self) -> int:
        """The bytes held for the event that is being read."""
        return len(self._line) + len(self._data or b"") + len(self._fields)

    def feed(self, chunk: bytes) -> Iterator[Event]:
        for piece in chunk.splitlines(keepends=True):
            ends_crlf = self._after_cr and piece == b"\n"
            self._after_cr = piece.endswith(b"\r")
            if ends_crlf:
                continue
            content = piece.rstrip(b"\r\n")
            self._line += content
            if self.size > self._limit:
                raise OverLimit(f"an event is larger than the limit of {self._limit >> 20} MiB")
            if len(content) < len(piece) and (event := self._end_line()):
                yield event

    def unfinished_event(self) -> Event:
        """The event that was still being read when the stream ended.

        An unterminated last line is kept only if it is data. Any other, such as an id, may be truncated and so wrong.
        """
        if self._line.startswith(b"data:"):
            self._end_line()
        return Event(self._data or b"", bytes(self._fields))

    def _end_line(self) -> Event | None:
        line, self._line = self._line, bytearray()
        if self._at_start and line.startswith(BOM_UTF8):
            del line[: len(BOM_UTF8)]
        self._at_start = False
        if not line:
            data, fields = self._data, bytes(self._fields)
            self._data, self._fields = None, bytearray()
            return None if data is None and not fields else Event(data or b"", fields)
        if line.startswith(b"data:") or line == b"data":
            del line[: 6 if line.startswith(b"data: ") else 5]
            if self._data is None:
                self._data = line
            else:
                self._data += b"\n" + line
        elif not line.startswith(b":"):
            self._fields += line + b"\n"
        return None
