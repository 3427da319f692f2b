"""One HTTP request and its response, as uvicorn and a gateway would carry them."""

import re
from math import inf

from msgspec import json

from mcp_task_proxy.downstream.asgi_state import HAS_HUNG_UP, WATCH_RECEIPT

RUN_NAME = re.compile(rb"run#\d+")

_GATEWAY_CLOSES_SECONDS = 0.002
_LARGE_BYTES = 256 * 1024


class Exchange:
    def __init__(self, world, process, user, headers, message=None, *, method=None, query="", listener=None):
        """`listener` is told of each message that the client hears, and of the end unless the client left first."""
        self.process, self.user, self.message = process, user, message
        self.scope = {
            "type": "http",
            "method": method or ("POST" if message else "GET"),
            "path": "/mcp",
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items() if value],
            "state": {HAS_HUNG_UP: lambda: self.closed_at < inf, WATCH_RECEIPT: self._watch_receipt},
        }
        self.session = headers.get("mcp-session-id")
        self.status = None
        self.headers = {}
        self.writes = []
        """The time and the start of all that the proxy wrote, which the client may not have heard."""
        self.answers = []
        """The time and content of each JSON-RPC response among that."""
        self.mentions = set()
        self.opened_at = world.clock.now
        self.began_at = self.left_at = self.closed_at = inf
        """When the first byte came, when the client stopped listening, and when the proxy could know that."""
        self.taken_at, self.handled_at = self.opened_at, inf
        """When the proxy read the request, and when it had finished with it."""
        self.complete = self.has_event_id = self.is_stream = self.missed_its_answer = False
        self.retry_seconds = None
        self.transfer_seconds, self.reset_at = 0, inf
        """How long a large answer takes to reach the client, and when the gateway dropped it on the way."""
        self._receipt = self._last_byte_leaves_at = None
        self._is_in_transit = False
        self._clock, self._listener = world.clock, listener
        self._gateway_closes_at = self.opened_at + world.write_timeout
        self._request = {"type": "http.request", "body": json.encode(message) if message else b""}
        self._closed = None
        self._unread = b""

    @property
    def is_open(self):
        return self.left_at == inf

    @property
    def was_reset(self):
        return self.reset_at < inf

    @property
    def is_rotated(self):
        return self.complete and self.has_event_id and not self.answers and self.left_at <= self._gateway_closes_at

    def is_long_dead(self, at):
        """Whether the gateway's write timeout had passed so long before that the proxy could have found out."""
        return at > self._gateway_closes_at + 0.25 and self.taken_at < self.opened_at + 0.1

    def leave(self, noticed_after=0):
        if self.is_open:
            self.left_at = self._clock.now
            if self._is_in_transit:
                self._clock.later(noticed_after, self._reset)
            self._clock.later(noticed_after, self._close) if noticed_after else self._close()

    def break_off(self):
        self._close()
        self._end()

    async def receive(self):
        if request := self._request:
            self._request, self.taken_at = None, self._clock.now
            return request
        if self.closed_at == inf:
            self._closed = self.process.loop.create_future()
            await self._closed
        return {"type": "http.disconnect"}

    async def send(self, event):
        if self.process.gone:
            return
        assert not self.complete, "the proxy wrote after the end of its response"
        now = self._clock.now
        if now > self._gateway_closes_at:  # Go's write timeout shows only by swallowing a write
            self._clock.later(_GATEWAY_CLOSES_SECONDS, self._close)
            self._end()
        if event["type"] == "http.response.start":
            assert self.status is None, "the proxy began a response twice"
            self.status, self.began_at = event["status"], now
            self.headers = {name.decode(): value.decode() for name, value in event["headers"]}
            self.is_stream = self.headers.get("content-type") == "text/event-stream"
            return
        body, self.complete = event.get("body", b""), not event.get("more_body")
        self.writes.append((now, body[:700]))
        self._unread += body
        if self.is_stream:
            *events, self._unread = self._unread.split(b"\n\n")
            for each in events:
                self._read_event(each)
        elif self.complete and self.headers.get("content-type") == "application/json":
            self._read(self._unread)
        if self.complete:
            self.break_off()

    def _read_event(self, event):
        fields = dict(line.partition(b":")[::2] for line in event.split(b"\n"))
        event_id = fields.get(b"id", b"").strip().decode()
        self.has_event_id |= bool(event_id)
        if b"retry" in fields:
            self.retry_seconds = int(fields[b"retry"]) / 1000
        self._read(fields.get(b"data", b"").strip(), event_id)

    def _read(self, data, event_id=""):
        self.mentions.update(RUN_NAME.findall(data))
        message = json.decode(data) if data else None
        if message and "method" not in message:
            self.answers.append((self._clock.now, message))
            self.missed_its_answer = not self.is_open
        if self.transfer_seconds and len(data) > _LARGE_BYTES and self.is_open:
            self._carry_slowly(message, event_id, len(data))
        else:
            self._hear(message, event_id, len(data))

    def _hear(self, message, event_id, size):
        if self._listener and self.is_open and (message or event_id):
            self._listener.hear(self, message, event_id, size)

    def _carry_slowly(self, *answer):
        """Socket buffers take the whole answer at once, so the proxy's write ends long before the answer arrives."""
        now, self._is_in_transit = self._clock.now, True
        self._last_byte_leaves_at = now + self.transfer_seconds / 2
        if now + self.transfer_seconds < self._gateway_closes_at:
            self._clock.later(self.transfer_seconds, self._arrive, *answer)
        else:
            self._clock.later(self._gateway_closes_at - now, self._reset)

    def _arrive(self, *answer):
        if self.is_open:
            self._is_in_transit = False
            self._hear(*answer)
            self._end()
            self._settle_receipt(None)

    def _reset(self):
        """The gateway closes with some of the answer unread, which resets the proxy's side of the connection."""
        if self._is_in_transit:
            self._is_in_transit = self.complete = False
            self.missed_its_answer, self.reset_at = True, self._clock.now
            self._settle_receipt(max(self._clock.now - self._last_byte_leaves_at, 0))
            self._end()

    def _watch_receipt(self):
        self._receipt = self.process.loop.create_future()
        return self._receipt

    def _settle_receipt(self, idle_seconds):
        if self._receipt and not self._receipt.done():
            self._receipt.set_result(idle_seconds)

    def _end(self):
        if self.is_open and not self._is_in_transit:
            self.left_at = self._clock.now
            if self._listener:
                self._listener.ended(self)

    def _close(self):
        self.closed_at = min(self.closed_at, self._clock.now)
        if self._closed and not self._closed.done():
            self._closed.set_result(None)
