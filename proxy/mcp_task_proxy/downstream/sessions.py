"""Legacy clients' sessions. They are stored to outlive a restart, since the SDKs' clients do not initialize again."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from secrets import token_urlsafe

import msgspec
from cachetools import LRUCache
from msgspec import Raw, Struct, field

from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.runtime.service import CallService
from mcp_task_proxy.store import Changes, Entry

_PREFIX = "mtp-"
_TAG = "sessions"
_IDLE_SECONDS = 30 * 24 * 3600
_TOUCH_SECONDS = 24 * 3600
"""A session's life in the store is renewed only this often, so that most requests write nothing."""
_TRIM_SECONDS = 1


class Session(Struct, omit_defaults=True):
    """A session's record. Its JSON form is the store's format, so add fields with defaults, and rename none."""

    upstream: str
    revision: str
    envelope: Raw
    tenant: str = ""
    abilities: tuple[str, ...] = ()
    list_changes: tuple[str, ...] = ()
    subscriptions: tuple[str, ...] = ()
    log_level: str = ""
    offers_tasks: bool = False
    """Whether the session belongs to a legacy upstream that declared tasks in its `initialize` result."""
    era_unknown: bool = field(default=False, name="in_doubt")
    """Whether the session's `initialize` was relayed to an upstream not yet known to be legacy or modern.

    If so, the upstream issued the session id, and its requests are relayed even if the upstream proves to be modern.
    """
    saved_at: float = 0


def is_ours(session_id: str) -> bool:
    """Whether the id has the form of those that the proxy issues. Any other may be a legacy upstream's."""
    return session_id.startswith(_PREFIX)


def new_id() -> str:
    return _PREFIX + token_urlsafe(24)


def name_of(session_id: str) -> str:
    """The digest by which a session is known. The id itself is a credential, so it is never kept."""
    return digest(b"session", session_id)


_decode = msgspec.json.Decoder(Session).decode


class _Use(Struct):
    at: float
    identity: int


