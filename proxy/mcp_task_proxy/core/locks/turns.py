"""Decides whether a queued call may be sent now. A call with no lock waits only until it has been stored.

QUEUED ── TurnTaken ──► SENDING, stored ── `confirm` ──► the request goes out
   ▲                        │
   └──────── Queued ────────┘  another call locked the same board at the same time, or the store failed
"""

from collections.abc import Container, Iterator
from math import inf
from typing import NamedTuple, TypeAlias

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.locks import wording
from mcp_task_proxy.core.locks.claims import AWAY_SECONDS, Claim, Kind, expected_until
from mcp_task_proxy.core.locks.table import LockTable
from mcp_task_proxy.core.record import Board, Call, Closing, Locking, Outcome, Phase, Reason
from mcp_task_proxy.digests import digest
from mcp_task_proxy.settings import Policy

LONGEST_STREAK = 10
"""A caller that has a board reserved may go ahead of other callers' waiting calls at most this many times in a row."""
RACE_SECONDS = 2
"""If two calls lock one board at once, the one that was queued first waits this long for the other to give way."""
_STORE_RETRY_SECONDS = 0.25

STOPPED_IN_QUEUE = on.Ended(Outcome.NOT_STARTED, reason=Reason.STOPPED_IN_QUEUE)


class Replica(NamedTuple):
    """What the replica that would send a queued call knows: the locks, the running replicas, and its own state."""

    table: LockTable
    alive: Container[str]
    has_store: bool = True
    is_stopping: bool = False


class Stay(NamedTuple):
    """The call keeps waiting. Decide again at the time `until`, or sooner if something changes."""

    until: float


class Send(NamedTuple):
    stale: list[Call]
    """Earlier calls whose results a retry may still fetch, but which go out of date once this call uses the board."""


Turn: TypeAlias = on.TurnTaken | Stay | on.Ended
Confirmation: TypeAlias = Send | Stay | on.Queued


def terms(boards: tuple[Board, ...], policy: Policy, group: str, caller: Caller, now: float) -> Locking:
    """Build a new call's `Locking`: the boards it locks, and how long it may wait for them and reserve them after."""
    return Locking(
        boards=boards,
        group=group,
        owner=_owner(caller),
        queued_at=now,
        wait_until=now + policy.lock_wait_seconds if policy.lock_wait_seconds else 0,
        reserve_seconds=policy.lock_reserve_seconds,
        holds_after_cancel=policy.lock_after_cancel == "hold",
    )


def _owner(caller: Caller) -> str:
    """A digest of the caller for whom a board is reserved after a call: its name, else credentials, else session."""
    # The identity of a caller with no credentials consists of line breaks alone, which `strip` removes.
    credentials = (caller.subject or caller.identity).strip()
    return digest(b"owner", caller.name, "" if caller.name else credentials or caller.session)


def refusal(mine: Claim, table: LockTable, now: float) -> str:
    """Return why the call that made the claim `mine` is refused its boards, or "" if it may go or keep waiting.

    It is refused if a board is not free and its time to wait is over, or if only an operator could free the board in
    time.
    """
    wait_until = mine.call.locking.wait_until
    for obstacle in _obstacles(mine, table, now):
        needs_operator = obstacle.kind in (Kind.IN_DOUBT, Kind.OUT_OF_SERVICE) and obstacle.until > wait_until
        if needs_operator or now >= wait_until:
            return wording.refused(obstacle, mine.call, now)
    return ""


def next_turn(call: Call, here: Replica, now: float) -> Turn:
    """Whether a call in the phase QUEUED takes its turn, stays in the queue, or ends without being sent."""
    ticket, wait_until, mine = call.newest, call.locking.wait_until, here.table.claims.get(call.id)
    if call.cancelled_at or call.released or call.freed or ticket.closing is Closing.WITHDRAWN:
        return _not_started("it was cancelled first")
    if call.sender_lost or here.is_stopping:
        return STOPPED_IN_QUEUE
    # If the wait runs out just after a hand-off, the call lasts until its client is back to hear the refusal. Otherwise
    # the client's repeat would find no call, and would begin a whole new wait.
    is_attached, is_handed_off = call.is_attached_at(here.alive), ticket.closing is Closing.HANDED_OFF
    is_between_requests = is_handed_off and not (is_attached or ticket.replica)
    if is_between_requests and 0 < wait_until <= now < (due_back_by := expected_until(call, here.alive)):
        return Stay(due_back_by)
    if why := mine and refusal(mine, here.table, now):
        return _not_started(why)

    # A client that was answered "still running, call again" may never call again. Its call is not sent until it does.
    is_wanted = is_attached or (now < expected_until(call, here.alive) and not is_handed_off)
    has_left = not (is_wanted or ticket.replica)
    give_up_at = min(wait_until, ticket.left_at + AWAY_SECONDS) if has_left else wait_until
    if not is_wanted and now >= give_up_at:
        return _not_started("its client had gone before it could be sent")
    obstacles = list(_obstacles(mine, here.table, now)) if mine else []
    if obstacles or not is_wanted:
        moments = (give_up_at, expected_until(call, here.alive), *(each.until for each in obstacles))
        return Stay(min(moment for moment in moments if moment > now))
    if not here.has_store:
        return Stay(now + _STORE_RETRY_SECONDS) if now < wait_until else _not_started(wording.NO_STORE)
    return on.TurnTaken(_streak(mine, here.table, now) if mine else 0)


