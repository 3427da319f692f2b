"""A modern client's `subscriptions/listen`. No client listens again by itself, so the stream is made resumable."""

import asyncio
import re
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from secrets import token_hex
from typing import NamedTuple, Self

from mcp_task_proxy import limits
from mcp_task_proxy.core import answers
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.downstream.exchange import Exchange, RouteContext
from mcp_task_proxy.downstream.listening import ACKNOWLEDGED, LINGER_SECONDS, Unread
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.upstream.failures import Challenged, UpstreamFailure
from mcp_task_proxy.upstream.modern import ENVELOPE
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Object, boolean, encode, items, members, parse

LISTEN = "subscriptions/listen"

_FORM = re.compile(r"subscription\.([0-9a-f]{16})\.(\d{1,9})\.([01])\.([\w=-]+)", re.ASCII)
_LONGEST_PACKED = 4096  # gateways refuse a header over 8 KiB
_ROTATION_SECONDS = 0.05  # what changes in this time is missed, if another replica takes the next stream
_LISTS = ("tools", "prompts", "resources")


class SubscriptionId(NamedTuple):
    """An event id. It holds the request, so that any replica can listen again."""

    name: str
    stream: int
    rotated: bool
    """The stream was ended for a resume at once, so that the client has missed nothing."""
    packed: str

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


class Subscriptions:
    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._between_streams: dict[tuple[str, str], tuple[_Subscription, asyncio.TimerHandle]] = {}

    async def listen(self, exchange: Exchange, request: jsonrpc.Request) -> None:
        await self._serve(exchange, _Subscription(exchange, request), SubscriptionId.first(request))

    async def resume(self, exchange: Exchange, last: SubscriptionId, request: jsonrpc.Request) -> None:
        if last.stream > limits.RESUMPTIONS:  # it has had its answer
            await exchange.reply.whole(204)
            return
        subscription = self._take(last.name, exchange.caller)
        if subscription is None:
            subscription = _Subscription(exchange, request, resumed=True, has_gap=not last.rotated)
        await self._serve(exchange, subscription, last._replace(stream=last.stream + 1, rotated=False))

    def _take(self, name: str, caller: Caller) -> "_Subscription | None":
        subscription, expiry = self._between_streams.pop((name, caller.credentials), (None, None))
        if expiry:
            expiry.cancel()
        return subscription

    def _drop(self, name: str, caller: Caller) -> None:
        if subscription := self._take(name, caller):
            subscription.task.cancel()

    async def _serve(self, exchange: Exchange, subscription: "_Subscription", event_id: SubscriptionId) -> None:
        """A client that hangs up has cancelled. After a gateway's cut it resumes, and the id is enough."""
        subscription.reader, comes_back = exchange.reply, False
        try:
            comes_back = await self._stream(exchange, subscription, event_id)
        finally:
            subscription.reader = None
            if comes_back:
                self._drop(event_id.name, exchange.caller)
                expiry = asyncio.get_running_loop().call_later(
                    LINGER_SECONDS, self._drop, event_id.name, exchange.caller
                )
                self._between_streams[event_id.name, exchange.caller.credentials] = subscription, expiry
            else:
                subscription.task.cancel()

    async def _stream(self, exchange: Exchange, subscription: "_Subscription", event_id: SubscriptionId) -> bool:
        """Returns whether the client was sent away, to resume."""
        reply, deadlines, request = exchange.reply, self._context.service.deadlines, subscription.request
        client = exchange.client(request.meta.get(CLIENT_INFO_META_KEY), MODERN)
        resumes = bool(event_id.packed) and reply.accepts.events and client.can_resume(MODERN)
        fields = sse.fields(str(event_id)) if resumes else b""
        has_id = event_id.stream > 1  # the first goes with the acknowledgement, which a resume does not repeat
        while not reply.gone:
            now, end_at = reply.clock.now(), deadlines.end_of(reply.began_at, resumable=True)
            keepalive_at = reply.written_at + deadlines.keepalive
            if subscription.task.done() and not subscription.unread:
                await self._finish(exchange, subscription, event_id if has_id else None)
                break
            if not reply.started and (
                subscription.acknowledged or subscription.unread or now >= min(end_at, keepalive_at)
            ):
                await reply.begin(stream=True)
                await (reply.event(fields=fields) if has_id else reply.keep_alive())
            elif now >= end_at:
                return await self._end(exchange, subscription, event_id if has_id else None)
            elif subscription.unread:
                await reply.event(subscription.unread.take(), fields)
                has_id = resumes
            elif now >= keepalive_at:
                await reply.keep_alive()
            else:
                await reply.wait(min(end_at, keepalive_at))
        return False

    async def _end(self, exchange: Exchange, subscription: "_Subscription", event_id: SubscriptionId | None) -> bool:
        """A result would say that all is well. A stream that just ends tells a client to listen again."""
        reply, deadlines = exchange.reply, self._context.service.deadlines
        if event_id is None:
            await reply.write(last=True)
        elif event_id.stream >= limits.RESUMPTIONS:
            body = jsonrpc.error(jsonrpc.PROXY_ERROR, "This subscription has ended. Listen again.")
            await reply.finish(jsonrpc.response(subscription.request.id, body), fields=_last_fields(event_id))
        else:
            whole = not (deadlines.draining or subscription.unread or subscription.has_gap)
            retry = deadlines.reconnect if deadlines.draining else _ROTATION_SECONDS
            await reply.event(fields=sse.fields(str(event_id._replace(rotated=whole)), retry), last=True)
            return reply.complete
        return False

    async def _finish(self, exchange: Exchange, subscription: "_Subscription", event_id: SubscriptionId | None) -> None:
        reply, request, answer = exchange.reply, subscription.request, subscription.answer
        if isinstance(subscription.failure, Challenged) and reply.takes_status:
            await reply.pass_on(subscription.failure.answer)
            return
        body = answer.body if answer else answers.unknown(LISTEN, MODERN, str(subscription.failure))
        if answer and "result" in body:
            body = body | {"result": subscription.relabelled(answer.result)}
        if event_id and not reply.started:  # a resume cannot be answered with JSON
            await reply.begin(stream=True)
        status = answer.status if answer and 400 <= answer.status < 500 else 200
        await reply.finish(jsonrpc.response(request.id, body), fields=_last_fields(event_id), status=status)


