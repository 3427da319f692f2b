"""What each event does to a call.

    QUEUED ⇄ SENDING ⇄ ASKING          POLLING ⇄ PARKED, UNREACHABLE          any → FINISHED
                └──────────────────────────┘

These rules make sure that a tool runs at most once, and that no result is lost:

- The request goes upstream only in SENDING. It goes again only to answer the upstream's questions (ASKING), or on
  proof that the tool did not run.
- A call that is stored as QUEUED has not been sent. In any later phase, a call whose replica dies before there is a
  task or a stream to resume is finished as "unknown", and is never sent again.
- Only the upstream ends a task. A client leaving, a restart or an outage changes who polls and when.
- A result counts as delivered only when the newest ticket (client request) gets it. An older one may belong to a
  client that timed out without cancelling or hanging up, and is about to call again.
- A client's cancel counts only if nobody else is waiting.
- Events race with each other, so an event is ignored as late if `_TABLE` has no row for it in the call's phase.
  An event with no row for any phase is a bug, and raises.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Raw

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.locks.claims import AWAY_SECONDS
from mcp_task_proxy.core.record import (
    CUTS_BEFORE_SHORTENING,
    DETAILS,
    TOOL_CALL,
    Call,
    Closing,
    Outcome,
    Phase,
    Question,
    Reason,
    Ticket,
    in_order,
)
from mcp_task_proxy.digests import digest
from mcp_task_proxy.wire.values import Object, detached

SHORTEST_STREAM_SECONDS = 1.0
_NO_REQUEST = Raw(b"null")


class Effect(Enum):
    REPORT = auto()
    """Wake the call's responses and its polling loop, and pass the event to the observers (logs, metrics and so on)."""
    OBSERVE = auto()
    """Only pass the event to the observers, since the call has not changed."""
    SAVE = auto()


def apply(call: Call, event: on.Event, now: float) -> tuple[Effect, ...]:
    """Apply the event to the call in place, and return the effects that the runtime must carry out, in order."""
    row = _TABLE[type(event)].get(call.phase)
    change = row.change(call, event, now) if row else False
    if not row or change is False:
        return ()
    if change is None:
        return (Effect.OBSERVE,)
    call.edition += row.upstream_side
    return (Effect.SAVE, Effect.REPORT) if call.held else (Effect.REPORT,)


# These functions apply the events that come from clients and operators.


def _attach(call: Call, event: on.Attached, now: float) -> bool:
    ticket = call.ticket(event.ticket.id)
    if ticket is None:
        ticket = event.ticket
        if call.tickets:
            last = call.tickets[-1]
            may_compare = last.replica == event.replica or last.closing is Closing.DELIVERED
            was_overtaken = may_compare and ticket.asked_at < last.asked_at
            ticket.order = ticket.order or last.order + (not was_overtaken)
            ticket.stale = last.stale if ticket.round else call.superseded and not _was_asked_back(last, now)
            ticket.replayed = any(call.delivered_to(each) or each.replayed for each in call.tickets)
            call.tickets = in_order([*call.tickets, ticket])
        else:
            call.tickets = [ticket]
    elif event.stream <= ticket.stream:
        return False
    elif event.after_cut and call.phase is not Phase.FINISHED:
        _learn_limit(call, ticket, now)
    # A client that resumes cannot have received the result, so its request no longer counts as delivered.
    if ticket.closing is Closing.DELIVERED:
        ticket.closing, ticket.told_interrupted = None, False
    ticket.identity, ticket.subject, ticket.tags = event.ticket.identity, event.ticket.subject, event.ticket.tags
    ticket.stream, ticket.replica, ticket.opened_at, ticket.challenged = event.stream, event.replica, now, False
    ticket.answer_cut = False
    return True


def _was_asked_back(ticket: Ticket, now: float) -> bool:
    """Whether the proxy recently answered this ticket (client request) by telling its client to call again.

    The client's next request then only continues its wait. So its result gets no warning that it is out of date, even
    if another call has used the board meanwhile.
    """
    return (
        ticket.closing in (Closing.HANDED_OFF, Closing.RESEND)
        and not ticket.stale
        and now < ticket.left_at + AWAY_SECONDS
    )


