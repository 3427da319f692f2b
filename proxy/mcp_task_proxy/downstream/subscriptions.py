"""Serves a modern client's `subscriptions/listen`.

Clients do not subscribe again when the stream ends, so the proxy gives it event ids from which they can resume.
"""

import asyncio
import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from secrets import token_hex
from typing import NamedTuple, Self

from mcp_task_proxy import limits
from mcp_task_proxy.core import answers
from mcp_task_proxy.downstream.exchange import Exchange, Responder, RouteContext
from mcp_task_proxy.downstream.feeds import ACKNOWLEDGED, TOOLS_CHANGED, Feed, Unread
from mcp_task_proxy.downstream.stream_loop import StreamLoop
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure
from mcp_task_proxy.upstream.modern import ENVELOPE
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Object, boolean, encode, items, member, members, parse

LISTEN = "subscriptions/listen"

_FORM = re.compile(r"subscription\.([0-9a-f]{16})\.(\d{1,9})\.([01])\.([\w=-]+)", re.ASCII)
_LONGEST_PACKED = 4096  # Gateways refuse a header over 8 KiB.
_ROTATION_SECONDS = 0.05
"""How soon the client is asked to resume after the proxy ends its stream.

It is short, because a client that resumes at another replica misses the changes made in the meantime.
"""
_LISTS = ("tools", "prompts", "resources")


class SubscriptionId(NamedTuple):
    """The SSE event id of a subscription's stream. It contains the request, so that any replica can send that again."""

    name: str
    stream: int
    rotated: bool
    """The proxy ended the stream with nothing unread, so a client that resumes from this id has missed nothing."""
    packed: str
    """The compressed request, or empty if that is too large for a header. The stream then cannot be resumed."""

    def __str__(self) -> str:
        return f"subscription.{self.name}.{self.stream}.{self.rotated:d}.{self.packed}"

    @classmethod
    def first(cls, request: jsonrpc.Request) -> Self:
        meta = {key: request.meta[key] for key in ENVELOPE if key in request.meta}
        params = {"notifications": request.params.get("notifications"), "_meta": meta}
        kept = encode({"id": request.id, "params": params})
        packed = urlsafe_b64encode(zlib.compress(kept)).decode() if len(kept) <= limits.HANDSHAKE_BYTES else ""
        return cls(token_hex(8), 1, False, packed if len(packed) <= _LONGEST_PACKED else "")

    @classmethod
    def read(cls, header: str) -> tuple[Self, jsonrpc.Request] | None:
        if found := _FORM.fullmatch(header):
            with suppress(ValueError, zlib.error, Malformed):
                kept = zlib.decompressobj().decompress(urlsafe_b64decode(found[4]), limits.HANDSHAKE_BYTES)
                fields = {key: value for key, value in members(parse(kept)).items() if key in ("id", "params")}
                request = jsonrpc.read_message(fields | {"jsonrpc": "2.0", "method": LISTEN})
                if jsonrpc.wants_answer(request):
                    return cls(found[1], int(found[2]), found[3] == "1", found[4]), request
        return None


def listen(exchange: Exchange, request: jsonrpc.Request) -> Responder:
    return _SubscriptionStream(exchange, _Subscription(exchange, request), SubscriptionId.first(request)).run()


async def resume(exchange: Exchange, last: SubscriptionId, request: jsonrpc.Request) -> None:
    # A stream number above the limit is used only in the id of the final answer's event. The client already has that
    # answer, so 204 tells it to stop resuming.
    if last.stream > limits.RESUMPTIONS:
        await exchange.reply.whole(204)
        return
    feed = exchange.context.feeds.kept((last.name, exchange.caller.credentials))
    if not isinstance(feed, _Subscription):
        feed = _Subscription(exchange, request, resumed=True, has_gap=not last.rotated)
    await _SubscriptionStream(exchange, feed, last._replace(stream=last.stream + 1, rotated=False)).run()