def _last_fields(event_id: SubscriptionId | None) -> bytes:
    """The TypeScript SDK resumes even after its answer, if that was an error."""
    return sse.fields(str(event_id._replace(stream=limits.RESUMPTIONS + 1))) if event_id else b""


class _Subscription:
    """One request to the upstream, which may outlast several of the client's streams."""

    def __init__(
        self, exchange: Exchange, request: jsonrpc.Request, *, resumed: bool = False, has_gap: bool = False
    ) -> None:
        self.request, self.resumed, self.has_gap = request, resumed, has_gap
        self.reader: Reply | None = None
        self.unread = Unread()
        self.acknowledged = False
        self.answer: Answer | None = None
        self.failure: UpstreamFailure | None = None
        upstream = exchange.context.upstream
        self.task = upstream.in_background(self._listen(exchange.context, exchange.caller))
        self.task.add_done_callback(lambda _: self._wake())

    def relabelled(self, fields: Object) -> Object:
        """The upstream names the subscription by the proxy's request id."""
        return fields | {"_meta": members(fields.get("_meta")) | {jsonrpc.SUBSCRIPTION_ID: self.request.id}}

    async def _listen(self, context: RouteContext, caller: Caller) -> None:
        request = self.request
        try:
            self.answer = await context.upstream.request(
                LISTEN,
                request.params,
                caller.headers,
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
        self._wake()
        await asyncio.sleep(0)  # let the stream keep up with a burst

    def _announce_all(self, honoured: Object) -> None:
        """Anything may have changed while nobody listened, and a notification only asks the client to look again."""
        changes: list[tuple[str, Object]] = [
            (f"{kind}/list_changed", {}) for kind in _LISTS if boolean(honoured.get(f"{kind}ListChanged"))
        ]
        changes += [("resources/updated", {"uri": uri}) for uri in items(honoured.get("resourceSubscriptions"))]
        for name, params in changes:
            self.unread.add(encode(jsonrpc.notification(f"notifications/{name}", self.relabelled(params))))
        self.has_gap = False

    def _wake(self) -> None:
        if self.reader:
            self.reader.waker.wake()
