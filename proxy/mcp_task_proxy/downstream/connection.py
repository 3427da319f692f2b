"""A client's connection: uvicorn's HTTP/1.1, with the bounds that it lacks.

Each wait is a budget of seconds that one slow timer runs down, so a request reads no clock and sets no timer.
"""

import asyncio
import select
import socket
from logging import INFO, WARNING
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Pool
from mcp_task_proxy.downstream.reply import HAS_HUNG_UP
from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.logs import ThrottledLog

_CHECKS_PER_WAIT = 5
_log_refusal = ThrottledLog()
_log_stalled_reader = ThrottledLog()


class _HeadWithBody:
    """Sends the head of a response of known length with its body. A write is a quick call's largest cost."""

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
    __slots__ = ("_head_room", "_read_wait", "_readable", "_refused", "_results", "_timer", "_write_wait")

    def __init__(self, results: Pool, **options: Any) -> None:
        super().__init__(**options)
        self._results = results

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any byte that the socket will not take is noticed
        self._readable = select.poll()
        self._readable.register(transport.get_extra_info("socket"), select.POLLIN)
        self._timer: asyncio.TimerHandle | None = None
        self._head_room = limits.REQUEST_HEAD_BYTES
        self._read_wait: float | None = None
        self._write_wait: float | None = None
        self._refused = False
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if self._timer:
            self._timer.cancel()

    # Reading

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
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
        self._expect_request()
        super().on_message_begin()
        self.scope["state"][HAS_HUNG_UP] = self._has_hung_up

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == limits.REQUEST_HEADERS:
            raise OverLimit("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_room, self._read_wait = limits.REQUEST_HEAD_BYTES, limits.REQUEST_SECONDS
        super().on_headers_complete()
        if self.scope["method"] == "POST" and not self._should_upgrade():
            self.cycle.transport = cast(asyncio.Transport, _HeadWithBody(self.transport))

    def on_body(self, body: bytes) -> None:
        self._head_room = limits.REQUEST_HEAD_BYTES  # trailers are bounded like a head
        earned = len(body) / limits.SLOWEST_BYTES_PER_SECOND
        self._read_wait = min((self._read_wait or 0) + earned, limits.REQUEST_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_room, self._read_wait = limits.REQUEST_HEAD_BYTES, None
        if self._should_upgrade():
            return
        super().on_message_complete()
        if self.cycle.response_complete:  # answered before its body had come, which stopped the idle timer
            self.on_response_complete()

    def _should_upgrade(self) -> bool:
        """Uvicorn leaves such a request alone, which lets `_decline_upgrade` begin it again."""
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _decline_upgrade(self) -> bytes:
        """The head without its offer, for a new parser. The old one takes the body for another protocol."""
        if not self._should_upgrade():
            self._refuse(400, "CONNECT is not supported.")
            return b""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        lines = [name + b":" + value for name, value in self.headers if name != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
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
        else:  # closing now, with bytes unread, would reset the connection before the client saw why
            self._expect_request()
            self.transport.write_eof()

    def _expect_request(self) -> None:
        if self._read_wait is None:
            self._read_wait = limits.REQUEST_SECONDS
            self._schedule_check()

    def _is_holding_back(self) -> bool:
        """Whether the client is waiting for the proxy, and not the proxy for the client."""
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return False
        return self.flow.read_paused or cycle.waiting_for_100_continue or not cycle.more_body

    # Writing

    def _has_hung_up(self) -> bool:
        """Asks the socket. A disconnect takes three turns of the loop to reach the app, which may be a long time."""
        if self.transport.is_closing():
            return True
        if not self._readable.poll(0):
            return False
        try:
            with self.transport.get_extra_info("socket").dup() as connection:
                return not connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_wait = limits.STALLED_READER_SECONDS
        self._schedule_check()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_wait = None

    # Waiting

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
            self._write_wait -= seconds * (limits.STALLED_READER_HASTE if self._results.is_contended else 1)
            if self._write_wait > 0:
                self._schedule_check()
            else:
                _log_stalled_reader(INFO, "dropped a client that stopped reading", peer=self._peer)
                self.transport.abort()

    @property
    def _peer(self) -> str | None:
        return self.client[0] if self.client else None
