"""When a task is polled, and what a poll means if it fails or does not find the task."""

from dataclasses import dataclass

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.endings import Failure, Fate
from mcp_task_proxy.core.record import Call, Outcome, Reason

VANISH_SECONDS = 5
"""How long the upstream must keep answering "no such task" before the task counts as gone.

One such answer is not enough, since it may come from a worker or a database that does not know of the task yet.
"""

_DEFAULT_SECONDS = 1.0
_FLOOR_SECONDS = 0.1
_EARLY_SECONDS = 0.05
_QUEUE_SECONDS = 0.4
"""With `early_polls` on, the longest interval between polls of a task whose lock another call is waiting for.

It lets the waiting call start within a second of the task's end.
"""
_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 10
_CANCEL_MISSES = 5
_SERVERS_OWN_STATUSES = (200, 400, 404)


@dataclass(slots=True)
class Polling:
    """One replica's unstored state for polling a task. Its methods return events to apply to the call, in order."""

    replica: str
    outage_seconds: float
    polled_at: float
    stirred_at: float
    """When the task began, or was last sent input or a cancel. With `early_polls`, polls are fastest just after."""
    failures: int = 0
    failing_since: float = 0
    retry_at: float = 0
    throttled: bool = False
    """The upstream has answered 429, so from now on this task is polled no more often than the upstream suggests."""
    cancel_misses: int = 0

    def due(self, call: Call, *, early_polls: bool, has_queue: bool = False) -> float:
        """When the upstream is next asked about the task."""
        if self.failures:
            return self.retry_at
        has_news = call.answers or (call.owes_cancel and not self.cancel_misses)
        if has_news or (call.status in ("completed", "failed") and not call.missing_since):
            return 0
        interval = _hint(call)
        if early_polls and not self.throttled:
            # The interval is the time from `stirred_at` (the task's start or last input) to the last poll. So it
            # doubles with each poll, until it reaches the interval that the upstream suggests.
            stirred_at = max(self.stirred_at, call.missing_since)
            interval = min(interval, max(self.polled_at - stirred_at, _EARLY_SECONDS))
            interval = min(interval, _QUEUE_SECONDS) if has_queue else interval
        return self.polled_at + interval

    def after_success(self, call: Call) -> list[on.Event]:
        """Return the events to apply after a poll has succeeded, along with any cancel or answers sent before it."""
        self.failures = 0
        return [on.PollsRecovered()] if call.failing_since else []

    def after_failure(self, call: Call, failure: Failure, now: float, *, early_polls: bool) -> list[on.Event]:
        if failure.fate is Fate.OVERSIZED:
            return [on.Ended(Outcome.UNKNOWN, failure.detail, unread_answer=failure.unread_answer)]
        if failure.fate is Fate.CHALLENGED:
            return self._park()
        if not self.failures:
            self.failing_since = now
        # Once an operator has released the call's lock, or the lock has expired, the operation counts as over. If the
        # server then keeps answering polls with errors, it has probably forgotten the task. So the call ends as
        # unknown, since more polls would only keep its clients waiting.
        if call.lock and call.released and reached_server(failure) and now >= self.failing_since + VANISH_SECONDS:
            why = f"its lock was released, and the upstream cannot say how it ended: {failure.detail}"
            return [on.Ended(Outcome.UNKNOWN, why, unread_answer=failure.unread_answer)]
        self.throttled |= failure.status == 429
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self.failures, 10), _LONGEST_BACKOFF_SECONDS)
        if self.throttled or not early_polls:
            backoff = max(backoff, _hint(call))
        give_up_at = self.failing_since + self.outage_seconds
        self.failures += 1
        self.retry_at = min(now + max(backoff, failure.retry_after), give_up_at)
        failed = on.PollFailed(failure.detail, failure.unread_answer)
        return [failed, *([on.ContactLost(failure.detail)] if now >= give_up_at else [])]

    def after_miss(self, call: Call, now: float, *, has_credentials: bool, lacks_session: bool) -> list[on.Event]:
        """Return the events to apply after the upstream has answered a poll with "no such task"."""
        if call.sticky and call.poller != self.replica:
            return []
        # Without the client's credentials or session, the upstream may be hiding the task as another user's. So the
        # call is parked: polling stops until the client brings them.
        may_get_session = lacks_session and now < (call.refused_at or now) + self.outage_seconds
        if may_get_session or not has_credentials:
            return self._park()
        if not call.missing_since:
            return [on.Missed()]
        if now < call.missing_since + max(VANISH_SECONDS, _hint(call)):
            return []
        if call.cancelled_at:
            return [on.Ended(Outcome.CANCELLED, reason=Reason.FORGOTTEN)]
        return [on.Ended(Outcome.VANISHED, _cause_of_vanishing(call))]

    def after_cancel(self, call: Call, *, knew_task: bool) -> list[on.Event]:
        """Return the events to apply after the upstream has answered a cancel.

        If it did not know the task, the cancel is sent again a few times, since another of its workers may know it.
        """
        self.cancel_misses += not knew_task
        # While polls cannot find the task either, failed cancels do not count towards the limit `_CANCEL_MISSES`. So
        # the proxy keeps sending the cancel, in case the task reappears.
        if call.missing_since:
            self.cancel_misses = min(self.cancel_misses, 1)
        return [on.CancelSent()] if knew_task or self.cancel_misses >= _CANCEL_MISSES else []

    def _park(self) -> list[on.Event]:
        return [on.Claimed(self.replica), on.CredentialsRefused()]


def reached_server(failure: Failure) -> bool:
    """Whether a poll or a cancel that got a bad answer still reached the MCP server.

    An MCP server answers with HTTP 200, 400 or 404. Any other status, such as 503, may be from a gateway in front of
    it.
    """
    return failure.fate in (Fate.UNANSWERED, Fate.OVERSIZED) and failure.status in _SERVERS_OWN_STATUSES


def _cause_of_vanishing(call: Call) -> str:
    """Explain why the upstream no longer knows the task, if its `ttl` had run out. Otherwise return an empty string."""
    if call.ttl_seconds is None or call.missing_since < call.started_at + call.ttl_seconds:
        return ""
    return (
        f"the server gave the task a ttl of only {call.ttl_seconds:g} s, which ran out; "
        "its operator can raise that, or set use_tasks = false for this tool"
    )


def _hint(call: Call) -> float:
    return _DEFAULT_SECONDS if call.poll_seconds is None else max(call.poll_seconds, _FLOOR_SECONDS)
