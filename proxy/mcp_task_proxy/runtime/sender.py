"""The first part of a call: from the request to an outcome or a task. The only code that starts one."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import IMMEDIATE_SECONDS
from mcp_task_proxy.core.record import TOOL_CALL, Outcome
from mcp_task_proxy.errors import Malformed, Refused, TooManyRounds
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.poller import complete, end_if_over
from mcp_task_proxy.spec import HEADER_MISMATCH, INVALID_PARAMS, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, OwnCredentialRefused, Rejected, UpstreamFailure
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.wire.values import without

_REFUSALS = (METHOD_NOT_FOUND, INVALID_PARAMS, HEADER_MISMATCH, MISSING_REQUIRED_CLIENT_CAPABILITY)


async def send(live: LiveCall, outgoing: Outgoing, first: Callable[[LiveCall], Awaitable[None]] | None) -> None:
    """`first` is what must be done before the request goes out. It may raise `Refused`."""
    link = CallLink(live)
    try:
        with live.upstream.budget.sending.share() as share:
            if not share.try_cover(outgoing.request.size):
                raise Refused("the proxy has no room for another large request now (max_buffered_mib)")
            if first:
                await first(live)
            answer, task = await live.driver.start(link, outgoing)
    except (NotSent, Rejected) as failure:
        live.http = None if isinstance(failure, OwnCredentialRefused) else failure.answer
        live.apply(on.Ended(Outcome.NOT_STARTED, str(failure)))
    except Refused as refusal:
        live.apply(on.Ended(Outcome.NOT_STARTED, str(refusal)))
    except TooManyRounds as problem:
        live.apply(on.Ended(Outcome.CANCELLED, str(problem)))
    except (UpstreamFailure, Malformed) as failure:
        live.apply(on.Ended(Outcome.UNKNOWN, str(failure)))
    else:
        if task is None:
            _finish(live, outgoing, answer, seconds=asyncio.get_running_loop().time() - (link.sent_at or 0))
            return
        if outgoing.takes_tasks:
            live.payload, live.http = answer.body, HttpAnswer(answer.status, answer.headers)
        live.apply(on.TaskCreated(task, bool(live.cookies or live.session_id), outgoing.takes_tasks))
        end_if_over(live, task, polled=False)


def _finish(live: LiveCall, outgoing: Outgoing, answer: Answer, seconds: float) -> None:
    call = live.call
    passes_cookies = outgoing.takes_tasks or call.relayed
    live.http = HttpAnswer(answer.status, answer.headers if passes_cookies else without(answer.headers, "set-cookie"))
    if "result" in answer.body:
        complete(live, Outcome.COMPLETED, answer.body)
    else:
        began = seconds > IMMEDIATE_SECONDS and call.method == TOOL_CALL and answer.error_code not in _REFUSALS
        complete(live, Outcome.FAILED if began and not outgoing.takes_tasks else Outcome.ERROR, answer.body)
