"""Keeping calls' results and errors: in memory while they are needed, and otherwise in the store.

A result is stored apart from its call's record, so that it is written only once. A large result has a share of the
memory budget while it is in memory, and leaves memory as soon as it can be read back. Small results take no share, so
that they never wait for large ones, but there are bounds on how many of them pile up.
"""

import asyncio

from mcp_task_proxy.budget import Allowance, Share
from mcp_task_proxy.core.record import WITH_PAYLOAD, Call
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime import records
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.poller import POLL_SECONDS
from mcp_task_proxy.runtime.replicas import Membership
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Entry
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.wire.values import Object, encode, size

_ON_ITS_WAY_SECONDS = 30
"""For this long after a call ends, a result that is missing from the store may still be being written by a peer."""
_FETCH_SECONDS = 5
_TURN_SECONDS = 3
"""A response waits at most this long for memory to load a result into. Then it sends any keepalive, and tries again."""


class _Tally:
    """Calls with the sizes of their results, oldest first, and the sum of those sizes."""

    def __init__(self) -> None:
        self.sizes: dict[LiveCall, int] = {}
        self.total = 0

    def add(self, live: LiveCall) -> None:
        if live not in self.sizes:
            self.sizes[live] = size(live.payload)
            self.total += self.sizes[live]

    def discard(self, live: LiveCall) -> None:
        self.total -= self.sizes.pop(live, 0)


def _upstream_keeps(call: Call) -> bool:
    """Whether the call's result can be fetched from the upstream again.

    An MCP task's result can. That of a job (an operation followed through the server's own status tool) cannot, since
    reading it may consume it, and the job's id may have been reused.
    """
    return bool(call.task_id) and not call.is_job


