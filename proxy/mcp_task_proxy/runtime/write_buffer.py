"""Queues writes to the store, and commits them in groups. While the store fails, they wait in memory."""

import asyncio
from collections.abc import Callable
from logging import ERROR, INFO
from typing import NamedTuple

from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.logs import log
from mcp_task_proxy.store import Entry, Store
from mcp_task_proxy.store.formats import LARGE_VALUE_BYTES

_GATHER_SECONDS = 0.01
_RETRY_SECONDS = 0.5
_LARGE_RETRY_SECONDS = 2
_RETRIES_PER_WARNING = 60
_CONFLICT_ROUNDS = 5


class _Write(NamedTuple):
    entry: Callable[[], Entry]
    done: Callable[[Entry, Entry | None], None]


class WriteBuffer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.healthy = True
        self.mark = 0
        """How many times `put` has been called, which is also the serial number of the latest write."""
        self.committed_mark = 0
        """The serial number (see `mark`) up to which all writes have reached the store.

        Large entries are not covered, since they are written separately.
        """
        self.on_large_failure: Callable[[], None] = lambda: None
        self._waiting: dict[str, _Write] = {}
        self._writing: dict[str, _Write] = {}
        self._large: dict[str, _Write] = {}
        """The large entries that are waiting.

        They are written one at a time, by a loop of their own, so that one which the store has no room for does not
        delay the small ones.
        """
        self._takes_large = True
        self._work, self._large_work, self._attempt = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def put(
        self,
        key: str,
        entry: Callable[[], Entry],
        done: Callable[[Entry, Entry | None], None] = lambda written, stored: None,
    ) -> None:
        """Queue a write, in place of any that is waiting for the same key.

        `entry` is called only when the write is made, so a burst of changes is encoded once. Afterwards `done` gets
        the entry that was sent and, if its compare-and-set failed, the entry that the store has instead.
        """
        self._waiting[key] = _Write(entry, done)
        self.mark += 1
        self._work.set()

    def discard(self, key: str) -> None:
        for queue in (self._waiting, self._writing, self._large):
            queue.pop(key, None)

    def is_pending(self, key: str) -> bool:
        return key in self._waiting or key in self._writing or key in self._large

    async def committed(self, key: str = "") -> bool:
        """Wait until the store has every small entry put so far, and the entry of `key` even if that is large.

        Returns whether it has them. While the store is failing, this returns False without waiting.
        """
        mark = self.mark
        while self.healthy and (self.committed_mark < mark or (key in self._large and self._takes_large)):
            await self._attempt.wait()
        return self.committed_mark >= mark and key not in self._large

    def _warn(self, error: StoreUnavailable) -> None:
        consequence = "calls are held in memory only, and a restart now would lose them"
        log(ERROR, "store unavailable", store=self.store.location, reason=error, consequence=consequence)

    async def run(self) -> None:
        failures = 0
        while True:
            await self._work.wait()
            try:
                await self._flush()
            except StoreUnavailable as error:
                if failures % _RETRIES_PER_WARNING == 0:
                    self._warn(error)
                failures += 1
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if failures:
                    log(INFO, "store is back", store=self.store.location)
                failures = 0
                await asyncio.sleep(_GATHER_SECONDS)

    async def run_large(self) -> None:
        failures = 0
        while True:
            await self._large_work.wait()
            self._large_work.clear()
            if failure := await self._flush_large():
                if failures % _RETRIES_PER_WARNING == 0:
                    log(ERROR, "the store has not taken a large result", store=self.store.location, reason=failure)
                failures += 1
                self.on_large_failure()
                await asyncio.sleep(_LARGE_RETRY_SECONDS)
                self._large_work.set()
            else:
                failures = 0

    async def flush_all(self) -> None:
        """Try once to write all that is queued. Call this at shutdown, after `run` and `run_large` have ended."""
        if self._waiting:
            await self._flush()
        if failure := await self._flush_large():
            raise failure

    async def _flush(self) -> None:
        self._work.clear()
        mark, self._writing, self._waiting = self.mark, self._waiting, {}
        try:
            for _ in range(_CONFLICT_ROUNDS):
                refused = await self._write_small()
                self._writing = {key: self._waiting.pop(key) for key in refused if key in self._waiting}
                if not self._writing:
                    self.committed_mark = mark
                    break
            self.healthy = True
        except Exception:
            self.healthy = False
            raise
        finally:
            if self._writing:
                self._waiting, self._writing = self._writing | self._waiting, {}
                self._work.set()
            self._end_attempt()

    def _end_attempt(self) -> None:
        self._attempt.set()
        self._attempt = asyncio.Event()

    async def _write_small(self) -> list[str]:
        entries = {key: write.entry() for key, write in self._writing.items()}
        for key in [key for key, entry in entries.items() if len(entry.value) > LARGE_VALUE_BYTES]:
            del entries[key]
            self._large[key] = self._writing.pop(key)
            self._large_work.set()
        refused = await self.store.write(list(entries.values())) if entries else {}
        written, self._writing = self._writing, {}
        for key, write in written.items():
            write.done(entries[key], refused.get(key))
        return list(refused)

    async def _flush_large(self) -> StoreUnavailable | None:
        failure = None
        for key in list(self._large):
            if (write := self._large.get(key)) is None:
                continue
            entry = write.entry()
            try:
                refused = await self.store.write([entry])
            except StoreUnavailable as error:
                failure = error
            else:
                if self._large.get(key) is write:
                    del self._large[key]
                write.done(entry, refused.get(key))
                # If another replica wrote the key first, `done` has queued a merged entry. Move that to `_large`, so
                # that `committed` goes on waiting for the key.
                if refused and key in self._waiting:
                    self._large[key] = self._waiting.pop(key)
                    self._large_work.set()
            self._takes_large = failure is None
            self._end_attempt()
        # The flag is also set after the loop, which does not run at all if the entries that failed have been discarded.
        self._takes_large = failure is None
        return failure
