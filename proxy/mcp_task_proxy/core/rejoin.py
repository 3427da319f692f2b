"""Telling a repeat (a retry of an earlier call), which must not run, from a twin, which must.

A twin is an identical call that its caller makes on purpose, while the first one is still being waited for.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from math import inf
from typing import NamedTuple, Self, TypeAlias

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Access, Caller
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.record import Call, Closing, Outcome, Phase, Ticket
from mcp_task_proxy.digests import digest
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate.revisions import REVISIONS

LONG_KEY_PREFIX = "long:"
"""This marks the digests of an idempotency key that is too long for two callers to have chosen it by chance."""
_NEWS_SECONDS = 0.4
"""How long another replica's delivery of a result may take to become known here."""
_CLOCK_ERROR_SECONDS = 0.1
_SKEW_SECONDS = 1
"""If a call's start is more than this many seconds in the future, clocks disagree too much to tell its age."""
_SHORTEST_WAIT_SECONDS = 0.5
_SHORTEST_WAIT_FOR_PEERS_SECONDS = 2


class Arrival(NamedTuple):
    """A request that may repeat an earlier call."""

    session: str
    rejoin_after: float
    rejoin_after_is_set: bool
    came_before: frozenset[str] = frozenset()
    """The ids of earlier requests (tickets) that were still unanswered when this request arrived.

    This request may be a retry of one, and share its call's result even if that has been delivered since.
    """
    asked_at: float = inf
    keys: Collection[str] = ()

    @classmethod
    def of(cls, ticket: Ticket, caller: Caller, earlier: Iterable[Call], policy: Policy, deadlines: Deadlines) -> Self:
        """Describe the request that `ticket` stands for. `earlier` are the calls that it might repeat."""
        after, is_set = policy.rejoin_after_seconds, "rejoin_after_seconds" in policy.model_fields_set
        arrival = cls(caller.session, after, is_set, asked_at=ticket.asked_at, keys=ticket.keys)
        if deadlines.client_deadline:
            return arrival
        retried = (call for call in earlier if _is_expected_retry(call, arrival))
        return arrival._replace(came_before=frozenset(call.newest.id for call in retried))


class View(NamedTuple):
    """Which peers' changes this replica has read since a request arrived, and whether to wait for the rest."""

    heard: frozenset[str]
    """This replica, and each peer of which it has read every change made before the request arrived."""
    unheard: frozenset[str] = frozenset()
    """The peers that may be alive, but may have made changes that this replica has not read."""
    expects_news: bool = False
    """Whether waiting a little may bring the changes of a peer in `unheard`.

    It is true if the store is reachable and such a peer's heartbeat has advanced within the last few seconds.
    """
    may_wait: bool = True


class Join(NamedTuple):
    calls: list[Call]
    """The earlier calls whose result the request may share, best first. Each is then checked to be this caller's."""


class Run(NamedTuple):
    pass


class LookAgain(NamedTuple):
    pass


class Refuse(NamedTuple):
    reason: str
    is_final: bool = False


Decision: TypeAlias = Join | Run | LookAgain | Refuse


class Match(IntEnum):
    """How well an earlier call fits as the one that a request retries, after checking whose it is. Higher is better."""

    NONE = auto()
    KEY_ONLY = auto()
    """The caller may not reach the call, but has its long idempotency key, and so has probably made it."""
    UNSURE = auto()
    """The call may be this caller's, but nothing confirms that now."""
    UNSENT = auto()
    """The call is this caller's, but unsent. It ranks below a sent call, since waiting on it would cause a new run."""
    MAYBE_TWIN = auto()
    """The call is this caller's, but its own client may be about to resume, which would make this request no retry."""
    SHARED = auto()
    """The call is this caller's, but another request is already waiting on it or has just received its result."""
    EXACT = auto()


def tags(signatures: Iterable[str], caller: Caller) -> tuple[str, ...]:
    """Return the digests under which a call is indexed, so that a retry can find it.

    Each signature (a digest of the tool and its arguments) is combined once with the caller's identity, and once with
    its session, if any.
    """
    scopes = [("identity", caller.subject or caller.identity)]
    if caller.session:
        scopes.append(("session", caller.session))
    return tuple(digest(signature.encode(), *scope) for signature in signatures for scope in scopes)


