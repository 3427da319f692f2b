"""Putting a call in the store before it is sent, and taking its lock there."""

import asyncio

from cachetools import LRUCache

from mcp_task_proxy.core import answers
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Call, Phase
from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.replicas import ChangeFeed
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Changes, Entry

_TAG = "slow-tools"
_PREFIX = "slow-tool:"
_REMEMBER_SECONDS = 30 * 24 * 3600
_RENEW_SECONDS = 24 * 3600
_MOST_TOOLS = 10_000
_RACE_SECONDS = 2
_LOOK_SECONDS = 0.05

NO_STORE = "it must be recorded first, and the proxy's store is unavailable"


class SlowTools:
    """The tools that have lately made a task or been held, on any replica."""

    def __init__(self, buffer: WriteBuffer, clock: Clock) -> None:
        self._buffer, self._clock = buffer, clock
        self._until: LRUCache[str, float] = LRUCache(_MOST_TOOLS)

    def has(self, upstream_id: str, tool: str) -> bool:
        return bool(self._until) and self._until.get(_key(upstream_id, tool), 0) > self._clock.now()

    def remember(self, call: Call) -> None:
        key, until = _key(call.upstream, call.name), self._clock.now() + _REMEMBER_SECONDS
        if call.method == TOOL_CALL and self._until.get(key, 0) < until - _RENEW_SECONDS:
            self._save(key, until)

    def observe(self, live: LiveCall, event: on.Event) -> None:
        if type(event) is on.TaskCreated:
            self.remember(live.call)

    async def take_in(self, changes: Changes) -> None:
        store = self._buffer.store
        for key, until in list(self._until.items()) if changes.lost else ():
            self._save(key, until)
        for entry in await store.read(await store.find(_TAG)) if changes.missed else changes.entries:
            if entry.key.startswith(_PREFIX):
                self._until[entry.key] = self._clock.now() + entry.ttl

    def _save(self, key: str, until: float) -> None:
        self._until[key] = until
        self._buffer.put(key, lambda: Entry(key, b"", max(until - self._clock.now(), 0), (_TAG,)))


def _key(upstream_id: str, tool: str) -> str:
    return _PREFIX + digest(upstream_id.encode(), tool)


class Recorder:
    def __init__(self, repository: Repository, feed: ChangeFeed, clock: Clock) -> None:
        self._repository, self._feed, self._clock = repository, feed, clock

    def check_lock(self, lock: str) -> None:
        for holder in self._repository.holding(lock):
            raise Refused(answers.busy(holder.call))

    async def try_to_record(self, live: LiveCall) -> None:
        live.apply(on.Held())
        await self._repository.committed(live)

    async def record(self, live: LiveCall) -> None:
        live.apply(on.Held())
        if not await self._repository.committed(live):
            raise Refused(NO_STORE)
        if live.call.lock:
            await self._take_lock(live)

    async def _take_lock(self, live: LiveCall) -> None:
        """The record is the lock. Each call writes its own and then looks, so of two, at least one sees the other.

        If both do, the one with the higher id gives way.
        """
        give_up_at = self._clock.now() + _RACE_SECONDS
        while await self._feed.sync(self._clock.now()):
            rivals = [each.call for each in self._repository.holding(live.call.lock) if each is not live]
            if not rivals:
                return
            may_give_way = all(each.phase is Phase.SENDING and each.id > live.call.id for each in rivals)
            if not may_give_way or self._clock.now() > give_up_at:
                raise Refused(answers.busy(rivals[0]))
            await asyncio.sleep(_LOOK_SECONDS)
        raise Refused(NO_STORE)
