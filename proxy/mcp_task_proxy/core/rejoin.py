"""Telling a repeat of an earlier call, which must not run, from a twin, which must."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import Call, Closing, Ticket
from mcp_task_proxy.digests import digest

_NEWS_SECONDS = 0.4  # for a delivery from just before the hold to reach this replica
_CLOCK_ERROR_SECONDS = 0.1
_SKEW_SECONDS = 1  # a call from further in the future shows that this clock cannot tell its age


class Repeat(NamedTuple):
    """A request that may be one."""

    session: str
    rejoin_after: float
    rejoin_after_is_set: bool
    due_back_after: float
    """How long a client that was sent away takes to resume."""
    came_before: frozenset[str] = frozenset()
    """Tickets that had not been answered when it arrived. If one is by now, the request does not follow from that."""
    asked_at: float = inf


class View(NamedTuple):
    """What this replica has heard since the request arrived."""

    heard: frozenset[str]
    """The replicas whose changes it has, up to that moment at least. Itself among them."""
    unheard: frozenset[str] = frozenset()
    """The others that are not known to be dead."""
    expects_news: bool = False
    """One of those may yet be heard."""
    may_wait: bool = True


class Join(NamedTuple):
    calls: list[Call]
    """The first that turns out to be this caller's."""


class Run(NamedTuple):
    pass


class Wait(NamedTuple):
    pass


class Refuse(NamedTuple):
    reason: str


Decision: TypeAlias = Join | Run | Wait | Refuse


def tags(signatures: Iterable[str], caller: Caller) -> tuple[str, ...]:
    """The same call from the same caller, and from the same session."""
    scopes = [("identity", caller.subject or caller.identity)]
    if caller.session:
        scopes.append(("session", caller.session))
    return tuple(digest(signature.encode(), *scope) for signature in signatures for scope in scopes)


def decide(repeat: Repeat, earlier: Sequence[Call], view: View, now: float) -> Decision:
    """`earlier` are the held calls that have one of the request's tags."""
    joinable = [call for call in earlier if is_joinable(call, repeat, view, now)]
    if not joinable:
        return Run()
    if view.may_wait and any(_may_change(call, repeat, view, now) for call in joinable):
        return Wait()
    # An outcome that waits on a silent replica's open stream has probably gone out.
    safe = [
        call
        for call in joinable
        if call.newest.id in repeat.came_before or not (call.outcome and call.is_attached_at(view.unheard))
    ]
    if not safe:
        return Refuse("an identical call has just ended, and the proxy cannot tell now whether its result arrived")
    return Join(
        sorted(safe, key=lambda call: (not call.awaited, call.is_attached_at(view.heard), call.newest.asked_at))
    )


def is_joinable(call: Call, repeat: Repeat, view: View, now: float) -> bool:
    if not call.awaited:
        return call.delivered and (call.newest.id in repeat.came_before or _joined_meanwhile(call.newest, repeat))
    own = _own_tickets(call, repeat)
    if own and call.delivered_to(own[-1]):  # it has this result, whoever else still waits for it
        return False
    has_twin = any(each.is_open_at(view.heard) and not _joined_meanwhile(each, repeat) for each in call.tickets)
    return not has_twin or _is_too_old_for_a_twin(call, repeat, now)


def _joined_meanwhile(ticket: Ticket, repeat: Repeat) -> bool:
    """It did so while this request waited, so it is no twin, and this request does not follow from its result."""
    return ticket.joined and ticket.stream == 1 and ticket.opened_at > repeat.asked_at + _CLOCK_ERROR_SECONDS


def _own_tickets(call: Call, repeat: Repeat) -> list[Ticket]:
    return [ticket for ticket in call.tickets if repeat.session and ticket.session == repeat.session]


def _is_too_old_for_a_twin(call: Call, repeat: Repeat, now: float) -> bool:
    after, own = repeat.rejoin_after, _own_tickets(call, repeat)
    if own and not repeat.rejoin_after_is_set:
        after = min(after, own[-1].client.may_be_gone_after or after)
    return not -_SKEW_SECONDS < now - call.started_at < after


def is_expected_retry(call: Call, repeat: Repeat, now: float) -> bool:
    """The result is being held for it, so no replica has just sent that. But the hold may end while it waits."""
    ticket = call.newest
    age, client = now - ticket.asked_at, ticket.client
    is_held = not (client.deadline or ticket.closing) and client.safe_age(age) and client.safe_age(age - _NEWS_SECONDS)
    return bool(is_held) and _is_too_old_for_a_twin(call, repeat, now)


def _may_change(call: Call, repeat: Repeat, view: View, now: float) -> bool:
    """Whether a moment's wait could show that the call has a client of its own after all."""
    ticket = call.newest
    if ticket.closing not in (None, Closing.ROUND):
        return view.expects_news  # a repeat on another replica may have just taken it
    returning = ticket.sent_away and not ticket.replica and now < ticket.left_at + repeat.due_back_after
    return view.expects_news or (returning and not _is_too_old_for_a_twin(call, repeat, now))
