"""Tracks the other replicas that use the store, and how far this replica has read their changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from logging import ERROR
from math import inf
from typing import NamedTuple

from mcp_task_proxy.core.rejoin import View
from mcp_task_proxy.errors import StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Changes

TICK_SECONDS = 0.25
_SILENT_SECONDS = 2
_GIVEN_UP_SECONDS = 4.5
"""A request stops waiting for another replica's changes if that replica's heartbeat count stalls for this long.

This is just over the time for which Redis lists a silent replica as alive, so a killed one is known dead by then.
"""


class _Peer(NamedTuple):
    beat: int
    changed_at: float


class Membership:
    """Tracks which other replicas are alive, by the heartbeats that each sends to the store.

    A heartbeat carries a count, the beat. A replica raises its beat only when all the writes that it had queued at the
    previous rise have been stored. So a rising beat shows that the replica lives, and that its writes get through.
    """

    def __init__(self, buffer: WriteBuffer, clock: Clock) -> None:
        self.replica = buffer.store.replica
        self.peers: dict[str, _Peer] = {}
        self.heard = frozenset([self.replica])
        """This replica, and the peers whose recent heartbeats show that their writes are reaching the store."""
        self.is_shared = False
        """Whether this replica has ever had a peer. It stays true, since a peer that vanished may only have paused."""
        self.beating = False
        self.asked_at = -inf
        """When this replica sent the heartbeat whose reply gave the present `peers`."""
        self.is_idle: Callable[[], bool] = lambda: True
        self.on_clock_jump: Callable[[], None] = lambda: None
        self.on_heartbeat: Callable[[bool], None] = lambda changed: None
        self._buffer, self._clock = buffer, clock
        self._beat = self._mark = 0
        self._in_touch_since = self._assessed_at = clock.now()

    @property
    def alive(self) -> frozenset[str]:
        return frozenset([self.replica, *self.peers])

    @property
    def in_touch_since(self) -> float:
        """Since when this replica has had every peer's changes. It is infinite while some may be missing."""
        stalled = self.peers and self._clock.now() > self._assessed_at + _SILENT_SECONDS
        return inf if stalled else self._in_touch_since

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self.heartbeat()
            except UpgradeBlocked:
                self._assess(changed=False)

    async def heartbeat(self) -> None:
        clock, before = self._clock, set(self.peers)
        asked_at, advances = clock.now(), self._buffer.committed_mark >= self._mark
        try:
            peers, store_time = await self._buffer.store.heartbeat(self._beat + advances)
        except UpgradeBlocked:
            raise
        except StoreUnavailable:
            self.beating = False
        else:
            if advances:
                self._beat, self._mark = self._beat + 1, self._buffer.mark
            took = clock.now() - asked_at
            if took < _SILENT_SECONDS and clock.follow(store_time + took / 2, may_step=self.is_idle()):
                # The clock jumped, as after the machine has slept, so this replica may have missed its peers' changes.
                self._in_touch_since = inf
                self.on_clock_jump()
            self.beating, self.asked_at, known = True, clock.now() - took, self.peers
            self.is_shared |= bool(peers)
            self.peers = {
                name: known[name] if name in known and known[name].beat == beat else _Peer(beat, clock.now())
                for name, beat in peers.items()
            }
        self._assess(changed=before != set(self.peers))

    def _assess(self, *, changed: bool) -> None:
        now, before = self._clock.now(), (self.heard, self.in_touch_since)
        recent = (name for name, peer in self.peers.items() if self.beating and now < peer.changed_at + _SILENT_SECONDS)
        self.heard = frozenset([self.replica, *recent])
        self._in_touch_since = min(self.in_touch_since, now) if self.heard == self.alive else inf
        self._assessed_at = now
        self.on_heartbeat(changed or before != (self.heard, self._in_touch_since))


