"""Letting a caller in to a held call, where the record alone cannot tell."""

import asyncio
from contextlib import suppress

from mcp_task_proxy.core import access
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.record import Phase, Ticket
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.upstream.failures import Challenged, UpstreamFailure

_ASK_SECONDS = 5
_TRIES = 3  # one of the upstream's workers may not know the task


async def admit(live: LiveCall, caller: Caller, proof: Ticket | None = None, *, last_try: bool = False) -> Access:
    """`proof` is a ticket whose secret the caller showed. Raises `Challenged` if its credentials need renewing.

    On a `last_try`, the upstream's "no such task" is final. Nothing here changes the call.
    """
    call = live.call
    if (verdict := access.by_record(call, caller, proof, live.caller)) is not Access.UNSURE:
        return verdict
    # Format 1 counted the configured headers among the caller's.
    seen = caller.headers | live.upstream.route.headers if call.format == 1 else caller.headers
    by_headers, is_own = access.by_headers(call, seen), bool(access.own_tickets(call, caller, proof))
    if is_own and (call.phase is Phase.ASKING or _is_taskless_in_session(live, caller, by_headers)):
        return await _admit_before_task(live, caller)
    # A legacy upstream would vouch for the call's session, not for the caller.
    if not call.task_id or (call.relayed and not is_own and (by_headers is not Access.UNSURE or not caller.subject)):
        return Access.UNSURE if is_own else by_headers
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            for _ in range(_TRIES):
                if await live.driver.watch(CallLink(live, caller)) or by_headers is Access.GRANTED:
                    return Access.GRANTED
            return (
                Access.DENIED
                if last_try or by_headers is Access.DENIED or await _shows_it_to_its_caller(live)
                else Access.UNSURE
            )
    except Challenged as challenge:
        if challenge.answer.status == 403:
            return Access.DENIED
        raise
    except (UpstreamFailure, TimeoutError):
        return Access.GRANTED if by_headers is Access.GRANTED else Access.UNSURE


async def _shows_it_to_its_caller(live: LiveCall) -> bool:
    """Only then does "no such task" mean "not yours". The upstream may simply have forgotten it."""
    with suppress(Challenged):
        return not live.missed and await live.driver.watch(CallLink(live)) is not None
    return False


def _is_taskless_in_session(live: LiveCall, caller: Caller, by_headers: Access) -> bool:
    """The upstream's own session is a credential, unless the headers or the token name another user."""
    call = live.call
    same_user = by_headers is not Access.DENIED and caller.user == call.user
    return call.relayed and not call.task_id and bool(caller.session) and same_user


async def _admit_before_task(live: LiveCall, caller: Caller) -> Access:
    """A token may expire while a person thinks, or while a legacy upstream works on a call of this session."""
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            if await live.driver.accepts(CallLink(live, caller)):
                return Access.GRANTED
    except (UpstreamFailure, TimeoutError) as failure:
        if live.call.relayed and isinstance(failure, Challenged) and failure.answer.status == 401:
            raise
    return Access.UNSURE


async def challenge_if_refused(live: LiveCall, caller: Caller) -> None:
    """Let a parked call's client see the upstream's 401. Some renew a token on nothing else."""
    if live.call.phase is not Phase.PARKED:
        return
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            await live.driver.watch(CallLink(live, caller))
    except (UpstreamFailure, TimeoutError) as failure:
        if isinstance(failure, Challenged) and failure.answer.status == 401:
            raise
