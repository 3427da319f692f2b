"""What one response to a call does next: when it begins, what it carries, and how it ends.

    WAITING ⇄ FETCHING ──► READY ──► WRITTEN
                             └─────► HELD_BACK

In any of those states the response may have sent nothing yet, or have begun as SSE or as JSON padded with white space.
When it must end without the outcome, or cannot carry it, it brings the client back in the first way that the client
supports: a stream to resume, an `input_required` result with no questions, a redirect, an error code on which the
client retries by itself, or the answer "still running, call again".
"""

from enum import Enum, auto
from math import inf
from typing import TypeAlias

from msgspec import Struct

from mcp_task_proxy import limits
from mcp_task_proxy.core import answers, delivery
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import short_of
from mcp_task_proxy.core.record import TOOL_CALL, Call, Closing, Phase, Question, Ticket
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate import questions

TOO_LARGE = "it is too large for this client to take on a stream"

PROBE_SECONDS = 0.1
"""How long to wait after a test write (a probe), to see whether the gateway hangs up.

A gateway built on Go's HTTP server discards the first write after its timeout, and hangs up within milliseconds.
"""
_PROBE_FROM_SECONDS = 1
_REFETCH_SECONDS = 1
_PARKED_WAIT_SECONDS = 30
_PARKED_STREAM_SECONDS = 1
_SHORTEST_GRACE_SECONDS = 0.1
_LONGEST_HOP_SECONDS = 285  # Node and httpx-based clients give up on a silent response at 300 s.
_METHODS_WITH_ROUNDS = (TOOL_CALL, "prompts/get", "resources/read")


class State(Enum):
    """How far a response has come with its answer."""

    WAITING = auto()
    """The call has no outcome yet, or the outcome is being delayed because it might not reach the client just now."""
    FETCHING = auto()
    """The result is being read back from the store or the upstream, and put into this client's form."""
    READY = auto()
    """The answer is in memory, and its size is known."""
    HELD_BACK = auto()
    """The answer is too large for this response. The response ends without it, and makes the client ask again."""
    WRITTEN = auto()
    """The answer has gone to the socket, which does not show that it has arrived."""


_NEXT_STATES = {
    State.WAITING: (State.FETCHING,),
    State.FETCHING: (State.WAITING, State.READY),
    State.READY: (State.HELD_BACK, State.WRITTEN),
    State.HELD_BACK: (),
    State.WRITTEN: (),
}


class Response(Stream):
    """The state of one HTTP response to a call's client.

    The function `next_steps` says what to do next. The code that does it reports back through these methods.
    """

    policy: Policy
    replica: str
    number: int = 1
    """Which of the responses to one client request this is, counting from 1. Each resume or redirect adds one."""
    resumed: bool = False
    state: State = State.WAITING
    asked: int = 0
    """The number of the last question that the client has been sent."""
    shown: tuple[str, str] | None = None
    """The task's status and message, as the client was last shown them."""
    place: int = 0
    """The call's place in the queue for its lock, counting from 1, or 0 if it is not queued."""
    shown_place: int = 0
    has_notifications: bool = False
    primed_at: float = -inf
    """When the response's first bytes were written."""
    probed_at: float = -inf
    findable: bool = False
    """Whether a client's retry is sure to find the call, whichever replica the retry reaches. `committed` sets it."""
    cannot_move: bool = False
    """This retry could not be attached to the earlier call, so its client is told that nothing started."""
    fetch_began_at: float = 0
    refetch_at: float = 0
    """After a failure to read the result back from the store or the upstream: the earliest time to try again."""
    answer_bytes: int = 0
    has_other_requests: bool = False
    """Whether the client was also waiting for other calls when the proxy held this answer back because of its size.

    Some clients can be made to retry and so fetch a large answer, but they drop their session to do so. That would
    break off their other calls, so the proxy does not ask for such a retry if this is true.
    """

    def committed(self, *, stored: bool, has_peers: bool) -> None:
        """Set `findable` from whether the call was stored.

        A client's retry can find an unstored call only if it is sure to reach this process: one that is the only
        replica and is not shutting down.
        """
        self.findable = stored or not (has_peers or self.deadlines.draining)

    def fetching(self, now: float) -> None:
        self._enter(State.FETCHING)
        self.fetch_began_at = now

    def fetch_failed(self, now: float) -> None:
        self._enter(State.WAITING)
        self.refetch_at = now + _REFETCH_SECONDS

    def fetched(self, size: int) -> None:
        self._enter(State.READY)
        self.answer_bytes = size

    def held_back(self, *, has_other_requests: bool) -> None:
        self._enter(State.HELD_BACK)
        self.has_other_requests = has_other_requests

    def written(self) -> None:
        self._enter(State.WRITTEN)

    def _enter(self, state: State) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise RuntimeError(f"a response cannot go from {self.state.name} to {state.name}")
        self.state = state


