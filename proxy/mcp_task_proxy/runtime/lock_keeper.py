"""Keeps this replica's lock table up to date, and carries out what `core.locks` decides."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from logging import WARNING

from msgspec.structs import replace

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.locks import turns
from mcp_task_proxy.core.locks.boards import Named, Scopes, shown_in
from mcp_task_proxy.core.locks.claims import Claim, Hold, Kind, claim_of, has_lapsed
from mcp_task_proxy.core.locks.table import LockTable
from mcp_task_proxy.core.record import TOOL_CALL, Board, Call, Locking, Phase, Reason, Ticket
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.runtime import lock_records, records
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.replicas import TICK_SECONDS, ChangeFeed, Membership
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.settings import Route
from mcp_task_proxy.store import Changes, Entry

_PLACES_SHOWN_AT_ONCE = 10
"""When a queue moves, this many calls at its front are woken to show their new places.

The rest show theirs with their next keepalive, so that one change does not wake a whole queue.
"""
_ORPHAN_SECONDS = 2
_LOOK_SECONDS = 0.05


class LockKeeper:
    def __init__(
        self,
        repository: Repository,
        buffer: WriteBuffer,
        membership: Membership,
        feed: ChangeFeed,
        deadlines: Deadlines,
        clock: Clock,
    ) -> None:
        self._repository, self._buffer, self._membership, self._feed = repository, buffer, membership, feed
        self._deadlines, self._clock = deadlines, clock
        self._table, self._scopes, self._alive = LockTable(), Scopes(()), membership.alive
        self._others: dict[str, Entry] = {}
        """The store entries, by record id, that claim a board but are not among the repository's calls.

        An example is a hold, by which an operator takes a board out of service.
        """
        self._warned: set[str] = set()
        repository.on_lock_change = self._note_own

    # These methods queue a call until it can lock its boards.

    def admit(self, call: Call, boards: Named, ticket: Ticket) -> None:
        """Set a new call's place in the queue for its boards.

        A retry inherits any place that was kept for its earlier try. Raises `Refused` if it is already certain that the
        call cannot get its boards in time.
        """
        if not (call.lock and (claim := claim_of(call, self._scopes, self._alive))):
            return
        now = self._clock.now()
        if behind := tuple(each.call.id for each in self._table.format_2_holders(claim.scope, boards.each, call.lock)):
            call.locking = replace(call.locking, behind=behind)
        if (kept := self._table.kept_place(claim.scope, ticket)) and not has_lapsed(kept, now):
            call.locking = replace(call.locking, queued_at=kept.since)
            claim = claim._replace(since=kept.since)
        if why := turns.refusal(claim, self._table, now):
            raise Refused(why)

    async def take_turn(self, live: LiveCall) -> None:
        """Wait until the call has locked its boards, and is stored as SENDING.

        Raises `Refused` if the call ends in the queue instead.
        """
        await self._take_over_kept_place(live.call)
        while live.call.phase is Phase.QUEUED:
            has_store = self._buffer.healthy and self._feed.reachable
            here = turns.Replica(self._table, self._alive, has_store, self._deadlines.draining)
            turn = turns.next_turn(live.call, here, self._clock.now())
            if isinstance(turn, turns.Stay):
                live.apply(on.Queued())
                await live.runner_waker.sleep(turn.until - self._clock.now())
                continue
            live.apply(turn)
            if isinstance(turn, on.TurnTaken) and await self._confirm(live):
                return
        raise Refused(live.call.detail)

    async def _confirm(self, live: LiveCall) -> bool:
        """Check that no other replica locked the call's boards at the same moment. Returns whether to send the call.

        The call has just left the queue. It is stored as SENDING, and then the other replicas' records are read. If
        another call wins one of the boards, or the store fails, this call goes back to the queue or ends.
        """
        is_stored = await self._repository.committed(live)
        while is_stored and (not live.call.lock or await self._feed.sync(self._clock.now())):
            match turns.confirm(live.call, self._table, self._clock.now()):
                case turns.Send(stale):
                    await self._supersede(stale)
                    return True
                case turns.Stay(until):
                    await live.runner_waker.sleep(min(until - self._clock.now(), _LOOK_SECONDS))
                case event:
                    live.apply(event)
                    return False
        live.apply(turns.without_store(live.call, self._clock.now()))
        # A store that is only partly working may fail again at once, so pause before the caller tries again.
        if not live.call.outcome:
            await asyncio.sleep(TICK_SECONDS)
        return False

    async def _take_over_kept_place(self, call: Call) -> None:
        """If the call is a retry that inherited its earlier try's place in the queue, mark that place as used."""
        mine = self._table.claims.get(call.id)
        kept = mine and self._table.kept_place(mine.scope, call.tickets[0])
        if mine and kept and kept.since == mine.since:
            self._put(kept.record.id, None)
            await self._supersede([kept.call])

    async def _supersede(self, calls: Sequence[Call]) -> None:
        """Record in the store that a later call has used these calls' boards, or has taken their places in a queue."""
        for call in calls:
            try:
                live = await self._repository.get(call.id)
            # Only a call that is not in memory needs the store. Such a call ended in the queue, and its place was kept
            # for a retry. It is safe to leave it unmarked, since that place soon expires by itself.
            except StoreUnavailable:
                continue
            if live:
                live.apply(on.Superseded())
        if calls:
            await self._buffer.committed()

    async def outlast_orphan(self, live: LiveCall) -> bool:
        """If the call is queued at a replica that has died, wait briefly for a live replica to end the call.

        Returns whether the call has ended unsent because its replica stopped. A retry must then start a new call.
        """
        give_up_at = self._clock.now() + _ORPHAN_SECONDS
        while turns.is_orphan(live.call, self._membership.alive) and self._clock.now() < give_up_at:
            await asyncio.sleep(_LOOK_SECONDS)
        return live.call.reason is Reason.STOPPED_IN_QUEUE

    def place(self, call: Call) -> int:
        """The call's number in the queue, or 0 if it is in none."""
        claim = self._table.claims.get(call.id) if call.phase is Phase.QUEUED and call.held else None
        return self._table.place(claim) if claim else 0

    def wake_all(self) -> None:
        self._wake(claim for claim in self._table.claims.values() if claim.kind is Kind.WAITING)

    # These methods keep the table of locks up to date.

    def configure(self, routes: Sequence[Route]) -> None:
        self._scopes = Scopes(routes)
        self._rebuild()
        self._lock_calls_in_flight(self._repository.calls.values())

    async def take_in(self, changes: Changes) -> None:
        """Update the lock table from the store's changes to operators' holds, and to calls that are not in memory.

        A hold takes a board out of service. Call `Repository.take_in` with the same changes first, since this method
        relies on it for the calls that are in memory.
        """
        entries, calls = changes.entries, self._repository.calls
        if changes.missed:
            entries = await lock_records.read_all(self._buffer.store)
            stored = {entry.key for entry in entries}
            for record_id, entry in list(self._others.items()):
                if entry.key not in stored and changes.lost:
                    self._write_back(record_id, entry)
                elif entry.key not in stored:
                    self._forget_other(record_id)
        changed = []
        for entry in entries:
            record_id = entry.key.partition(":")[2]
            if record_id in calls:
                changed.append(calls[record_id])
            elif records.LOCKS in entry.tags and (record := lock_records.read(entry)):
                self._others[record_id] = entry
                self._note(record)
            elif record_id in self._others:
                self._forget_other(record_id)
        self._lock_calls_in_flight(calls.values() if changes.missed else changed)

    def on_heartbeat(self, speaks_for: Callable[[LiveCall], bool]) -> None:
        """Update the lock table for replicas that came or went, and for reservations, places and locks that expired.

        `speaks_for` says whether this replica is the one that should release a call's expired lock.
        """
        if self._alive != self._membership.alive:
            self._alive = self._membership.alive
            self._rebuild()
            self.wake_all()
        now = self._clock.now()
        for record_id, claim in list(self._table.claims.items()):
            live = self._repository.calls.get(record_id)
            if live and claim.kind is Kind.WAITING:
                continue  # A queued call watches its own time limits, so a long queue needs no checks here.
            if not (live or record_id in self._others or claim.kind in (Kind.ENDED, Kind.PLACE_KEPT)):
                self._put(record_id, None)  # The repository has forgotten the call, so its claim goes too.
            elif has_lapsed(claim, now):
                if not (live and live.call.may_go_stale):
                    self._forget_other(record_id)
            elif claim.kind in (Kind.IN_USE, Kind.IN_DOUBT) and now >= claim.until and live and speaks_for(live):
                live.apply(on.Released(expired=True))

    def _note_own(self, call: Call) -> None:
        self._others.pop(call.id, None)
        self._note(call)

    def _note(self, record: Call | Hold) -> None:
        self._put(record.id, claim_of(record, self._scopes, self._alive))

    def _put(self, record_id: str, claim: Claim | None) -> None:
        before, now = self._table.claims.get(record_id), self._clock.now()
        self._table.put(record_id, claim)
        # If only the call's record changed, as with a task's new status, the locks are as before. So no queued call
        # needs waking.
        if before and claim and before._replace(record=claim.record) == claim:
            return
        for each in filter(None, (before, claim)):
            self._wake(turns.to_wake(each, self._table, now))
            for board in each.boards:
                self._tell_of_queue(each, board)

    def _tell_of_queue(self, changed: Claim, board: Board) -> None:
        """After a change to the queue for a board, wake the calls that the change affects.

        The call that has locked the board polls faster while another waits. The first few waiting calls tell their
        clients their new places.
        """
        table, scope = self._table, changed.scope
        for holder in table.holders(scope, board):
            if live := self._repository.calls.get(holder.record.id):
                had_queue, live.has_queue = live.has_queue, any(table.queue(scope, b) for b in holder.boards)
                if live.has_queue and not had_queue:
                    live.runner_waker.wake()
        if changed.kind is Kind.WAITING:
            first = islice(table.queue(scope, board), _PLACES_SHOWN_AT_ONCE)
            self._wake(waiting for waiting in first if waiting.order > changed.order)

    def _wake(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if live := self._repository.calls.get(claim.record.id):
                live.notify()

    def _rebuild(self) -> None:
        for claim in list(self._table.claims.values()):
            self._note(claim.record)

    def _forget_other(self, record_id: str) -> None:
        self._others.pop(record_id, None)
        self._put(record_id, None)

    def _write_back(self, record_id: str, entry: Entry) -> None:
        """Restore a lock's entry that the store seems to have lost, or forget it if the store shows it was released."""

        def done(_: Entry, stored: Entry | None) -> None:
            if stored and records.LOCKS not in stored.tags and self._others.get(record_id) is entry:
                self._forget_other(record_id)

        self._buffer.put(entry.key, lambda: entry._replace(replaces=""), done)

    def _lock_calls_in_flight(self, calls: Iterable[LiveCall]) -> None:
        """Lock the boards of running calls that began before their tool was configured with a lock.

        That is possible only if a call's record has the arguments that name its boards. Otherwise a warning is logged.
        """
        for live in list(calls):
            call, route = live.call, live.upstream.route
            if not route.has_lock or call.outcome or call.locking.queued_at or call.method != TOOL_CALL:
                continue
            policy = route.policy(call.name)
            if boards := shown_in(call, policy):
                live.apply(on.Locked(Locking(boards, route.lock_group, queued_at=call.started_at)))
            elif policy.takes_lock and not call.lock and call.id not in self._warned:
                self._warned.add(call.id)
                event = "a call that began before its lock was configured holds none, so another may overlap it"
                remedy = "keep its board out of service with `locks hold` until it ends"
                log(WARNING, event, call=call.id, tool=call.name, upstream=route.name, remedy=remedy)
