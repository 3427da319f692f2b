"""What one response does next: when it begins, what it carries, and how it ends.

    waiting ──► begun (events, or padded JSON) ──► Rotate, Deliver or Dismiss
       └──────► Redirect, Deliver or Dismiss

When it must end without the outcome, or cannot carry it, the first of these that the client can take applies:
a resume, a round, a redirect, the error on which it sends the call again, a hand-off.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import NamedTuple, Protocol, TypeAlias

from mcp_task_proxy import limits
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import Deadlines, short_of
from mcp_task_proxy.core.record import TOOL_CALL, Call, Closing, Phase, Question, Ticket
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate import questions
from mcp_task_proxy.translate.revisions import REVISIONS
from mcp_task_proxy.wire.headers import Accepts

TOO_LARGE = "it is too large for this client to take on a stream"

PROBE_SECONDS = 0.1
"""A Go gateway past its write timeout swallows one write, and hangs up within milliseconds."""
_PROBE_FROM_SECONDS = 1
_PARKED_WAIT_SECONDS = 30
_PARKED_STREAM_SECONDS = 1
_SHORTEST_GRACE_SECONDS = 0.1
_LONGEST_HOP_SECONDS = 285  # Node and httpx-based clients give up on a silent response at 300 s
_METHODS_WITH_ROUNDS = (TOOL_CALL, "prompts/get", "resources/read")


class Http(Protocol):
    """How far the HTTP response has come."""

    accepts: Accepts
    began_at: float
    written_at: float
    started: bool
    streaming: bool

    @property
    def takes_status(self) -> bool: ...


@dataclass(slots=True)
class Stream:
    """What a response knows besides the call's record."""

    http: Http
    deadlines: Deadlines
    policy: Policy
    replica: str
    number: int = 1
    resumed: bool = False
    asked: int = 0
    """The last question that the client has been sent."""
    shown: tuple[str, str] | None = None
    """The status and message that it was last shown."""
    has_notifications: bool = False
    primed_at: float = -inf
    probed_at: float = -inf
    retry_at: float = 0
    """The outcome could not be fetched, and is not tried again before this."""
    answer_bytes: int = 0
    """Known once the answer has been put together and held back."""
    may_resend: bool = False
    """A repeat on a new session would join, and no other request would break."""


class Do(Enum):
    HOLD = auto()
    COMMIT = auto()
    """Wait until the store has the record, or has failed."""
    BEGIN_EVENTS = auto()
    BEGIN_JSON = auto()
    KEEP_ALIVE = auto()
    PROBE = auto()
    NOTIFY = auto()
    SHOW_PROGRESS = auto()
    ROTATE = auto()
    """End the stream, for the client to resume."""
    REDIRECT = auto()
    DELIVER = auto()
    DISMISS = auto()
    """Answer without the outcome, as the ticket's closing says."""
    QUIT = auto()


class Wait(NamedTuple):
    until: float


Step: TypeAlias = Do | Wait | Question | on.Closed


def next_steps(call: Call, ticket: Ticket, stream: Stream, now: float) -> tuple[Step, ...]:
    """To be carried out in order. Then ask again."""
    http = stream.http
    if http.streaming and (steps := _catch_up(call, ticket, stream)):
        return steps
    if stream.has_notifications and not http.started and _shows_notifications(call, ticket, stream):
        return _begin(call, ticket, stream)
    ready_at = _ready_at(call, ticket, stream, now)
    redirects = _redirects(call, ticket, stream)
    # After a wait to be let in, or a stall, a gateway may be past its limit. Only a begun response can be probed.
    silent_for = stream.deadlines.stream_life if redirects else stream.deadlines.grace
    is_late = call.method == TOOL_CALL and now > http.began_at + silent_for + PROBE_SECONDS
    if now >= ready_at and (http.started or (http.accepts.json and not (stream.resumed or is_late))):
        return (Do.PROBE,) if _should_probe(call, ticket, stream, now) else (Do.DELIVER,)
    begin_at = inf if http.started or (redirects and call.held) else _begin_at(call, ticket, stream)
    if now >= begin_at:
        return (Do.HOLD,) if redirects else _begin(call, ticket, stream)
    if ticket.closing and ticket.closing is not Closing.DELIVERED:
        return Do.COMMIT, Do.DISMISS  # the request that this invites may reach another process
    end_at = _end_at(call, ticket, stream) if http.started or redirects else inf
    close_at = _close_at(ticket, stream, end_at, redirects, now)
    if closed := _closing(call, ticket, stream, is_due=now >= close_at, now=now):
        return closed, Do.COMMIT, Do.DISMISS
    if now >= end_at or (redirects and stream.answer_bytes):
        hold = () if call.held else (Do.HOLD,)  # after a stall, even a quick call's stream may end before its answer
        return *hold, Do.COMMIT, Do.REDIRECT if redirects else Do.ROTATE
    keepalive_at = http.written_at + stream.deadlines.keepalive if http.started else inf
    if now >= keepalive_at:
        return Do.KEEP_ALIVE, Do.SHOW_PROGRESS
    return (Wait(min(ready_at, begin_at, end_at, close_at, keepalive_at)),)


