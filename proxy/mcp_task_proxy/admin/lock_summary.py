"""Summarizes the locks for an operator, by rebuilding from stored records the lock table that a running proxy has."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf
from time import time
from typing import Literal, NamedTuple

import msgspec

from mcp_task_proxy.admin.summary import moment
from mcp_task_proxy.core.locks import turns
from mcp_task_proxy.core.locks.boards import Scopes, Values, scope_of
from mcp_task_proxy.core.locks.claims import Claim, Hold, Kind, claim_of, has_lapsed
from mcp_task_proxy.core.locks.table import LockTable
from mcp_task_proxy.core.record import Board, Call, Phase
from mcp_task_proxy.settings import Route

ID_PREFIX = "id:"
_ID_LENGTH = 12

State = Literal["in_use", "in_doubt", "reserved", "out_of_service", "free"]
_STATES: dict[Kind, State] = {
    Kind.OUT_OF_SERVICE: "out_of_service",
    Kind.IN_DOUBT: "in_doubt",
    Kind.IN_USE: "in_use",
    Kind.ENDED: "reserved",
}
"""The state shown for a board, by the kind of lock or reservation on it. If it has several, the first here wins."""


class Waiter(msgspec.Struct, frozen=True, rename="camel"):
    call_id: str
    tool: str
    caller: str
    since: datetime
    attached: bool


class LockSummary(msgspec.Struct, frozen=True, rename="camel"):
    """The state of one board: a device, or whatever else a call locks.

    A board that an operator has taken out of service may still be running an earlier call.
    """

    upstream: str
    """The name of the board's upstream or, if several upstreams share their locks, of their `lock_group`."""
    id: str
    """A short id for the board, which `locks hold` and `locks release` accept in place of its `values`."""
    name: str
    """The argument values that name the board, joined by spaces, or else `id` if `show_arguments` omits them."""
    values: Values
    state: State
    since: datetime | None
    until: datetime | None
    reason: str
    operator: str
    call_id: str
    tool: str
    caller: str
    needs_force: bool
    waiting: list[Waiter]


class Target(NamedTuple):
    scope: str
    board: Board

    @property
    def id(self) -> str:
        return ID_PREFIX + self.board.key[:_ID_LENGTH]


class Locks:
    def __init__(self, records: Sequence[Call | Hold], routes: Sequence[Route], alive: frozenset[str]) -> None:
        self._table, self._now, self._alive, scopes = LockTable(), time(), alive, Scopes(routes)
        self.scope_names = {scope_of(route.id, route.lock_group): route.lock_group or route.name for route in routes}
        for record in records:
            if (claim := claim_of(record, scopes, alive)) and not has_lapsed(claim, self._now):
                group = record.group if isinstance(record, Hold) else record.locking.group
                self.scope_names.setdefault(claim.scope, group or record.route)
                self._table.put(record.id, claim)

    def targets(self) -> list[Target]:
        """Every board that a call has locked or reserved, or that an operator took out of service.

        Each comes with the argument values that name it, if any stored record has them.
        """
        found: dict[tuple[str, str], Target] = {}
        for claim in sorted(self._table.claims.values(), key=lambda each: each.order):
            # A call stored by an older release (format 2) has no list of boards. Its `lock` is one hash of all the
            # values that it locks, so treat that hash as the key of a single board.
            for board in claim.boards or [Board(claim.call.lock)]:
                known = found.get((claim.scope, board.key))
                if not (known and known.board.values):
                    found[claim.scope, board.key] = Target(claim.scope, board)
        return list(found.values())

    def claims_on(self, target: Target) -> list[Claim]:
        """Everything that may keep another caller from using the target board.

        That is a running call's lock, an operator's hold (the board is out of service), or a reservation, which keeps
        the board for the same caller for a while after a call.
        """
        return [*self._holders(target), *self._table.reservations(*target, self._now)]

    def is_followed(self, claim: Claim) -> bool:
        """Whether the call that has this lock is still running, and a live proxy is tracking its progress."""
        return claim.kind is Kind.IN_USE and claim.call.poller in self._alive and claim.call.phase is not Phase.PARKED

    def summary(self, target: Target) -> LockSummary:
        reservation = turns.reservation_on(*target, self._table, self._now)
        claims = [*self._holders(target), *filter(None, [reservation])]
        claims.sort(key=lambda each: list(_STATES).index(each.kind))
        first = claims[0] if claims else None
        hold = first.record if first and isinstance(first.record, Hold) else None
        call = next((each.record for each in claims if isinstance(each.record, Call)), None)
        state = _STATES[first.kind] if first else "free"
        is_followed = first is not None and self.is_followed(first)
        if state == "in_use" and not is_followed:
            state = "in_doubt"
        return LockSummary(
            upstream=self.scope_names[target.scope],
            id=target.id,
            name=" ".join(target.board.values) or target.id,
            values=target.board.values,
            state=state,
            since=moment(first.since) if first else None,
            until=moment(first.until) if first and first.until < inf else None,
            reason=hold.reason if hold else _trouble(call, state) if call else "",
            operator=hold.operator if hold else "",
            call_id=call.id if call else "",
            tool=call.name if call else "",
            caller=call.who if call else "",
            needs_force=is_followed,
            waiting=[self._waiter(each) for each in self._table.queue(*target)],
        )

    def _holders(self, target: Target) -> Iterator[Claim]:
        yield from self._table.holders(*target)
        yield from self._table.format_2_holders(target.scope, [target.board.values], target.board.key)

    def _waiter(self, claim: Claim) -> Waiter:
        call = claim.call
        return Waiter(call.id, call.name, call.who, moment(claim.since), call.is_attached_at(self._alive))


def _trouble(call: Call, state: State) -> str:
    if state != "in_doubt":
        return f"polls of the task are failing: {call.failure}" if call.failing_since else ""
    if call.outcome:
        return ": ".join(filter(None, (f"the call ended as {call.outcome}", call.detail)))
    if call.phase is Phase.PARKED:
        return "the task cannot be polled until its client returns with credentials"
    return (
        f"polls of the task failed: {call.detail}" if call.phase is Phase.UNREACHABLE else "no proxy follows the call"
    )
