"""Decides whether a request retries an earlier call, and must not run, or is a twin of it, and must run.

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
REPLAY_PREFIX = "replay:"
"""This marks the idempotency keys that the proxy makes up, to tell them from keys that a client sent."""
_NEWS_SECONDS = 0.4
"""After another replica has delivered a result, this replica may take this long to learn of that."""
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
    """The ids of the earlier identical requests that were still unanswered when this request arrived.

    This request may be a retry of one of them. So it may share that call's result, even if the result has been
    delivered since.
    """
    asked_at: float = inf
    keys: Collection[str] = ()

    @property
    def sent_keys(self) -> list[str]:
        """The digests of the idempotency keys that the client itself sent."""
        return [key for key in self.keys if not key.startswith(REPLAY_PREFIX)]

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
    """How current this replica's knowledge of the other replicas (its peers) is, while it decides about a request."""

    heard: frozenset[str]
    """This replica, and each peer whose changes it has read up to the moment when the request arrived."""
    unheard: frozenset[str] = frozenset()
    """The peers that may be alive, but may have made changes that this replica has not read."""
    expects_news: bool = False
    """Whether a short wait may let this replica read the changes that it still lacks from its peers.

    That is so if the store is reachable, and a peer in `unheard` has sent a new heartbeat in the last few seconds.
    """
    may_wait: bool = True


class Join(NamedTuple):
    calls: list[Call]
    """The earlier calls whose result the request may share, best first. The caller's access is not checked yet."""


class Run(NamedTuple):
    pass


class LookAgain(NamedTuple):
    pass


class Refuse(NamedTuple):
    reason: str
    is_final: bool = False


Decision: TypeAlias = Join | Run | LookAgain | Refuse


class Match(IntEnum):
    """How likely it is that a request is a retry of a given earlier call. A higher value is a better match."""

    NONE = auto()
    KEY_ONLY = auto()
    """The caller is denied access to the earlier call, but probably made it: it sent the same long idempotency key."""
    UNSURE = auto()
    """The earlier call may be from the same caller, but the proxy cannot confirm that now."""
    UNSENT = auto()
    """The same caller made the earlier call, but it is still queued. A call that has been sent is a better match."""
    MAYBE_TWIN = auto()
    """The same caller made the earlier call, but that call's client may be about to resume its stream.

    If it does, the request is a deliberate second call, and not a retry.
    """
    SHARED = auto()
    """The same caller made the earlier call, but another request is waiting for its result or has just got it."""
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

    The client is sent nothing meanwhile, so the wait must be shorter than any gateway's timeout.
    """
    shortest = _SHORTEST_WAIT_FOR_PEERS_SECONDS if has_peers else _SHORTEST_WAIT_SECONDS
    return max(min(deadlines.keepalive, deadlines.stream_life / 2), shortest)


def decide(arrival: Arrival, earlier: Sequence[Call], view: View, now: float) -> Decision:
    """Decide whether a request joins an earlier call (shares its result), runs, is refused, or waits a moment.

    `earlier` are the stored calls with the same tool, arguments and caller, or with one of its idempotency keys.
    """
    earlier = [call for call in earlier if not _starts_afresh(call, arrival)]
    if keyed := [call for call in earlier if _has_its_key(call, arrival, now)]:
        # Two earlier calls can match if the tool has `replay_seconds` and ran again after the first call's lock was
        # released. The call with the idempotency key that the client sent is preferred, and then one whose result is
        # not out of date.
        return Join(sorted(keyed, key=lambda call: (call.keys.keys().isdisjoint(arrival.sent_keys), call.superseded)))
    joinable = [call for call in earlier if _is_joinable(call, arrival, view, now)]
    if not joinable:
        return Run()
    if view.may_wait and any(_may_change(call, arrival, view, now) for call in joinable):
        return LookAgain()
    # The request must not get a finished call's result if that call's client is connected to a replica whose latest
    # changes are missing here. That replica has probably delivered the result, and then the request asks for a new run.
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

    The earlier call's own client may have come back during that check. So this tests again, as `decide` did, whether
    the request may share the call's result.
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


def _starts_afresh(call: Call, arrival: Arrival) -> bool:
    """Whether the arriving request should run the tool anew, and not be treated as a retry of `call`.

    That takes two things. The call's lock was released while its outcome was unknown, so its operation counts as over.
    And the request has a different idempotency key, which shows that the client wants a new run.
    """
    is_written_off = call.lock and (call.released or call.freed) and (call.in_doubt or not call.outcome)
    return bool(is_written_off and arrival.sent_keys) and call.keys.keys().isdisjoint(arrival.sent_keys)


def _has_its_key(call: Call, arrival: Arrival, now: float) -> bool:
    """Whether the call has one of the request's idempotency keys, and that key was valid when the request arrived."""
    return min(arrival.asked_at, now) < call.keyed_until(arrival.keys)


def may_be_twin(chosen: Call, arrival: Arrival, now: float) -> bool:
    """Whether it is too early to tell if the request is a retry of `chosen`, whose client is due to resume its stream.

    If that client resumes, it has not given up, so the request is a deliberate second call (a twin). The request may
    need keepalives while it waits to find out, and only a call's response gets those. So it becomes a call of its own,
    which is not sent until `twin_or_repeat` has decided.
    """
    ticket = chosen.newest
    # A client that cannot resume takes the end of its stream for a failure, so the request is probably its retry.
    will_resume = not ticket.closing and (ticket.stream > 1 or ticket.client.surely_resumes(REVISIONS[ticket.revision]))
    return will_resume and _is_between_streams(chosen, arrival, now) and now >= chosen.keyed_until(arrival.keys)


def twin_or_repeat(earlier: Call, ticket_id: str, stream: int, now: float) -> Run | LookAgain | on.Ended:
    """Decide whether an unsent call, identical to `earlier`, is a deliberate second call (a twin) or a retry.

    `earlier`'s client was due to resume its request `ticket_id` after stream number `stream`. If it has resumed or
    cancelled, it is not retrying, so the unsent call runs. If it is still due, look again. Otherwise return the event
    that ends the unsent call as a retry.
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
    """Whether the request arrived while the proxy was delaying the call's result in expectation of a retry.

    A result that is ready near its client's usual timeout is delayed (see `safe_age`). So no replica can have delivered
    this call's result before the request arrived, and the request may share it even if the delay has ended since.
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
    # The call's last request has ended, so its client will not resume. But another client may have just begun to wait
    # for the call at another replica, which only that replica's changes can show.
    if ticket.closing not in (None, Closing.ROUND):
        return view.expects_news
    return view.expects_news or _is_between_streams(call, arrival, now)


def _is_between_streams(call: Call, arrival: Arrival, now: float) -> bool:
    """Whether the call's client is due to resume its stream, and the call is too young to be sure of a retry.

    An identical request that comes soon after a call may be a deliberate second call.
    """
    return call.newest.is_returning(now) and not _is_too_old_for_a_twin(call, arrival, now)
