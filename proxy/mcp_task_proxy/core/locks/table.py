"""An index of which calls have each board, and which wait for it. No lookup has to scan a whole queue."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import TypeAlias

from mcp_task_proxy.core.locks.boards import Values, format_2_locks
from mcp_task_proxy.core.locks.claims import Claim, Kind
from mcp_task_proxy.core.record import Board, Ticket


class _Shelf(Enum):
    HOLDERS = auto()
    FORMAT_2_HOLDERS = auto()
    QUEUE = auto()
    KEPT_PLACES = auto()
    RESERVATIONS = auto()
    UNDELIVERED = auto()


_Key: TypeAlias = tuple[_Shelf, str, str, str]
"""The key of one sorted list of claims in the lock table.

Its parts are the kind of list, the upstream or lock group, the board's key, and a digest of a caller or of a request. A
part that the kind of list does not need is empty.
"""

_order = attrgetter("order")


class LockTable:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        """Each claim on a board, by the id of the call, or of the operator's out-of-service order, that makes it."""
        self._keys: dict[str, set[_Key]] = {}
        self._shelves: dict[_Key, list[Claim]] = {}
        """The claims, in lists such as a board's holders or its queue. Each list has its oldest claim first."""

    def put(self, record_id: str, claim: Claim | None) -> None:
        """Replace the claim of the call or hold with this id. A `claim` of None only removes the old one."""
        if before := self.claims.pop(record_id, None):
            for key in self._keys.pop(record_id):
                shelf = self._shelves[key]
                del shelf[bisect_left(shelf, before.order, key=_order)]
                if not shelf:
                    del self._shelves[key]
        if claim:
            self.claims[record_id], self._keys[record_id] = claim, set(_keys_of(claim))
            for key in self._keys[record_id]:
                insort(self._shelves.setdefault(key, []), claim, key=_order)

    def holders(self, scope: str, board: Board) -> Sequence[Claim]:
        """The claims of the calls that have locked this board, and of operators who took it out of service."""
        return self._on(_Shelf.HOLDERS, scope, board.key)

    def format_2_holders(self, scope: str, boards: Sequence[Values], lock: str = "") -> Iterator[Claim]:
        """The calls stored by an older release (format 2) that lock one of `boards`, or whose digest is `lock`."""
        for claim in self._on(_Shelf.FORMAT_2_HOLDERS, scope, ""):
            likely = (each for values in boards for each in format_2_locks(claim.call.upstream, values))
            if claim.call.lock == lock or claim.call.lock in likely:
                yield claim

    def queue(self, scope: str, board: Board, owner: str = "") -> Sequence[Claim]:
        """The claims that wait for the board, in order of arrival. With an `owner`, only that caller's."""
        return self._on(_Shelf.QUEUE, scope, board.key, owner)

    def place(self, waiting: Claim) -> int:
        """The waiting call's place in the queue, from 1. If it waits for several boards, this is its worst place."""
        queues = (self.queue(waiting.scope, board) for board in waiting.boards)
        return 1 + max((bisect_left(queue, waiting.order, key=_order) for queue in queues), default=0)

    def reservations(self, scope: str, board: Board, now: float) -> Iterator[Claim]:
        """The board's reservations that have not run out, the latest first."""
        return (claim for claim in reversed(self._on(_Shelf.RESERVATIONS, scope, board.key)) if now < claim.until)

    def undelivered(self, scope: str, board: Board) -> Sequence[Claim]:
        """The earlier calls on this board whose results a retry may still fetch.

        When another call uses the board, these results are marked as out of date.
        """
        return self._on(_Shelf.UNDELIVERED, scope, board.key)

    def kept_place(self, scope: str, ticket: Ticket) -> Claim | None:
        """The place in a queue that this request inherits, or None.

        A place is kept for the retry of a call whose replica stopped while it was queued. The earliest one is returned.
        """
        firsts = (shelf[0] for tag in _repeat_tags(ticket) if (shelf := self._on(_Shelf.KEPT_PLACES, scope, "", tag)))
        return min(firsts, key=_order, default=None)

    def _on(self, shelf: _Shelf, scope: str, key: str, part: str = "") -> Sequence[Claim]:
        return self._shelves.get((shelf, scope, key, part), ())


def _repeat_tags(ticket: Ticket) -> tuple[str, ...]:
    """The digests that this client request shares with its retries."""
    return *ticket.tags, *ticket.keys


def _keys_of(claim: Claim) -> Iterator[_Key]:
    scope, kind = claim.scope, claim.kind
    if kind is Kind.PLACE_KEPT:
        yield from ((_Shelf.KEPT_PLACES, scope, "", tag) for each in claim.call.tickets for tag in _repeat_tags(each))
    if not claim.boards:
        yield _Shelf.FORMAT_2_HOLDERS, scope, "", ""
    # An operator may have released some of a running call's boards (`freed`). The call is listed under those boards, so
    # that the next call to use one of them marks this call's result as out of date.
    if kind in (Kind.IN_USE, Kind.IN_DOUBT):
        yield from ((_Shelf.UNDELIVERED, scope, board, "") for board in claim.call.freed)
    for board in (each.key for each in claim.boards):
        if kind in (Kind.WAITING, Kind.PLACE_KEPT):
            yield _Shelf.QUEUE, scope, board, ""
            yield _Shelf.QUEUE, scope, board, claim.owner
        elif kind is not Kind.ENDED:
            yield _Shelf.HOLDERS, scope, board, ""
        else:
            if claim.until > claim.since:
                yield _Shelf.RESERVATIONS, scope, board, ""
            if claim.call.may_go_stale:
                yield _Shelf.UNDELIVERED, scope, board, ""
