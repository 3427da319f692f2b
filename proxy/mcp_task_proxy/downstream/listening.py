"""A legacy session's GET stream, fed by the upstream's `subscriptions/listen`."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from logging import WARNING
from secrets import token_hex
from time import monotonic

import anyio

from mcp_task_proxy import limits
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.downstream.exchange import Exchange, RouteContext
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.sessions import Session
from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY
from mcp_task_proxy.translate.revisions import LEGACY
from mcp_task_proxy.upstream.failures import Challenged, UpstreamFailure
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Object, encode, member, without

EVENT_ID_PREFIX = "listen."
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LINGER_SECONDS = 30
"""Past the end of a stream, so that nothing is missed while the client reconnects."""

_RECHECK_SECONDS = 1  # for a change made at another replica
_ACKNOWLEDGE_SECONDS = 2
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30
_UNREAD_OVERHEAD_BYTES = 100


class Unread:
    """Notifications in order, up to `BACKLOG_BYTES`. Two equal ones say no more than one."""

    def __init__(self) -> None:
        self._messages: OrderedDict[bytes, None] = OrderedDict()
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: bytes) -> None:
        if message not in self._messages:
            self._messages[message] = None
            self._size += len(message) + _UNREAD_OVERHEAD_BYTES
        while self._size > limits.BACKLOG_BYTES and len(self._messages) > 1:
            self.take()

    def take(self) -> bytes:
        message, _ = self._messages.popitem(last=False)
        self._size -= len(message) + _UNREAD_OVERHEAD_BYTES
        return message


class Listeners:
    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._by_session: dict[str, _Listener] = {}

    async def serve(self, exchange: Exchange, session: Session) -> None:
        reply, name = exchange.reply, exchange.caller.session
        listener = self._by_session.get(name)
        if listener is None or listener.refused or listener.opened_by != exchange.caller.identity:
            self.close(name)
            listener = self._by_session[name] = _Listener(self._context, exchange.caller, session)
        listener.read_by(reply)
        try:
            revision = LEGACY[session.revision]
            client = exchange.client(member(session.envelope, CLIENT_INFO_META_KEY), revision)
            await self._stream(reply, name, listener, client, resumes=client.can_resume(revision))
        finally:
            if listener.reader is reply:
                listener.read_by(None)
                listener.expiry = asyncio.get_running_loop().call_later(LINGER_SECONDS, self.close, name)

    async def _stream(self, reply: Reply, name: str, listener: "_Listener", client: Client, *, resumes: bool) -> None:
        deadlines, now = self._context.service.deadlines, reply.clock.now
        retry = deadlines.reconnect if client.takes_retry_field else None

        def event_id() -> str | None:
            return EVENT_ID_PREFIX + token_hex(8) if resumes else None

        await reply.begin(stream=True)
        await (reply.event(fields=sse.fields(event_id(), retry)) if resumes else reply.keep_alive())
        while not reply.gone and listener.reader is reply:
            end_at, keepalive_at = (
                deadlines.end_of(reply.began_at, resumable=True),
                reply.written_at + deadlines.keepalive,
            )
            if now() >= end_at:
                break
            if listener.unread:
                await reply.event(listener.unread.take(), sse.fields(event_id()))
            elif now() >= keepalive_at:
                await reply.keep_alive()
            elif (listener.refused and resumes) or not await self._follow_changes(name, listener):
                break
            else:
                recheck_at = now() + _RECHECK_SECONDS if self._context.service.membership.peers else end_at
                await reply.wait(min(recheck_at, keepalive_at, end_at))
        await reply.write(last=True)

    async def refresh(self, name: str, session: Session) -> None:
        """Follow a change of subscriptions, and wait for the upstream to have it."""
        if listener := self._by_session.get(name):
            listener.follow(session)
            with anyio.move_on_after(_ACKNOWLEDGE_SECONDS):
                await listener.acknowledged.wait()

    def renew_credentials(self, caller: Caller) -> None:
        if listener := self._by_session.get(caller.session):
            listener.caller = caller

    def close(self, name: str) -> None:
        if listener := self._by_session.pop(name, None):
            listener.read_by(None)
            listener.hang_up()

    def close_all(self) -> None:
        for name in list(self._by_session):
            self.close(name)

    async def _follow_changes(self, name: str, listener: "_Listener") -> bool:
        """False once the session is gone."""
        with suppress(StoreUnavailable):
            session = await self._context.sessions.get(name)
            if session is None:
                return False
            if self._by_session.get(name) is listener:
                listener.follow(session)
        return True


class _Listener:
    def __init__(self, context: RouteContext, caller: Caller, session: Session) -> None:
        self.caller = caller
        self.opened_by = caller.identity
        self.reader: Reply | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.unread = Unread()
        self.acknowledged = asyncio.Event()
        self.refused = False
        """The stream should end, so that the client reconnects with its current token."""
        self._context = context
        self._filter: Object | None = None
        self._task: asyncio.Task[None] | None = None
        self.follow(session)

    def read_by(self, reply: Reply | None) -> None:
        """A notification goes to one stream only, so the newest ends the one before it."""
        if self.expiry:
            self.expiry.cancel()
        if self.reader:
            self.reader.waker.wake()
        self.reader = reply

    def follow(self, session: Session) -> None:
        wanted: Object = dict.fromkeys(session.list_changes, True)
        if session.subscriptions:
            wanted["resourceSubscriptions"] = session.subscriptions
        if wanted != self._filter:
            self._filter = wanted
            self.hang_up()
            if wanted:
                self.acknowledged.clear()
                self._task = asyncio.create_task(self._listen({"notifications": wanted, "_meta": session.envelope}))

    def hang_up(self) -> None:
        self.acknowledged.set()
        if self._task:
            self._task.cancel()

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
                if isinstance(failure, Challenged) and self.reader:
                    self.refused = True
                    self.reader.waker.wake()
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
            self.reader.waker.wake()
            await asyncio.sleep(0)