class Do(Enum):
    HOLD = auto()
    """Mark the call as one that is stored, and outlives this response."""
    COMMIT = auto()
    """Wait for the call's record to be stored, and tell `Response.committed` whether that succeeded."""
    MOVE = auto()
    """The call has turned out to be a retry of an earlier one, so make this response wait on the earlier call."""
    BEGIN_EVENTS = auto()
    BEGIN_JSON = auto()
    PROBE = auto()
    """Write a keepalive as a test: a gateway whose timeout has passed hangs up on it, and no answer is lost."""
    NOTIFY = auto()
    SHOW_PROGRESS = auto()
    ROTATE = auto()
    """End the stream without an answer, so that the client resumes it with a new request."""
    REDIRECT = auto()
    FETCH = auto()
    HOLD_BACK = auto()
    DELIVER = auto()
    DISMISS = auto()
    """Answer without the outcome, in the way that `Ticket.closing` names, such as "still running, call again"."""
    QUIT = auto()


class Sleep(Struct, frozen=True):
    """The response has nothing to send but keepalives before the time `until`, unless the call changes."""

    until: float


Step: TypeAlias = Do | Question | on.Closed


def next_steps(call: Call, ticket: Ticket, response: Response, now: float) -> tuple[Step, ...] | Sleep:
    """Return the response's next steps, in order, or how long to sleep. The caller does that, and then asks again."""
    http = response.http
    if response.state is State.FETCHING:
        return Sleep(inf)
    if call.repeat_of and not (ticket.closing or response.cannot_move):
        return (Do.MOVE,)
    # An answer that was loaded quickly is sent at once. During a slow load the gateway's or the client's timeout may
    # have passed, so the checks below are made again. A resumed stream skips them: its client can resume once more, and
    # if the load took longer than any stream may last, the checks would never let the answer out.
    if response.state is State.READY and (response.resumed or now <= response.fetch_began_at + PROBE_SECONDS):
        return (_answer_step(call, ticket, response, now),)
    if http.streaming and (steps := _catch_up(call, ticket, response)):
        return steps
    if response.has_notifications and not http.started and _shows_notifications(call, ticket, response):
        return _begin(call, ticket, response)
    ready_at = _ready_at(call, ticket, response, now)
    redirects = _redirects(call, ticket, response)
    if now >= ready_at and (http.started or _may_answer_plainly(call, response, now, redirects=redirects)):
        return (Do.PROBE if _should_probe(call, ticket, response, now) else _answer_step(call, ticket, response, now),)
    begin_at = inf if http.started or (redirects and call.held) else _begin_at(call, ticket, response)
    if now >= begin_at:
        return (Do.HOLD,) if redirects else _begin(call, ticket, response)
    if ticket.closing and ticket.closing is not Closing.DELIVERED:
        # An answer without the outcome, such as "call again", leads the client to send another request, which may reach
        # another replica. So the call is stored first.
        return Do.COMMIT, Do.DISMISS
    end_at = _end_at(call, response) if http.started or redirects else inf
    close_at = _close_at(ticket, response, end_at, redirects, now)
    if closed := _closing(call, ticket, response, is_due=now >= close_at, now=now):
        return closed, Do.COMMIT, Do.DISMISS
    if now >= end_at or (response.state is State.HELD_BACK and (redirects or is_resumable(response))):
        # The client will come back for the call, so the call must be stored. It has normally been marked for that
        # (`held`) long before, but not if this process has stalled.
        hold = () if call.held else (Do.HOLD,)
        return *hold, Do.COMMIT, Do.REDIRECT if redirects else Do.ROTATE
    return Sleep(min(ready_at, begin_at, end_at, close_at))


def is_resumable(response: Response) -> bool:
    return response.http.streaming and response.client_resumes


# These functions decide when a response begins, and in what form.


