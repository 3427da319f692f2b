"""Merges two replicas' copies of a call's record into one.

Each replica changes its own copy, and merges the stored copy into it when they differ. A merge loses nothing that
either copy knew, and merging again changes nothing. So it is always safe to merge and write again: after a write was
refused, after one that may not have been committed, and after the store was emptied.
"""

from msgspec.structs import replace

from mcp_task_proxy.core.record import WITH_PAYLOAD, Call, Closing, Question, Ticket, in_order


def merge(ours: Call, stored: Call, replica: str) -> Call:
    """Combine `ours`, this `replica`'s copy of a call, with the stored copy.

    Where neither is further along, the stored copy wins, so that all replicas reach the same result.
    """
    if stored.interrupted and ours.poller == replica and not ours.outcome and not ours.task_id:
        ours = _revived(ours, stored)
    ahead, behind = (ours, stored) if _progress(ours) > _progress(stored) else (stored, ours)
    polling = ours if ours.term > stored.term else stored
    merged = replace(
        ahead,
        poller=polling.poller,
        term=polling.term,
        held=True,
        tickets=_tickets(ours.tickets, stored.tickets),
        stream_limit=min(filter(None, (ours.stream_limit, stored.stream_limit)), default=None),
        delivered_at=max(ours.delivered_at, stored.delivered_at),
        cut_answers=max(ours.cut_answers, stored.cut_answers),
        cancelled_at=stored.cancelled_at or ours.cancelled_at,
        cancelled_by_operator=(stored if stored.cancelled_at else ours).cancelled_by_operator,
        cancelling_operator=(stored if stored.cancelled_at else ours).cancelling_operator,
        cancel_sent=ours.cancel_sent or stored.cancel_sent,
        released=ours.released or stored.released,
        clock_jumped_at=max(ours.clock_jumped_at, stored.clock_jumped_at),
        released_at=stored.released_at or ours.released_at,
        freed=tuple(sorted({*ours.freed, *stored.freed})),
        lock=stored.lock or ours.lock,
        locking=stored.locking if stored.locking.boards else ours.locking,
        superseded=ours.superseded or stored.superseded,
        sender_lost=ours.sender_lost or stored.sender_lost,
        # `asked` is the last number given to a question. Taking the higher one means that a question which this merge
        # drops gets an unused number when it is asked again.
        asked=max(ours.asked, stored.asked),
    )
    if ahead.questions:
        _merge_questions(merged, behind)
    if behind.questions and not ahead.outcome:
        _keep_pushed(merged, behind)
    return merged


def _revived(ours: Call, stored: Call) -> Call:
    """Return our copy of a call, changed so that a merge prefers it to the stored one.

    Another replica wrongly took this one for dead, ended the call in the store, and dropped any answers that the client
    sent it. So the unanswered questions get new, higher numbers, which makes the proxy ask the client again.
    """
    questions = [each if each.answered else replace(each, number=each.number + ours.asked) for each in ours.questions]
    asked = max([ours.asked, *(each.number for each in questions)])
    return replace(ours, edition=max(ours.edition, stored.edition + 1), questions=questions, asked=asked)


def _progress(call: Call) -> tuple[bool, bool, bool, int]:
    """A sort key that tells which of two replicas' copies of a call is further along.

    A copy with the upstream's result or error ranks highest. Next is one with any other outcome, except the provisional
    "unknown" of a call whose replica seemed dead (`interrupted`). Next is one with a task. The count of changes breaks
    ties.
    """
    return call.outcome in WITH_PAYLOAD, bool(call.outcome) and not call.interrupted, bool(call.task_id), call.edition


def _tickets(ours: list[Ticket], stored: list[Ticket]) -> list[Ticket]:
    merged = {ticket.id: ticket for ticket in stored}
    for ticket in ours:
        other = merged.get(ticket.id, ticket)
        latest, closed = max(other, ticket, key=_stream_progress), max(other, ticket, key=_finality)
        # A request (ticket) stops counting as DELIVERED if either copy shows that its client missed the answer: the
        # answer was broken off, or the client has resumed since.
        if closed.closing is Closing.DELIVERED and (latest.answer_cut or closed.stream < latest.stream):
            closed = latest
        merged[ticket.id] = replace(
            latest, closing=closed.closing, reason=closed.reason, told_interrupted=closed.told_interrupted
        )
    return in_order(list(merged.values()))


def _stream_progress(ticket: Ticket) -> tuple[int, bool, bool, bool]:
    return ticket.stream, not ticket.replica, ticket.answer_cut, ticket.challenged


def _finality(ticket: Ticket) -> tuple[bool, bool, bool, int]:
    """A sort key for choosing which of two replicas' copies of a ticket (client request) says how it ended.

    A client's timeout outranks a delivery, since it shows that the result came too late.
    """
    closing = ticket.closing
    return closing is not None, closing is Closing.TIMED_OUT, not ticket.told_interrupted, ticket.stream


def _merge_questions(merged: Call, behind: Call) -> None:
    known = {(each.ref, each.number): each for each in behind.questions}
    merged.answers = dict(merged.answers)
    questions: list[Question] = []
    for question in merged.questions:
        other = known.get((question.ref, question.number))
        if other and not question.settled:
            question = other if other.settled or other.answered else question
            if question.ref in behind.answers:
                merged.answers.setdefault(question.ref, behind.answers[question.ref])
        elif not question.answered and question.number <= behind.asked and not behind.outcome:
            # The other copy may have sent the client a different question under this number. A client that resumes is
            # sent only questions with a higher number than it has seen, so this question gets a new one.
            merged.asked, merged.edition = merged.asked + 1, merged.edition + 1
            question = replace(question, number=merged.asked)
        if question.settled:
            merged.answers.pop(question.ref, None)
        questions.append(replace(question))
    merged.questions = questions


def _keep_pushed(merged: Call, behind: Call) -> None:
    """Copy into `merged` the unanswered pushed questions that only `behind`, the older copy of the call, has.

    A pushed question is a request from a legacy upstream. It is sent only once, so no later poll would bring it back.
    """
    known = {each.key for each in merged.questions}
    for question in behind.open_questions:
        if question.pushed and question.key not in known:
            merged.asked, merged.edition = merged.asked + 1, merged.edition + 1
            merged.questions = [*merged.questions, replace(question, number=merged.asked)]