class ChangeFeed:
    """Reads other processes' changes from the store: a few times a second, and at once when a request needs them."""

    def __init__(self, buffer: WriteBuffer, membership: Membership, clock: Clock) -> None:
        self.reachable = False
        self.synced_from = -inf
        """This replica has read every change that was stored before this time."""
        self.unread: set[str] = set()
        """The ids of the upstreams whose stored calls have not been loaded yet.

        New tool calls to them are refused meanwhile, since one might repeat a stored call.
        """
        self.readers: list[Callable[[Changes], Awaitable[None]]] = []
        self._store, self._membership, self._clock = buffer.store, membership, clock
        self._partial = self._missed = self._lost = False
        self._log_failure = ThrottledLog(lines=1)
        self._waker, self._round = Waker(), asyncio.Event()

    async def catch_up(self, since: float) -> bool:
        """Wait until all that other replicas stored before `since` has been read. Returns False if that fails.

        Unlike `sync`, this returns True at once on a replica that has never had a peer.
        """
        return not self._membership.is_shared or await self.sync(since)

    async def sync(self, since: float) -> bool:
        """Wait until this replica has read every entry that other processes stored before the time `since`.

        Returns False if the store is unreachable, or may lack some of those entries.
        """
        while self.reachable and self.synced_from < since:
            self._waker.wake()
            await self._round.wait()
        return self.synced_from >= since and not self._partial

    async def run(self) -> None:
        while True:
            await self._waker.sleep(TICK_SECONDS)
            await self.read()

    async def read(self) -> None:
        began_at, more, reachable, unread = self._clock.now(), True, False, set(self.unread)
        self._missed |= bool(unread)
        try:
            while more:
                changes = await self._store.changes()
                # The store reports only once that changes were missed or entries lost. So both flags are kept until
                # every reader has run, in case one of them fails.
                self._missed, self._lost = self._missed or changes.missed, self._lost or changes.lost
                if changes.entries or self._missed:
                    missed, self._missed = self._missed, True
                    for reader in self.readers:
                        await reader(changes._replace(missed=missed, lost=self._lost))
                self._missed = self._lost = False
                self._partial, more = changes.partial, changes.more
            self.synced_from, reachable = began_at, True
            self.unread -= unread
        except StoreUnavailable as error:
            if unread:
                await self._fail_to_load(unread, error)
        finally:
            self.reachable = reachable
            self._round.set()
            self._round = asyncio.Event()

    async def _fail_to_load(self, unread: set[str], error: StoreUnavailable) -> None:
        """Log that these upstreams' stored calls could not be loaded.

        If the store does not exist at all, it has no calls to load, so the upstreams stop counting as unread.
        """
        consequence = "tool calls are refused until the store has been read"
        with suppress(StoreUnavailable):
            if not await self._store.exists():
                self.unread -= unread
                consequence = "it could not be created, so calls are held in memory only"
        self._log_failure(ERROR, "store unavailable", store=self._store.location, reason=error, consequence=consequence)


class RollCall:
    """Finds out which other replicas have stored all the changes that they had made when this object was created.

    It is not enough that the store lists a replica as alive, since a dead one stays listed for some seconds.
    """

    def __init__(self, membership: Membership, feed: ChangeFeed, clock: Clock) -> None:
        self._membership, self._feed, self._clock = membership, feed, clock
        self._since = clock.now()
        self._first_beats: dict[str, int] = {}
        self._heard = {membership.replica}

    async def view(self) -> View:
        membership, now = self._membership, self._clock.now()
        if membership.asked_at >= self._since:
            # A peer raises its beat (its heartbeat count) once it has stored the changes that it had made at the
            # previous rise. So the first rise after `_since` may cover only earlier changes, and it takes a second rise
            # to prove that all its changes up to `_since` are stored.
            beats = {name: peer.beat for name, peer in membership.peers.items() if name not in self._heard}
            news = {name for name, beat in beats.items() if beat >= self._first_beats.setdefault(name, beat) + 2}
            if news:
                await self._feed.sync(now)
                self._heard |= news if self._feed.synced_from >= now else set()
        unheard = {name: peer for name, peer in membership.peers.items() if name not in self._heard}
        hopeful = any(now < peer.changed_at + _GIVEN_UP_SECONDS for peer in unheard.values())
        return View(frozenset(self._heard), frozenset(unheard), hopeful and membership.beating and self._feed.reachable)
