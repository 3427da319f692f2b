"""Keeps this replica's copies of calls, writes them to the store, and merges in what other replicas wrote."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from mcp_task_proxy.core import duties
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import context, principal
from mcp_task_proxy.core.call import Effect, apply
from mcp_task_proxy.core.merge import merge
from mcp_task_proxy.core.record import Call, Ticket
from mcp_task_proxy.runtime import records
from mcp_task_proxy.runtime.clock import Clock
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.results import Results
from mcp_task_proxy.runtime.write_buffer import WriteBuffer
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Changes, Entry
from mcp_task_proxy.upstream.driver import Driver

Observer = Callable[[LiveCall, on.Event], None]

_ATTACHED_CANDIDATES = 8
"""At most this many identical calls with a connected client are checked to see whether a new request retries one.

The oldest are checked. The limit keeps a request cheap when a caller runs many identical calls on purpose.
"""
_MOST_LOADED_BY_TAG = 100


class _Index:
    def __init__(self) -> None:
        self._calls: dict[str, dict[LiveCall, None]] = {}
        self._tags: dict[LiveCall, tuple[str, ...]] = {}

    def get(self, tag: str) -> Collection[LiveCall]:
        """The calls with this tag, in the order in which they got it."""
        return self._calls.get(tag, ())

    def set(self, live: LiveCall, tags: tuple[str, ...]) -> None:
        before = self._tags.pop(live, ())
        if tags:
            self._tags[live] = tags
        if tags == before:
            return
        for tag in before:
            if tag not in tags:
                del self._calls[tag][live]
                if not self._calls[tag]:
                    del self._calls[tag]
        for tag in tags:
            self._calls.setdefault(tag, {})[live] = None


class Repository:
    def __init__(self, settings: Settings, buffer: WriteBuffer, results: Results, clock: Clock) -> None:
        self.settings = settings
        self.replica = buffer.store.replica
        self.calls: dict[str, LiveCall] = {}
        self.drivers: dict[tuple[str, str], Driver] = {}
        """The drivers (each talks to one upstream in one way), by upstream id and driver name.

        A stored call whose driver is not here is ignored, since it belongs to a proxy with other settings.
        """
        self.observers: list[Observer] = []
        self.on_task_created: list[Callable[[LiveCall], None]] = []
        self.on_change: Callable[[LiveCall], None] = lambda live: None
        self.on_lock_change: Callable[[Call], None] = lambda call: None
        """This is called after every change to a call that has a lock or waits for one."""
        self._buffer, self._store, self._results, self._clock = buffer, buffer.store, results, clock
        self._index, self._attached = _Index(), _Index()
        # The method is bound once here, so that the calls share one object and do not each hold their own.
        self._on_event = self._apply

    def new(self, call: Call, driver: Driver) -> LiveCall:
        """Wrap a record so that events can be applied to it. The repository keeps it only after `add`."""
        return LiveCall(call, driver, driver.upstream, self._on_event)

    def add(self, live: LiveCall) -> None:
        self.calls[live.call.id] = live

    def drop(self, live: LiveCall) -> None:
        self._results.drop(live)
        if self.calls.get(live.call.id) is live:
            del self.calls[live.call.id]
            self._index.set(live, ())
            self._attached.set(live, ())

    def is_saved(self, live: LiveCall) -> bool:
        return live.payload_saved is not False and not self._buffer.is_pending(records.call_key(live.call.id))

    def forget(self, live: LiveCall) -> None:
        """Drop an expired call from memory, with any writes of it that the store has not taken yet."""
        self._buffer.discard(records.call_key(live.call.id))
        self._buffer.discard(records.result_key(live.call.id))
        self.drop(live)

    # These methods find calls.

    def of_session(self, session: str) -> Iterable[LiveCall]:
        return self._index.get(session)

    def with_handle(self, task_id: str) -> Iterable[LiveCall]:
        return self._index.get(f"handle:{task_id}")

    def count_unfinished(self, caller: str) -> int:
        return len(self._index.get(f"caller:{caller}"))

    def has_format_1(self, tool: str) -> bool:
        return bool(self._index.get(f"format 1:{tool}"))

    def awaiting(self, tags: Sequence[str]) -> list[LiveCall]:
        """The calls that a request could be a retry of. `tags` are digests of its tool, arguments and caller."""
        found: dict[LiveCall, None] = {}
        for tag in tags:
            if away := self._index.get(tag):
                found.update(dict.fromkeys(away))
            if attached := self._attached.get(tag):
                found.update(dict.fromkeys(islice(attached, _ATTACHED_CANDIDATES)))
        return list(found)

    def keyed(self, ticket: Ticket) -> list[LiveCall]:
        """The calls in memory that have one of the request's idempotency keys, if the key was valid when it arrived."""
        if not ticket.keys:
            return []
        found = dict.fromkeys(live for key in ticket.keys for live in self._index.get(key))
        return [live for live in found if ticket.asked_at < live.call.keyed_until(ticket.keys)]

    async def get(self, call_id: str) -> LiveCall | None:
        """The call from memory or the store. Raises `StoreUnavailable` if the store cannot say whether it exists."""
        if call_id not in self.calls and (entry := await self._store.get(records.call_key(call_id))):
            self._absorb(entry)
        return self.calls.get(call_id)

    async def load_request(self, session: str, request_id: str) -> None:
        """Load from the store any call that was made by this session's request with this id, and is not in memory."""
        await self._load_latest(records.request_tag(session, request_id))
        await self._load_latest(session)  # Store formats 1 and 2 tagged a call only with its session.

    async def _load_latest(self, tag: str) -> None:
        keys = await self._store.latest(tag, _MOST_LOADED_BY_TAG)
        for entry in await self._store.read([key for key in keys if records.call_id_of(key) not in self.calls]):
            self._absorb(entry)

    async def load_keyed(self, keys: Iterable[str]) -> None:
        """Load from the store the calls that have one of these idempotency keys, if they have left memory."""
        for key in keys:
            await self._load_latest(key)

    async def load_unsettled(self, upstream_id: str) -> None:
        for entry in await self._store.read(await self._store.find(records.unsettled_tag(upstream_id))):
            self._absorb(entry)

    # These methods apply events to calls.

    def _apply(self, live: LiveCall, event: on.Event) -> None:
        live.phase_before, live.delivered_before = live.call.phase, bool(live.call.outcome) and live.call.delivered
        effects = apply(live.call, event, self._clock.now())
        if effects == (Effect.OBSERVE,):
            self._observe(live, event)
            return
        for effect in effects:
            if effect is Effect.SAVE:
                self.save(live)
            else:
                live.notify()
                self._observe(live, event)
        if effects:
            self._changed(live, reindex=live.call.held or type(event) is on.Attached)

    def _observe(self, live: LiveCall, event: on.Event) -> None:
        if type(event) is on.TaskCreated:
            for callback in self.on_task_created:
                callback(live)
        for observer in self.observers:
            observer(live, event)

    def _changed(self, live: LiveCall, *, reindex: bool) -> None:
        if self.calls.setdefault(live.call.id, live) is not live:
            return
        if reindex:
            self._reindex(live)
        if live.call.lock:
            self.on_lock_change(live.call)
        self.on_change(live)

    def _reindex(self, live: LiveCall) -> None:
        call = live.call
        tags = [ticket.session for ticket in call.tickets]
        tags += call.keys
        if call.gives_handle and not call.outcome:
            tags.append(f"handle:{call.task_id}")
        if call.caller and call.counts_for_quota:
            tags.append(f"caller:{call.caller}")
        if call.held:
            repeats = [tag for ticket in call.tickets for tag in ticket.tags if tag] if call.awaited else []
            if repeats and call.format == 1:
                tags.append(f"format 1:{call.name}")
            is_attached = call.is_attached_at((self.replica,))
            self._attached.set(live, tuple(dict.fromkeys(repeats)) if is_attached else ())
            tags += () if is_attached else repeats
        self._index.set(live, tuple(dict.fromkeys(filter(None, tags))))

    # These methods write calls to the store, and merge in what other replicas wrote.

    def save(self, live: LiveCall) -> None:
        def entry() -> Entry:
            call = self._as_stored(live.call)
            return records.call_entry(call, live.version, self._clock.now(), self.settings)

        def done(written: Entry, stored: Entry | None) -> None:
            live.version = written.version
            if stored:
                self._absorb(stored)

        call = live.call
        # The digests of the caller's headers are made only now, since a call that is never stored does not need them.
        if live.caller and not call.context:
            call.context, call.principal = context(call, live.caller.headers), principal(call, live.caller.headers)
        self._results.save(live, self.settings)
        self._buffer.put(records.call_key(live.call.id), entry, done)

    def committed(self, live: LiveCall) -> Awaitable[bool]:
        """Wait until the store has the call's present record, and all earlier writes except those of large results.

        The result is False if the store failed to take them.
        """
        return self._buffer.committed(records.call_key(live.call.id))

    def _as_stored(self, call: Call) -> Call:
        """The record to store, which leaves out the client's answers to questions, since they may be secrets.

        They stay in if another replica polls the task, since that replica must read them to send them upstream.
        """
        return replace(call, answers={}) if call.answers and call.poller == self.replica else call

    async def take_in(self, changes: Changes) -> None:
        for entry in changes.entries:
            if entry.ttl and entry.key.startswith(records.CALL_PREFIX):
                self._absorb(entry)
        if changes.missed:
            await self._reload(write_results=changes.lost)

    async def _reload(self, *, write_results: bool) -> None:
        """Merge the store's copy of each call into this replica's, and write back the calls that the store lacks."""
        ours = {records.call_key(live.call.id): live for live in self.calls.values() if live.call.held}
        keys = dict.fromkeys(ours)
        for upstream_id in {upstream_id for upstream_id, _ in self.drivers}:
            keys |= dict.fromkeys(await self._store.find(records.unsettled_tag(upstream_id)))
        for entry in await self._store.read(list(keys)):
            self._absorb(entry)
            if not write_results:
                ours.pop(entry.key, None)
        for live in ours.values():
            live.payload_saved = None
            self.save(live)
        if mail := await self._store.read(await self._store.find(records.FORMAT_1_MAIL)):
            for call_id, event in records.read_mail(mail):
                if addressed := self.calls.get(call_id):
                    addressed.apply(event)

    def _absorb(self, entry: Entry) -> None:
        stored = records.read_call(entry)
        driver = stored and self.drivers.get((stored.upstream, stored.driver))
        if not stored or not driver:
            return
        if stored.id not in self.calls and self._clock.now() >= duties.expiry(stored, self.settings.retention_seconds):
            return  # The store keeps this expired call only for operators, so no request may find it.
        live = self.calls.get(stored.id) or self.new(stored, driver)
        before, live.version = live.call, entry.version
        if before is not stored:
            live.call = merge(before, stored, self.replica)
            if live.call.outcome is not before.outcome:
                live.payload = live.payload_saved = live.http = None
            if self._as_stored(live.call) != self._as_stored(stored):
                self.save(live)
            if live.call.cancelled_by_operator > before.cancelled_by_operator and live.call.poller == self.replica:
                self._observe(live, on.CancelOrdered())
            self._observe(live, on.Merged())
        # Operators need this call to stay listed, but an older release stored it without the `OPEN_CALLS` tag and with
        # too early an expiry. Saving it again corrects both.
        if records.is_kept(stored) and records.OPEN_CALLS not in entry.tags:
            self.save(live)
        live.notify()
        self._changed(live, reindex=True)
