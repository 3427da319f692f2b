"""Works out a record's *claim* on boards: whether it has locked them, waits for them or reserves them.

A record is a call, or a `Hold` by which an operator has taken a board out of service.
"""

from collections.abc import Container
from enum import StrEnum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct

from mcp_task_proxy.core.locks.boards import Scopes, scope_of
from mcp_task_proxy.core.record import Board, Call, Closing, Phase

RETURN_SECONDS = 10
"""After the proxy itself ends a queued call's response, later calls wait this long for that call's client to return."""
AWAY_SECONDS = 60
"""How long an absent client keeps its place in the queue. Later calls may go ahead of it meanwhile."""


class Hold(Struct, omit_defaults=True):
    """An operator has taken a board out of service. Its JSON form is stored, like a call's."""

    id: str
    upstream: str
    route: str
    url: str
    board: Board
    reason: str
    operator: str
    since: float
    group: str = ""


class Kind(StrEnum):
    WAITING = auto()
    PLACE_KEPT = auto()
    """The call was queued when its replica stopped. Its client's retry will take over its place in the queue."""
    IN_USE = auto()
    IN_DOUBT = auto()
    """The operation may still be running, and the proxy will not learn when it stops."""
    OUT_OF_SERVICE = auto()
    ENDED = auto()
    """The operation is over, but its board is still reserved for its caller, or a retry may still fetch its result."""


class Claim(NamedTuple):
    record: Call | Hold
    kind: Kind
    scope: str
    boards: tuple[Board, ...]
    """The boards claimed. This is empty for a call stored by an older release (format 2), which kept only a digest."""
    since: float
    until: float = inf
    """The time at which the claim stops blocking other calls, unless its record changes first."""

    @property
    def order(self) -> tuple[float, str]:
        return self.since, self.record.id

    @property
    def call(self) -> Call:
        assert isinstance(self.record, Call)
        return self.record

    @property
    def owner(self) -> str:
        return self.call.locking.owner


def claim_of(record: Call | Hold, scopes: Scopes, alive: Container[str]) -> Claim | None:
    """Return whether the record now has, waits for or reserves its boards, as a `Claim`, or None.

    `alive` are the replicas that are running.
    """
    route = scopes.route(record.upstream, record.route, record.url)
    group = record.group if isinstance(record, Hold) else record.locking.group
    scope = scope_of(route.id, route.lock_group) if route else scope_of(record.upstream, group)
    if isinstance(record, Hold):
        return Claim(record, Kind.OUT_OF_SERVICE, scope, (record.board,), record.since)

    call, terms = record, record.locking
    boards = tuple(board for board in terms.boards if board.key not in call.freed)
    is_served = route is not None and route.id == call.upstream
    is_left_behind = not is_served and call.poller not in alive
    if call.phase is Phase.QUEUED and boards and not is_left_behind:
        # A queued call whose replica has died will soon be ended, and its place will be kept for its client's retry.
        # Until then it blocks the queue, so that no later call overtakes it.
        until = inf if call.poller not in alive else expected_until(call, alive)
        return Claim(call, Kind.WAITING, scope, boards, terms.queued_at, until)
    if call.keeps_place and boards:
        until = min(call.since + RETURN_SECONDS, terms.wait_until)
        return Claim(call, Kind.PLACE_KEPT, scope, boards, terms.queued_at, until)
    if call.holds_lock and (boards or not terms.boards):
        expiry = route.policy(call.name).lock_expiry_seconds if route and is_served else None
        is_stalled = bool(call.outcome) or call.phase in (Phase.PARKED, Phase.UNREACHABLE)
        # A lock is in doubt if the proxy will not learn when the operation stops. A parked call's lock is not: the call
        # only lacks credentials, and polling restarts when its client brings them.
        in_doubt = (is_stalled and call.phase is not Phase.PARKED) or is_left_behind
        since, until = call.turn_at or call.started_at, call.since + expiry if expiry and is_stalled else inf
        return Claim(call, Kind.IN_DOUBT if in_doubt else Kind.IN_USE, scope, boards, since, until)
    if terms.boards and (call.reserved_until or call.may_go_stale):
        return Claim(call, Kind.ENDED, scope, terms.boards, call.since, call.reserved_until)
    return None


def expected_until(call: Call, alive: Container[str]) -> float:
    """Return the time until which the calls behind this one in a queue must wait for it.

    That is infinite while its client is attached, `RETURN_SECONDS` after the proxy itself ended the client's response,
    and 0 if the client has left.
    """
    ticket = call.newest if call.tickets else None
    if not ticket or call.is_attached_at(alive):
        return inf
    if ticket.closing not in (None, Closing.ROUND, Closing.HANDED_OFF):
        return 0
    # The answer that tells the client to call again is still being written, so `left_at` is not set yet.
    if ticket.replica in alive:
        return inf
    return ticket.left_at + RETURN_SECONDS if ticket.sent_away and not ticket.replica else 0


def has_lapsed(claim: Claim, now: float) -> bool:
    """Whether the claim is a reservation or a kept place in a queue, and its time has run out."""
    if claim.kind is Kind.PLACE_KEPT:
        return now >= min(claim.call.since + AWAY_SECONDS, claim.call.locking.wait_until)
    return claim.kind is Kind.ENDED and now >= claim.until