class Results:
    def __init__(self, buffer: WriteBuffer, membership: Membership, allowance: Allowance, clock: Clock) -> None:
        self._allowance = allowance
        self._most_small_bytes = allowance.capacity // 2
        self._buffer, self._membership, self._clock = buffer, membership, clock
        self._shares: dict[LiveCall, Share] = {}
        self._unstored, self._spares = _Tally(), _Tally()
        """These two tallies count the small results that are in memory.

        `_unstored` has those not yet written to the store. `_spares` has those that were written, and are kept only in
        case the store loses them.
        """
        self._spooled: set[LiveCall] = set()
        """Calls whose stream sends the result from a temporary file, and so no longer needs it in memory."""
        self._turn = asyncio.Lock()
        buffer.on_large_failure, allowance.throttle = self._make_room, self._wait_for_store

    def count(self, live: LiveCall) -> None:
        """Give a large result that has just been read from the upstream its share of the memory budget."""
        if live.payload is not None and live.call.result_bytes and live not in self._shares:
            self._shares[live] = self._allowance.share()
            self._shares[live].take_over(live.call.result_bytes)

    def stop_counting(self, live: LiveCall) -> None:
        if share := self._shares.get(live):
            share.release()

    def save(self, live: LiveCall, settings: Settings) -> None:
        if live.payload is None or live.payload_saved is not None:
            return
        payload, live.payload_saved = live.payload, False
        live.payload_kept = self._should_keep(live)
        entry = Entry(records.result_key(live.call.id), encode(payload), self._ttl(live, settings))
        if not live.call.result_bytes:
            self._unstored.add(live)

        def done(*_: object) -> None:
            self._unstored.discard(live)
            if live.payload is payload:
                live.payload_saved = True
                self.free(live)
            self.renew(live, settings)

        self._buffer.put(entry.key, lambda: entry, done)

    async def _wait_for_store(self) -> None:
        """Delay the caller while the small results that are not yet stored take more than `_most_small_bytes`.

        This keeps polls from fetching results faster than the store can take them. Callers are let through one at a
        time, so that each one's check can count the results that those before it have added.
        """
        if self._turn.locked() or self._unstored.total > self._most_small_bytes:
            async with self._turn:
                await asyncio.sleep(0)
                if self._unstored.total > self._most_small_bytes:
                    await self._buffer.committed()

    def spooled(self, live: LiveCall) -> None:
        """Note that a stream has copied the result to a temporary file, so that it may leave memory once stored."""
        self._spooled.add(live)
        self.free(live)

    def renew(self, live: LiveCall, settings: Settings) -> None:
        """Update a stored result's expiry: later if it turns out to be undelivered, and sooner on delivery."""
        key = records.result_key(live.call.id)
        is_stored = live.call.outcome in WITH_PAYLOAD and not self._buffer.is_pending(key)
        if is_stored and live.payload_kept != self._should_keep(live):
            live.payload_kept = not live.payload_kept
            self._buffer.put(
                key,
                lambda: Entry(key, b"", self._ttl(live, settings), ttl_only=True),
                lambda *_: self.renew(live, settings),
            )

    def _should_keep(self, live: LiveCall) -> bool:
        """Whether the stored result should get the longer expiry that is meant for results which no client has got.

        A result whose client is connected does not get it. That result is about to be delivered, and a second write
        would then be needed to shorten the expiry again.
        """
        call = live.call
        is_being_delivered = not (live.payload_kept or call.in_doubt) and call.is_attached_at(self._membership.alive)
        return bool(call.outcome) and records.is_kept(call) and not is_being_delivered

    def _ttl(self, live: LiveCall, settings: Settings) -> float:
        ttl = settings.retention_seconds + max(live.call.keys.values(), default=0)
        return max(ttl, settings.keep_undelivered_seconds) if live.payload_kept else ttl

    def free(self, live: LiveCall) -> None:
        """Drop the result from memory if the store has it and no stream needs it.

        A small result that no client has collected, and that cannot be fetched from the upstream again, stays as a
        spare in case the store loses it. The oldest spares are dropped when there are too many.
        """
        call = live.call
        is_unneeded = live.payload_saved and (not live.watchers or live in self._spooled)
        if live.payload is None or (is_unneeded and (_upstream_keeps(call) or call.settled or call.result_bytes)):
            self.drop(live)
        elif is_unneeded:
            self._spares.add(live)
            while self._spares.total > self._most_small_bytes:
                self._spares.discard(oldest := next(iter(self._spares.sizes)))
                # If `payload_saved` has been cleared, the store has lost this result. Keep it, to write it again.
                if oldest.payload_saved:
                    self.drop(oldest)

    def drop(self, live: LiveCall) -> None:
        live.payload = None
        self._unstored.discard(live)
        self._spares.discard(live)
        self._spooled.discard(live)
        if share := self._shares.pop(live, None):
            share.release()

    def _make_room(self) -> None:
        """If memory is short, drop the large results that have yet to be stored, where that loses nothing.

        Nothing is lost if a result was delivered, or can be fetched from the upstream again. This is called when the
        store refuses a large write, since such results would otherwise stay in memory until it recovers.
        """
        for live in list(self._shares) if self._allowance.is_contended else ():
            if (not live.watchers or live in self._spooled) and (_upstream_keeps(live.call) or live.call.delivered):
                self._buffer.discard(records.result_key(live.call.id))
                live.payload_saved = None
                self.drop(live)

    async def load(self, live: LiveCall, share: Share) -> Object | None:
        """The call's result, from memory, the store or the upstream, or None if they have all lost it.

        `share` is a reservation in the memory budget, and grows to cover a result that has to be fetched. Raises
        `Undecided` if the caller should try again.
        """
        if live.payload is not None:
            return live.payload
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                await share.cover(live.call.result_bytes)
        except TimeoutError:
            raise Undecided("the result is waiting its turn for memory (max_buffered_mib)") from None
        trouble: Exception | None = None
        try:
            if entry := await self._buffer.store.get(records.result_key(live.call.id)):
                return await offload(len(entry.value), records.read_result, entry)
        except StoreUnavailable as error:
            trouble = error
        # Give the memory back first, because reading the upstream's answer reserves memory for itself.
        share.release()
        try:
            # If the store has just failed, a small result gets a short timeout here. Trying the store again may be
            # quicker than waiting for an upstream that hangs.
            async with asyncio.timeout(_FETCH_SECONDS if trouble and not live.call.result_bytes else POLL_SECONDS):
                task = await live.driver.watch(CallLink(live)) if _upstream_keeps(live.call) else None
            if task and task.body:
                share.take_over(live.call.result_bytes)
                return task.body
        except (UpstreamFailure, TimeoutError) as error:
            trouble = trouble or error
        call = live.call
        # The result was not found, but the replica that polled the call may still be about to store it. If that replica
        # is alive, try again later: either the call has only just ended, or that replica has the only copy and may be
        # slow to store it, because the result is large or its writes are failing.
        is_held_up = not _upstream_keeps(call) and (call.result_bytes or call.poller not in self._membership.heard)
        may_be_written = is_held_up or self._clock.now() < call.since + _ON_ITS_WAY_SECONDS
        if trouble or (call.poller in self._membership.peers and may_be_written):
            raise Undecided(str(trouble or "another replica has the result"))
        return None