def _begin_at(call: Call, ticket: Ticket, response: Response) -> float:
    """When to send the response's headers. Until then the proxy stays silent, so a quick answer can be plain JSON."""
    if response.resumed or not response.http.accepts.json:
        return 0
    if (call.task_id or call.questions or response.place) and not (call.outcome or ticket.closing):
        return 0
    # A retry can find only a stored call, and a call is stored when its response begins. So the response begins no
    # later than `rejoin_after_seconds`, the age from which an identical request counts as a retry.
    joinable_after = max(response.policy.rejoin_after_seconds, _SHORTEST_GRACE_SECONDS)
    return response.http.began_at + min(response.deadlines.grace, joinable_after)


def _begin(call: Call, ticket: Ticket, response: Response) -> tuple[Step, ...]:
    begin = Do.BEGIN_EVENTS if _begins_as_events(call, ticket, response) else Do.BEGIN_JSON
    if call.outcome:
        return (begin,)
    # The upstream's notifications are waiting to be passed on, and more would pile up during a write to the store. So
    # the response begins without waiting until the call is stored (`COMMIT`).
    if response.has_notifications and not call.task_id:
        return Do.HOLD, begin
    # Once the client has the first event's id, it may resume with it, even after this process has crashed. So the call
    # is stored before the first byte is sent.
    return Do.HOLD, Do.COMMIT, begin


def _begins_as_events(call: Call, ticket: Ticket, response: Response) -> bool:
    accepts = response.http.accepts
    if response.resumed or not accepts.json:
        return True
    needs_no_events = call.outcome or _is_plain_read(call, ticket, response)
    if needs_no_events and ticket.client.largest_event and not response.has_notifications:
        return False
    return accepts.events and (response.policy.hold != "json" or _must_push_question(call, ticket, response))


def _is_plain_read(call: Call, ticket: Ticket, response: Response) -> bool:
    """Whether the call reads a resource, and needs no SSE: it has no progress, no questions and no gateway timeout."""
    has_use_for_events = ticket.progress_token or ticket.abilities or response.deadlines.stream_life < inf
    return call.method == "resources/read" and not has_use_for_events


def _shows_notifications(call: Call, ticket: Ticket, response: Response) -> bool:
    return response.http.accepts.events and response.policy.hold != "json" and not _redirects(call, ticket, response)


def _continues(call: Call, ticket: Ticket, response: Response) -> bool:
    """Whether an `input_required` result with no questions would make the client send its request again."""
    rounds_left = response.revision.modern and ticket.round < ticket.client.rounds
    return rounds_left and call.method in _METHODS_WITH_ROUNDS and not response.deadlines.draining


def _redirects(call: Call, ticket: Ticket, response: Response) -> bool:
    """Whether this response waits in silence and, if no answer comes, ends in a 307 back to the proxy.

    The client follows the redirect with a new request, which restarts the gateway's timeout.
    """
    return (
        response.policy.hold == "redirect"
        and call.method == TOOL_CALL
        and response.http.takes_status
        and response.http.accepts.json
        and response.number <= ticket.client.redirects
        and not (response.resumed or response.deadlines.draining or response.client.surely_resumes(response.revision))
        and not (_continues(call, ticket, response) or _must_push_question(call, ticket, response))
    )


# These functions decide what a stream carries before its answer: notifications, progress and questions.


def _catch_up(call: Call, ticket: Ticket, response: Response) -> tuple[Step, ...]:
    """Return the steps that send the client's next unseen notification, progress or question, if there is one.

    If the client has opened a newer stream, the only step is to end this one.
    """
    if ticket.stream > response.number:
        return (Do.QUIT,)
    if response.has_notifications:
        return (Do.NOTIFY,)
    if ticket.closing or call.outcome:
        return ()
    has_moved_up = response.place not in (0, response.shown_place)
    if has_moved_up or (call.task_id and response.shown != (call.status, call.message)):
        return (Do.SHOW_PROGRESS,)
    if _must_push_question(call, ticket, response) and not _why_not_ask(call, ticket, response):
        unseen = [each for each in call.questions_for(ticket) if each.number > response.asked]
        if unseen:
            # The client's reply may land on another replica, so the question is stored before it is sent.
            return Do.COMMIT, min(unseen, key=lambda each: each.number)
    return ()


def _is_to_ask(call: Call, ticket: Ticket) -> bool:
    has_questions = bool(call.questions and call.questions_for(ticket))
    return has_questions and _ticket_to_ask(call).id == ticket.id and not call.cancelled_at