class Sessions:
    def __init__(self, limit: int, service: CallService) -> None:
        self._limit = limit
        self._service, self._buffer, self._now = service, service.buffer, service.clock.now
        self._known: LRUCache[str, Session] = _Cache(limit, self._evicted)
        self._pinned: dict[str, Session] = {}
        """Sessions that the cache has evicted, but that have a running call."""
        self._current: dict[str, bool] = {}
        """By session name: True if the copy in memory is up to date, and False while it is being read from the store.

        The entry is removed when the store reports a change to the session.
        """
        self._last_use: LRUCache[str, _Use] = LRUCache(limit)
        self._grown = False
        service.feed.readers.append(self._take_in)

    async def create(self, name: str, session: Session) -> None:
        if len(self._service.repository.calls) >= self._limit and len(self._busy()) >= self._limit:
            raise Refused(f"all {self._limit} sessions (max_sessions) have a call running")
        self._grown = True
        await self.update(name, session)

    async def update(self, name: str, session: Session) -> None:
        if name:
            self._remember(name, session)
            self._current[name] = True
            self._save(name, session)
            await self._buffer.committed()

    async def delete(self, name: str) -> None:
        self._forget(name)
        await self._buffer.committed()

    async def get(self, name: str) -> Session | None:
        """The session, or None if there is none. Raises `StoreUnavailable` if only the store could tell, and cannot."""
        key, known = _key(name), self._in_memory(name)
        if (known and (self._current.get(name) or not self._service.feed.reachable)) or self._buffer.is_pending(key):
            return known
        self._current[name] = False
        try:
            entry = await self._buffer.store.get(key)
        except StoreUnavailable:
            self._current.pop(name, None)
            if not self._in_memory(name):
                raise
        else:
            if not self._buffer.is_pending(key) and not self._current.get(name):
                self._remember(name, _decode(entry.value) if entry else None)
                if name in self._current:
                    self._current[name] = True
        # Return the copy in memory, not the one just read: a parallel request may have changed it during the read.
        return self._in_memory(name)

    def touch(self, name: str, session: Session, identity: str) -> bool:
        """Record a use of the session. Returns whether the request's credentials differ from the last request's."""
        now = self._now()
        if now > session.saved_at + _TOUCH_SECONDS:
            self._save(name, session)
        try:
            use = self._last_use[name]
        except KeyError:
            self._last_use[name] = _Use(now, hash(identity))
            return True
        before, use.at, use.identity = use.identity, now, hash(identity)
        return before != use.identity

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            if self._grown:
                with suppress(StoreUnavailable):
                    await self._trim()

    async def _take_in(self, changes: Changes) -> None:
        if changes.lost:
            for name, session in [*self._known.items(), *self._pinned.items()]:
                self._save(name, session, session.saved_at)
        elif changes.missed:
            self._current.clear()
        for entry in changes.entries:
            self._current.pop(entry.key.removeprefix(_key("")), None)

    async def _trim(self) -> None:
        """Delete the least recently used sessions beyond `max_sessions`.

        The store knows only when each was last saved. So a session that has a running call, or has been used since it
        was saved, is saved again instead of being deleted.
        """
        self._grown = False
        # Trimming is costly, since it sorts every stored session and visits every call. So it is skipped if a cheap
        # count shows that the sessions are within the limit.
        if not self._pinned and await self._buffer.store.count(_TAG) <= self._limit:
            return
        surplus = [key.partition(":")[2] for key in await self._buffer.store.find(_TAG, skip=self._limit)]
        if surplus:
            await self._service.feed.catch_up(self._now())
        busy = self._busy()
        for name in self._pinned.keys() - busy:
            self._remember(name, None)
        for name in surplus:
            use, session = self._last_use.get(name), self._in_memory(name)
            if name in busy and (session := session or await self.get(name)):
                self._save(name, session)
                self._grown |= len(busy) < self._limit
            elif session and use and use.at > session.saved_at:
                self._save(name, session, use.at)
                self._grown = True
            else:
                self._forget(name)

    def _in_memory(self, name: str) -> Session | None:
        try:
            return self._known[name]
        except KeyError:
            return self._pinned.get(name)

    def _busy(self) -> set[str]:
        calls = (live.call for live in self._service.repository.calls.values())
        return {ticket.session for call in calls if not call.outcome for ticket in call.tickets} - {""}

    def _evicted(self, name: str, session: Session) -> None:
        if any(not live.call.outcome for live in self._service.repository.of_session(name)):
            self._pinned[name] = session
            return
        self._current.pop(name, None)
        # While the store is down, drop the evicted session's pending write, or such writes would pile up without bound.
        if not self._buffer.healthy:
            self._buffer.discard(_key(name))

    def _remember(self, name: str, session: Session | None) -> None:
        self._pinned.pop(name, None)
        if session:
            self._known[name] = session
        else:
            self._known.pop(name, None)
            self._current.pop(name, None)

    def _forget(self, name: str) -> None:
        self._remember(name, None)
        self._last_use.pop(name, None)
        self._buffer.put(_key(name), lambda: Entry(_key(name), b"", ttl=0, tags=(_TAG,)))

    def _save(self, name: str, session: Session, as_of: float | None = None) -> None:
        saved_at = session.saved_at = as_of or self._now()
        key, value = _key(name), msgspec.json.encode(session)
        self._buffer.put(key, lambda: Entry(key, value, max(saved_at + _IDLE_SECONDS - self._now(), 0), (_TAG,)))


class _Cache(LRUCache[str, Session]):
    def __init__(self, size: int, on_eviction: Callable[[str, Session], None]) -> None:
        super().__init__(size)
        self._on_eviction = on_eviction

    def popitem(self) -> tuple[str, Session]:
        evicted = super().popitem()
        self._on_eviction(*evicted)
        return evicted


def _key(name: str) -> str:
    return f"session:{name}"
