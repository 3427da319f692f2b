"""The text of the proxy's own answers to clients. An agent's LLM reads it to decide whether to run the tool again."""

from datetime import UTC, datetime
from enum import Enum

from msgspec import Raw

from mcp_task_proxy.core.locks.wording import UNTIL_RELEASED
from mcp_task_proxy.core.record import TOOL_CALL, Call, Closing, Outcome, Phase, Ticket
from mcp_task_proxy.core.rejoin import REPLAY_PREFIX
from mcp_task_proxy.errors import Forbidden, OverLimit
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate import results
from mcp_task_proxy.translate.revisions import REVISIONS, Revision
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Object, array, each_item, members

META_KEY = "mcp-task-proxy/call"
STATE_PREFIX = "mcp-task-proxy:"


class Repeat(Enum):
    """What calling again would do."""

    JOINS = "Call this tool again with the same arguments to keep waiting: that will not start the operation again."
    RUNS_AGAIN = "Calling again would run the operation again, so check its effects first."
    REPLAYS = "Calling again with the same arguments would only bring this answer again."
    SAFE = "It is safe to call again."
    REFUSED = "Calling again would be refused too."


_ENDINGS = {
    Outcome.FAILED: "The operation failed",
    Outcome.CANCELLED: "The operation was cancelled, and may have been partly carried out",
    Outcome.VANISHED: "The server no longer knows the task, so the outcome is unknown",
    Outcome.UNKNOWN: "The operation may or may not have run, so the outcome is unknown",
    Outcome.NOT_STARTED: "The operation was not started",
}


def outcome(call: Call, ticket: Ticket, payload: Object | None, policy: Policy) -> Object:
    """The body of the response that delivers a finished call, or the task's id to a client that polls by itself."""
    if call.handle and ticket.takes_tasks:
        return _handle(call, ticket)
    if payload and "result" in payload:
        try:
            if ticket.stale:
                return _superseded(call, ticket, members(payload["result"]))
            return payload | {"result": _result_for(call, ticket, members(payload["result"]))}
        # The result is too big or complex to convert to the client's revision, so it is sent unchanged, not lost.
        except OverLimit:
            return payload
    as_it_came = call.outcome is Outcome.ERROR or call.method != TOOL_CALL or policy.task_errors == "rpc_error"
    if payload and as_it_came and not call.cancelled_by_operator:
        return payload
    if call.outcome is None or call.outcome not in _ENDINGS:
        lost = f"The operation ended ({call.outcome}), but its result is no longer available"
        return _about(call, ticket, Outcome.UNKNOWN, lost, after_delivery(call, ticket))
    words = _because(_ENDINGS[call.outcome], jsonrpc.error_message(payload) if payload else call.detail)
    if call.cancelled_by_operator:
        words = f"An operator cancelled this call. Do not start it again unless the user asks you to. {words}"
    repeat = Repeat.SAFE if call.outcome is Outcome.NOT_STARTED else after_delivery(call, ticket)
    body = _about(call, ticket, call.outcome, words, repeat, payload)
    return {"result": _with_join_note(body["result"], call)} if ticket.joined and "result" in body else body


def after_delivery(call: Call, ticket: Ticket) -> Repeat:
    """What would happen if the client repeated this ticket's request after receiving the call's outcome."""
    return Repeat.REPLAYS if any(map(call.keys.get, ticket.keys)) else Repeat.RUNS_AGAIN


def _advice(repeat: Repeat, ticket: Ticket) -> str:
    """Return the sentences that tell a client what calling the tool again would do.

    If it would only get the same answer again, they also say how long that lasts, and how to run the tool anew.
    """
    if repeat is not Repeat.REPLAYS:
        return str(repeat.value)
    seconds = max(ticket.keys.values())
    lasting = f"That lasts for up to {f'{seconds / 3600:g} hours' if seconds > 3600 else f'{seconds:g} s'}."
    # With the setting `replay_seconds`, even a request with a new idempotency key gets the stored answer. So the client
    # is not advised to send a new key.
    if any(key.startswith(REPLAY_PREFIX) and lasts for key, lasts in ticket.keys.items()):
        return f"{repeat.value} {lasting}"
    return f"{repeat.value} {lasting} To run the operation again, check its effects, then send a new idempotency key."


