"""A legacy session's GET stream, fed by the upstream's `subscriptions/listen`."""

import asyncio
from contextlib import suppress
from logging import WARNING
from secrets import token_hex
from time import monotonic

import anyio

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.downstream.exchange import Exchange, RouteContext
from mcp_task_proxy.downstream.feeds import ACKNOWLEDGED, TOOLS_CHANGED, Feed, Unread
from mcp_task_proxy.downstream.sessions import Session
from mcp_task_proxy.downstream.stream_loop import StreamLoop
from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY
from mcp_task_proxy.translate.revisions import LEGACY
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Object, encode, member, without

EVENT_ID_PREFIX = "listen."

_RECHECK_SECONDS = 1
"""How often a stream rereads its session, whose subscriptions another replica may have changed."""
_ACKNOWLEDGE_SECONDS = 2
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30


async def serve(exchange: Exchange, session: Session) -> None:
    context, caller = exchange.context, exchange.caller
    feed = _feed_of(context, caller)
    if feed is None or feed.refused or feed.opened_by != caller.identity:
        feed = _SessionFeed(context, caller, session)
    with context.feeds.reading(feed, exchange.reply):
        context.feeds.keep(caller.session, feed)
        await _SessionStream(exchange, session, feed).run()


async def follow_subscriptions(exchange: Exchange, session: Session) -> None:
    """Pass on a change of the session's subscriptions, and wait a moment for the upstream to acknowledge it."""
    if feed := _feed_of(exchange.context, exchange.caller):
        feed.follow(session)
        with anyio.move_on_after(_ACKNOWLEDGE_SECONDS):
            await feed.acknowledged.wait()


def renew_credentials(context: RouteContext, caller: Caller) -> None:
    if feed := _feed_of(context, caller):
        feed.caller = caller


def close(context: RouteContext, caller: Caller) -> None:
    if feed := _feed_of(context, caller):
        context.feeds.close(feed)


def _feed_of(context: RouteContext, caller: Caller) -> "_SessionFeed | None":
    feed = context.feeds.kept(caller.session)
    return feed if isinstance(feed, _SessionFeed) else None


class _SessionStream(StreamLoop):
    def __init__(self, exchange: Exchange, session: Session, feed: "_SessionFeed") -> None:
        client_info = member(session.envelope, CLIENT_INFO_META_KEY)
        super().__init__(exchange.reply, exchange.stream(client_info, LEGACY[session.revision]))
        self._context, self._feed = exchange.context, feed

    async def run(self) -> None:
        await self._begin(events=True, event_id=self._next_id())
        await self._keep_open()

    async def _take_turn(self) -> float | None:
        reply, feed, now = self._reply, self._feed, self._reply.clock.now()
        end_at = self._stream.end_at(resumable=True)
        if feed.reader is reply and now < end_at:
            if feed.unread:
                await reply.event(feed.unread.take(), sse.fields(self._next_id()))
                return None
            # If the upstream has refused the client's token, end the stream. A client that can resume then reconnects,
            # and brings its current token.
            needs_new_token = feed.refused and self._stream.client_resumes
            if not needs_new_token and await self._reread_session():
                return min(end_at, now + _RECHECK_SECONDS) if self._context.service.membership.peers else end_at
        await reply.write(last=True)
        return None

    def _next_id(self) -> str | None:
        """A random event id, or None for a client that does not resume.

        Its only purpose is to make the client reconnect. It holds no position, since the proxy queues what is still
        unsent.
        """
        return EVENT_ID_PREFIX + token_hex(8) if self._stream.client_resumes else None

    async def _reread_session(self) -> bool:
        """Follow any change of the session's subscriptions. Returns False if the session has ended."""
        with suppress(StoreUnavailable):
            session = await self._context.sessions.get(self._feed.caller.session)
            if session is None:
                return False
            if self._feed.reader is self._reply:
                self._feed.follow(session)
        return True


class _SessionFeed(Feed):
    """Keeps one `subscriptions/listen` open upstream for a session's notifications, and opens it again if it ends."""

    def __init__(self, context: RouteContext, caller: Caller, session: Session) -> None:
        super().__init__(caller)
        self.opened_by = caller.identity
        self.unread = Unread()
        self.acknowledged = asyncio.Event()
        self.refused = False
        """The upstream has refused the caller's credentials."""
        self._context = context
        self._filter: Object | None = None
        self.follow(session)

    def follow(self, session: Session) -> None:
        """Restart the upstream's `subscriptions/listen` if the session now wants other notifications than before."""
        wanted: Object = dict.fromkeys(session.list_changes, True)
        if session.subscriptions:
            wanted["resourceSubscriptions"] = session.subscriptions
        if wanted != self._filter:
            self._filter = wanted
            self.hang_up()
            if wanted:
                self.acknowledged.clear()
                self.task = asyncio.create_task(self._listen({"notifications": wanted, "_meta": session.envelope}))

    def announce_tools_changed(self) -> None:
        self.unread.add(encode({"jsonrpc": "2.0", "method": TOOLS_CHANGED}))

    def hang_up(self) -> None:
        self.acknowledged.set()
        super().hang_up()

    async def _listen(self, params: Object) -> None:
        pause = _FIRST_RETRY_SECONDS
        warned = False
        while True:
            opened_at = monotonic()
            try:
                ended = await self._context.upstream.request(
                    "subscriptions/listen", params, self.caller.headers, read_timeout=None, on_notification=self._take
                )
                problem = jsonrpc.error_message(ended.body) if "error" in ended.body else ""
            except UpstreamFailure as failure:
                problem = str(failure)
                if isinstance(failure, ClientCredentialRefused) and self.reader:
                    self.refused = True
                    self.wake_reader()
            if problem and not warned:
                warned = True
                log(WARNING, "cannot listen for changes", upstream=self._context.upstream.route.name, reason=problem)
            self.acknowledged.set()
            pause = _FIRST_RETRY_SECONDS if monotonic() - opened_at > pause else min(2 * pause, _LONGEST_RETRY_SECONDS)
            await asyncio.sleep(pause)

    async def _take(self, notification: jsonrpc.Request) -> None:
        if notification.method == ACKNOWLEDGED:
            self.acknowledged.set()
            return
        meta = without(notification.meta, jsonrpc.SUBSCRIPTION_ID)
        params = without(notification.params, "_meta") | ({"_meta": meta} if meta else {})
        self.unread.add(encode(without(notification.fields, "params") | ({"params": params} if params else {})))
        if self.reader:
            self.wake_reader()
            # Yield to the client's stream, so that it keeps up with a burst.
            await asyncio.sleep(0)