def _learn_limit(call: Call, ticket: Ticket, now: float) -> None:
    """Lower the call's `stream_limit` after a gateway broke off a stream, so that the proxy ends later ones in time.

    The stream's age when it broke may be more than the gateway's timeout, because some gateways (those built on Go's
    HTTP server) hang up only at the next write. So the limit is 90% of the stream's age at the last write that got
    through or, if that is unknown, half of the time since the stream opened.
    """
    limit = (now - ticket.opened_at) / 2 if ticket.replica or ticket.survived is None else 0.9 * ticket.survived
    call.stream_limit = max(min(limit, call.stream_limit or limit), SHORTEST_STREAM_SECONDS)


def _detach(call: Call, event: on.Detached, now: float) -> bool:
    ticket = call.ticket(event.ticket)
    if not ticket or not ticket.replica or ticket.stream != event.stream:
        return False
    ticket.replica, ticket.left_at, ticket.sent_away = "", now, not event.cut
    ticket.progress, ticket.survived, ticket.retry_seconds = event.progress, event.survived, event.retry_seconds
    call.held |= event.cut and not ticket.closing and call.method == TOOL_CALL
    return True


def _cut_answer(call: Call, event: on.AnswerCut, _: float) -> bool:
    """Record that a large answer was broken off on its way to the client.

    The ticket (client request) then no longer counts as delivered, unless its client has opened a later stream since.
    """
    ticket = call.ticket(event.ticket)
    if not ticket:
        return False
    call.held = True
    call.cut_answers += CUTS_BEFORE_SHORTENING if event.cannot_fit else 1
    if ticket.stream == event.stream:
        ticket.answer_cut, ticket.sent_away = True, False
        if ticket.closing is Closing.DELIVERED:
            ticket.closing, ticket.told_interrupted = None, False
    return True


def _challenge(call: Call, event: on.ResumeUnauthorized, _: float) -> bool:
    ticket = call.ticket(event.ticket)
    if not ticket or ticket.challenged or ticket.closing:
        return False
    ticket.challenged = True
    return True


def _close(call: Call, event: on.Closed, now: float) -> bool:
    ticket = call.ticket(event.ticket)
    if not ticket or (ticket.closing and not _overrules(event, ticket)):
        return False
    ticket.closing, ticket.reason, ticket.told_interrupted = event.closing, event.reason, event.interrupted
    call.held |= event.closing is Closing.ROUND or (event.closing is not Closing.DELIVERED and call.method == TOOL_CALL)
    if event.closing is Closing.DELIVERED and not ticket.replayed:
        call.delivered_at = now
    gives_up = event.closing in (Closing.WITHDRAWN, Closing.UNANSWERABLE) and ticket is call.newest
    if event.closing is Closing.WITHDRAWN and _another_waits(call, ticket, event.alive, now):
        ticket.closing = Closing.LEFT
    elif gives_up and (call.phase in (Phase.QUEUED, Phase.ASKING) or not call.keep_on_cancel):
        call.cancelled_at = call.cancelled_at or now
    return True


def _overrules(event: on.Closed, ticket: Ticket) -> bool:
    """Whether this event may change the record of how a ticket (client request) ended.

    Only the ending DELIVERED may be changed, and not by a cancel. It is changed if the event shows that the client
    missed the answer, as its timeout does. It is also changed if the client was first told "unknown"
    (`told_interrupted`), and has now been given the real outcome.
    """
    if ticket.closing is not Closing.DELIVERED or event.closing in (Closing.WITHDRAWN, Closing.UNANSWERABLE):
        return False
    return (event.closing, event.interrupted) != (ticket.closing, ticket.told_interrupted)


def _another_waits(call: Call, leaving: Ticket, alive: frozenset[str], now: float) -> bool:
    """Whether `leaving` is the call's newest ticket (client request), and another client still waits for the call.

    Older tickets of the same session do not count, since they are requests that the same client gave up.
    """
    others = (each for each in call.tickets if not (leaving.session and each.session == leaving.session))
    return leaving is call.newest and any(each.is_waiting(alive, now) for each in others)


def _answer(call: Call, event: on.Answered, _: float) -> bool:
    question = next((each for each in call.questions if each.ref == event.ref), None)
    if not question or question.settled or question.pushed or question.ref in call.answers:
        return False
    question.answered, call.answers[question.ref] = True, event.answer
    return True


def _order_cancel(call: Call, event: on.CancelOrdered, now: float) -> bool:
    if call.cancelled_at and not call.cancel_given_up:
        return False
    # If the call was cancelled before, this cancel only makes the proxy try to reach the upstream again. The record
    # keeps the name of whoever cancelled first.
    if not call.cancelled_at:
        call.cancelled_by_operator, call.cancelling_operator = True, event.operator
    call.cancelled_at = now
    return True