def _ticket_to_ask(call: Call) -> Ticket:
    """Return the ticket (client request) on which the upstream's requests for input are to be sent.

    That is the newest one, unless its connection broke and an older ticket's client is still waiting.
    """
    newest = call.newest
    if newest.replica or newest.sent_away or newest.closing:
        return newest
    return next((each for each in reversed(call.tickets) if each.replica and not each.closing), newest)


def _must_push_question(call: Call, ticket: Ticket, response: Response) -> bool:
    return _is_to_ask(call, ticket) and not response.revision.modern


def _why_not_ask(call: Call, ticket: Ticket, response: Response) -> str:
    """Why the open questions cannot be put to this client, or the empty string if they can."""
    if call.rounds > limits.INPUT_ROUNDS:
        return f"it asked more than the limit of {limits.INPUT_ROUNDS} times"
    for question in call.questions_for(ticket):
        if not question.pushed and (needed := questions.ability_needed(question.request)) not in ticket.abilities:
            return f"this client does not support {needed}"
        if response.http.streaming and not response.takes_event(len(question.request)):
            return TOO_LARGE
    if not (response.revision.modern or response.http.streaming):
        return 'a JSON response cannot carry a question; the client must accept SSE, with hold = "sse"'
    return ""


# These functions decide when and how a response sends the call's outcome.


def _ready_at(call: Call, ticket: Ticket, response: Response, now: float) -> float:
    """The earliest time at which this response may send the call's outcome, or infinity if it cannot for now."""
    if not (call.outcome or call.gives_handle_to(ticket)) or response.state is State.HELD_BACK:
        return inf
    if ticket.closing:
        return response.refetch_at if ticket.closing is Closing.DELIVERED else inf
    age, deadline = now - ticket.asked_at, _deadline(ticket, response)
    if deadline and age >= deadline:
        return inf
    may_be_retried = not deadline and ticket.tags and ticket.id == call.newest.id and call.awaited
    safe_age = ticket.client.safe_age(age) if may_be_retried else 0
    late = ticket.asked_at + safe_age if safe_age else 0
    return max(late, response.refetch_at, response.probed_at + PROBE_SECONDS)


def _may_answer_plainly(call: Call, response: Response, now: float, *, redirects: bool) -> bool:
    """Whether a response that has not started may send the answer at once, as a plain JSON body.

    If it has been silent for longer than planned, a gateway may have timed out and would discard the answer. For a tool
    call the response is then started without the answer, so that a test write can show whether the gateway hangs up.
    """
    planned_silence = response.deadlines.stream_life if redirects else response.deadlines.grace
    is_late = call.method == TOOL_CALL and now > response.http.began_at + planned_silence + PROBE_SECONDS
    return response.http.accepts.json and not (response.resumed or is_late)


def _should_probe(call: Call, ticket: Ticket, response: Response, now: float) -> bool:
    """Whether to write a keepalive and see if the gateway hangs up, before the answer is written.

    A gateway past its timeout discards a write, which would lose the answer. The check is skipped if the client would
    surely resume the stream and get the answer then.
    """
    http = response.http
    if not http.started or now < max(http.began_at + _PROBE_FROM_SECONDS, response.probed_at + 1):
        return False
    end_at = _end_at(call, response)
    # The client can resume only if it got the first write, which has the event id. A gateway that had discarded that
    # write would have hung up within `PROBE_SECONDS`. So once that time has passed, the client has the id.
    has_event_id = now >= response.primed_at + PROBE_SECONDS
    comes_back = http.streaming and (response.resumed or (ticket.client.resumes and has_event_id))
    is_safe = comes_back and now < end_at < inf
    return not (is_safe or ticket.closing) and abs(end_at - now) > 2 * PROBE_SECONDS


def _answer_step(call: Call, ticket: Ticket, response: Response, now: float) -> Do:
    if response.state is State.WAITING:
        return Do.FETCH
    holds_back = _refuses_answer(response) or _waits_for_fresh_response(call, ticket, response, now)
    return Do.HOLD_BACK if holds_back else Do.DELIVER


def _refuses_answer(response: Response) -> bool:
    """Whether the answer would go out as an event that is too large for the client."""
    is_event = response.http.streaming or not response.http.accepts.json
    return is_event and not response.takes_event(response.answer_bytes)


