"""An MCP route: reads each request, and picks who answers it."""

from functools import partial
from logging import WARNING

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Share
from mcp_task_proxy.downstream import batch, legacy, listening, modern, permissions, sessions, subscriptions
from mcp_task_proxy.downstream.authenticator import Authenticator
from mcp_task_proxy.downstream.event_ids import EventId
from mcp_task_proxy.downstream.exchange import Exchange, Responder, RouteContext
from mcp_task_proxy.downstream.gateway_probe import GatewayProbes
from mcp_task_proxy.downstream.intake import NO_OLD_TRANSPORT, HttpError, read_body, read_headers, unknown_session
from mcp_task_proxy.downstream.legacy_upstream import LegacyUpstream, with_session
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.resume import forgotten_event_id, resume
from mcp_task_proxy.downstream.sessions import Session
from mcp_task_proxy.downstream.subscriptions import SubscriptionId
from mcp_task_proxy.errors import Malformed, StoreUnavailable
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime import client_messages
from mcp_task_proxy.translate.revisions import LEGACY, REVISIONS
from mcp_task_proxy.wire import gateway_probe, headers, jsonrpc
from mcp_task_proxy.wire.values import Json, is_array, items, members, parse


class Endpoint:
    def __init__(self, context: RouteContext, authenticator: Authenticator) -> None:
        self.feeds = context.feeds
        self._context = context
        self._legacy_upstream = LegacyUpstream(context)
        self._gateway_probes = GatewayProbes()
        self._authenticator = authenticator
        self._log_refusal = ThrottledLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, self._context.service.clock)
        self._context.open_replies[reply] = None
        try:
            with self._context.service.budget.intake.share() as share:
                responder = await self._route(scope, receive, reply, share)
            await responder
        except HttpError as turned:
            await reply.text(*turned.answer)
        except ClientDisconnect:
            pass
        finally:
            del self._context.open_replies[reply]
            reply.close()

    async def _route(self, scope: Scope, receive: Receive, reply: Reply, share: Share) -> Responder:
        method, received = scope["method"], read_headers(scope)
        reply.accepts = headers.accepts(received.get("accept", ""))
        identified = self._authenticator.identify(received, scope.get("query_string", b""))
        if identified is None:
            reason = "its token is not one of the proxy's" if "authorization" in received else "it has no token"
            route, peer = self._context.upstream.route.name, (scope.get("client") or [None])[0]
            self._log_refusal(WARNING, "request refused", upstream=route, peer=peer, reason=reason)
            raise HttpError(
                401, "Send a bearer token from the proxy's auth_tokens or callers.", {"www-authenticate": "Bearer"}
            )
        exchange = Exchange(self._context, reply, *identified)
        if method not in ("POST", "GET", "DELETE"):
            raise HttpError(405, "Use POST, GET or DELETE.", {"allow": "GET, POST, DELETE"})
        disk = self._context.service.budget.spool
        body = await read_body(receive, received, share, disk) if method == "POST" else b""
        reply.watch(receive, scope.get("state"))
        body = await permissions.screen(exchange, body)
        if method == "POST":
            try:
                return await self._post(exchange, body)
            except Malformed as error:
                return exchange.complain(error, status=400)
        try:
            return await (self._get(exchange) if method == "GET" else self._delete(exchange))
        except StoreUnavailable as error:
            raise HttpError(503, "The proxy's store is unavailable.", {"retry-after": "1"}) from error

    async def _post(self, exchange: Exchange, body: bytes) -> Responder:
        if not any(exchange.reply.accepts):
            raise HttpError(406, f"Accept {headers.JSON} or {headers.EVENT_STREAM}.")
        value = await offload(len(body), parse, body)
        if is_array(value):
            return await self._post_batch(exchange, body, value)
        # Parsing a large body holds the GIL even on the worker thread. So the message and its `params` are parsed in
        # separate steps, and the event loop can run in between.
        fields = await offload(len(body), members, value)
        message = await offload(len(body), jsonrpc.read_message, fields)
        request = message if jsonrpc.wants_answer(message) else None
        if request and request.method == gateway_probe.METHOD:
            return await self._gateway_probes.serve(exchange, request)
        if isinstance(message, jsonrpc.Request) and modern.is_modern(message, exchange.protocol):
            return await modern.handle(exchange, message, body)
        if request and request.method == "initialize":
            relay = partial(self._legacy_upstream.initialize, exchange, request, body)
            return await legacy.initialize(exchange, request, relay)
        if await self._legacy_upstream.serves(exchange):
            return await self._legacy_upstream.post(exchange, message, body)
        session = await self._session_in_sight(exchange)
        if request:
            return await legacy.request(exchange, session, request)
        await legacy.take_in(exchange, session, message)
        return exchange.reply.whole(202)

    async def _post_batch(self, exchange: Exchange, body: bytes, value: Json) -> Responder:
        values = await offload(len(body), items, value)
        if not 0 < len(values) <= limits.BATCH_LENGTH:
            raise Malformed(f"a batch must have from 1 to the limit of {limits.BATCH_LENGTH} messages")
        if await self._legacy_upstream.serves(exchange):
            return await self._legacy_upstream.post_batch(exchange, values, body)
        session = await self._session_in_sight(exchange)
        return await batch.handle(
            exchange,
            REVISIONS[session.revision] if session else None,
            values,
            lambda message, _: legacy.take_in(exchange, session, message),
            lambda part, request: legacy.request(part, session, request),
        )

    async def _get(self, exchange: Exchange) -> Responder:
        last_event = exchange.protocol.get(headers.LAST_EVENT_ID, "")
        if last := EventId.read(last_event):
            return await resume(with_session(exchange), last)
        if subscribed := SubscriptionId.read(last_event):
            return subscriptions.resume(exchange, *subscribed)
        if await self._legacy_upstream.serves(exchange):
            return await self._legacy_upstream.get(exchange)
        if not exchange.caller.session:
            raise HttpError(405, f"A GET needs a session. {NO_OLD_TRANSPORT}", {"allow": "POST"})
        session = await self._session(exchange)
        if last_event and not last_event.startswith(listening.EVENT_ID_PREFIX):
            raise HttpError(400, "Cannot resume: this proxy did not issue that Last-Event-ID.")
        if not last_event and (last := forgotten_event_id(exchange)):
            return await resume(exchange, last)
        return listening.serve(exchange, session)

    async def _delete(self, exchange: Exchange) -> Responder:
        if await self._legacy_upstream.serves(exchange):
            return await self._legacy_upstream.delete(exchange)
        if not exchange.caller.session:
            raise HttpError(405, "A DELETE needs a session.", {"allow": "POST"})
        await self._session(exchange)
        listening.close(self._context, exchange.caller)
        await self._context.sessions.delete(exchange.caller.session)
        return exchange.reply.whole(200)

    async def _session_in_sight(self, exchange: Exchange) -> Session | None:
        """The request's session, or None if it is not in memory and the store cannot be asked."""
        try:
            return await self._session(exchange)
        except StoreUnavailable:
            return None

    async def _session(self, exchange: Exchange) -> Session:
        context, caller = self._context, exchange.caller
        if not caller.session:
            return legacy.default_session(exchange)
        await context.service.feed.catch_up(exchange.reply.began_at)
        ours = sessions.is_ours(exchange.protocol[headers.SESSION])
        session = await context.sessions.get(caller.session) if ours else None
        if (
            not session
            or (session.upstream, session.tenant) != (context.upstream.id, legacy.tenant_of(caller.session, exchange))
            or await context.upstream.has_turned_legacy(caller.headers)
        ):
            raise unknown_session()
        if (version := exchange.protocol.get(headers.VERSION, session.revision)) not in LEGACY:
            raise HttpError(400, f"MCP-Protocol-Version {version!r} is not this session's, {session.revision}.")
        if context.sessions.touch(caller.session, session, caller.identity):
            listening.renew_credentials(context, caller)
            if context.service.repository.of_session(caller.session):
                context.upstream.in_background(client_messages.renew_credentials(context.service, caller))
        return session
