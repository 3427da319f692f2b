"""Builds the lines of `audit_file`, which records who did what.

The process in which something happens writes the line for it. One call's lines may therefore come from several
replicas, so each line repeats the facts that identify the call.
"""

import os
from datetime import UTC, datetime
from logging import ERROR
from pathlib import Path
from time import time

import msgspec

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.locks.claims import Hold
from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import log, printable_json
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers.audit_file import AuditFile, open_for_append
from mcp_task_proxy.observers.facts import clipped, is_ending, passed_task, refusal
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.wire.values import Object

_encode = msgspec.json.Encoder().encode


class Audit:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._file: AuditFile | None = None
        metrics.audit_file_up.set_function(lambda: self._file.healthy if self._file else True)

    def open(self, path: Path | None) -> None:
        """Write to `path` from now on, or to no file. On `StartupError` the old file stays in use."""
        if path and self._file:
            self._file.reopen(path)
        elif path:
            self._file = AuditFile(path, self._metrics)
        elif file := self._file:
            self._file = None
            file.close()

    def observe(self, live: LiveCall, event: on.Event) -> None:
        file = self._file
        if file and live.call.method == TOOL_CALL and (facts := _facts(live, event)):
            file.append(_line(live.call, live.upstream.route.name, facts))


def record_operator_action(
    path: Path, subject: Call | Hold, action: str, operator: str, via: str, details: Object | None = None
) -> None:
    """Append one line, blocking until it is written. The action has already been taken, so a failure is only logged."""
    outcome = subject.outcome if isinstance(subject, Call) else None
    facts = {"event": action, "outcome": outcome, "operator": operator, "via": via} | (details or {})
    try:
        with os.fdopen(open_for_append(path), "ab") as file:
            file.write(_line(subject if isinstance(subject, Call) else None, subject.route, facts))
    except (StartupError, OSError) as error:
        log(ERROR, "cannot write the audit file", path=path, reason=error, call=subject.id, action=action)


def _facts(live: LiveCall, event: on.Event) -> Object | None:
    call = live.call
    if type(event) is on.Sent:
        return {"event": "sent"} if live.times_sent == 1 else None
    if type(event) is on.TaskCreated:
        return {"event": "accepted"}
    if reason := refusal(live, event):
        return {"event": "refused", "outcome": Outcome.NOT_STARTED, "reason": clipped(reason)}
    if is_ending(live, event):
        return _ending(live)
    if type(event) is on.Expired and not call.outcome:
        return {"event": "ended", "outcome": Outcome.UNKNOWN, "reason": f"it expired while {call.phase}"}
    if type(event) is on.Released and event.expired:
        reason = "the lock expired while in doubt"
        return {"event": "release", "outcome": call.outcome, "via": "lock_expiry_seconds", "reason": reason}
    return _delivery(live, event)


def _delivery(live: LiveCall, event: on.Event) -> Object | None:
    """The audit fields for an event that changed whether the call's outcome has reached its client, or else None.

    The event may have delivered the outcome, shown that the client missed it, or expired the call undelivered.
    """
    call = live.call
    happened_elsewhere = type(event) in (on.Merged, on.CancelOrdered)
    if happened_elsewhere or call.outcome in (None, Outcome.NOT_STARTED):
        return None
    if type(event) is on.Expired and not call.delivered:
        return {"event": "undelivered", "reason": "no client came for it within retention_seconds"}
    if call.delivered == live.delivered_before or call.gives_handle or passed_task(live):
        return None
    if not call.delivered:
        return {"event": "undelivered", "reason": "the client missed it"}
    if call.is_shortened:
        return {"event": "undelivered", "reason": "it could not get through, so the client got only its beginning"}
    return {"event": "delivered"}


def _ending(live: LiveCall) -> Object:
    call = live.call
    if task_id := passed_task(live):
        return {"event": "accepted", "taskId": clipped(task_id), "reason": "the client follows the task itself"}
    facts: Object = {
        "event": "interrupted" if call.interrupted else "ended",
        "outcome": call.outcome,
        "isError": call.is_error if call.outcome is Outcome.COMPLETED else None,
        "reason": clipped(call.detail) or None,
        "seconds": round(call.since - call.started_at, 3),
    }
    if call.cancelled_at:
        facts["cancelledBy"] = "operator" if call.cancelled_by_operator else "client"
    return facts


def _line(call: Call | None, upstream: str, facts: Object) -> bytes:
    """One line of the audit file, as JSON. `call` is None when an operator takes a board out of or into service."""
    common = {
        "time": datetime.fromtimestamp(time(), UTC).isoformat(timespec="milliseconds"),
        "event": None,
        "caller": call and (call.who or None),
        "upstream": upstream,
        "tool": call and clipped(call.name),
        "callId": call and call.id,
        "taskId": call and (clipped(call.task_id) or None),
        "arguments": call.arguments if call else {},
        "outcome": None,
        "isError": None,
    }
    # Remove line breaks and tabs, which the client's raw arguments may have, so that the entry is one line. That is
    # safe, since JSON allows them only as whitespace.
    data = _encode(common | facts).translate(None, b"\r\n\t")
    return printable_json(data.decode()).encode() + b"\n"
