"""A small reader of server-sent events that keeps what client libraries hide."""

import json
import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    id: str | None = None
    event: str | None = None
    retry: str | None = None
    data: str | None = None
    at: float = field(default_factory=time.monotonic, compare=False)

    @property
    def message(self):
        return json.loads(self.data) if self.data else None


class EventReader:
    def __init__(self):
        self.events = []
        self.comments = []
        self._unfinished = bytearray()
        self._fields = {}

    def feed(self, chunk):
        self._unfinished += chunk
        if b"\n" not in chunk:  # a long line is not scanned again for each of its chunks
            return
        *lines, self._unfinished = self._unfinished.split(b"\n")
        for line in lines:
            self._read_line(line.removesuffix(b"\r").decode())

    def _read_line(self, line):
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if self._fields:
                self.events.append(Event(**self._fields))
            self._fields = {}
        elif not name:
            self.comments.append(value)
        elif name == "data" and "data" in self._fields:
            self._fields["data"] += f"\n{value}"
        elif name in ("id", "event", "retry", "data"):
            self._fields[name] = value
