"""Serves legacy clients (those that open a session with `initialize`) when the upstream is modern.

The upstream has no sessions, so the proxy keeps them itself, and translates each request to the modern revision.
"""

import asyncio
from collections.abc import Callable
from logging import WARNING

from msgspec import Raw

from mcp_task_proxy import limits
from mcp_task_proxy.digests import digest
from mcp_task_proxy.downstream import listening, sessions
from mcp_task_proxy.downstream.exchange import Exchange, Responder
from mcp_task_proxy.downstream.sessions import Session
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.logs import log
from mcp_task_proxy.runtime import client_messages
from mcp_task_proxy.spec import INVALID_PARAMS, LOG_LEVEL_META_KEY, LOG_LEVELS, METHOD_NOT_FOUND
from mcp_task_proxy.translate import handshake, questions
from mcp_task_proxy.translate.revisions import LATEST_LEGACY, LEGACY
from mcp_task_proxy.translate.visible_tools import announcing_changes
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.upstream.failures import NotSent, Rejected, Unanswered
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import OWN_INFO
from mcp_task_proxy.wire import headers, jsonrpc
from mcp_task_proxy.wire.values import Object, detached, members, text

_LOCAL_NOTIFICATIONS = (
    "notifications/initialized",
    "notifications/roots/list_changed",
    "notifications/progress",
)
_UNSTATED_REVISION = "2025-03-26"
"""The revision assumed for a request with no MCP-Protocol-Version header, since every later revision sends one."""
_DONE: Object = {"result": {}}


def tenant_of(session_name: str, exchange: Exchange) -> str:
    return digest(session_name.encode(), exchange.caller.tenant) if exchange.caller.tenant else ""


async def initialize(exchange: Exchange, request: jsonrpc.Request, relay: Callable[[bool], Responder]) -> Responder:
    """Answer `initialize` on behalf of a modern upstream, with a session of the proxy's own.

    The upstream is first probed with `server/discover`. If it proves to be legacy, the request is passed on by
    `relay(False)`. If the probe fails and proves nothing, it is passed on by `relay(True)`.
    """
    context, revision = exchange.context, handshake.negotiate(request.params)
    capabilities = handshake.client_capabilities(request.params, revision)
    envelope = handshake.envelope(capabilities, request.params.get("clientInfo"))
    kept = detached(envelope)
    session_id = sessions.new_id()
    name = sessions.name_of(session_id)
    try:
        if len(kept) > limits.HANDSHAKE_BYTES:
            raise Refused(f"the client's capabilities and info pass the limit of {limits.HANDSHAKE_BYTES >> 10} KiB")
        discovered = await _discover(exchange, request.meta | envelope)
        if discovered is None:
            return relay(False)
        if "error" in discovered.body:
            return exchange.answer(request.id, discovered.body)
        session = Session(
            upstream=context.upstream.id,
            revision=revision.name,
            envelope=kept,
            tenant=tenant_of(name, exchange),
            abilities=questions.abilities(capabilities, revision),
            list_changes=tuple(handshake.list_changes(discovered.result)),
        )
        await context.sessions.create(name, session)
    except (Rejected, Unanswered):
        # The upstream may still be legacy: some such servers answer an unknown method like `server/discover` with 500
        # or 401. So relay the `initialize`. The argument True marks the session as opened without knowing which kind
        # the upstream is.
        return relay(True)
    except (Refused, NotSent) as failure:
        log(WARNING, "cannot initialize", upstream=context.upstream.route.name, reason=failure)
        return exchange.answer(request.id, jsonrpc.error(jsonrpc.PROXY_ERROR, f"Cannot initialize: {failure}."))
    result = handshake.initialize_result(discovered.result, revision, OWN_INFO)
    if exchange.caller.name:
        result = announcing_changes(result)
    return exchange.reply.finish(
        jsonrpc.response(request.id, {"result": result}), headers={headers.SESSION: session_id}
    )