class _SubscriptionStream(StreamLoop):
    def __init__(self, exchange: Exchange, feed: "_Subscription", event_id: SubscriptionId) -> None:
        super().__init__(exchange.reply, exchange.stream(feed.request.meta.get(CLIENT_INFO_META_KEY), MODERN))
        self._feeds, self._feed, self._id = exchange.context.feeds, feed, event_id
        self._resumes = bool(event_id.packed) and exchange.reply.accepts.events and self._stream.client_resumes
        # Whether the client has an event id to resume from. On the first stream it is given none until the upstream's
        # acknowledgement of the subscription is passed on, since a resumed stream would never carry that message.
        self._client_has_id = event_id.stream > 1

    async def run(self) -> None:
        # `_feed` is the upstream's stream. `let_go` makes it close when the client's stream does, since a client
        # cancels a subscription by hanging up. (`_end` undoes this if the proxy itself ends the stream.) If a gateway
        # caused the hang-up, nothing is harmed: the client resumes, and its event id lets the proxy subscribe again.
        self._feeds.let_go(self._feed)
        with self._feeds.reading(self._feed, self._reply):
            await self._keep_open()

    async def _take_turn(self) -> float | None:
        reply, feed, now = self._reply, self._feed, self._reply.clock.now()
        end_at = self._stream.end_at(resumable=True) if feed.reader is reply else 0
        begin_at = 0 if feed.acknowledged or feed.unread else reply.began_at + self._stream.deadlines.keepalive
        if feed.task and feed.task.done() and not feed.unread and feed.reader is reply:
            await self._pass_on_ending()
        elif not reply.started:
            if now < min(begin_at, end_at):
                return min(begin_at, end_at)
            await reply.begin(stream=True)
            await (reply.event(fields=self._fields()) if self._client_has_id else reply.keep_alive())
        elif now >= end_at:
            await self._end()
        elif feed.unread:
            await reply.event(feed.unread.take(), self._fields())
            self._client_has_id = self._resumes
        else:
            return end_at
        return None

    def _fields(self) -> bytes:
        return sse.fields(str(self._id)) if self._resumes else b""

    def _answer_fields(self) -> bytes:
        """The SSE fields for the final answer's event: an id that marks the request as answered.

        The TypeScript SDK resumes even after an error answer, and this id lets `resume` tell it to stop.
        """
        return sse.fields(str(self._id._replace(stream=limits.RESUMPTIONS + 1))) if self._client_has_id else b""

    async def _end(self) -> None:
        """End the client's stream because its time is up, with an event id to resume from if the client can resume.

        No result is sent, since that would end the subscription. A client with no resumes left gets an error.
        """
        reply, feed, deadlines = self._reply, self._feed, self._stream.deadlines
        if not self._client_has_id:
            await reply.write(last=True)
        elif self._id.stream >= limits.RESUMPTIONS:
            body = jsonrpc.error(jsonrpc.PROXY_ERROR, "This subscription has ended. Listen again.")
            await reply.finish(jsonrpc.response(feed.request.id, body), fields=self._answer_fields())
        else:
            misses_nothing = feed.reader is reply and not (deadlines.draining or feed.unread or feed.has_gap)
            retry = self._stream.retry_field(deadlines.reconnect if deadlines.draining else _ROTATION_SECONDS)
            await reply.event(fields=sse.fields(str(self._id._replace(rotated=misses_nothing)), retry), last=True)
            if reply.complete:
                self._feeds.keep((self._id.name, feed.caller.credentials), feed)

    async def _pass_on_ending(self) -> None:
        reply, feed, answer = self._reply, self._feed, self._feed.answer
        if isinstance(feed.failure, ClientCredentialRefused) and reply.takes_status:
            await reply.pass_on(feed.failure.answer)
            return
        body = answer.body if answer else answers.unknown(LISTEN, MODERN, str(feed.failure))
        if answer and "result" in body:
            body = body | {"result": feed.relabelled(answer.result)}
        # A resume is a GET, whose response must be an event stream.
        if self._client_has_id and not reply.started:
            await reply.begin(stream=True)
        status = answer.status if answer and 400 <= answer.status < 500 else 200
        await reply.finish(jsonrpc.response(feed.request.id, body), fields=self._answer_fields(), status=status)


class _Subscription(Feed):
    """One `subscriptions/listen` request to the upstream."""

    def __init__(
        self, exchange: Exchange, request: jsonrpc.Request, *, resumed: bool = False, has_gap: bool = False
    ) -> None:
        super().__init__(exchange.caller)
        self.request, self.resumed = request, resumed
        self.has_gap = has_gap
        """Whether changes may have been missed before this request was sent, and the client has yet to be told."""
        self.unread = Unread()
        self.acknowledged = False
        self.answer: Answer | None = None
        self.failure: UpstreamFailure | None = None
        self.task = exchange.context.upstream.in_background(self._listen(exchange.context))
        self.task.add_done_callback(lambda _: self.wake_reader())

    def announce_tools_changed(self) -> None:
        if boolean(member(self.request.params.get("notifications"), "toolsListChanged")):
            self.unread.add(encode(jsonrpc.notification(TOOLS_CHANGED, self.relabelled({}))))

    def relabelled(self, fields: Object) -> Object:
        """The fields with the client's request id as the subscription's id, in place of the proxy's own."""
        return fields | {"_meta": members(fields.get("_meta")) | {jsonrpc.SUBSCRIPTION_ID: self.request.id}}

    async def _listen(self, context: RouteContext) -> None:
        request = self.request
        try:
            self.answer = await context.upstream.request(
                LISTEN,
                request.params,
                self.caller.headers,
                fields=request.fields,
                read_timeout=None,
                on_notification=self._take,
            )
        except UpstreamFailure as failure:
            self.failure = failure

    async def _take(self, notification: jsonrpc.Request) -> None:
        is_acknowledgement = notification.method == ACKNOWLEDGED
        self.acknowledged |= is_acknowledgement
        if not (is_acknowledgement and self.resumed):
            self.unread.add(encode(notification.fields | {"params": self.relabelled(notification.params)}))
        elif self.has_gap:
            self._announce_all(members(notification.params.get("notifications")))
        self.wake_reader()
        # Yield to the client's stream, so that it keeps up with a burst.
        await asyncio.sleep(0)

    def _announce_all(self, honoured: Object) -> None:
        """Queue a change notification for everything that the client subscribed to, in case a real one was missed."""
        changes: list[tuple[str, Object]] = [
            (f"{kind}/list_changed", {}) for kind in _LISTS if boolean(honoured.get(f"{kind}ListChanged"))
        ]
        changes += [("resources/updated", {"uri": uri}) for uri in items(honoured.get("resourceSubscriptions"))]
        for name, params in changes:
            self.unread.add(encode(jsonrpc.notification(f"notifications/{name}", self.relabelled(params))))
        self.has_gap = False