def _restart_retention(call: Call, _: on.ClockJumped, now: float) -> bool:
    if not call.settled:
        call.clock_jumped_at = now
    return not call.settled


def _release(call: Call, event: on.Released, now: float) -> bool:
    takes_up_quota = call.is_stalled and call.counts_for_quota
    if not (call.holds_lock or now < call.reserved_until or takes_up_quota) or event.board in call.freed:
        return False
    if event.board and {board.key for board in call.locking.boards} - {event.board, *call.freed}:
        call.freed = tuple(sorted((*call.freed, event.board)))
    else:
        call.released, call.released_at = True, now
    return True


def _lock(call: Call, event: on.Locked, _: float) -> bool:
    call.lock, call.locking, call.held = call.lock or call.id, event.locking, True
    return True


def _supersede(call: Call, _: on.Superseded, __: float) -> bool:
    was_superseded, call.superseded = call.superseded, True
    return not was_superseded


def _lose_sender(call: Call, _: on.Adopted, __: float) -> bool:
    """Set `sender_lost` on a queued call whose replica seems dead, without ending the call yet.

    That replica may only have paused. Once the flag is in the store, the replica will see it and not send the call, so
    the call can then safely be ended.
    """
    was_lost, call.sender_lost = call.sender_lost, True
    return not was_lost


def _note_cancel(call: Call, _: on.CancelSent, __: float) -> bool:
    call.cancel_sent = True
    return True


def _hold(call: Call, _: on.Held | on.Queued, __: float) -> bool:
    was_held, call.held = call.held, True
    return not was_held


# These functions apply the events that follow the upstream request and its task.


def _take_turn(call: Call, event: on.TurnTaken, now: float) -> bool:
    call.held, call.turn_at, call.streak = True, now, event.streak
    return _enter(call, Phase.SENDING, now)


def _step_back(call: Call, _: on.Queued, now: float) -> bool:
    return _enter(call, Phase.QUEUED, now)


def _send(call: Call, event: on.Sent, now: float) -> bool | None:
    form = (event.wraps_output, event.taskless, event.request_number)
    if call.phase is Phase.SENDING and (call.wraps_output, call.taskless, call.request_number) == form:
        return None
    call.wraps_output, call.taskless, call.request_number = form
    call.questions, call.answers, call.resume_from = [], {}, ""
    return _enter(call, Phase.SENDING, now)


def _ask_first(call: Call, event: on.InputRequired, now: float) -> bool:
    _add_questions(call, event.requests)
    return _enter(call, Phase.ASKING, now)


def _push(call: Call, event: on.Pushed, _: float) -> bool:
    if any(each.key == event.key for each in call.questions):
        return False
    call.asked += 1
    call.questions.append(Question(call.asked, event.key, event.request, pushed=True, relayed=event.relayed))
    return True


def _note_event_id(call: Call, event: on.Resumable, _: float) -> bool:
    call.resume_from = event.event_id
    return True


def _add_questions(call: Call, requests: Object) -> bool:
    known = {question.key for question in call.questions}
    new = [key for key in requests if key not in known]
    for key in new:
        call.asked += 1
        # A client's answer names its question by `ref`, so all replicas must give a question the same one. A task never
        # reuses a question's key, so a digest of the key will do. Before there is a task, keys may be reused, but only
        # one replica sees the questions. `ref` is then left empty, and defaults to the question's number.
        ref = "k" + digest(b"question", key)[:12] if call.task_id else ""
        call.questions.append(Question(call.asked, key, detached(requests[key]), ref))
    call.rounds += bool(new)
    return bool(new)


def _settle(call: Call, question: Question) -> None:
    question.answered, question.settled, question.request = True, True, _NO_REQUEST
    call.answers.pop(question.ref, None)


def _note_answers(call: Call, event: on.AnswersSent, _: float) -> bool:
    sent = [each for each in call.questions if each.key in event.keys]
    for question in sent:
        _settle(call, question)
        # A question whose answer was refused is forgotten, so that it is asked again if the task still wants it.
        if not event.accepted:
            call.questions.remove(question)
    return bool(sent)


def _ask_anew(call: Call, _: on.AnswersLost, __: float) -> bool:
    lost = call.lost_answers
    for question in lost:
        call.asked += 1
        question.number, question.answered = call.asked, False
    return bool(lost)


