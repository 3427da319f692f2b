"""Asks the upstream whether a caller may reach a stored call, when the call's record alone cannot tell.

The rules for when to ask, and for what each answer means, are in `core.access`.
"""

import asyncio
from contextlib import suppress

from mcp_task_proxy.core import access
from mcp_task_proxy.core.access import Access, Caller, Finding, Inquiry
from mcp_task_proxy.core.record import Phase, Ticket
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure

_ASK_SECONDS = 5


async def admit(live: LiveCall, caller: Caller, proof: Ticket | None = None, *, last_try: bool = False) -> Access:
    """Return whether the caller may reach the call, asking the upstream if need be. This does not change the call.

    `proof` is the ticket (the record of an earlier request for this call) whose secret id the caller showed, if any. If
    the upstream answers "no such task", access is denied with `last_try`, and may be left `UNSURE` without it. Raises
    the upstream's 401 if the caller's credentials need renewing.
    """
    inquiry = access.decide(live.call, caller, proof, live.caller, live.upstream.route.headers, last_try=last_try)
    if isinstance(inquiry, Access):
        return inquiry
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            finding = await _inquire(live, caller, inquiry)
    except ClientCredentialRefused as challenge:
        if challenge.answer.status == 401 and inquiry.passes_challenge:
            raise
        finding = Finding.FORBIDDEN
    except (UpstreamFailure, TimeoutError):
        # The upstream did not answer this check. But meanwhile it may have accepted the same credentials in another
        # request's check, so the call's record is consulted again.
        is_confirmed = access.by_record(live.call, caller, proof, live.caller) is Access.GRANTED
        finding = Finding.ACCEPTED if is_confirmed else Finding.NO_ANSWER
    return inquiry.verdict(finding)


async def _inquire(live: LiveCall, caller: Caller, inquiry: Inquiry) -> Finding:
    link = CallLink(live, caller)
    if not inquiry.about_task:
        return Finding.ACCEPTED if await live.driver.accepts(link) else Finding.NO_ANSWER
    for _ in range(inquiry.tries):
        if await live.driver.watch(link):
            return Finding.ACCEPTED
    if inquiry.verdict(Finding.NO_SUCH_TASK) is Access.UNSURE and not live.missed:
        # The upstream said "no such task". It may be hiding the task from this caller, or may have forgotten it. If the
        # credentials that the proxy normally polls with still find the task, it is being hidden.
        with suppress(ClientCredentialRefused):
            if await live.driver.watch(CallLink(live)):
                return Finding.FORBIDDEN
    return Finding.NO_SUCH_TASK


async def challenge_if_refused(live: LiveCall, caller: Caller) -> None:
    """If the call is waiting for valid credentials (PARKED), poll its task with the caller's, and raise any 401.

    The client needs to see that 401, because some clients renew their token only when they get one.
    """
    if live.call.phase is not Phase.PARKED:
        return
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            await live.driver.watch(CallLink(live, caller))
    except (UpstreamFailure, TimeoutError) as failure:
        if isinstance(failure, ClientCredentialRefused) and failure.answer.status == 401:
            raise