def longest_wait(deadlines: Deadlines, *, has_peers: bool) -> float:
    """How long the proxy may take to decide whether a request is a retry.

    Nothing is written to the client meanwhile, so this must fit a gateway's time limits.
    """
    shortest = _SHORTEST_WAIT_FOR_PEERS_SECONDS if has_peers else _SHORTEST_WAIT_SECONDS
    return max(min(deadlines.keepalive, deadlines.stream_life / 2), shortest)


def decide(arrival: Arrival, earlier: Sequence[Call], view: View, now: float) -> Decision:
    """Decide whether a request joins an earlier call (shares its result), runs, is refused, or waits a moment.

    `earlier` are the stored calls with the same tool, arguments and caller, or with one of its idempotency keys.
    """
    if keyed := [call for call in earlier if _has_its_key(call, arrival, now)]:
        return Join(keyed)
    joinable = [call for call in earlier if _is_joinable(call, arrival, view, now)]
    if not joinable:
        return Run()
    if view.may_wait and any(_may_change(call, arrival, view, now) for call in joinable):
        return LookAgain()
    # A finished call is not safe to join if its client is connected to a replica whose latest changes are missing here.
    # That replica has probably delivered the result, in which case this request is meant as a new run.
    safe = [
        call
        for call in joinable
        if call.newest.id in arrival.came_before or not (call.outcome and call.is_attached_at(view.unheard))
    ]
    if not safe:
        return Refuse("an identical call has just ended, and the proxy cannot tell now whether its result arrived")
    return Join(
        sorted(safe, key=lambda call: (not call.awaited, call.is_attached_at(view.heard), call.newest.asked_at))
    )


def match(call: Call, access: Access, arrival: Arrival, view: View, now: float) -> Match:
    """Rate how well an earlier call suits a request that may be its retry, once the caller's access has been checked.

    That check takes time, during which the call's own client may have returned. So `decide`'s test of whether the
    request may join the call (share its result) is made again here.
    """
    if access is Access.UNSURE:
        return Match.UNSURE
    if access is Access.DENIED:
        long_keys = [key for key in arrival.keys if key.startswith(LONG_KEY_PREFIX)]
        return Match.KEY_ONLY if _has_its_key(call, arrival._replace(keys=long_keys), now) else Match.NONE
    if _has_its_key(call, arrival, now):
        return Match.EXACT
    if not _is_joinable(call, arrival, view, now):
        return Match.NONE
    if call.phase is Phase.QUEUED:
        return Match.UNSENT
    if may_be_twin(call, arrival, now):
        return Match.MAYBE_TWIN
    return Match.EXACT if call.awaited and not call.is_attached_at(view.heard) else Match.SHARED


def choose(matches: Mapping[str, Match]) -> str | Run | Refuse:
    """Return the id of the best-matching call to join, `Run` if none matches, or `Refuse` if the best is unsure."""
    best = max(matches, key=matches.__getitem__)
    if matches[best] is Match.UNSURE:
        return Refuse(
            "an identical call was made earlier, and the upstream cannot confirm now that it is this caller's"
        )
    if matches[best] is Match.KEY_ONLY:
        return Refuse(
            "an identical call with this idempotency key may already have run, and the proxy cannot confirm that it is "
            "this caller's. Check its effects before calling with a new key",
            is_final=True,
        )
    return Run() if matches[best] is Match.NONE else best


def _has_its_key(call: Call, arrival: Arrival, now: float) -> bool:
    """Whether the call has one of the request's idempotency keys, and that key was valid when the request arrived."""
    return min(arrival.asked_at, now) < call.keyed_until(arrival.keys)


