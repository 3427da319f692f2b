"""How a call ends, given what the upstream answered or how the request failed.

A call ends as `not_started` only on proof that the tool did not run, and as `failed` or `cancelled` only when the
server that ran the tool says so. Everything else is `unknown`, which keeps the call's lock.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import IMMEDIATE_SECONDS
from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome, Reason
from mcp_task_proxy.errors import Refused, TooManyRounds
from mcp_task_proxy.limits import SMALL_BYTES
from mcp_task_proxy.spec import HEADER_MISMATCH, INVALID_PARAMS, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.tasks import IN_DOUBT_META_KEY, IN_DOUBT_PREFIX, NOT_STARTED_KEY, Task
from mcp_task_proxy.wire.values import Object, boolean, items, member, size, text

INTERRUPTED = on.Ended(Outcome.UNKNOWN, reason=Reason.INTERRUPTED)
"""The event that ends a call if the process that sent it stops before the upstream has given a task or an answer."""
CRASHED = on.Ended(Outcome.UNKNOWN, reason=Reason.INTERNAL_ERROR)

_REFUSALS = (METHOD_NOT_FOUND, INVALID_PARAMS, HEADER_MISMATCH, MISSING_REQUIRED_CLIENT_CAPABILITY)
_TIMEOUT_CODES = (-32001, 408, 504)
"""The error codes that MCP SDKs give to their own timeouts.

Some servers use -32001 for "not found", so these codes count as timeouts only if the error was slow to come.
"""
_SDK_GAVE_UP = re.compile(
    r"(MCP error -?\d+: )*(Request ('\S+' )?timed out|Connection closed|Maximum total timeout exceeded"
    r"|Timed out while waiting for response to .*)\.?",
    re.IGNORECASE,
)
"""Matches the error of an upstream that is itself a proxy, and has stopped waiting for the server behind it.

The tool on that server may still be running.
"""
_LONGEST_DETAIL = 4096


class Fate(Enum):
    """What became of a request that got no JSON-RPC answer."""

    NOT_SENT = auto()
    REJECTED = auto()
    """A redirect or a 4xx came back."""
    CHALLENGED = auto()
    """A 401 or 403 came back for the client's credentials."""
    UNANSWERED = auto()
    OVERSIZED = auto()
    """The answer is past one of the proxy's size limits, so asking for it again is no use."""


class Failure(NamedTuple):
    """The facts about a request that got no JSON-RPC answer, copied from an `UpstreamFailure` exception."""

    fate: Fate
    detail: str
    status: int | None = None
    retry_after: float = 0
    unread_answer: str = ""


class Ending(Struct, frozen=True):
    event: on.Ended
    payload: Object | None = None
    """The upstream's `result` or `error`, to be kept for the client."""


def after_refusal(refusal: Refused | TooManyRounds) -> on.Ended:
    """The event that ends a call which the proxy will not send, or whose upstream has asked for input too often."""
    return on.Ended(Outcome.CANCELLED if isinstance(refusal, TooManyRounds) else Outcome.NOT_STARTED, str(refusal))


def after_failure(call: Call, failure: Failure, waited: float) -> on.Ended:
    """The event that ends a call whose request got no JSON-RPC answer, `waited` seconds after it went out."""
    if failure.fate in (Fate.UNANSWERED, Fate.OVERSIZED):
        return on.Ended(Outcome.UNKNOWN, failure.detail, unread_answer=failure.unread_answer)
    # A quick rejection proves that the tool did not run, but a late one does not. A gateway that inspects responses may
    # have rejected the tool's result, with the same HTTP status.
    if failure.fate is not Fate.NOT_SENT and call.method == TOOL_CALL and waited > IMMEDIATE_SECONDS:
        late = f"HTTP {failure.status} came back only after {waited:.0f} s"
        return on.Ended(Outcome.UNKNOWN, f"{late}, perhaps from a gateway that refused the tool's result")
    return on.Ended(Outcome.NOT_STARTED, failure.detail)