def _create_task(call: Call, event: on.TaskCreated, now: float) -> bool:
    call.task_id, call.sticky = event.task.id, event.sticky
    call.handle, call.gives_handle = event.handle, bool(event.handle)
    call.ttl_seconds = event.task.ttl_seconds
    _report(call, on.Reported(event.task), now)
    return _enter(call, Phase.POLLING, now)


def _report(call: Call, event: on.Reported, now: float) -> bool:
    task = event.task
    before = (call.phase, call.status, call.message, call.poll_seconds, call.refused_at, call.missing_since)
    call.status, call.refused_at, call.missing_since = task.status, 0, 0
    call.message = call.message if task.message is None else task.message
    call.poll_seconds = call.poll_seconds if task.poll_seconds is None else task.poll_seconds
    wanted = {} if call.gives_handle else task.input_requests
    # The task no longer wants the input that its status does not list, so those questions are dropped. Answered ones
    # are kept, because the status may come from a slow poll and be older than the question. `pushed` ones are kept too:
    # a legacy upstream sent them as requests of its own, so no status lists them.
    withdrawn = [each for each in call.questions if not (each.answered or each.pushed or each.key in wanted)]
    for question in withdrawn:
        call.questions.remove(question)
    changed = before != (call.phase, call.status, call.message, call.poll_seconds, call.refused_at, call.missing_since)
    return _add_questions(call, wanted) or changed or bool(withdrawn)


def _miss(call: Call, _: on.Missed, now: float) -> bool:
    if call.missing_since:
        return False
    call.missing_since = now
    return True


def _note_failure(call: Call, event: on.PollFailed, now: float) -> bool:
    is_news = call.failure != event.reason
    call.failing_since, call.failure = call.failing_since or now, event.reason
    call.unread_answer = event.unread_answer or call.unread_answer
    return is_news


def _clear_failure(call: Call, _: on.Event, __: float) -> bool:
    call.failing_since, call.failure, call.unread_answer = 0, "", ""
    return True


def _park(call: Call, event: on.CredentialsRefused, now: float) -> bool:
    _clear_failure(call, event, now)
    call.refused_at, call.missing_since = call.refused_at or now, 0
    return _enter(call, Phase.PARKED, now)


def _lose_contact(call: Call, event: on.ContactLost, now: float) -> bool:
    call.detail = event.reason
    return _enter(call, Phase.UNREACHABLE, now)


def _end(call: Call, event: on.Ended, now: float) -> bool:
    _clear_failure(call, event, now)
    # A queued call has not been sent, so its outcome is NOT_STARTED whatever the event says.
    call.outcome, call.reason = Outcome.NOT_STARTED if call.phase is Phase.QUEUED else event.outcome, event.reason
    call.detail = DETAILS.get(event.reason, "") if event.reason and not event.detail else event.detail
    call.is_error, call.result_bytes, call.unread_answer = event.is_error, event.result_bytes, event.unread_answer
    # A call whose answer could not be read is always stored, so that the operator can look at that answer.
    call.held |= bool(call.unread_answer)
    call.repeat_of, call.questions, call.answers = event.repeat_of, [], {}
    return _enter(call, Phase.FINISHED, now)


def _enter(call: Call, phase: Phase, now: float) -> bool:
    call.phase, call.since = phase, now
    return True


# These functions apply the events that decide which replica polls the task.


def _claim(call: Call, event: on.Claimed | on.Adopted, _: float) -> bool:
    if call.poller == event.replica:
        return False
    call.poller, call.term = event.replica, call.term + 1
    return True


def _poll_again(call: Call, event: on.Claimed, now: float) -> bool:
    _claim(call, event, now)
    return _enter(call, Phase.POLLING, now)


def _adopt(call: Call, event: on.Adopted, now: float) -> bool:
    call.sticky = False
    return _claim(call, event, now)


def _interrupt(call: Call, event: on.Adopted, now: float) -> bool:
    """Handle a call that has no task, and whose sending replica seems to have died.

    If the upstream's stream can be resumed, the event's replica takes the call over, and uses the stream's last event
    id in place of a task id. Otherwise the call ends as `unknown`. `call.poller` then still names the old replica, so
    that if it had only paused it can replace `unknown` with the real outcome.
    """
    if call.resume_from:
        call.task_id, call.status = call.resume_from, "working"
        _adopt(call, event, now)
        return _enter(call, Phase.POLLING, now)
    return _end(call, on.Ended(Outcome.UNKNOWN, reason=Reason.INTERRUPTED), now)


