"""The embedded store: one SQLite file, which the processes of one machine may share.

If the file is deleted it is created again, and the replicas write their entries back. A replica that has peers is
then *settling* for a moment: they may not have written back yet, so it does not trust that an entry is absent.
"""

import asyncio
import logging
import random
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from mcp_task_proxy.errors import StartupError, StoreUnavailable
from mcp_task_proxy.store import sqlite_queries as queries
from mcp_task_proxy.store.base import Changes, Entry, Health, Heartbeat
from mcp_task_proxy.store.formats import FORMAT, LARGE_VALUE_BYTES, newer_format, not_upgraded, older_proxy_running
from mcp_task_proxy.store.sqlite_file import error_code, format_of, is_contention, open_file, transaction, upgrade
from mcp_task_proxy.store.sqlite_presence import SETTLE_SECONDS, Presence

T = TypeVar("T")
log = logging.getLogger(__name__)

BUSY_SECONDS = 1.0
PURGE_SECONDS = 1.0


class _Lane:
    """A connection with a thread of its own, which runs the jobs given to it one at a time, in order."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, f"store-{name}")
        self.db: sqlite3.Connection | None = None
        self.file: tuple[int, int] | None = None
        self.files_lost = 0

    def disconnect(self) -> None:
        if self.db is not None:
            self.db.close()
        self.db = None


class SqliteStore:
    """A `Store` in which writes, reads, changes and heartbeats do not wait for each other."""

    def __init__(self, path: Path, *, verify: bool = True) -> None:
        self._path, self._verify = path.resolve(), verify
        self.replica = secrets.token_hex(8)
        self.secret = secrets.token_bytes(32)
        self.location = str(self._path)
        self._write_lane, self._read_lane, self._changes_lane = _Lane("write"), _Lane("read"), _Lane("changes")
        self._large_write = asyncio.Lock()
        """Admits one large write at a time to the writing thread, so that a small write never queues behind several."""
        self._presence = Presence(Path(f"{self._path}-replicas"), self.replica)
        self._presence_thread = ThreadPoolExecutor(1, "store-presence")
        self._checked_file: tuple[int, int] | None = None
        self._upgraded = self._closed = False
        self._settled_at = float("-inf")
        self._emptied_at = 0.0
        self._position: int | None = None
        self._losses_reported = 0
        self._purge: Future[None] | None = None
        self._purge_due = 0.0

    async def open(self) -> None:
        await self._submit(self._write_lane, lambda db: None)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        left = self._presence_thread.submit(self._leave)
        self._presence_thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(left))

    async def exists(self) -> bool:
        with self._available():
            return self._path.exists() and self._path.stat().st_size > 0  # Creation on a full disk leaves 0 bytes.

    async def heartbeat(self, beat: int) -> Heartbeat:
        if not self._upgraded:
            await self._run(self._write_lane, self._upgrade)
        with self._available():
            if time.monotonic() >= self._purge_due and (self._purge is None or self._purge.done()):
                self._purge_due = time.monotonic() + PURGE_SECONDS
                self._purge = self._write_lane.thread.submit(self._try_purge)
            peers = await asyncio.wrap_future(self._presence_thread.submit(self._presence.heartbeat, beat))
        return Heartbeat(peers, time.time())

    async def alive(self) -> frozenset[str]:
        with self._available():
            return await asyncio.wrap_future(self._presence_thread.submit(self._presence.others))

    async def health(self) -> Health:
        await self._run(self._read_lane, lambda db: None)  # This empty job checks whether the file was deleted.
        with self._available():
            lags = await asyncio.wrap_future(self._presence_thread.submit(self._presence.lags))
        return Health(lags, emptied_at=self._emptied_at)

    async def data_loss_risk(self) -> str | None:
        return None

    async def changes(self) -> Changes:
        def job(db: sqlite3.Connection) -> tuple[Changes, int, int]:
            losses = self._changes_lane.files_lost
            with transaction(db, "DEFERRED"):
                self._require_upgraded(db)
                position = self._position if losses == self._losses_reported else None
                return *queries.changes(db, position, self.replica), losses

        # Our position in the log of changes is updated here, and not in `job`. If this coroutine is cancelled, `job`
        # still runs, and the changes that it read would otherwise be skipped.
        changes, self._position, losses = await self._run(self._changes_lane, job)
        lost, self._losses_reported = changes.lost or losses != self._losses_reported, losses
        return changes._replace(lost=lost, partial=self._is_settling())

    async def write(self, entries: Sequence[Entry]) -> dict[str, Entry]:
        latest = {entry.key: entry for entry in entries}
        if not latest:
            return {}
        is_large = any(len(entry.value) > LARGE_VALUE_BYTES for entry in entries)

        def job(db: sqlite3.Connection) -> dict[str, Entry]:
            try:
                with transaction(db):
                    self._require_upgraded(db)
                    return queries.write(db, latest, self.replica)
            except sqlite3.Error as error:
                # A large write that failed may have filled the disk with its part of the write-ahead log.
                if is_large and error_code(error) != sqlite3.SQLITE_BUSY:
                    queries.shrink(db)
                raise

        deadline = time.monotonic() + BUSY_SECONDS
        async with self._large_write if is_large else nullcontext():
            return await self._run(self._write_lane, job, deadline)

    async def get(self, key: str) -> Entry | None:
        found = await self.read([key])
        if not found and self._is_settling():
            raise StoreUnavailable(f"The store {self.location} is settling after its file was deleted")
        return found[0] if found else None

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        def job(db: sqlite3.Connection) -> list[Entry]:
            with transaction(db, "DEFERRED"):
                return queries.read(db, keys, time.time())

        return await self._run(self._read_lane, job)

    async def find(self, tag: str, skip: int = 0) -> list[str]:
        return await self._run(self._read_lane, lambda db: queries.find(db, tag, skip))

    async def latest(self, tag: str, limit: int) -> list[str]:
        return await self._run(self._read_lane, lambda db: queries.latest(db, tag, limit))

    async def count(self, tag: str) -> int:
        return await self._run(self._read_lane, lambda db: queries.count(db, tag))

    def _is_settling(self) -> bool:
        return bool(self._presence.peers) and time.monotonic() < self._settled_at

    def _upgrade(self, db: sqlite3.Connection) -> None:
        if format_of(db) < FORMAT:
            if self._presence.has_older_replica():
                raise older_proxy_running(self.location)
            with transaction(db):
                upgrade(db)
        self._require_upgraded(db)

    def _require_upgraded(self, db: sqlite3.Connection) -> None:
        stored_format = format_of(db)
        self._upgraded = stored_format == FORMAT
        if stored_format < FORMAT:
            raise not_upgraded(self.location)
        if stored_format > FORMAT:
            raise StoreUnavailable(newer_format(self.location, stored_format))

    async def _run(self, lane: _Lane, job: Callable[[sqlite3.Connection], T], deadline: float | None = None) -> T:
        try:
            return await self._submit(lane, job, deadline)
        except StartupError as error:  # The program is already running, so an unusable file counts as an outage.
            raise StoreUnavailable(str(error)) from error

    async def _submit(self, lane: _Lane, job: Callable[[sqlite3.Connection], T], deadline: float | None = None) -> T:
        with self._available():
            deadline = deadline or time.monotonic() + BUSY_SECONDS
            return await asyncio.wrap_future(lane.thread.submit(self._attempt, lane, job, deadline))

    @contextmanager
    def _available(self) -> Iterator[None]:
        if self._closed:
            raise StoreUnavailable(f"The store {self.location} is closed")
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailable(f"The store {self.location} is unavailable: {error}") from error

    def _attempt(self, lane: _Lane, job: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        # This loop replaces SQLite's own busy timeout. That timeout starts afresh for each queued job, so waits would
        # add up, and it does not cover the switch to WAL mode.
        while True:
            try:
                return job(self._connection(lane))
            except sqlite3.OperationalError as error:
                if not is_contention(error) or time.monotonic() >= deadline:
                    raise
            time.sleep(random.uniform(0.001, 0.01))

    def _connection(self, lane: _Lane) -> sqlite3.Connection:
        """Return a connection to the file now at the store's path, reconnecting if the file was deleted or replaced.

        An old connection would go on writing to the deleted file without any error.
        """
        file = _identity(self._path)
        if file != self._checked_file and self._checked_file is not None:
            self._settled_at, self._emptied_at = time.monotonic() + SETTLE_SECONDS, time.time()
        if lane.db is not None and file != lane.file:
            lane.disconnect()
            lane.files_lost += 1
        if lane.db is None:
            thorough = self._verify and file != self._checked_file
            lane.db, self.secret = open_file(self._path, self.secret, thorough=thorough)
            lane.file = self._checked_file = file or _identity(self._path)
        return lane.db

    def _try_purge(self) -> None:
        try:
            self._attempt(self._write_lane, queries.purge, deadline=0)
        except (sqlite3.Error, OSError, StartupError) as error:
            log.debug("Could not purge the store %s: %s", self.location, error)

    def _leave(self) -> None:
        """Finish the queued jobs and disconnect, and then release the lock file that shows that this replica is alive.

        The order matters, because peers take over our calls as soon as that lock is free.
        """
        # The connections close one after another. SQLite merges its write-ahead log into the file only when the last
        # connection closes with no other still open.
        for lane in (self._changes_lane, self._read_lane, self._write_lane):
            wait([lane.thread.submit(lane.disconnect)])
            lane.thread.shutdown(wait=False)
        self._presence.leave()


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