def _waits_for_fresh_response(call: Call, ticket: Ticket, response: Response, now: float) -> bool:
    """Whether to end this response and send a large answer on the client's next one.

    The answer then has the whole of the gateway's time limit to get through, and not just what is left of it.
    """
    if response.answer_bytes <= limits.MIB:
        return False
    if _redirects(call, ticket, response):
        return now > response.http.began_at + response.deadlines.stream_life / 2
    # Python clients stop resuming after two streams in a row have been broken off. A large answer that starts late in a
    # resumed stream is likely to be broken off, which could leave no stream to carry even a shortened result.
    is_limited = response.resumed and now < _end_at(call, response) < inf
    has_time = _resumes_in_time(ticket, response, ends_at=now)
    return is_limited and has_time and not delivery.has_whole_response(call, response)


# These functions decide when and how a response ends without the call's outcome.


def _deadline(ticket: Ticket, response: Response) -> float | None:
    return ticket.client.deadline or response.deadlines.client_deadline


def _due_at(ticket: Ticket, response: Response) -> float:
    """When the request must be answered, to be inside the client's timeout as the operator has configured it."""
    return ticket.asked_at + short_of(_deadline(ticket, response), by=5)


def _end_at(call: Call, response: Response) -> float:
    http, resumable = response.http, is_resumable(response)
    # A resumable stream normally ends as soon as the proxy begins to shut down, so that its client moves to another
    # replica. It stays open if this replica runs the call without a task, since no other could take that call over.
    is_tied_here = call.poller == response.replica and not (call.task_id or call.resume_from)
    end_at = response.end_at(resumable=resumable and not is_tied_here, learned=call.stream_limit)
    # A parked call's task cannot be polled until the client brings a valid token. Every request to resume carries the
    # client's current token, so the stream is ended early to make the client send one.
    if resumable and call.phase is Phase.PARKED:
        since = http.began_at if call.poller == response.replica else max(http.began_at, call.since)
        return min(end_at, since + _PARKED_STREAM_SECONDS)
    return end_at if http.started else min(end_at, http.began_at + _LONGEST_HOP_SECONDS)


def _resumes_in_time(ticket: Ticket, response: Response, ends_at: float) -> bool:
    can_resume = is_resumable(response) and response.number < limits.RESUMPTIONS
    return can_resume and ends_at + response.deadlines.reconnect < _due_at(ticket, response)


def _close_at(ticket: Ticket, response: Response, end_at: float, redirects: bool, now: float) -> float:
    """When the request must get an answer: the outcome, or else one such as "still running, call again"."""
    due = _due_at(ticket, response)
    return due if redirects or _resumes_in_time(ticket, response, max(end_at, now)) else min(due, end_at)


def _closing(call: Call, ticket: Ticket, response: Response, *, is_due: bool, now: float) -> on.Closed | None:
    """The event that ends the client's request without the call's outcome, or None if the request can go on waiting."""
    reason = ""
    too_large = response.state is State.HELD_BACK and _refuses_answer(response)
    is_to_ask = _is_to_ask(call, ticket)
    if is_to_ask and (reason := _why_not_ask(call, ticket, response)):
        closing = Closing.UNANSWERABLE
    elif is_to_ask and response.revision.modern:
        closing = Closing.ASKED
    elif call.phase is Phase.UNREACHABLE and call.poller == response.replica:
        closing, reason = Closing.OUT_OF_CONTACT, call.detail
    elif call.phase is Phase.PARKED and now >= max(call.refused_at, ticket.asked_at) + _PARKED_WAIT_SECONDS:
        closing, reason = Closing.OUT_OF_CONTACT, "the upstream refuses the client's credentials"
    elif response.refetch_at > now >= max(call.since, response.http.began_at) + response.deadlines.outage:
        closing, reason = Closing.OUT_OF_CONTACT, "its result cannot be fetched"
    elif not (is_due or too_large):
        return None
    elif _continues(call, ticket, response):
        closing = Closing.ROUND
    elif too_large:
        closing, reason = Closing.RESEND if _may_resend(call, ticket, response) else Closing.HANDED_OFF, TOO_LARGE
    else:
        closing = Closing.HANDED_OFF
    return on.Closed(ticket.id, closing, reason)


def _may_resend(call: Call, ticket: Ticket, response: Response) -> bool:
    """Whether to answer with the error code that makes this client retry the call by itself.

    The client retries only once, and drops its session to do so. So the retry must be sure to get this call's result
    without a second run, and no other request may be waiting on the old session.
    """
    has_resent = any(each.closing is Closing.RESEND for each in call.tickets)
    is_harmless = answers.will_join(call, ticket) and not response.has_other_requests
    return ticket.client.resend_code is not None and is_harmless and not has_resent
