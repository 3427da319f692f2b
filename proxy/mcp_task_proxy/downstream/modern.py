"""Serves requests of the 2026-07-28 revision. For a client without task support, the proxy waits for the task."""

from msgspec.structs import replace

from mcp_task_proxy.core import answers
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import Ticket
from mcp_task_proxy.downstream import subscriptions
from mcp_task_proxy.downstream.exchange import Exchange, Responder
from mcp_task_proxy.downstream.relay import Relay
from mcp_task_proxy.runtime import client_messages
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import Attachment
from mcp_task_proxy.spec import (
    CLIENT_CAPABILITIES_META_KEY,
    PROTOCOL_VERSION_META_KEY,
)
from mcp_task_proxy.translate import questions
from mcp_task_proxy.translate.envelope import envelope_fault
from mcp_task_proxy.translate.revisions import LEGACY, MODERN
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.wire import headers, jsonrpc, tasks
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import detached, is_object, members, text, without


def is_modern(request: jsonrpc.Request, protocol: Headers) -> bool:
    """Whether the version header or the protocol version in `_meta` marks the request as modern.

    Either is normally enough, so that a faulty modern request gets an error that says what it lacks. An `initialize`,
    or a request with a session id, looks legacy, and counts as modern only if it has both.
    """
    version = protocol.get(headers.VERSION)
    by_header = version is not None and version not in LEGACY
    by_envelope = PROTOCOL_VERSION_META_KEY in request.meta
    if protocol.get(headers.SESSION) or request.method == "initialize":
        return by_header and by_envelope
    return by_header or by_envelope


async def handle(exchange: Exchange, request: jsonrpc.Request, body: bytes) -> Responder:
    # The modern revision has no sessions, so a session id in the headers must not give access to one.
    if exchange.caller.session:
        exchange = replace(exchange, caller=replace(exchange.caller, session=""))
    if request.id is not None and (fault := envelope_fault(request, exchange.protocol)):
        return exchange.answer(request.id, fault, status=400)
    if request.id is None and request.method == "notifications/cancelled":
        # A modern client cancels by disconnecting. If this were relayed, its id could name another client's request.
        return exchange.reply.whole(202)
    if request.id is None:
        protocol = without(exchange.protocol, headers.SESSION, headers.LAST_EVENT_ID)
        return Relay(exchange, exchange.stream(None, MODERN), protocol).run("POST", body)
    if request.method == subscriptions.LISTEN:
        return subscriptions.listen(exchange, request)
    capabilities = request.meta[CLIENT_CAPABILITIES_META_KEY]
    ticket = exchange.ticket(request, MODERN, questions.abilities(capabilities, MODERN))
    state = text(request.params.get("requestState")) or ""
    if state.startswith(answers.STATE_PREFIX):
        return await _continue(exchange, request, state.removeprefix(answers.STATE_PREFIX), ticket)
    # A client gives up after a limited number of `input_required` results for one call, so the proxy counts them in
    # `round`. This request answers one that came straight from the upstream, so one has been used already.
    if state or "inputResponses" in request.params:
        ticket.round = 1
    client_messages.lend_credentials(exchange.context.service, exchange.context.upstream, exchange.caller, request)
    takes_tasks = tasks.declares_tasks(capabilities) or request.method.startswith("tasks/")
    if not takes_tasks:
        request.meta[CLIENT_CAPABILITIES_META_KEY] = tasks.with_tasks(capabilities)
    request.params["_meta"] = request.meta
    mirrored = {name: value for name, value in exchange.protocol.items() if name.startswith(headers.PARAM_PREFIX)}
    return await exchange.forward(exchange.context.modern, Outgoing(request, mirrored, takes_tasks), ticket)


async def _continue(exchange: Exchange, request: jsonrpc.Request, state: str, ticket: Ticket) -> Responder:
    """Serve the request with which a client answers an `input_required` result that the proxy sent it.

    `state` is the request's `requestState`, which identifies the call. The request's `inputResponses` are recorded as
    the answers to that call's questions, and the request then waits for the call's outcome.
    """
    service, caller = exchange.context.service, exchange.caller

    def attach(live: LiveCall, earlier: Ticket) -> Attachment:
        ticket.joined, ticket.round = earlier.joined, earlier.round + 1
        ticket.tags, ticket.keys = service.renewed_tags(live, earlier, caller), earlier.keys
        attachment = service.attach(live, ticket, caller, exchange.reply.waker)
        responses = members(request.params.get("inputResponses"))
        for question in live.call.open_questions:
            if is_object(responses.get(question.key)):
                live.apply(on.Answered(question.ref, detached(responses[question.key])))
        return attachment

    call_id, _, ticket_id = state.partition(".")
    lookup = service.authorize(exchange.context.upstream, call_id, ticket_id, caller, exchange.reply.began_at)
    return await exchange.carry_on(request, MODERN, lookup, attach, "requestState")