def _handle(call: Call, ticket: Ticket) -> Object:
    body = members(Raw(call.handle))
    return body | {"result": _marked_as_joined(members(body["result"]), call)} if ticket.joined else body


def _result_for(call: Call, ticket: Ticket, result: Object) -> Object:
    if not call.relayed:
        result = results.for_revision(REVISIONS[ticket.revision], call.method, result, wraps_output=call.wraps_output)
    return _with_join_note(result, call) if ticket.joined else result


def _superseded(call: Call, ticket: Ticket, result: Object) -> Object:
    """Build the answer for a result that is out of date, because a later call has used the same board.

    The answer is an error that quotes the old result, so that an agent does not take it for the board's present state.
    """
    words = (
        f"The same call was started at {_facts(call)['startedAt']} and has finished, but what it acts on has been used "
        "by another call since, so its result may no longer hold. It was not run again. Its old result follows"
    )
    repeat = after_delivery(call, ticket)
    revision, advice = REVISIONS[ticket.revision], _advice(repeat, ticket)
    body = problem(call.method, revision, "superseded", words, repeat, _facts(call), advice=advice)
    old = result if call.relayed else results.for_revision(revision, call.method, result)
    body["result"]["content"] = array([*body["result"]["content"], *each_item(old.get("content"))])
    return body


def will_join(call: Call, ticket: Ticket) -> bool:
    """Whether a retry of the ticket's request would get this call's result, and not run the tool again.

    The proxy must recognize the retry's caller. It cannot if the call is waiting for new credentials (PARKED), and the
    caller has no session or JWT subject that would link the new credentials to the old.
    """
    recognizable = ticket.session or ticket.subject or call.phase is not Phase.PARKED
    return bool((ticket.keys or (call.awaited and ticket.tags)) and recognizable)


def closing(call: Call, ticket: Ticket, *, findable: bool) -> Object:
    """The body of a response that ends a client's request without the call's outcome.

    `findable` is whether a retry would find the call, whichever replica it reached.
    """
    if ticket.closing in (Closing.ASKED, Closing.ROUND):
        asking = call.open_questions if ticket.closing is Closing.ASKED else []
        requests = {"inputRequests": {each.key: each.request for each in asking}} if asking else {}
        state = f"{STATE_PREFIX}{call.id}.{ticket.id}"
        return {"result": {"resultType": "input_required", **requests, "requestState": state}}
    if ticket.closing is Closing.HANDED_OFF and call.outcome is Outcome.NOT_STARTED:
        # The client was about to be told "still running, call again", but the call has since ended without running.
        return _about(call, ticket, call.outcome, _because(_ENDINGS[call.outcome], call.detail), Repeat.SAFE)
    repeat = Repeat.JOINS if findable and will_join(call, ticket) else Repeat.RUNS_AGAIN
    if repeat is Repeat.JOINS and not call.awaited:
        repeat = after_delivery(call, ticket)
    kind, words = _why_closed(call, ticket)
    if ticket.closing is Closing.RESEND and ticket.client.resend_code is not None and repeat is Repeat.JOINS:
        meta = {"outcome": kind, "repeat": repeat.name.lower()} | _facts(call)
        return jsonrpc.error(ticket.client.resend_code, f"{words}. {repeat.value}", {META_KEY: meta})
    return _about(call, ticket, kind, words, repeat)


