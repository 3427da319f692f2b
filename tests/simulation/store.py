"""A store in memory that outlives the processes that use it, and fails and recovers as the Redis one does."""

import asyncio
from collections import defaultdict
from math import inf
from typing import NamedTuple

from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.store.base import Changes, Entry, Health, Heartbeat
from mcp_task_proxy.store.formats import CHANGES_KEPT, LARGE_VALUE_BYTES
from tests.simulation.troubles import Fault
from tests.simulation.users import SECRET

SLOW_SECONDS = 0.08
"""Each way."""
TIMEOUT_SECONDS = 2

_PAGE = 64


class Lease(NamedTuple):
    ends_at: float = 0
    settled_at: float = 0
    beat: int = 0
    raised_at: float = 0


class Database:
    def __init__(self, clock, troubles, *, latency, lease):
        """`lease` is how long a silent replica still looks alive. With none, as with SQLite, only death shows."""
        self.clock, self.troubles, self.latency, self.lease = clock, troubles, latency, lease
        self.has_seen_a_credential = False
        self.empty()
        self.emptied_at = 0

    def empty(self):
        self.entries, self.leases, self.tagged, self.log = {}, {}, defaultdict(dict), []
        self.secret, self.full_until, self.emptied_at = None, 0, self.clock.epoch + self.clock.now

    def live_leases(self):
        return {name: each for name, each in self.leases.items() if each.ends_at > self.clock.now}

    def get(self, key):
        entry, expires_at = self.entries.get(key, (None, 0))
        ttl = expires_at - self.clock.now
        return Entry(key, entry.value, ttl, entry.tags, entry.version) if ttl > 0 else None

    def find(self, tag):
        """The latest expiry comes first. Of two equal ones, the later write does."""
        return sorted(filter(self.get, reversed(self.tagged[tag])), key=lambda key: -self.entries[key][1])

    def put(self, entry, writer):
        if entry.ttl_only:
            if stored := self.get(entry.key):
                self.entries[entry.key] = stored, self.clock.now + entry.ttl
            return
        self.has_seen_a_credential |= SECRET.encode() in entry.value
        old_tags = self.entries[entry.key][0].tags if entry.key in self.entries else ()
        self.entries[entry.key] = entry, self.clock.now + entry.ttl
        for tag in old_tags:
            self.tagged[tag].pop(entry.key, None)
        for tag in entry.tags:
            self.tagged[tag][entry.key] = None
        if entry.tags if entry.ttl else old_tags:
            self.log.append((writer, entry.key))


