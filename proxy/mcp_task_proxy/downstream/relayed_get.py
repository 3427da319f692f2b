"""A client's GET stream, relayed from a legacy upstream.

Some servers end a session whose stream closes, and most drop what they would have sent on it. So when the proxy ends
the client's stream ahead of a gateway's timeout, it keeps the upstream's stream open for the client's next GET.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from logging import WARNING

from msgspec.structs import replace

from mcp_task_proxy import limits
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.exchange import Exchange
from mcp_task_proxy.downstream.feeds import TOOLS_CHANGED, Feed
from mcp_task_proxy.downstream.reply import relayable
from mcp_task_proxy.downstream.stream_loop import StreamLoop
from mcp_task_proxy.downstream.stream_questions import StreamQuestions
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import log
from mcp_task_proxy.offload import offload
from mcp_task_proxy.translate.visible_tools import only_allowed
from mcp_task_proxy.upstream.failures import HttpAnswer, OwnCredentialRefused, UpstreamFailure
from mcp_task_proxy.upstream.legacy_session import LegacySession
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import LAST_EVENT_ID, SESSION, VERSION, Headers
from mcp_task_proxy.wire.values import encode, without

_LONGEST_PING_BYTES = 1024


async def serve(exchange: Exchange, stream: Stream, on_status: Callable[[int], None]) -> None:
    feeds, feed = exchange.context.feeds, _waiting_feed(exchange) or _UpstreamStream(exchange, on_status)
    feed.caller = exchange.caller
    feeds.let_go(feed)
    with feeds.reading(feed, exchange.reply):
        await _ClientStream(exchange, stream, feed).run()


def _waiting_feed(exchange: Exchange) -> "_UpstreamStream | None":
    """The upstream stream that the session's last GET left open, if this GET continues it. Otherwise None."""
    feeds, last_event_id = exchange.context.feeds, exchange.protocol.get(LAST_EVENT_ID, "")
    feed = feeds.kept(exchange.caller.session)
    if not isinstance(feed, _UpstreamStream):
        return None
    is_same_stream = last_event_id == feed.position.event_id if last_event_id else feed.is_standalone
    if is_same_stream and feed.caller.credentials == exchange.caller.credentials:
        return feed
    # This GET will open its own upstream stream. Close the old one first, because a server refuses a second GET for the
    # same stream.
    if is_same_stream or not last_event_id:
        feeds.close(feed)
    return None


class _ClientStream(StreamLoop):
    def __init__(self, exchange: Exchange, stream: Stream, feed: "_UpstreamStream") -> None:
        super().__init__(exchange.reply, stream)
        self._context, self._feed = exchange.context, feed

    async def run(self) -> None:
        await self._keep_open()
        # After the client hangs up, the upstream's stream is normally closed. Keep it open if the session has a running
        # call, whose answer may yet arrive on it.
        if self._reply.gone and self._feed.serves_a_call():
            self._keep_feed()

    async def _take_turn(self) -> float | None:
        reply, feed = self._reply, self._feed
        if not reply.started:
            return await self._begin_like_upstream()
        end_at = self._stream.end_at(resumable=True) if feed.reader is reply else 0
        if reply.clock.now() >= end_at:
            self._keep_feed()
            await reply.write(last=True)
        elif feed.unread:
            await reply.event(*await feed.take())
        elif feed.has_ended:
            await reply.write(last=True)
        else:
            return end_at
        return None

    async def _begin_like_upstream(self) -> float | None:
        """Start the response with the upstream's status and headers. If those have not come, return when to look again.

        Some servers send no headers before their first event, so after that time an event stream is begun anyway.
        """
        reply, feed, stream = self._reply, self._feed, self._stream
        begin_at = min(reply.began_at + stream.deadlines.keepalive, stream.end_at(resumable=False))
        if feed.headers is not None:
            await reply.begin(stream=True, headers=feed.headers)
        elif feed.refusal:
            await reply.pass_on(feed.refusal)
        elif feed.failure:
            await reply.text(502, f"Bad gateway: {feed.failure}.")
        elif reply.clock.now() >= begin_at:
            await self._begin(events=True)
        else:
            return begin_at
        return None

    def _keep_feed(self) -> None:
        """Keep the upstream's stream open for the client's next GET, unless that GET may reach another proxy process.

        The upstream would refuse the other process's GET for as long as this process had the stream open.
        """
        service, feed = self._context.service, self._feed
        if feed.caller.session and not (service.membership.peers or service.deadlines.draining):
            self._context.feeds.keep(feed.caller.session, feed)


