"""A call's result or error. It is stored apart from the record, so that a large one is written once.

A large one has a share of the memory budget for as long as it is in memory, and leaves as soon as it can be read back.
"""

import asyncio

from mcp_task_proxy.budget import Pool, Share
from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime import records
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.poller import POLL_SECONDS
from mcp_task_proxy.runtime.replicas import Membership
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Entry
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.wire.values import Object, encode

_ON_ITS_WAY_SECONDS = 30
_FETCH_SECONDS = 5
_TURN_SECONDS = 3  # the response that waits for room has keepalives to send


class Results:
    def __init__(self, buffer: WriteBuffer, membership: Membership, pool: Pool, clock: Clock) -> None:
        self.pool = pool
        self._buffer, self._membership, self._clock = buffer, membership, clock
        self._shares: dict[LiveCall, Share] = {}
        buffer.on_large_failure = self._make_room

    def count(self, live: LiveCall) -> None:
        """A large result has just been read from the upstream."""
        if live.payload is not None and live.call.result_bytes and live not in self._shares:
            self._shares[live] = self.pool.share()
            self._shares[live].take_over(live.call.result_bytes)

    def stop_counting(self, live: LiveCall) -> None:
        if share := self._shares.get(live):
            share.release()

    def save(self, live: LiveCall, retention_seconds: float) -> None:
        if live.payload is None or live.payload_saved is not None:
            return
        payload, live.payload_saved = live.payload, False
        entry = Entry(records.result_key(live.call.id), encode(payload), retention_seconds)

        def done(*_: object) -> None:
            if live.payload is payload:
                live.payload_saved = True
                self.free(live)

        self._buffer.put(entry.key, lambda: entry, done)

    def free(self, live: LiveCall) -> None:
        """Let go of what no stream needs. A small result that no upstream has stays, in case the store loses it."""
        call = live.call
        is_spare = live.payload_saved and not live.watchers and (call.task_id or call.settled or call.result_bytes)
        if is_spare or live.payload is None:
            self.drop(live)

    def drop(self, live: LiveCall) -> None:
        live.payload = None
        if share := self._shares.pop(live, None):
            share.release()

    def _make_room(self) -> None:
        """The store is not taking large results. Others must not wait for one that is had elsewhere."""
        for live in list(self._shares) if self.pool.is_contended else ():
            if not live.watchers and (live.call.task_id or live.call.delivered):
                self._buffer.discard(records.result_key(live.call.id))
                live.payload_saved = None
                self.drop(live)

    async def load(self, live: LiveCall, share: Share) -> Object | None:
        """From memory, the store or the upstream. None if all have lost it. `share` covers what has to be fetched."""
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
        share.release()  # the upstream's answer takes its own
        try:
            # The store may be back sooner than an upstream that hangs.
            async with asyncio.timeout(_FETCH_SECONDS if trouble and not live.call.result_bytes else POLL_SECONDS):
                task = await live.driver.watch(CallLink(live)) if live.call.task_id else None
            if task and task.body:
                share.take_over(live.call.result_bytes)
                return task.body
        except (UpstreamFailure, TimeoutError) as error:
            trouble = trouble or error
        call = live.call
        # A small result is stored with its record, so a sender that is heard from has no more to give.
        is_held_up = not call.task_id and (call.result_bytes or call.poller not in self._membership.heard)
        may_be_written = is_held_up or self._clock.now() < call.since + _ON_ITS_WAY_SECONDS
        if trouble or (call.poller in self._membership.peers and may_be_written):
            raise Undecided(str(trouble or "another replica has the result"))
        return None
