"""Handles what a client sends about a running call: a cancel, a reply to a server's question, or a renewed token."""

import asyncio
from contextlib import suppress

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.cancels import Cancel
from mcp_task_proxy.core.record import Call, Closing, Phase, Ticket
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.runtime.access_checks import admit
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.upstream.failures import ClientCredentialRefused
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Object, detached, text

_RETRY_SECONDS = (0.5, 0.5, 0.5, 0.5, 0.5, 4, 8, 16)
"""The pauses between searches for the request that a cancel names.

The request may be at another replica, which stores it only after a few seconds, so the first pauses are short.
"""
_SEND_SECONDS = 2
_LOOK_SECONDS = 0.05
_UNKNOWN_SECONDS = 60


async def cancel(service: CallService, upstream: Upstream, caller: Caller, params: Object, arrived_at: float) -> bool:
    """Apply a client's cancel before returning, since the cancel affects how a retry that follows it is treated.

    Returns whether the cancelled request was found. If it was not, the search goes on in the background.
    """
    wanted, repository = Cancel.read(caller, params, arrived_at), service.repository

    def find() -> tuple[Call, Ticket] | None:
        return wanted.find(live.call for live in repository.of_session(caller.session))

    async def close(later_than: float, *, is_current: bool = False) -> bool:
        if not is_current:
            await service.feed.catch_up(service.clock.now())
        found = find()
        if not found and service.feed.reachable:
            with suppress(StoreUnavailable):
                await repository.load_request(caller.session, wanted.request_id)
            found = find()
        if not found or found[1].asked_at > later_than:
            return False
        live, ticket = repository.calls[found[0].id], found[1]
        try:
            access = await admit(live, caller)
        except ClientCredentialRefused:
            return True
        if closing := wanted.closing(live.call, ticket, access):
            live.apply(on.Closed(ticket.id, closing, alive=service.membership.alive))
            if access is Access.GRANTED:
                service.present(live, caller)
            await _see_it_through(service, live)
        return bool(closing) or access is not Access.UNSURE

    async def close_later() -> None:
        """Keep looking for the cancelled request, which may not have been given a call yet, or not been stored yet."""
        for pause in _RETRY_SECONDS:
            # If the client renewed its token after making the call, the proxy must check that the cancel comes from the
            # same user. It does that by polling the call's task with the new token. So if the call has no task yet,
            # this pause ends as soon as it gets one.
            if (found := find()) and found[0].phase is Phase.SENDING:
                live, give_up_at = repository.calls[found[0].id], service.clock.now() + pause
                while live.call.phase is Phase.SENDING and service.clock.now() < give_up_at:
                    await asyncio.sleep(_LOOK_SECONDS)
            else:
                await asyncio.sleep(pause)
            if await close(wanted.at + _RETRY_SECONDS[0] * bool(service.membership.peers)):
                return

    if not caller.session:
        return False
    # A cancel may arrive while this replica is still creating the call for the cancelled request. The cancel then waits
    # for that call, and is applied without first reading the store. That can be soon enough to keep the call from being
    # sent upstream.
    is_current = await service.outlast_admission(wanted, _SEND_SECONDS)
    if await close(service.clock.now() + _SEND_SECONDS, is_current=is_current):
        return True
    upstream.in_background(close_later())
    return False


async def _see_it_through(service: CallService, live: LiveCall) -> None:
    """Wait until the cancel is stored, and for up to `_SEND_SECONDS` more until it has gone upstream.

    Only this process has the credentials that the cancel needs. If it were killed just after acknowledging the cancel
    to the client, no other could send it.
    """
    await service.repository.committed(live)
    give_up_at, waker = service.clock.now() + _SEND_SECONDS, Waker()
    live.watchers.append(waker)
    try:
        while (wait := give_up_at - service.clock.now()) > 0:
            call = live.call
            if not (call.needs_client and call.phase is Phase.POLLING and call.owes_cancel):
                return
            await waker.sleep(wait)
    finally:
        live.watchers.remove(waker)


async def answer(service: CallService, upstream: Upstream, caller: Caller, response: jsonrpc.Response) -> bool:
    """Pass on a client's reply to an upstream's question, such as an elicitation.

    Returns False if the reply's id is not of the form that the proxy gives the questions that it relays.
    """
    match (text(response.id) or "").split("."):
        case [call_id, ticket_id, ref] if call_id.isalnum() and ref.isalnum():
            event: on.Event = on.Answered(ref, detached(response.body.get("result")))
        case _:
            return False
    if "result" not in response.body:
        reason = f"the client answered with an error: {jsonrpc.error_message(response.body)[:500]}"
        event = on.Closed(ticket_id, Closing.UNANSWERABLE, reason)

    # The replica that asked the question may not have been able to store it yet. So a reply to an unknown question is
    # tried again until this time.
    unknown_until = service.clock.now() + _UNKNOWN_SECONDS

    async def pass_on() -> bool:
        try:
            known = await service.find(upstream, call_id, service.clock.now())
            if not (known and known.call.ticket(ticket_id)):
                return service.clock.now() > unknown_until
            found = await service.authorize(upstream, call_id, ticket_id, caller, service.clock.now())
        except (Undecided, ClientCredentialRefused) as trouble:
            return isinstance(trouble, ClientCredentialRefused)
        if not found:
            return True
        live = found[0]
        question = next((each for each in live.call.questions if each.ref == ref), None)
        # A client's error reply cancels the task, so it must be ignored if the upstream has withdrawn the question.
        # While the store is down, only the replica that polls the task learns of a withdrawal. Any other replica
        # therefore returns False, and the reply is tried again later.
        if type(event) is on.Closed and live.call.poller != service.replica and not service.feed.reachable:
            return False
        if question and not question.settled:
            service.present(live, caller)
            live.apply(event)
            await service.repository.committed(live)
        return bool(question or live.call.outcome) or service.clock.now() > unknown_until

    async def pass_on_later() -> None:
        """Keep trying to pass the reply on, because the client will not send it again."""
        give_up_at = service.clock.now() + service.repository.settings.upstream_outage_seconds
        while service.clock.now() < give_up_at:
            await asyncio.sleep(1)
            if await pass_on():
                return

    if not await pass_on():
        upstream.in_background(pass_on_later())
    return True


async def renew_credentials(service: CallService, caller: Caller) -> None:
    """Switch the polling of a session's unfinished tasks to the new credentials that `caller` has just sent."""
    for live in list(service.repository.of_session(caller.session)):
        call = live.call
        is_needed = call.poller == service.replica or call.phase is Phase.PARKED or live.caller
        if is_needed and call.task_id and not call.outcome:
            await _present_if_admitted(service, live, caller)


def lend_credentials(service: CallService, upstream: Upstream, caller: Caller, request: jsonrpc.Request) -> None:
    """When a client polls a task by itself, let the proxy use that request's credentials for its own polls.

    A client that was given the task's id sends no other request from which the proxy could get renewed credentials.
    """
    if not request.method.startswith("tasks/"):
        return
    for live in service.repository.with_handle(text(request.params.get("taskId")) or ""):
        if live.call.upstream == upstream.id and (live.caller is None or live.refused):
            upstream.in_background(_present_if_admitted(service, live, caller))


async def _present_if_admitted(service: CallService, live: LiveCall, caller: Caller) -> None:
    with suppress(ClientCredentialRefused):
        if await admit(live, caller) is Access.GRANTED:
            service.present(live, caller)
