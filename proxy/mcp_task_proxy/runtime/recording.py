"""Implements `record_first = "auto"`: a call is stored before it is sent if its tool is known to be slow."""

from cachetools import LRUCache

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Call
from mcp_task_proxy.digests import digest
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.store import Changes, Entry

_TAG = "slow-tools"
_PREFIX = "slow-tool:"
_REMEMBER_SECONDS = 30 * 24 * 3600
_RENEW_SECONDS = 24 * 3600
_MOST_TOOLS = 10_000


class SlowTools:
    """The tools that are known to be slow: on some replica, a recent call of each became a task or answered late."""

    def __init__(self, buffer: WriteBuffer, clock: Clock) -> None:
        self._buffer, self._clock = buffer, clock
        self._until: LRUCache[str, float] = LRUCache(_MOST_TOOLS)

    def has(self, upstream_id: str, tool: str) -> bool:
        return bool(self._until) and self._until.get(_key(upstream_id, tool), 0) > self._clock.now()

    def remember(self, call: Call) -> None:
        key, until = _key(call.upstream, call.name), self._clock.now() + _REMEMBER_SECONDS
        if call.method == TOOL_CALL and self._until.get(key, 0) < until - _RENEW_SECONDS:
            self._save(key, until)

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


async def try_to_record(repository: Repository, live: LiveCall) -> None:
    """Store the call before it is sent. If the store cannot take it, the call is sent all the same."""
    live.apply(on.Held())
    await repository.committed(live)