class Connection:
    """One process's `Store`."""

    location = "memory"

    def __init__(self, database, process):
        self.replica, self.secret = process.name, process.name.encode()
        self._database, self._process = database, process
        self._write_lane, self._large_write_lane = asyncio.Lock(), asyncio.Lock()
        self._is_closed = False
        self._beat, self._peers = 0, {}
        self._settled_at = self._settled_at_reported = self._log = None
        self._position = 0

    def sever(self):
        if not self._database.lease:
            self._database.leases.pop(self.replica, None)

    async def open(self):
        await self._run(lambda: None)

    async def close(self):
        self._is_closed = True
        if not (self._process.gone or self._is_unreachable()):
            self._database.leases.pop(self.replica, None)

    async def exists(self):
        return self._database.secret is not None

    async def health(self):
        database = self._database
        leases, now = await self._run(lambda: (database.live_leases(), database.clock.now))
        lags = {name: now - each.raised_at for name, each in leases.items()}
        return Health(lags, now < database.full_until, database.emptied_at)

    async def data_loss_risk(self):
        return None

    async def alive(self):
        return frozenset(await self._run(self._database.live_leases)) - {self.replica}

    async def heartbeat(self, beat):
        self._beat = beat
        now, alive, self._settled_at = await self._run(self._renew_lease)
        self._peers = self._peers | alive if now < self._settled_at else alive
        return Heartbeat(dict(self._peers), self._database.clock.epoch + now)

    async def changes(self):
        while not (page := await self._run(self._read_log)):
            await self.heartbeat(self._beat)
        entries, log, position, more, partial, settled_at, fell_behind = page
        lost = self._log is not None and (log is not self._log or settled_at != self._settled_at_reported)
        missed = lost or fell_behind or self._log is None
        self._log, self._position, self._settled_at_reported = log, position, settled_at
        return Changes(entries, more, missed, lost, partial)

    async def write(self, entries):
        is_large = any(len(each.value) > LARGE_VALUE_BYTES for each in entries)
        async with self._large_write_lane if is_large else self._write_lane:
            return await self._run(self._commit, entries)

    async def get(self, key):
        entry, in_doubt = await self._run(lambda: (self._database.get(key), self._is_partial()))
        if in_doubt and not entry:
            raise StoreUnavailable("The store is full, or settling after an interruption")
        return entry

    async def read(self, keys):
        return await self._run(lambda: list(filter(None, map(self._database.get, keys))))

    async def find(self, tag, skip=0):
        found = await self._run(self._database.find, tag)
        return found[skip:]

    async def latest(self, tag, limit):
        return (await self.find(tag))[:limit]

    async def count(self, tag):
        return len(await self.find(tag))

    def _renew_lease(self):
        database, now = self._database, self._database.clock.now
        peers = {name: each for name, each in database.live_leases().items() if name != self.replica}
        if lease := self._lease():
            settled_at = lease.settled_at
        elif self._settled_at is None:  # a newcomer has lost nothing, but waits with peers that are writing back
            settled_at = max((each.settled_at for each in peers.values()), default=0)
        else:
            settled_at = now + database.lease
        raised_at = lease.raised_at if lease and lease.beat == self._beat else now
        database.leases[self.replica] = Lease(now + (database.lease or inf), settled_at, self._beat, raised_at)
        return now, {name: each.beat for name, each in peers.items()}, settled_at

    def _read_log(self):
        database, log, lease = self._database, self._database.log, self._lease()
        if self._settled_at is not None and not lease:
            return None
        fell_behind = log is not self._log or len(log) - self._position > CHANGES_KEPT
        start = len(log) if fell_behind else self._position
        end = min(start + _PAGE, len(log))
        keys = dict.fromkeys(key for writer, key in log[start:end] if writer != self.replica)
        entries = [database.get(key) or Entry(key, b"", 0) for key in keys]
        return entries, log, end, end < len(log), self._is_partial(), lease and lease.settled_at, fell_behind

    def _commit(self, entries):
        database, faults = self._database, self._database.troubles.now(self._process)
        if Fault.STORE_FULL in faults:
            database.full_until = database.clock.now + (database.lease or 1)
            raise StoreUnavailable("The store is full")
        refused = {}
        for entry in entries:
            if entry.replaces is not None and (old := database.get(entry.key)) and old.version != entry.replaces:
                refused[entry.key] = old
            else:
                database.put(entry, self.replica)
        if Fault.STORE_UNSURE in faults:
            raise StoreUnavailable("The store closed the connection")
        return refused

    def _lease(self):
        lease = self._database.leases.get(self.replica)
        return lease if lease and lease.ends_at > self._database.clock.now else None

    def _is_partial(self):
        lease, now = self._lease(), self._database.clock.now
        return self._settled_at is not None and (not lease or now < max(lease.settled_at, self._database.full_until))

    def _is_unreachable(self):
        faults = self._database.troubles.now(self._process)
        return Fault.CUT_OFF in faults or Fault.STORE_DOWN in faults

    async def _run(self, operation, *args):
        """An operation takes effect between two delays, where a kill or a pause can fall."""
        if self._is_closed:
            raise StoreUnavailable("The store has been closed")
        database, sent_at = self._database, self._database.clock.now
        faults = database.troubles.now(self._process)
        latency = SLOW_SECONDS if Fault.STORE_SLOW in faults else database.latency
        await asyncio.sleep(TIMEOUT_SECONDS if Fault.CUT_OFF in faults else latency)
        if self._process.gone or Fault.STORE_DOWN in faults or Fault.CUT_OFF in faults:
            raise StoreUnavailable("The store is out of reach")
        self.secret = database.secret = database.secret or self.secret
        result = operation(*args)
        await asyncio.sleep(latency)
        if database.lease and database.clock.now > sent_at + TIMEOUT_SECONDS:
            raise StoreUnavailable("The store did not answer in time")
        return result
