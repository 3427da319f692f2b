"""Interprets a call's events, so that the log, the metrics, the audit file and the spans agree on what happened."""

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.values import members, size, text

_LONGEST_TEXT = 300
_LARGEST_HANDLE_BYTES = 16 * 1024


def is_ending(live: LiveCall, event: on.Event) -> bool:
    """Whether the event ended the call.

    `Adopted` (a takeover from a dead replica) ends a call that has no task, since there is then nothing to poll.
    """
    return type(event) is on.Ended or (type(event) is on.Adopted and live.call.outcome is not None)


def refusal(live: LiveCall, event: on.Event) -> str:
    """The reason why the proxy refused to send the request, or "" if the event is not a refusal.

    If the call is refused after it was created, as while it waits for a lock, the event is `Ended` with `not_started`.
    """
    if type(event) is on.Refused:
        return event.reason
    if type(event) is on.Ended and event.outcome is Outcome.NOT_STARTED and not live.times_sent:
        return event.detail
    return ""


def passed_task(live: LiveCall) -> str:
    """The id of the task that the upstream's answer gives the client to poll by itself, or "" if there is none.

    For the proxy, such a call ends with that answer, so it never sees the task end.
    """
    result = live.payload.get("result") if live.payload and not live.call.task_id else None
    if result is None or size(result) > _LARGEST_HANDLE_BYTES:
        return ""
    opened = members(result)
    return (tasks.is_handle(opened) and text(tasks.task_fields(opened).get("taskId"))) or ""


def clipped(words: str) -> str:
    """Bound the length of text that a client or an upstream chose."""
    return words[:_LONGEST_TEXT]