def _only_observe(_: Call, __: on.Event, ___: float) -> None:
    return None


class _Row(NamedTuple):
    event: type[on.Event]
    phases: tuple[Phase, ...]
    change: Callable[[Call, Any, float], bool | None]
    """Applies the event.

    Returns True if the call changed, False if the event was ignored, and None if the call is unchanged but the
    observers should still be given the event.
    """
    upstream_side: bool = False


_BEFORE_TASK = (Phase.SENDING, Phase.ASKING)
_STALLED = (Phase.PARKED, Phase.UNREACHABLE)
_WITH_TASK = (Phase.POLLING, *_STALLED)
_UNFINISHED = (Phase.QUEUED, *_BEFORE_TASK, *_WITH_TASK)
_ANY = tuple(Phase)

# fmt: off
_ROWS = (
    _Row(on.Attached,           _ANY,               _attach),
    _Row(on.Detached,           _ANY,               _detach),
    _Row(on.AnswerCut,          _ANY,               _cut_answer),
    _Row(on.ResumeUnauthorized, _ANY,               _challenge),
    _Row(on.Closed,             _ANY,               _close),
    _Row(on.Answered,           _UNFINISHED,        _answer),
    _Row(on.CancelOrdered,      _UNFINISHED,        _order_cancel),
    _Row(on.ClockJumped,        _ANY,               _restart_retention),
    _Row(on.Released,           _ANY,               _release),
    _Row(on.CancelSent,         _WITH_TASK,         _note_cancel),
    _Row(on.Held,               _ANY,               _hold),
    _Row(on.Queued,             (Phase.QUEUED,),    _hold),
    _Row(on.Adopted,            (Phase.QUEUED,),    _lose_sender),
    _Row(on.Locked,             _UNFINISHED,        _lock),
    _Row(on.Superseded,         _ANY,               _supersede),
    _Row(on.Claimed,            (Phase.POLLING,),   _claim),

    _Row(on.TurnTaken,          (Phase.QUEUED,),    _take_turn,     upstream_side=True),
    _Row(on.Queued,             (Phase.SENDING,),   _step_back,     upstream_side=True),
    _Row(on.Sent,               _BEFORE_TASK,       _send,          upstream_side=True),
    _Row(on.InputRequired,      (Phase.SENDING,),   _ask_first,     upstream_side=True),
    _Row(on.Pushed,             _UNFINISHED,        _push,          upstream_side=True),
    _Row(on.Resumable,          (Phase.SENDING,),   _note_event_id, upstream_side=True),
    _Row(on.TaskCreated,        (Phase.SENDING,),   _create_task,   upstream_side=True),
    _Row(on.Reported,           (Phase.POLLING,),   _report,        upstream_side=True),
    _Row(on.Missed,             (Phase.POLLING,),   _miss,          upstream_side=True),
    _Row(on.AnswersSent,        _UNFINISHED,        _note_answers,  upstream_side=True),
    _Row(on.AnswersLost,        _WITH_TASK,         _ask_anew,      upstream_side=True),
    _Row(on.CredentialsRefused, (Phase.POLLING,),   _park,          upstream_side=True),
    _Row(on.PollFailed,         (Phase.POLLING,),   _note_failure,  upstream_side=True),
    _Row(on.PollsRecovered,     (Phase.POLLING,),   _clear_failure, upstream_side=True),
    _Row(on.ContactLost,        (Phase.POLLING,),   _lose_contact,  upstream_side=True),
    _Row(on.Ended,              _UNFINISHED,        _end,           upstream_side=True),
    _Row(on.Claimed,            _STALLED,           _poll_again,    upstream_side=True),
    _Row(on.Adopted,            _WITH_TASK,         _adopt,         upstream_side=True),
    _Row(on.Adopted,            _BEFORE_TASK,       _interrupt,     upstream_side=True),

    _Row(on.Refused,            _ANY,               _only_observe),
    _Row(on.AccessDenied,       _ANY,               _only_observe),
    _Row(on.LargeEventSent,     _ANY,               _only_observe),
    _Row(on.Expired,            _ANY,               _only_observe),
    _Row(on.InternalError,      _ANY,               _only_observe),
)
# fmt: on
_TABLE = {
    event: {phase: row for row in _ROWS if row.event is event for phase in row.phases}
    for event in {row.event for row in _ROWS}
}