class _UpstreamStream(Feed):
    """One GET to the upstream. It reads `BACKLOG_BYTES` ahead of the client at most, and drops nothing."""

    def __init__(self, exchange: Exchange, on_status: Callable[[int], None]) -> None:
        super().__init__(exchange.caller)
        self.position = sse.Position(exchange.protocol.get(LAST_EVENT_ID, ""))
        """The id of the last event that the client has been sent."""
        self.is_standalone = not self.position.event_id
        """Whether this is the session's standalone stream, and not a resume, which may be of a POST's response."""
        self.headers: Headers | None = None
        """The upstream's headers, once it has answered with an event stream."""
        self.refusal: HttpAnswer | None = None
        """The upstream's response, if it was not an event stream."""
        self.failure: UpstreamFailure | None = None
        self.has_ended = False
        self.unread: deque[sse.Event] = deque()
        self._unread_bytes = 0
        self._taken = asyncio.Event()
        self._upstream, self._protocol = exchange.context.upstream, without(exchange.protocol, HOP_PARAMETER)
        self._repository = exchange.context.service.repository
        self._questions = StreamQuestions(self._repository, exchange.caller.session)
        self.task = self._upstream.in_background(self._run(on_status))

    async def take(self) -> sse.Event:
        event = self.unread.popleft()
        self._unread_bytes -= len(event.data) + len(event.fields)
        self._taken.set()
        self.position.advance(event)
        if allows := self.caller.allows_tool:
            return event._replace(data=await offload(len(event.data), only_allowed, event.data, allows))
        return event

    def serves_a_call(self) -> bool:
        return any(not live.call.outcome for live in self._repository.of_session(self.caller.session))

    def announce_tools_changed(self) -> None:
        self._add(sse.Event(encode({"jsonrpc": "2.0", "method": TOOLS_CHANGED})))

    def _add(self, event: sse.Event) -> None:
        self.unread.append(event)
        self._unread_bytes += len(event.data) + len(event.fields)
        self.wake_reader()

    async def _run(self, on_status: Callable[[int], None]) -> None:
        try:
            await self._read(on_status)
        except UpstreamFailure as failure:
            self.failure = failure
            self._upstream.metrics.errors[failure.kind].inc()
            log(WARNING, "relayed request failed", upstream=self._upstream.route.name, reason=failure)
        finally:
            self.has_ended = True
            self.wake_reader()

    async def _read(self, on_status: Callable[[int], None]) -> None:
        upstream, headers = self._upstream, self.caller.headers | self._protocol
        incoming = await upstream.http.open("GET", headers)
        try:
            on_status(incoming.status)
            if not incoming.is_stream:
                answer = HttpAnswer(incoming.status, incoming.headers, bytes(await incoming.read()))
                failure = upstream.failure(f"the upstream answered HTTP {answer.status}", answer)
                if isinstance(failure, OwnCredentialRefused):
                    raise failure
                allows = self.caller.allows_tool
                self.refusal = replace(answer, body=bytes(only_allowed(answer.body, allows))) if allows else answer
                return
            self.headers = relayable(incoming.headers)
            self.wake_reader()
            async with aclosing(upstream.session_streams.events(incoming, headers)) as events:
                async for event in events:
                    await self._receive(event)
        finally:
            await incoming.close()

    async def _receive(self, event: sse.Event) -> None:
        # While the client is between two GETs, answer the upstream's ping for it. The upstream might time the ping out
        # before the client reconnects.
        if not self.reader and (ping := _ping_in(event)):
            own = {name: self._protocol[name] for name in (SESSION, VERSION) if name in self._protocol}
            LegacySession(self._upstream, lambda: self.caller.headers | own).answer_ping(ping)
            return
        self._questions.notice(event.data)
        self._add(event)
        while self._unread_bytes > limits.BACKLOG_BYTES:
            self._taken.clear()
            await self._taken.wait()


def _ping_in(event: sse.Event) -> jsonrpc.Request | None:
    if len(event.data) <= _LONGEST_PING_BYTES:
        with suppress(Malformed):
            match jsonrpc.decode_from_upstream(event.data):
                case [jsonrpc.Request() as request] if jsonrpc.is_ping(request):
                    return request
    return None