async def _discover(exchange: Exchange, envelope: Object) -> Answer | None:
    """Send `server/discover`, and return its answer, or None for a legacy upstream.

    There is no time limit, since an early answer to the client could only be a failure. Raises `Refused` if the client
    leaves or the proxy stops first.
    """
    reply, context = exchange.reply, exchange.context
    asking = asyncio.create_task(context.upstream.discover(envelope, exchange.caller.headers))
    asking.add_done_callback(lambda _: reply.waker.wake())
    try:
        while not asking.done():
            end_at = context.service.deadlines.drain_by
            if reply.gone or reply.clock.now() >= end_at:
                raise Refused("the upstream had not answered when the client left, or the proxy stopped")
            await reply.wait(end_at)
        return asking.result()
    finally:
        asking.cancel()


def default_session(exchange: Exchange) -> Session:
    """A session with default values, for a request that names none. It is not stored."""
    revision = exchange.stated_revision or LEGACY[_UNSTATED_REVISION]
    return Session(exchange.context.upstream.id, revision.name, detached(handshake.envelope({})))


async def request(exchange: Exchange, session: Session | None, message: jsonrpc.Request) -> Responder:
    if session is None:
        why = Refused("the proxy's store is unavailable, and this replica does not know the session")
        return exchange.refuse(message, LATEST_LEGACY, why)
    match message.method:
        case "ping":
            body = _DONE
        case "logging/setLevel":
            body = await _set_level(exchange, session, message.params)
        case "resources/subscribe" | "resources/unsubscribe":
            body = await _subscribe(exchange, session, message)
        case "initialize" | "subscriptions/listen" | "tasks/get" | "tasks/update" | "tasks/cancel":
            body = jsonrpc.error(METHOD_NOT_FOUND, f"{message.method} is not available in this session")
        case _:
            outgoing = Outgoing(_with_envelope(message, session), translated=True)
            ticket = exchange.ticket(message, LEGACY[session.revision], session.abilities)
            return await exchange.forward(exchange.context.modern, outgoing, ticket)
    return exchange.answer(message.id, body)


async def take_in(exchange: Exchange, session: Session | None, message: jsonrpc.Request | jsonrpc.Response) -> None:
    """Act on a client's notification, or on its response to a server's request.

    `session` is None if the store could not be read. Cancellations and responses are handled even then.
    """
    context, caller = exchange.context, exchange.caller
    if isinstance(message, jsonrpc.Response):
        await client_messages.answer(context.service, context.upstream, caller, message)
    elif message.method == "notifications/cancelled":
        await client_messages.cancel(context.service, context.upstream, caller, message.params, exchange.reply.began_at)
    elif session and message.method not in _LOCAL_NOTIFICATIONS:
        params = _with_envelope(message, session).params
        context.upstream.in_background(context.upstream.notify(message.method, params, caller.headers))


def _with_envelope(message: jsonrpc.Request, session: Session) -> jsonrpc.Request:
    level = {LOG_LEVEL_META_KEY: session.log_level} if session.log_level else {}
    message.params["_meta"] = message.meta = level | message.meta | members(Raw(session.envelope))
    return message


async def _set_level(exchange: Exchange, session: Session, params: Object) -> Object:
    level = text(params.get("level")) or ""
    if level not in LOG_LEVELS:
        return jsonrpc.error(INVALID_PARAMS, f'"level" must be one of {", ".join(LOG_LEVELS)}')
    session.log_level = level
    await exchange.context.sessions.update(exchange.caller.session, session)
    return _DONE


async def _subscribe(exchange: Exchange, session: Session, message: jsonrpc.Request) -> Object:
    uri = text(message.params.get("uri"))
    if uri is None:
        return jsonrpc.error(INVALID_PARAMS, '"uri" must be a string')
    uris = [each for each in session.subscriptions if each != uri]
    if message.method == "resources/subscribe":
        uris.append(uri)
    if sum(map(len, uris)) > limits.HANDSHAKE_BYTES:
        limit = limits.HANDSHAKE_BYTES >> 10
        return jsonrpc.error(INVALID_PARAMS, f"a session's subscribed URIs may not pass the limit of {limit} KiB")
    session.subscriptions = tuple(sorted(uris))
    await exchange.context.sessions.update(exchange.caller.session, session)
    await listening.follow_subscriptions(exchange, session)
    return _DONE
