"""A client's connection: uvicorn's HTTP/1.1 protocol, with added limits on a request's head and on slow clients.

The time left for reading and for writing is counted down by one periodic timer per connection, so that a request need
not set a timer. For the same reason, one timer outlives many requests to close the connection once it is idle.

Uvicorn accepts a custom protocol class, but does not promise to keep the attributes that this subclass uses. So
pyproject.toml gives its version an upper bound.
"""

import asyncio
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from logging import INFO, WARNING
from math import inf

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from mcp_task_proxy import limits
from mcp_task_proxy.downstream import tcp
from mcp_task_proxy.downstream.asgi_state import HAS_HUNG_UP, ON_HANG_UP, WATCH_RECEIPT, Receipt
from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.logs import ThrottledLog

_CHECKS_PER_WAIT = 5
_log_refusal = ThrottledLog()
_log_stalled_reader = ThrottledLog()


class _HeadWithBody:
    """A transport that sends a response's head and body in one write, since writes are a quick call's largest cost.

    It does so only if the head states a length. Any other response may stay open, and its head must not wait.
    """

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and b"\r\ncontent-length:" in data:
            self._head = data
        else:
            self._transport.write((self._head or b"") + data)
            self._head = b""

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    drops_stalled_reader = True

    __slots__ = (
        "_half_closes",
        "_head_room",
        "_idle_timer",
        "_idle_until",
        "_on_hang_up",
        "_read_wait",
        "_readable",
        "_receipt",
        "_refused",
        "_timer",
        "_write_wait",
    )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With no buffer allowed, `pause_writing` is called for any byte that the socket does not take at once.
        transport.set_write_buffer_limits(0)
        self._readable = select.poll()
        self._readable.register(transport.get_extra_info("socket"), select.POLLIN)
        self._timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._idle_until: float | None = None
        self._head_room = limits.REQUEST_HEAD_BYTES
        self._read_wait: float | None = None
        self._write_wait: float | None = None
        self._refused = self._half_closes = False
        self._receipt: Receipt | None = None
        self._on_hang_up: Callable[[], None] | None = None
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._settle_receipt(self._idle_seconds() if exc and self._receipt else None)
        for timer in (self._timer, self._idle_timer):
            if timer:
                timer.cancel()
        if self._on_hang_up:
            self.loop.call_soon(self._on_hang_up)
            self._on_hang_up = None
        # The last request refers back to this connection. Dropping it lets both be freed as soon as it has been served,
        # and not only by the garbage collector, which `serve` runs rarely.
        self.cycle = self.scope = None  # type: ignore[assignment]

    # Reading

    def data_received(self, data: bytes) -> None:
        self._idle_until = None
        self._expect_request()
        while data and not self._refused:
            piece, data = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(piece)
            try:
                self.parser.feed_data(piece)
            except HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + piece[upgrade.args[0] :] + data
            except HttpParserError as error:
                if isinstance(error.__context__, OverLimit):
                    return self._refuse_head()
                return self._refuse(400, "Invalid HTTP request received.")
            if not self._head_room:
                return self._refuse_head()
        return None

    def on_message_begin(self) -> None:
        # The connection is no longer idle. It may have been marked idle just now, if the previous request ended in the
        # same read from the socket.
        self._idle_until = None
        self._expect_request()
        # A client sends its next request only once it has read the last response, so report that one as received.
        self._settle_receipt(None)
        super().on_message_begin()
        self.scope["state"] |= {
            HAS_HUNG_UP: self._has_hung_up,
            ON_HANG_UP: self._call_on_hang_up,
            WATCH_RECEIPT: self._watch_receipt,
        }

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == limits.REQUEST_HEADERS:
            raise OverLimit("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_room, self._read_wait = limits.REQUEST_HEAD_BYTES, limits.REQUEST_SECONDS
        if self._offers_upgrade():
            return
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        # Trailers (headers sent after the body) may come next. Reset the byte allowance, so that they get the same size
        # limit as the request's head.
        self._head_room = limits.REQUEST_HEAD_BYTES
        earned = len(body) / limits.SLOWEST_BYTES_PER_SECOND
        self._read_wait = min((self._read_wait or 0) + earned, limits.REQUEST_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_room, self._read_wait = limits.REQUEST_HEAD_BYTES, None
        if self._offers_upgrade():
            return
        super().on_message_complete()
        # The response may have been sent before the request's body had all arrived. The late bytes then stopped the
        # countdown that closes an idle connection, so the countdown is started again here.
        if self.cycle.response_complete:
            self.on_response_complete()

    def _offers_upgrade(self) -> bool:
        """Whether the request asks to switch protocols with an `Upgrade` header.

        Uvicorn is not shown such a request until `_decline_upgrade` has removed the header.
        """
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _decline_upgrade(self) -> bytes:
        """Ignore an offer to switch protocols: return the request's head without `Upgrade`, to be parsed again.

        The parser is replaced, because the old one treats all that follows the head as data of the other protocol.
        """
        if not self._offers_upgrade():
            self._refuse(400, "CONNECT is not supported.")
            return b""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        lines = [name + b":" + value for name, value in self.headers if name != b"upgrade"]
        self.parser = HttpRequestParser(self)
        # Uvicorn sets this on its own parser, to ignore what follows a request that says `Connection: close`.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"\r\n".join([start, *lines, b"\r\n"])

    def _refuse_head(self) -> None:
        size, count = limits.REQUEST_HEAD_BYTES // 1024, limits.REQUEST_HEADERS
        self._refuse(431, f"The request's head is over the limit of {size} KiB or {count} headers.")

    def _refuse(self, status: int, words: str) -> None:
        _log_refusal(WARNING, words, status=status, peer=self._peer)
        self._refused = True
        is_answering = self.cycle and not self.cycle.response_complete
        if not (is_answering and self.cycle.response_started):
            head = b"content-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + head % len(words) + words.encode())
        if is_answering:
            self.transport.close()
        else:
            # Close only the writing half, and give the client time to leave. A full close with bytes unread would reset
            # the connection, perhaps before the client had read the refusal.
            self._expect_request()
            self.transport.write_eof()

    def _expect_request(self) -> None:
        if self._read_wait is None:
            self._read_wait = limits.REQUEST_SECONDS
            self._schedule_check()

    def _is_holding_back(self) -> bool:
        """Whether the proxy itself is why no request bytes are arriving, so that the client must not be timed out."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return False
        return self.flow.read_paused or cycle.waiting_for_100_continue or not cycle.more_body

    # Writing

    def _has_hung_up(self) -> bool:
        """Whether the client has disconnected, according to the socket itself.

        ASGI's disconnect message comes three turns of the event loop later, which is too late on a busy loop.
        """
        if self.transport.is_closing():
            return True
        if not self._readable.poll(0):
            return False
        try:
            with self.transport.get_extra_info("socket").dup() as connection:
                return not connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def _call_on_hang_up(self, callback: Callable[[], None]) -> bool:
        """Call `callback` if the connection ends before the response does.

        Returns False, and will not call it, if the connection has ended already or has more of a request to be read.
        """
        if self.transport.is_closing() or self.pipeline or self.cycle.more_body:
            return False
        # Uvicorn may have paused reading for a large body. A disconnect is noticed only while the socket is being read.
        self.flow.resume_reading()
        self._on_hang_up = callback
        return True

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.drops_stalled_reader:
            self._write_wait = limits.STALLED_READER_SECONDS
            self._schedule_check()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_wait = None

    # Learning whether a response arrived

    def _watch_receipt(self) -> Receipt:
        """Return a future that will tell whether the client received the whole response (see `Receipt`).

        This implements `Reply.watch_receipt`. The members of a batch all get the same future.
        """
        if self.cycle and not self.cycle.keep_alive:
            # The client sent `Connection: close`. But a lost response shows up as a TCP reset, which can be seen only
            # while the socket is open. So keep uvicorn from closing it: `on_response_complete` closes the writing half.
            self.cycle.keep_alive = self._half_closes = True
        self._receipt = self._receipt or self.loop.create_future()
        return self._receipt

    def on_response_complete(self) -> None:
        self._on_hang_up = None
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # Uvicorn would set a new timer here, and cancel it at the next request.
            self.flow.resume_reading()
            self._idle_until = self.loop.time() + self.timeout_keep_alive
            self._idle_timer = self._idle_timer or self.loop.call_at(self._idle_until, self._close_if_idle)
        if self._half_closes:
            self._refused = True
            with suppress(OSError):
                self.transport.write_eof()

    def eof_received(self) -> None:
        """The client has closed its side, so resolve `_receipt`, the future that tells if a response arrived.

        None means that it arrived, which a clean close usually shows. But a client that leaves early may close cleanly
        too. So with bytes still in transit the value is 0, which means "lost, 0 seconds after the last byte was sent".
        """
        if self._receipt:
            self._settle_receipt(0 if self._has_bytes_in_transit() else None)

    def _has_bytes_in_transit(self) -> bool:
        in_socket = tcp.unacknowledged_bytes(self.transport.get_extra_info("socket"))
        # After a half-close, TCP counts the FIN as one unacknowledged byte. That byte is no part of the response, so
        # the total must then exceed 1 (True) instead of 0 (False).
        return self.transport.get_write_buffer_size() + in_socket > self._half_closes

    def _idle_seconds(self) -> float:
        """For a connection that was just reset, the seconds since its last byte was sent, or 0 if any is in transit."""
        if self._has_bytes_in_transit():
            return 0
        # A gateway that sent `Connection: close` may reset as soon as it has read the whole response. Report an
        # infinite idle time then, so that the reset is not taken for a lost response.
        return inf if self._half_closes else tcp.seconds_since_last_send(self.transport.get_extra_info("socket"))

    def _settle_receipt(self, idle_seconds: float | None) -> None:
        if self._receipt:
            self._receipt.set_result(idle_seconds)
            self._receipt = None

    # Timeouts

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_until is None:
            return
        if self.loop.time() >= self._idle_until:
            self.transport.close()
        else:
            self._idle_timer = self.loop.call_at(self._idle_until, self._close_if_idle)

    def _schedule_check(self) -> None:
        if not self._timer:
            seconds = limits.REQUEST_SECONDS / _CHECKS_PER_WAIT
            self._timer = self.loop.call_later(seconds, self._check, seconds)

    def _check(self, seconds: float) -> None:
        self._timer = None
        if self._read_wait is not None:
            self._read_wait = limits.REQUEST_SECONDS if self._is_holding_back() else self._read_wait - seconds
            if self._read_wait > 0:
                self._schedule_check()
            else:
                self.transport.close()
        if self._write_wait is not None:
            self._write_wait -= seconds
            if self._write_wait > 0:
                self._schedule_check()
            else:
                _log_stalled_reader(INFO, "dropped a client that stopped reading", peer=self._peer)
                self._settle_receipt(0)
                self.transport.abort()

    @property
    def _peer(self) -> str | None:
        return self.client[0] if self.client else None