def confirm(call: Call, table: LockTable, now: float) -> Confirmation:
    """Decide whether a call that is stored as SENDING is sent, is queued again, or waits a moment.

    It waits if another call took the same lock at the same time, and may yet give way. `table` must already reflect
    every record that was stored before this call's.
    """
    if call.phase is not Phase.SENDING or call.sender_lost or call.released or call.freed:
        return on.Queued()
    if not (mine := table.claims.get(call.id)):
        return Send([])
    rivals = [each for board in mine.boards for each in _holders_and_reservation(mine, board, table, now)]
    if not rivals:
        stale = {each.call.id: each.call for board in mine.boards for each in table.undelivered(mine.scope, board)}
        return Send([each for each in stale.values() if not _is_next_step(call, each)])
    race_ends_at = call.since + RACE_SECONDS
    if now < race_ends_at and all(_may_step_back(rival, call) for rival in rivals):
        return Stay(race_ends_at)
    return on.Queued()


def without_store(call: Call, now: float) -> on.Queued | on.Ended:
    """The event for a call that was about to be sent when the store failed.

    The call goes back to the queue, or ends as not started if its time to wait is over.
    """
    return on.Queued() if now < call.locking.wait_until else _not_started(wording.NO_STORE)


def is_orphan(call: Call, alive: Container[str]) -> bool:
    """Whether the call is queued, and the replica that had its request is gone. Nobody can send it."""
    return call.phase is Phase.QUEUED and (call.sender_lost or call.poller not in alive)


def to_wake(changed: Claim, table: LockTable, now: float) -> Iterator[Claim]:
    """The queued calls that may now be able to go, or have to be refused, because `changed` took or gave up a lock."""
    if not changed.boards:  # A lock stored by an older release (format 2) does not say which board it is on.
        yield from (claim for claim in table.claims.values() if claim.kind is Kind.WAITING)
    for board in changed.boards:
        queue = table.queue(changed.scope, board)
        if changed.kind in (Kind.IN_DOUBT, Kind.OUT_OF_SERVICE):
            yield from queue
            continue
        reservation = reservation_on(changed.scope, board, table, now)
        for line in (queue, table.queue(changed.scope, board, reservation.owner) if reservation else ()):
            for waiting in line:
                yield waiting
                if waiting.until == inf:  # This call blocks all those behind it, so they need not be woken.
                    break


def _obstacles(mine: Claim, table: LockTable, now: float) -> Iterator[Claim]:
    """Yield the claims that keep a call from its boards: their locks and reservations, then the calls queued ahead.

    Locks that an older release of the proxy took, which are listed in `behind`, come first of all.
    """
    older = (table.claims.get(call_id) for call_id in mine.call.locking.behind)
    yield from (claim for claim in older if claim and claim.kind is not Kind.ENDED)
    for board in mine.boards:
        yield from _holders_and_reservation(mine, board, table, now)
    for board in mine.boards:
        owner = mine.owner if _is_reserved_for(mine, board, table, now) else ""
        first = next((each for each in table.queue(mine.scope, board, owner) if _is_in_line(each, mine, now)), None)
        if first and first.order < mine.order:
            yield first


def _is_in_line(other: Claim, mine: Claim, now: float) -> bool:
    is_own_old_place = other.kind is Kind.PLACE_KEPT and other.since == mine.since
    return other.record.id == mine.record.id or (now < other.until and not is_own_old_place)


def _holders_and_reservation(mine: Claim, board: Board, table: LockTable, now: float) -> Iterator[Claim]:
    yield from (each for each in table.holders(mine.scope, board) if each.record.id != mine.record.id)
    if (reservation := reservation_on(mine.scope, board, table, now)) and reservation.owner != mine.owner:
        yield reservation


def reservation_on(scope: str, board: Board, table: LockTable, now: float) -> Claim | None:
    latest = next(table.reservations(scope, board, now), None)
    return latest if latest and latest.call.streak < LONGEST_STREAK else None


def _is_reserved_for(mine: Claim, board: Board, table: LockTable, now: float) -> bool:
    reservation = reservation_on(mine.scope, board, table, now)
    return reservation is not None and reservation.owner == mine.owner


def _streak(mine: Claim, table: LockTable, now: float) -> int:
    """How many calls in a row, counting this one, the caller has run on its reserved board while others waited."""
    streaks = [0]
    for board in mine.boards:
        others_wait = len(table.queue(mine.scope, board)) > len(table.queue(mine.scope, board, mine.owner))
        if reservation := reservation_on(mine.scope, board, table, now):
            streaks.append(reservation.call.streak + others_wait)
    return max(streaks)


def _is_next_step(call: Call, earlier: Call) -> bool:
    """Whether `call` follows `earlier` in one sequence of steps: another tool, but the same caller and idempotency key.

    A client may retry a whole sequence, such as flash, reboot and test, and should then get each step's stored result.
    So a later step does not mark an earlier step's result as out of date, although it uses the same board.
    """
    pipeline = call.tickets[0].pipeline
    return bool(pipeline) and pipeline == earlier.tickets[0].pipeline and call.name != earlier.name


def _may_step_back(rival: Claim, call: Call) -> bool:
    """Whether `rival`, which has locked the same board as `call`, may still give way.

    It may if it too is in the phase SENDING, and so perhaps has not been sent yet, and it was queued later.
    """
    if rival.kind is not Kind.IN_USE or rival.call.phase is not Phase.SENDING:
        return False
    return (rival.call.locking.queued_at, rival.call.id) > (call.locking.queued_at, call.id)


def _not_started(why: str) -> on.Ended:
    return on.Ended(Outcome.NOT_STARTED, detail=why)