def is_resumable(ticket: Ticket, stream: Stream) -> bool:
    return stream.http.streaming and _resumes(ticket)


def can_carry(call: Call, ticket: Ticket, stream: Stream, size: int, now: float) -> bool:
    """Whether an answer of this size should go on this response."""
    http = stream.http
    if http.streaming or not http.accepts.json:
        return size <= (ticket.client.largest_event or inf)
    late_in_hop = size > limits.MIB and now > http.began_at + stream.deadlines.stream_life / 2
    return not (late_in_hop and _redirects(call, ticket, stream))


# Beginning


def _begin_at(call: Call, ticket: Ticket, stream: Stream) -> float:
    """When to stop hoping for a plain answer."""
    if stream.resumed or not stream.http.accepts.json:
        return 0
    if (call.task_id or call.questions) and not (call.outcome or ticket.closing):
        return 0
    # Only a held call can be joined, so the grace must be over by the time that one may be.
    joinable_after = max(stream.policy.rejoin_after_seconds, _SHORTEST_GRACE_SECONDS)
    return stream.http.began_at + min(stream.deadlines.grace, joinable_after)


def _begin(call: Call, ticket: Ticket, stream: Stream) -> tuple[Step, ...]:
    begin = Do.BEGIN_EVENTS if _streams(call, ticket, stream) else Do.BEGIN_JSON
    if call.outcome:
        return (begin,)
    if stream.has_notifications and not call.task_id:  # they would pile up behind the store
        return Do.HOLD, begin
    return Do.HOLD, Do.COMMIT, begin  # an event id must lead to the call, whatever happens next


def _streams(call: Call, ticket: Ticket, stream: Stream) -> bool:
    accepts = stream.http.accepts
    if stream.resumed or not accepts.json:
        return True
    if call.outcome and ticket.client.largest_event and not stream.has_notifications:
        return False
    return accepts.events and (stream.policy.hold != "json" or _must_push_question(call, ticket))


def _shows_notifications(call: Call, ticket: Ticket, stream: Stream) -> bool:
    return stream.http.accepts.events and stream.policy.hold != "json" and not _redirects(call, ticket, stream)


def _resumes(ticket: Ticket) -> bool:
    return ticket.client.can_resume(REVISIONS[ticket.revision])


def _surely_resumes(ticket: Ticket) -> bool:
    """A modern client need not, although most do."""
    return bool(ticket.client.resumes) if REVISIONS[ticket.revision].modern else _resumes(ticket)


def _continues(call: Call, ticket: Ticket, stream: Stream) -> bool:
    rounds_left = REVISIONS[ticket.revision].modern and ticket.round < ticket.client.rounds
    return rounds_left and call.method in _METHODS_WITH_ROUNDS and not stream.deadlines.draining


def _redirects(call: Call, ticket: Ticket, stream: Stream) -> bool:
    """Whether this response waits in silence, to end in a 307."""
    return (
        stream.policy.hold == "redirect"
        and call.method == TOOL_CALL
        and stream.http.takes_status
        and stream.http.accepts.json
        and stream.number <= ticket.client.redirects
        and not (stream.resumed or stream.deadlines.draining or _surely_resumes(ticket))
        and not (_continues(call, ticket, stream) or _must_push_question(call, ticket))
    )


# Carrying


def _catch_up(call: Call, ticket: Ticket, stream: Stream) -> tuple[Step, ...]:
    """One thing that the client has not seen."""
    if ticket.stream > stream.number:  # the client has moved to a newer stream
        return (Do.QUIT,)
    if stream.has_notifications:
        return (Do.NOTIFY,)
    if ticket.closing or call.outcome:
        return ()
    if call.task_id and stream.shown != (call.status, call.message):
        return (Do.SHOW_PROGRESS,)
    if _must_push_question(call, ticket) and not _why_not_ask(call, ticket, stream):
        unseen = [each for each in call.open_questions if each.number > stream.asked]
        if unseen:
            return Do.COMMIT, min(unseen, key=lambda each: each.number)  # the answer may land on another replica
    return ()


def _is_to_ask(call: Call, ticket: Ticket) -> bool:
    return bool(call.questions and call.open_questions) and call.newest.id == ticket.id and not call.cancelled_at


def _must_push_question(call: Call, ticket: Ticket) -> bool:
    return _is_to_ask(call, ticket) and not REVISIONS[ticket.revision].modern


