"""What an operator is told about a call and about the store. The commands and the page use the same sentences."""

from datetime import datetime
from time import time
from typing import NamedTuple

from mcp_task_proxy.admin.summary import ORPHANED, Summary, moment
from mcp_task_proxy.core.record import Outcome, Phase
from mcp_task_proxy.store import Health

_LONGEST_NORMAL_LAG_SECONDS = 3
_EMPTIED_NOTICE_SECONDS = 3600

WHAT_IS_KEPT = (
    "A quick call is never stored. A finished one is kept for retention_seconds, or for keep_undelivered_seconds "
    "if it is undelivered or its outcome is unknown."
)
_CHECK_FIRST = "Check the operation's effects before anyone repeats it."
_MEANINGS = {
    "queued": "The call waits for its turn at a lock. It has not been sent to the upstream.",
    "asking": "The upstream is waiting for the client's input.",
    "polls_failing": "The proxy cannot learn how the task is doing, and keeps trying. It may still be running.",
    "parked": "Polls wait for the client to return with credentials. The task may well be running.",
    "unreachable": "The proxy has given up polling until the call is repeated. The task may well be running.",
    "orphaned": "No running proxy follows this call. The task may well be running.",
    "tool_error": "The tool ran to its end, and reported an error.",
    "error": "The upstream refused the call.",
    "cancelled": "The operation may have been partly carried out.",
    "stop_unconfirmed": f"The call was cancelled, but nothing confirms that the operation stopped. {_CHECK_FIRST}",
    "not_started": "The call did not run.",
    "vanished": f"The upstream forgot the task. {_CHECK_FIRST}",
    "unknown": f"The call may or may not have run. {_CHECK_FIRST}",
}


def headline(call: Summary) -> str:
    """The most important fact about a call, in a few words for its row in a table."""
    if call.cancel_ordered and not call.ended_at:
        return f"Cancel waits: {cancel_obstacle(call) or 'the upstream has not ended the operation'}"
    if call.failing_since:
        return f"Polls have failed for {age(call.failing_since)}: {call.failure}"
    if call.label == "stop_unconfirmed":
        return "Nothing confirms that it stopped"
    if call.cancel_ordered and call.state == Outcome.CANCELLED:
        return f"Cancelled by {_canceller(call)}"
    if _cancel_came_too_late(call):
        return "The cancel came too late"
    if call.state == Phase.QUEUED:
        return "Waiting for its turn"
    if call.is_error:
        return "The tool reported an error"
    return call.reason or status(call)


def status(call: Summary) -> str:
    """The task's latest status message. It begins "Last seen:" if the proxy is no longer getting updates."""
    if call.state == Outcome.FAILED:
        return call.status_message
    if call.state == Outcome.COMPLETED or not (words := call.status_message or call.status):
        return ""
    # The reason for the call's end is shown separately, so a status that repeats it is left out.
    if call.reason and call.reason.rstrip(".") in words:
        return ""
    return f"Last seen: {words}" if call.ended_at or call.stalled or call.failing_since else words


def advice(call: Summary) -> str:
    """What the call's state means for someone who is deciding whether to touch the hardware."""
    missed = "was given only the beginning of the result" if call.shortened else "has not been told the outcome"
    sentences = (
        _MEANINGS.get(call.label),
        cancel_fate(call),
        call.undelivered and f"Its client {missed}. Reading it here does not count as delivery.",
        call.expired and "The call has expired, so a repeat would run the tool again.",
        call.releasable and call.lock == "held" and "Its lock keeps other calls out until you release it.",
        call.fills_quota and "It counts towards any quota of its caller's until you release it.",
    )
    return " ".join(each for each in sentences if each)


def how_it_runs(*, are_polls_failing: bool) -> str:
    """Return the words that follow "The call" in the warning that releasing a running call's lock needs `--force`."""
    return "has failing polls, and may still be running" if are_polls_failing else "is still running"


def cancel_obstacle(call: Summary) -> str:
    """Why a cancel cannot reach the upstream now. It is empty if nothing is known to be in the way."""
    if call.state == Phase.QUEUED:
        return "no proxy has taken it out of the queue yet"
    if call.state == ORPHANED:
        return "no proxy is running for it"
    if call.state == Phase.PARKED:
        return "the proxy cannot reach the task until the client returns with credentials"
    if call.cancel_given_up:
        return "the proxy has stopped trying to reach the upstream until the call is repeated, or cancelled again"
    if call.state == Phase.UNREACHABLE or call.failing_since:
        return "the proxy gets no usable answer from the upstream"
    return ""


def cancel_fate(call: Summary) -> str:
    """Who ordered a cancel, and what has come of it. It is empty if nobody did."""
    if not call.cancel_ordered:
        return ""
    ordered = f"A cancel was ordered by {_canceller(call)}"
    if _cancel_came_too_late(call):
        return f"{ordered}, but it came too late: the call ended ({call.state}) before the cancel took effect."
    if call.ended_at:
        return f"{ordered}."
    if obstacle := cancel_obstacle(call):
        return f"{ordered}. It waits, because {obstacle}, and is carried out as soon as that changes."
    return f"{ordered}, but the upstream has not ended the operation yet."


def _cancel_came_too_late(call: Summary) -> bool:
    return call.cancel_ordered and call.state in (Outcome.COMPLETED, Outcome.ERROR, Outcome.FAILED)


def _canceller(call: Summary) -> str:
    return {"client": "its client", "operator": "an operator"}.get(call.cancelled_by, call.cancelled_by)


class Notice(NamedTuple):
    words: str
    is_stale: bool = True
    """Whether the notice means that the calls shown may be out of date."""


def notices(health: Health) -> list[Notice]:
    """Warnings that the calls in the store may be out of date or incomplete. The list is empty if all is well."""
    found = []
    lag = max(health.lags.values(), default=0)
    if not health.lags:
        found.append(Notice("No proxy is running on this store, so each call shows only what was last known."))
    elif health.full:
        found.append(Notice("The store is full, so new calls and changes are missing."))
    elif lag > _LONGEST_NORMAL_LAG_SECONDS:
        found.append(Notice("A proxy is failing to write to the store, so new calls and changes may be missing."))
    if time() < health.emptied_at + _EMPTIED_NOTICE_SECONDS:
        lost = "Calls from before then are lost, except those that a running proxy still had in memory."
        found.append(Notice(f"The store was found emptied at {utc(moment(health.emptied_at))}. {lost}", is_stale=False))
    return found


def utc(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def age(since: datetime) -> str:
    """The time that has passed, in its two largest units."""
    minutes, seconds = divmod(max(0, int(time() - since.timestamp())), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if minutes else f"{seconds}s"