def _why_closed(call: Call, ticket: Ticket) -> tuple[str, str]:
    fate = "The operation is being cancelled" if call.cancelled_at else "The operation goes on"
    match ticket.closing:
        case Closing.WITHDRAWN | Closing.LEFT:
            words = f"{_because('The client cancelled this request', ticket.reason)}. {fate}"
            return "cancelled" if call.cancelled_at else "still_running", words
        case Closing.UNANSWERABLE:
            return "input_unavailable", f"{_because('The server asked for input and got none', ticket.reason)}. {fate}"
        case Closing.OUT_OF_CONTACT:
            state = "has ended" if call.outcome else "may still be running"
            return "out_of_contact", _because(
                f"The operation {state}, but its outcome is unknown for now", ticket.reason
            )
        case _ if call.phase is Phase.FINISHED:
            words = "The operation has just ended, and its outcome is being kept"
            return "still_running", _because(words, ticket.reason)
        case _ if call.phase is Phase.QUEUED:
            return "still_running", "The operation is waiting its turn, and keeps its place if you call again soon"
        case _ if call.failing_since:
            return "still_running", "The operation may still be running, but the proxy cannot learn its state for now"
        case _:
            return "still_running", "The operation is still running, and has not failed"


def not_started(method: str, revision: Revision, why: Exception) -> Object:
    words = _because(_ENDINGS[Outcome.NOT_STARTED], str(why))
    return problem(
        method, revision, Outcome.NOT_STARTED, words, Repeat.REFUSED if type(why) is Forbidden else Repeat.SAFE
    )


def unknown(method: str, revision: Revision, why: Exception | str) -> Object:
    words = _because(_ENDINGS[Outcome.UNKNOWN], str(why))
    return problem(method, revision, Outcome.UNKNOWN, words, Repeat.RUNS_AGAIN)


def problem(
    method: str,
    revision: Revision,
    kind: str,
    words: str,
    repeat: Repeat,
    facts: Object | None = None,
    *,
    advice: str = "",
) -> Object:
    """Build the body of an answer in which the proxy itself reports a problem.

    A tool call gets an `isError` result and not a JSON-RPC error, because some clients retry on such an error.
    """
    meta = {"outcome": kind, "repeat": repeat.name.lower()} | (facts or {})
    if method != TOOL_CALL:
        return jsonrpc.error(jsonrpc.PROXY_ERROR, f"{words}.", {META_KEY: meta})
    has_own_advice = repeat is Repeat.SAFE and words.endswith(UNTIL_RELEASED)
    result = {
        "content": [results.text_block(f"{words}." if has_own_advice else f"{words}. {advice or repeat.value}")],
        "isError": True,
        "_meta": {META_KEY: meta},
    }
    return {"result": results.for_revision(revision, method, result)}


def _about(call: Call, ticket: Ticket, kind: str, words: str, repeat: Repeat, error: Object | None = None) -> Object:
    if call.task_id:
        words += f". Task id: {call.task_id}"
        # MCP has no task status for an unknown outcome, so servers report "failed". That status is left out, since it
        # would contradict the message that the outcome is unknown.
        if not (call.outcome is Outcome.UNKNOWN and call.status == "failed"):
            words += f". Latest status: {_because(call.status, call.message)}"
    facts = _facts(call) | (error or {})
    return problem(call.method, REVISIONS[ticket.revision], kind, words, repeat, facts, advice=_advice(repeat, ticket))


def _facts(call: Call) -> Object:
    started = datetime.fromtimestamp(call.started_at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    facts = {"callId": call.id, "startedAt": started, "taskId": call.task_id}
    facts |= {"status": call.status, "statusMessage": call.message}
    return {key: value for key, value in facts.items() if value}


def _with_join_note(result: Object, call: Call) -> Object:
    started = _facts(call)["startedAt"]
    note = results.text_block(
        f"This is the outcome of the same call that was started at {started}. It was not run again."
    )
    return _marked_as_joined(result | {"content": results.with_block(result.get("content"), note)}, call)


def _marked_as_joined(result: Object, call: Call) -> Object:
    meta = members(result.get("_meta"))
    meta[META_KEY] = _facts(call) | members(meta.get(META_KEY)) | {"rejoined": True}
    return result | {"_meta": meta}


def _because(statement: str, reason: str) -> str:
    return f"{statement}: {reason.rstrip('. ')}" if reason else statement
