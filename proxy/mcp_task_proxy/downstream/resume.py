"""Resuming a call's stream, by a GET with `Last-Event-ID`.

Where possible, a failure is reported inside an event stream and not by an HTTP error status. A client whose resume gets
an HTTP error tries once more and then hangs.
"""

from mcp_task_proxy import limits
from mcp_task_proxy.core import answers
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import TOOL_CALL
from mcp_task_proxy.downstream import sessions
from mcp_task_proxy.downstream.event_ids import DONE, END, EventId
from mcp_task_proxy.downstream.exchange import Exchange, Responder
from mcp_task_proxy.downstream.intake import unknown_session
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.runtime.access_checks import challenge_if_refused
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.translate.revisions import LATEST_LEGACY, MODERN
from mcp_task_proxy.upstream.failures import ClientCredentialRefused
from mcp_task_proxy.wire import headers, jsonrpc, sse

_PAUSE_SECONDS = 0.5


async def resume(exchange: Exchange, last: EventId) -> Responder:
    context, service, reply, caller = exchange.context, exchange.context.service, exchange.reply, exchange.caller
    # The TypeScript SDK resumes even after it has had its answer, if that was an error. A 204 tells it to stop.
    if last.mark == DONE:
        return reply.whole(204)
    try:
        found = await service.authorize(context.upstream, last.call, last.ticket, caller, reply.began_at)
        if found and caller.session and found[1].session != caller.session:
            is_ours = sessions.is_ours(exchange.protocol[headers.SESSION])
            if not found[0].call.relayed and not (is_ours and await context.sessions.get(caller.session)):
                raise unknown_session()
        if found:
            await _challenge_once(found[0], caller)
    except ClientCredentialRefused as challenge:
        if live := service.repository.calls.get(last.call):
            live.apply(on.ResumeUnauthorized(last.ticket))
            await service.repository.committed(live)
        return reply.pass_on(challenge.answer)
    except (Undecided, StoreUnavailable) as trouble:
        if last.stream < limits.RESUMPTIONS:
            return _come_back(exchange, last)
        return _give_up(exchange, last, str(trouble))
    if not found:
        return _give_up(exchange, last, "the proxy has no such call for this caller; it may have expired")
    live, ticket = found[0], found[0].call.ticket(last.ticket) or found[1]
    # This request is stale: its client has hung up, and has already resumed the call on a later stream. Attaching it to
    # the call would displace that stream, and erase the record of any answer delivered there.
    if reply.gone and last.stream < ticket.stream:
        return _come_back(exchange, last)
    after_cut = last.mark != END or last.stream < ticket.stream
    stream = max(ticket.stream, last.stream) + 1
    return exchange.respond(service.reattach(live, ticket, caller, reply.waker, stream, after_cut=after_cut), last)


def forgotten_event_id(exchange: Exchange) -> EventId | None:
    """Rebuild the event id for a GET that is really a resume but has no `Last-Event-ID`. None for any other GET.

    Some clients drop that header when they send a resume again after a 401, with a renewed token.
    """
    for live in exchange.context.service.repository.of_session(exchange.caller.session):
        call = live.call
        for ticket in call.tickets:
            is_due = ticket.challenged and ticket.client.forgets_event_id and not ticket.closing
            if is_due and ticket.session == exchange.caller.session:
                told = live.backlog.last if live.backlog else 0
                return EventId(
                    call.id, ticket.id, ticket.stream, END, 0, told, call.method == TOOL_CALL, ticket.request_id
                )
    return None


async def _challenge_once(live: LiveCall, caller: Caller) -> None:
    """Raise the upstream's 401 if it refuses the caller's token, so that the client renews the token.

    This is done only once for each `refused_at`, the time at which the upstream began refusing. A client that cannot
    renew its token survives one 401, but gives up after two in a row.
    """
    if live.challenged != live.call.refused_at:
        live.challenged = live.call.refused_at
        await challenge_if_refused(live, caller)


async def _come_back(exchange: Exchange, last: EventId) -> None:
    """Send an empty stream that ends cleanly, so that the client tries again, perhaps at another replica."""
    reply, deadlines = exchange.reply, exchange.context.service.deadlines
    await reply.begin(stream=True)
    await reply.event(fields=sse.fields(str(last._replace(stream=last.stream + 1, mark=END)), deadlines.reconnect))
    end_at = exchange.stream(None, MODERN).end_at(resumable=True)
    await reply.wait(min(reply.clock.now() + _PAUSE_SECONDS, end_at))
    await reply.write(last=True)


async def _give_up(exchange: Exchange, last: EventId, reason: str) -> None:
    reply, reconnect = exchange.reply, exchange.context.service.deadlines.reconnect
    if last.json_rpc_id is None:
        await reply.text(400, f"Cannot resume: {reason}.")
        return
    revision = LATEST_LEGACY if exchange.caller.session else exchange.stated_revision or MODERN
    body = answers.unknown(TOOL_CALL if last.is_tool_call else "", revision, reason)
    await reply.begin(stream=True)
    await reply.event(fields=sse.fields(str(last._replace(stream=last.stream + 1)), reconnect))
    await reply.finish(jsonrpc.response(last.json_rpc_id, body), fields=sse.fields(str(last._replace(mark=DONE))))
