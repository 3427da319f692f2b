"""Sends a call's request upstream, and records the outcome or the task that comes back. No other code sends it."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp_task_proxy.core import endings
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.errors import Refused, TooManyRounds
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.upstream.failures import HttpAnswer, OwnCredentialRefused, UpstreamFailure, reading_answer
from mcp_task_proxy.wire.values import encode, without


async def send(live: LiveCall, outgoing: Outgoing, first: Callable[[LiveCall], Awaitable[None]] | None) -> None:
    """Send the call's request, and record what came of it: an outcome, or a task to poll.

    `first`, if given, is awaited before the request goes out. If it raises `Refused`, the call ends unsent.
    """
    link = CallLink(live)
    try:
        with live.upstream.budget.sending.share() as share, reading_answer():
            if not share.try_cover(outgoing.request.size):
                raise Refused("the proxy has no room for another large request now (max_buffered_mib)")
            if first:
                await first(live)
            started = await live.driver.start(link, outgoing)
    except (Refused, TooManyRounds) as refusal:
        live.apply(endings.after_refusal(refusal))
        return
    except UpstreamFailure as failure:
        # Prefer the transport's measure of how long the answer took, which leaves out the time spent on connecting and
        # on writing a large request.
        waited = failure.answer.waited if failure.answer else None
        ended = endings.after_failure(live.call, failure.facts, _waited(link) if waited is None else waited)
        if ended.outcome is Outcome.NOT_STARTED and not isinstance(failure, OwnCredentialRefused):
            live.http = failure.answer
        live.apply(ended)
        return
    answer, task = started.answer, started.task
    if task is None:
        ending = endings.after_answer(live.call, answer.body, _waited(link), takes_tasks=outgoing.takes_tasks)
        passes_cookies = outgoing.takes_tasks or live.call.relayed
        headers = answer.headers if passes_cookies else without(answer.headers, "set-cookie")
        live.http = HttpAnswer(answer.status, headers) if ending.payload else None
        live.end(ending)
        return
    handle = ""
    if outgoing.takes_tasks:
        handle, live.http = encode(answer.body).decode(), HttpAnswer(answer.status, answer.headers)
    live.apply(on.TaskCreated(task, bool(live.cookies or live.session_id), handle))
    if over_at_once := endings.after_report(live.call, task, polled=False):
        live.end(over_at_once)


def _waited(link: CallLink) -> float:
    """The seconds since the request went out, or 0 if it never did."""
    return 0 if link.sent_at is None else asyncio.get_running_loop().time() - link.sent_at
