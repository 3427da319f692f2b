"""What one replica should do for a call: whether to poll it, and which event is due when."""

from math import inf
from typing import NamedTuple

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Call, Closing, Outcome, Phase, Reason
from mcp_task_proxy.translate.revisions import REVISIONS

ABANDON_SECONDS = 30
"""How long a modern client that has disconnected may stay away before its call is cancelled.

Such a client cancels by disconnecting, but a gateway's timeout looks the same.
"""
HANDLE_SECONDS = 5
"""If a call is cancelled before it has a task, the proxy waits this long for a task id to cancel, and then hangs up."""
PARKED_SECONDS = 24 * 3600
_ANSWER_SECONDS = 2
"""After taking over a task, a replica waits this long for the client's answers, which the previous replica had.

If they do not come, it asks the client its questions again.
"""


class Standing(NamedTuple):
    """The facts about one replica that decide what it should do for a call."""

    replica: str
    heard: frozenset[str]
    """This replica, and the peers whose recent heartbeats show that their writes are reaching the store."""
    in_touch_since: float
    """Since when this replica has been up to date with all other replicas' changes, or infinity while it may not be."""
    has_credentials: bool
    """A client has brought credentials to this replica, and the upstream has not refused them."""
    has_client: bool


def polls(call: Call, here: Standing) -> bool:
    """Whether this replica should poll the call's task.

    The replica named in `call.poller` does. Another stands in if that one's heartbeats have stopped, provided that the
    stand-in has the credentials, and has a waiting client, a cancel to send or answers to send.
    """
    if call.phase is not Phase.POLLING:
        return False
    needed = here.has_client or call.owes_cancel or bool(call.answers)
    return call.poller == here.replica or (here.has_credentials and needed and call.poller not in here.heard)


def claims(call: Call, here: Standing) -> bool:
    """Whether this replica, at which the call's client has just arrived, should take polling over.

    It normally should, since the client's renewed credentials will come here. The exception is when the replica that
    polls now is alive, and has a cookie or a session which the polls need (`sticky`).
    """
    return not (call.sticky and call.phase is Phase.POLLING and call.poller in here.heard)


def next_event(call: Call, here: Standing) -> tuple[float, on.Event | None]:
    """Return when the call's next timed event is due, and that event, or (infinity, None) if it has none."""
    # Only the replica that polls the task tells its clients that the upstream is unreachable. So another replica with a
    # waiting client takes polling over, or that client would never get an answer.
    is_stranded = call.phase is Phase.UNREACHABLE and here.has_client and call.poller != here.replica
    if is_stranded or (call.phase is Phase.PARKED and here.has_credentials):
        return 0, on.Claimed(here.replica)
    if call.poller != here.replica or call.phase is Phase.FINISHED:
        return inf, None
    if call.cancelled_at:
        return _after_cancel(call, here)
    ticket = call.newest
    if call.task_id and call.lost_answers:
        return ticket.opened_at + _ANSWER_SECONDS, on.AnswersLost()
    cut = ticket.left_at and not (ticket.replica or ticket.sent_away or ticket.closing)
    by_choice = (
        cut and REVISIONS[ticket.revision].modern and not ticket.client.timed_out(ticket.left_at - ticket.asked_at)
    )
    # A modern client cancels by disconnecting. But a parked call is not cancelled for that, because the proxy has no
    # valid credentials to send the cancel with. The task would go on, and the client's retry would start a second one.
    if by_choice and not (call.keep_on_cancel or call.gives_handle or call.phase is Phase.PARKED):
        event = on.Closed(ticket.id, Closing.WITHDRAWN, "it disconnected and did not return", here.heard)
        return max(ticket.left_at, here.in_touch_since) + ABANDON_SECONDS, event
    return inf, None


def _after_cancel(call: Call, here: Standing) -> tuple[float, on.Event | None]:
    if call.phase is Phase.ASKING:
        return 0, on.Ended(Outcome.CANCELLED, "the upstream was waiting for input")
    if call.phase is Phase.SENDING:
        grace = HANDLE_SECONDS if call.method == TOOL_CALL and not call.taskless else 0
        return call.cancelled_at + grace, on.Ended(Outcome.CANCELLED, reason=Reason.HUNG_UP)
    if call.phase is Phase.UNREACHABLE and not call.cancel_given_up:
        return 0, on.Claimed(here.replica)
    return inf, None


def expiry(call: Call, retention_seconds: float) -> float:
    """Return the time at which the proxy forgets the call.

    It is infinite while the call is being sent or polled, holds a lock, or is asking an attached client for input.
    """
    # In the phase ASKING the upstream has not started the operation, so the call may expire although it has a lock.
    if call.holds_lock and call.phase is not Phase.ASKING:
        return inf
    since = max(call.since, call.released_at, call.clock_jumped_at)
    keys_expire = max(call.since, call.delivered_at) + max(call.keys.values(), default=-inf)
    if call.phase is Phase.PARKED:
        return max(since + max(retention_seconds, PARKED_SECONDS), keys_expire)
    if call.phase in (Phase.FINISHED, Phase.UNREACHABLE):
        return max(since + retention_seconds, call.reserved_until, keys_expire)
    if call.phase is Phase.ASKING and not any(each.replica and not each.closing for each in call.tickets):
        return max(since, call.newest.left_at) + retention_seconds
    return inf


def is_wanted(call: Call) -> bool:
    """Whether a call that has not been sent yet still has a client."""
    if any(each.replica and not each.closing for each in call.tickets):
        return True
    ticket = call.newest
    if ticket.closing:
        return ticket.closing in (Closing.HANDED_OFF, Closing.ROUND)
    return ticket.sent_away
