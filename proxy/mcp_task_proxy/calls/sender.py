"""The first part of a call: from the request to an outcome or a task. The only code that sends one."""

import asyncio
from time import time

from mcp_types.jsonrpc import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
)
from msgspec import Struct

from mcp_task_proxy import limits
from mcp_task_proxy.calls import events as on
from mcp_task_proxy.calls.live import Backlog, LiveCall
from mcp_task_proxy.calls.model import TOOL_CALL, Outcome, Phase
from mcp_task_proxy.calls.poller import report
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.upstream.catalog import ORDINARY, Catalog
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, OwnCredentialRefused, Rejected, UpstreamFailure
from mcp_task_proxy.upstream.server import Answer
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object, detached, is_null, members, without

IMMEDIATE_SECONDS = 2
"""An answer this quick is passed on as it came. A later error is a failure of work that had begun."""

_EMPTY_ROUND_SECONDS = 0.05
_REFUSALS = (METHOD_NOT_FOUND, INVALID_PARAMS, HEADER_MISMATCH, MISSING_REQUIRED_CLIENT_CAPABILITY)


class Outgoing(Struct):
    """A request in its modern form, and what its client leaves to the proxy."""

    request: jsonrpc.Request
    headers: Headers = {}
    """The client's own `Mcp-Param-*`."""
    takes_tasks: bool = False
    catalog: Catalog | None = None
    """Set for a legacy client, which neither mirrors arguments into headers nor repeats with input."""


async def send(live: LiveCall, outgoing: Outgoing) -> None:
    try:
        await _exchange(live, outgoing)
    except (NotSent, Rejected) as failure:
        live.http = None if isinstance(failure, OwnCredentialRefused) else failure.answer
        live.send(on.Ended(Outcome.NOT_STARTED, str(failure)))
    except (UpstreamFailure, Malformed) as failure:
        live.send(on.Ended(Outcome.UNKNOWN, str(failure)))


async def _exchange(live: LiveCall, outgoing: Outgoing) -> None:
    params = outgoing.request.params
    for _ in range(limits.INPUT_ROUNDS + 1):
        sent_at = time()
        answer = await _request(live, outgoing, params)
        if answer is None:
            return
        result = answer.result
        kind = tasks.result_type(result)
        if kind == "task" and not outgoing.takes_tasks:
            report(live, tasks.read_task(result))
            return
        if kind != "input_required" or not outgoing.catalog:
            _finish(live, outgoing, answer, late=time() - sent_at > IMMEDIATE_SECONDS)
            return
        answers = await _ask(live, members(result.get("inputRequests")))
        if answers is None:
            return
        params = without(params, "inputResponses", "requestState") | ({"inputResponses": answers} if answers else {})
        if not is_null(result.get("requestState")):
            params["requestState"] = result["requestState"]
    problem = f"the upstream asked for input more than the limit of {limits.INPUT_ROUNDS} times"
    live.send(on.Ended(Outcome.CANCELLED, problem))


async def _request(live: LiveCall, outgoing: Outgoing, params: Object) -> Answer | None:
    """None if the call ended before it could be sent."""
    call, catalog = live.call, outgoing.catalog
    if not catalog or call.method != TOOL_CALL:
        return await _post(live, outgoing, params, outgoing.headers)
    identity = live.caller.identity if live.caller else ""
    answer, sent = None, None
    for _ in range(2):
        listed = await catalog.traits(call.name, identity, call.envelope, live.headers())
        traits = listed or ORDINARY  # with no list, the call itself finds out whether it needed one
        mirrored = traits.headers_for(params.get("arguments"))
        if answer and (listed is None or mirrored == sent):
            break  # no schema explains the rejection, so it may be the tool's own, after its work
        if traits.invalid or call.cancelled_at:
            problem = f"the tool is hidden because {traits.invalid}" if traits.invalid else "it was cancelled first"
            live.send(on.Ended(Outcome.NOT_STARTED, problem))
            return None
        call.wraps_output = traits.wraps_output
        answer, sent = await _post(live, outgoing, params, mirrored), mirrored
        if (answer.status, answer.error_code) != (400, HEADER_MISMATCH):
            break
        catalog.forget(identity)
    return answer


async def _post(live: LiveCall, outgoing: Outgoing, params: Object, headers: Headers) -> Answer:
    async def relay(notification: jsonrpc.Request) -> None:
        live.backlog = live.backlog or Backlog()
        live.backlog.add(detached(notification.fields))
        live.notify()
        await asyncio.sleep(0)  # let the streams keep up with a burst

    answer = await live.upstream.request(
        live.call.method,
        params,
        live.headers() | headers,
        fields=outgoing.request.fields,
        read_timeout=None,
        on_notification=relay,
    )
    live.keep_cookies(answer.cookies)
    return answer


async def _ask(live: LiveCall, requests: Object) -> Object | None:
    """The client's answers, or None if the call ended while it waited for them."""
    live.send(on.InputRequired(requests))
    if not requests:
        await asyncio.sleep(_EMPTY_ROUND_SECONDS)
    while live.call.open_questions:
        await live.runner_waker.sleep()
    if live.call.phase is not Phase.ASKING:
        return None
    answers = live.call.answers
    live.send(on.Resent())
    return answers


def _finish(live: LiveCall, outgoing: Outgoing, answer: Answer, *, late: bool) -> None:
    call = live.call
    headers = answer.headers if outgoing.takes_tasks else without(answer.headers, "set-cookie")
    live.payload, live.http = answer.body, HttpAnswer(answer.status, headers)
    if "result" in answer.body:
        if outgoing.catalog and live.caller and call.method == "tools/list":
            outgoing.catalog.saw(live.caller.identity, outgoing.request.params, answer.result)
        live.send(on.Ended(Outcome.COMPLETED))
    else:
        began = late and call.method == TOOL_CALL and answer.error_code not in _REFUSALS
        outcome = Outcome.FAILED if began and not outgoing.takes_tasks else Outcome.ERROR
        live.send(on.Ended(outcome))