def may_be_twin(chosen: Call, arrival: Arrival, now: float) -> bool:
    """Whether it is too early to tell if the request repeats `chosen`, because that call's client is due to resume.

    If that client resumes, the request is a deliberate second call, a twin. Finding out may take longer than a response
    can stay silent, and only a call's response gets keepalives. So the request becomes a call of its own, which is not
    sent until `twin_or_repeat` has decided.
    """
    ticket = chosen.newest
    # A client that cannot resume takes the end of its stream for a failure, so the request is probably its retry.
    will_resume = not ticket.closing and (ticket.stream > 1 or ticket.client.surely_resumes(REVISIONS[ticket.revision]))
    return will_resume and _is_between_streams(chosen, arrival, now) and now >= chosen.keyed_until(arrival.keys)


def twin_or_repeat(earlier: Call, ticket_id: str, stream: int, now: float) -> Run | LookAgain | on.Ended:
    """Decide whether an unsent call is a deliberate twin of `earlier`, or a repeat of it.

    `earlier`'s client was due to resume after stream number `stream` of the ticket `ticket_id`. If it has resumed or
    cancelled, the unsent call runs. If it is still due, look again. Otherwise return the event that ends the unsent
    call as a repeat.
    """
    ticket = earlier.ticket(ticket_id)
    if ticket and (ticket.stream > stream or ticket.closing is Closing.WITHDRAWN):
        return Run()
    if ticket and ticket.is_returning(now) and not ticket.closing:
        return LookAgain()
    return on.Ended(Outcome.NOT_STARTED, f"it repeats the call {earlier.id}, and joins that", repeat_of=earlier.id)


def _is_joinable(call: Call, arrival: Arrival, view: View, now: float) -> bool:
    if not call.awaited:
        return call.delivered and (call.newest.id in arrival.came_before or _joined_meanwhile(call.newest, arrival))
    own = _own_tickets(call, arrival)
    # A session that has received this result is asking for a new run, even if another session still waits for it.
    if own and call.delivered_to(own[-1]):
        return False
    has_client = any(each.is_open_at(view.heard) and not _joined_meanwhile(each, arrival) for each in call.tickets)
    return not has_client or _is_too_old_for_a_twin(call, arrival, now)


def _joined_meanwhile(ticket: Ticket, arrival: Arrival) -> bool:
    """Whether `ticket`, another request, joined its call after `arrival` came. Both are then retries of that call."""
    return ticket.joined and ticket.stream == 1 and ticket.opened_at > arrival.asked_at + _CLOCK_ERROR_SECONDS


def _own_tickets(call: Call, arrival: Arrival) -> list[Ticket]:
    return [ticket for ticket in call.tickets if arrival.session and ticket.session == arrival.session]


def _is_too_old_for_a_twin(call: Call, arrival: Arrival, now: float) -> bool:
    after, own = arrival.rejoin_after, _own_tickets(call, arrival)
    if own and not arrival.rejoin_after_is_set:
        after = min(after, own[-1].client.may_be_gone_after or after)
    return not -_SKEW_SECONDS < now - call.started_at < after


def _is_expected_retry(call: Call, arrival: Arrival) -> bool:
    """Whether the request came while the proxy would hold back the call's result, expecting a timeout and a retry.

    Results are held back around a client's usual timeout (see `safe_age`). So no replica can have delivered this one
    before the request came, even if the delay ends while the request is being decided.
    """
    ticket = call.newest
    age, client = arrival.asked_at - ticket.asked_at, ticket.client
    is_held = not (client.deadline or ticket.closing) and client.safe_age(age) and client.safe_age(age - _NEWS_SECONDS)
    return bool(is_held) and _is_too_old_for_a_twin(call, arrival, arrival.asked_at)


def _may_change(call: Call, arrival: Arrival, view: View, now: float) -> bool:
    """Whether waiting a moment could show that another client still waits on the call.

    The request would then be a deliberate second call, and not a retry.
    """
    ticket = call.newest
    # A client whose request has ended will not resume, but a retry on another replica may have just joined the call.
    if ticket.closing not in (None, Closing.ROUND):
        return view.expects_news
    return view.expects_news or _is_between_streams(call, arrival, now)


def _is_between_streams(call: Call, arrival: Arrival, now: float) -> bool:
    """Whether the call's client is about to resume, and the call is so young that the request may not be a retry."""
    return call.newest.is_returning(now) and not _is_too_old_for_a_twin(call, arrival, now)
