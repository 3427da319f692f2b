"""A call's result or error. It is stored apart from the record, so that a large one is written once."""

from mcp_task_proxy.errors import StoreUnavailable, Undecided
from mcp_task_proxy.runtime import records
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.link import CallLink
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.replicas import Membership
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Entry
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.wire.values import Object, encode

_ON_ITS_WAY_SECONDS = 30


class Results:
    def __init__(self, buffer: WriteBuffer, membership: Membership, clock: Clock) -> None:
        self._buffer, self._membership, self._clock = buffer, membership, clock

    def save(self, live: LiveCall, retention_seconds: float) -> None:
        if live.payload is None or live.payload_saved is not None:
            return
        entry = Entry(records.result_key(live.call.id), encode(live.payload), retention_seconds)
        payload = live.payload = records.read_result(entry)  # shares the entry's bytes, and frees the upstream's
        live.payload_saved = False

        def done(*_: object) -> None:
            if live.payload is payload:
                live.payload_saved = True
                self.free(live)

        self._buffer.put(entry.key, lambda: entry, done)

    def free(self, live: LiveCall) -> None:
        """Let go of what no stream needs. Should the store lose it too, a task's upstream still has it."""
        if live.payload_saved and not live.watchers and (live.call.task_id or live.call.settled):
            live.payload = None

    async def load(self, live: LiveCall) -> Object | None:
        """From memory, the store or the upstream. None if all have lost it."""
        if live.payload is not None:
            return live.payload
        trouble: Exception | None = None
        try:
            if entry := await self._buffer.store.get(records.result_key(live.call.id)):
                return records.read_result(entry)
        except StoreUnavailable as error:
            trouble = error
        try:
            if live.call.task_id and (task := await live.driver.watch(CallLink(live))) and task.body:
                return task.body
        except UpstreamFailure as error:
            trouble = error
        call = live.call
        may_be_written = not call.task_id or self._clock.now() < call.since + _ON_ITS_WAY_SECONDS
        if trouble or (call.poller in self._membership.peers and may_be_written):
            raise Undecided(str(trouble or "another replica has the result"))
        return None