def after_answer(call: Call, body: Object, waited: float, *, takes_tasks: bool) -> Ending:
    """Return how a call ends when the upstream has answered it with a `result` or an `error`, and not with a task."""
    is_late = waited > IMMEDIATE_SECONDS
    if doubt := _doubt(call, body, is_late=is_late):
        return doubt
    if "result" in body:
        asks_for_input = text(member(body["result"], "resultType")) == "input_required"
        return _with_payload(call, Outcome.COMPLETED, body, Reason.NOT_RUN if asks_for_input else None)
    if jsonrpc.error_code(body) in _REFUSALS or _declares(body, NOT_STARTED_KEY):
        return _with_payload(call, Outcome.ERROR, body, Reason.NOT_RUN)
    had_begun = is_late and call.method == TOOL_CALL and not takes_tasks
    return _with_payload(call, Outcome.FAILED if had_begun else Outcome.ERROR, body)


def after_report(call: Call, task: Task, *, polled: bool) -> Ending | None:
    """Return the call's ending if this status of its task shows that the task is over, or else None.

    `polled` is False for the status that came with the task's creation. If that status says that the task is over but
    lacks the result or error, this returns None, so that a poll fetches it.
    """
    if task.status == "cancelled":
        # A `taskless` call has no task at the upstream, and the proxy makes up its status. "cancelled" then means only
        # that a cancel was sent, and not that the tool has stopped.
        reason = Reason.HUNG_UP if call.taskless else Reason.UNCONFIRMED if task.in_doubt else None
        return Ending(on.Ended(Outcome.CANCELLED, reason=reason))
    if task.status not in ("completed", "failed"):
        return None
    key, outcome = ("result", Outcome.COMPLETED) if task.status == "completed" else ("error", Outcome.FAILED)
    if key in task.body:
        body = {key: task.body[key]}
        reason = Reason.NOT_RUN if _declares(body, NOT_STARTED_KEY) else None
        return _doubt(call, body, is_late=True, declared=task.in_doubt) or _with_payload(call, outcome, body, reason)
    if not polled:
        return None
    if outcome is Outcome.FAILED and not task.in_doubt:
        return Ending(on.Ended(outcome))
    return Ending(on.Ended(Outcome.UNKNOWN, f"the upstream says that the task {task.status}, but gave no {key}"))


def _with_payload(call: Call, outcome: Outcome, payload: Object, reason: Reason | None = None) -> Ending:
    is_error = call.method == TOOL_CALL and bool(boolean(member(payload.get("result"), "isError")))
    length = size(payload)
    large_size = length if length > SMALL_BYTES else 0
    return Ending(on.Ended(outcome, is_error=is_error, result_bytes=large_size, reason=reason), payload)


def _doubt(call: Call, body: Object, *, is_late: bool, declared: bool = False) -> Ending | None:
    """Return an `unknown` ending if the body is an error after which the tool may still be running, or else None.

    That is an error which reports only a timeout or a lost connection, or which the upstream has itself flagged as
    leaving the tool's state unknown. `declared` is whether the task had such a flag.
    """
    if call.method != TOOL_CALL:
        return None
    if "error" in body:
        words = jsonrpc.error_message(body).removeprefix(IN_DOUBT_PREFIX)
        declared |= _declares(body, IN_DOUBT_META_KEY)
        in_doubt = declared or (is_late and jsonrpc.error_code(body) in _TIMEOUT_CODES)
    else:
        words, in_doubt = _tool_error_text(body), False
    if in_doubt or _SDK_GAVE_UP.fullmatch(words):
        detail = words if declared else f'the upstream said "{words}", which does not show that the tool stopped'
        return Ending(on.Ended(Outcome.UNKNOWN, detail[:_LONGEST_DETAIL]))
    return None


def _declares(body: Object, flag: str) -> bool:
    """Whether the answer is an error with this flag set in its `data`."""
    return bool(boolean(member(member(body.get("error"), "data"), flag)))


def _tool_error_text(body: Object) -> str:
    """Return the text of a short `isError` result that has one block, or else the empty string.

    Some upstreams that are themselves proxies report their own timeout in this form.
    """
    result = body["result"]
    # The size is checked first, because finding a member takes a pass over the whole result.
    if size(result) > _LONGEST_DETAIL or not boolean(member(result, "isError")):
        return ""
    blocks = items(member(result, "content"))
    return (text(member(blocks[0], "text")) or "") if len(blocks) == 1 else ""
