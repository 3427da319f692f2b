"""What a client sends about a call outside its stream: a cancel, an answer, or only a renewed token."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.record import Closing, Phase, Ticket
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.runtime.admission import admit
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.upstream.failures import Challenged
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Object, canonical, detached, text

_RETRY_SECONDS = (0.5, 0.5, 0.5, 0.5, 0.5, 4, 8, 16)  # often, until a call that is not quick has been stored
_SEND_SECONDS = 2
_UNKNOWN_SECONDS = 60
_TIMED_OUT = re.compile(r"time[ds]?[ _-]?out|deadline", re.IGNORECASE)


class _Cancel(NamedTuple):
    session: str
    request_id: str
    says_timeout: bool
    at: float

    def is_timeout(self, ticket: Ticket) -> bool:
        return self.says_timeout or ticket.client.timed_out(self.at - ticket.asked_at)

    def match(self, calls: Iterable[LiveCall]) -> tuple[LiveCall, Ticket] | None:
        """The latest request that it can mean. A result that crossed a timeout on the wire was not delivered."""
        matches = [
            (live, ticket)
            for live in calls
            for ticket in live.call.tickets
            if ticket.session == self.session
            and (not ticket.closing or (ticket.closing is Closing.DELIVERED and self.is_timeout(ticket)))
            and canonical(Raw(ticket.request_id)) == self.request_id
        ]
        return max(matches, key=lambda each: (each[1].closing is None, each[1].asked_at), default=None)


async def cancel(service: CallService, upstream: Upstream, caller: Caller, params: Object, arrived_at: float) -> bool:
    """Takes effect before it returns, since the client's next request may be a repeat.

    Returns whether it has found the request. If not, it goes on looking.
    """
    says_timeout = bool(_TIMED_OUT.search(text(params.get("reason")) or ""))
    wanted = _Cancel(caller.session, canonical(params.get("requestId")), says_timeout, arrived_at)
    repository = service.repository

    async def close(later_than: float) -> bool:
        await service.feed.catch_up(service.clock.now())
        found = wanted.match(repository.of_session(caller.session))
        if not found and service.feed.reachable:
            with suppress(StoreUnavailable):
                await repository.load_session(caller.session)
            found = wanted.match(repository.of_session(caller.session))
        if not found or found[1].asked_at > later_than:
            return False
        live, ticket = found
        with suppress(Challenged):
            if (access := await admit(live, caller)) is Access.GRANTED:
                closing = Closing.TIMED_OUT if wanted.is_timeout(ticket) else Closing.WITHDRAWN
                live.apply(on.Closed(ticket.id, closing, alive=service.membership.alive))
                service.present(live, caller)
                await _see_it_through(service, live)
            return access is not Access.UNSURE
        return True

    async def close_later() -> None:
        """The request may still be looking for a call to join, or be at a replica that has yet to store it."""
        for pause in _RETRY_SECONDS:
            await asyncio.sleep(pause)
            if await close(wanted.at + _RETRY_SECONDS[0] * bool(service.membership.peers)):
                return

    if not caller.session or await close(service.clock.now() + _SEND_SECONDS):
        return bool(caller.session)
    upstream.in_background(close_later())
    return False


async def _see_it_through(service: CallService, live: LiveCall) -> None:
    """Only this replica has the credentials, so the client is not told "accepted" while a kill could still lose it."""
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
    """Pass on a reply to one of the proxy's questions. Returns whether it looks like one."""
    match (text(response.id) or "").split("."):
        case [call_id, ticket_id, ref] if call_id.isalnum() and ref.isalnum():
            event: on.Event = on.Answered(ref, detached(response.body.get("result")))
        case _:
            return False
    if "result" not in response.body:
        reason = f"the client answered with an error: {jsonrpc.error_message(response.body)[:500]}"
        event = on.Closed(ticket_id, Closing.UNANSWERABLE, reason)

    # The replica that asked may have been out of touch with the store, and so be neither heard nor missed.
    unknown_until = service.clock.now() + _UNKNOWN_SECONDS

    async def pass_on() -> bool:
        try:
            known = await service.find(upstream, call_id, service.clock.now())
            if not (known and known.call.ticket(ticket_id)):
                return service.clock.now() > unknown_until
            found = await service.authorize(upstream, call_id, ticket_id, caller, service.clock.now())
        except (Undecided, Challenged) as trouble:
            return isinstance(trouble, Challenged)
        if not found:
            return True
        live = found[0]
        question = next((each for each in live.call.questions if each.ref == ref), None)
        if type(event) is on.Closed and live.call.poller != service.replica and not service.feed.reachable:
            return False  # this would cancel the task, which may have withdrawn its question unheard
        if question and not question.settled:  # else the task has withdrawn it
            service.present(live, caller)
            live.apply(event)
            await service.repository.committed(live)
        return bool(question or live.call.outcome) or service.clock.now() > unknown_until

    async def pass_on_later() -> None:
        """The client will not send it twice."""
        give_up_at = service.clock.now() + service.repository.settings.upstream_outage_seconds
        while service.clock.now() < give_up_at:
            await asyncio.sleep(1)
            if await pass_on():
                return

    if not await pass_on():
        upstream.in_background(pass_on_later())
    return True


async def renew_credentials(service: CallService, caller: Caller) -> None:
    """A session came with credentials that this replica has not seen: poll its calls by them."""
    for live in list(service.repository.of_session(caller.session)):
        call = live.call
        is_needed = call.poller == service.replica or call.phase is Phase.PARKED or live.caller
        if is_needed and call.task_id and not call.outcome:
            await _present_if_admitted(service, live, caller)


def lend_credentials(service: CallService, upstream: Upstream, caller: Caller, task_id: str) -> None:
    """A client that took a handle never comes back to its call, so only its own polls bring credentials."""
    for live in service.repository.with_handle(task_id):
        if live.call.upstream == upstream.id and (live.caller is None or live.refused):
            upstream.in_background(_present_if_admitted(service, live, caller))


async def _present_if_admitted(service: CallService, live: LiveCall, caller: Caller) -> None:
    with suppress(Challenged):
        if await admit(live, caller) is Access.GRANTED:
            service.present(live, caller)