def _why_not_ask(call: Call, ticket: Ticket, stream: Stream) -> str:
    if call.rounds > limits.INPUT_ROUNDS:
        return f"it asked more than the limit of {limits.INPUT_ROUNDS} times"
    for question in call.open_questions:
        if not question.pushed and (needed := questions.ability_needed(question.request)) not in ticket.abilities:
            return f"this client does not support {needed}"
        if stream.http.streaming and len(question.request) > (ticket.client.largest_event or inf):
            return TOO_LARGE
    if not (REVISIONS[ticket.revision].modern or stream.http.streaming):
        return 'a JSON response cannot carry a question; the client must accept SSE, with hold = "sse"'
    return ""


# Ending


def _deadline(ticket: Ticket, stream: Stream) -> float | None:
    return ticket.client.deadline or stream.deadlines.client_deadline


def _ready_at(call: Call, ticket: Ticket, stream: Stream, now: float) -> float:
    """When the outcome may be sent."""
    if not (call.outcome or call.gives_handle) or stream.answer_bytes:
        return inf
    if ticket.closing:
        return stream.retry_at if ticket.closing is Closing.DELIVERED else inf
    age, deadline = now - ticket.asked_at, _deadline(ticket, stream)
    if deadline and age >= deadline:
        return inf
    may_be_retried = not deadline and ticket.tags and ticket.id == call.newest.id and call.awaited
    safe_age = ticket.client.safe_age(age) if may_be_retried else 0
    late = ticket.asked_at + safe_age if safe_age else 0
    return max(late, stream.retry_at, stream.probed_at + PROBE_SECONDS)


def _should_probe(call: Call, ticket: Ticket, stream: Stream, now: float) -> bool:
    """An answer that a gateway swallows is lost. Even a client that resumes may reach its deadline first."""
    http = stream.http
    if not http.started or now < max(http.began_at + _PROBE_FROM_SECONDS, stream.probed_at + 1):
        return False
    end_at = _end_at(call, ticket, stream)
    has_event_id = now >= stream.primed_at + PROBE_SECONDS  # the gateway may have swallowed the first write too
    comes_back = http.streaming and (stream.resumed or (ticket.client.resumes and has_event_id))
    is_safe = comes_back and now < end_at < inf
    return not (is_safe or ticket.closing) and abs(end_at - now) > 2 * PROBE_SECONDS


def _end_at(call: Call, ticket: Ticket, stream: Stream) -> float:
    http, resumable = stream.http, is_resumable(ticket, stream)
    end_at = stream.deadlines.end_of(http.began_at, resumable=resumable, learned=call.stream_limit)
    if resumable and call.phase is Phase.PARKED:  # a resume brings the client's current token
        since = http.began_at if call.poller == stream.replica else max(http.began_at, call.since)
        return min(end_at, since + _PARKED_STREAM_SECONDS)
    return end_at if http.started else min(end_at, http.began_at + _LONGEST_HOP_SECONDS)


def _close_at(ticket: Ticket, stream: Stream, end_at: float, redirects: bool, now: float) -> float:
    """When the ticket must get an answer, outcome or not."""
    due = ticket.asked_at + short_of(_deadline(ticket, stream), by=5)
    can_resume = is_resumable(ticket, stream) and stream.number < limits.RESUMPTIONS
    comes_back = redirects or (can_resume and max(end_at, now) + stream.deadlines.reconnect < due)
    return due if comes_back else min(due, end_at)


def _closing(call: Call, ticket: Ticket, stream: Stream, *, is_due: bool, now: float) -> on.Closed | None:
    """Any answer but the outcome."""
    reason = ""
    too_large = stream.answer_bytes and stream.http.streaming
    if _is_to_ask(call, ticket) and (reason := _why_not_ask(call, ticket, stream)):
        closing = Closing.UNANSWERABLE
    elif _is_to_ask(call, ticket) and REVISIONS[ticket.revision].modern:
        closing = Closing.ASKED
    elif call.phase is Phase.UNREACHABLE and call.poller == stream.replica:
        closing, reason = Closing.OUT_OF_CONTACT, call.detail
    elif call.phase is Phase.PARKED and now >= max(call.refused_at, ticket.asked_at) + _PARKED_WAIT_SECONDS:
        closing, reason = Closing.OUT_OF_CONTACT, "the upstream refuses the client's credentials"
    elif stream.retry_at > now >= max(call.since, stream.http.began_at) + stream.deadlines.outage:
        closing, reason = Closing.OUT_OF_CONTACT, "its result cannot be fetched"
    elif not (is_due or too_large):
        return None
    elif _continues(call, ticket, stream):
        closing = Closing.ROUND
    elif too_large:
        resends = ticket.client.resend_code is not None and stream.may_resend
        closing, reason = Closing.RESEND if resends else Closing.HANDED_OFF, TOO_LARGE
    else:
        closing = Closing.HANDED_OFF
    return on.Closed(ticket.id, closing, reason)
