"""Lists the calls in the store, at a cost that does not grow with the number of finished ones.

*Open* calls are unfinished or need an operator's attention. They are few, so all are read at each update. The other
calls are *closed* and do not change, so the store counts them and they are read a page at a time. Only a filter needs
every closed call, and it scans them once.
"""

import asyncio
from time import time
from typing import NamedTuple

from mcp_task_proxy.admin.filters import Filter
from mcp_task_proxy.admin.stored_calls import StoredCalls
from mcp_task_proxy.admin.summary import Summary

_RECENT_CALLS = 200


class Reading(NamedTuple):
    """A snapshot of the calls in the store that are unfinished, need attention or are recent. `total` counts all."""

    calls: dict[str, Summary]
    """By id, every call that is unfinished or needs an operator's attention, and the most recent of the others."""
    total: int

    @classmethod
    async def of(cls, store: StoredCalls) -> "Reading":
        open_ids = await store.open_ids()
        ids = dict.fromkeys(open_ids + await store.latest_ids(len(open_ids) + _RECENT_CALLS))
        calls = {call.call_id: call for call in await store.read(list(ids))}
        return cls(calls, max(await store.count(), len(calls)))


class _Match(NamedTuple):
    place: tuple[int, float, str]
    stored_until: float


class Listing:
    """The calls that match one filter, in order. Call `update` before anything else, and `close` at the end."""

    def __init__(self, store: StoredCalls, wanted: Filter) -> None:
        self.open_calls: list[Summary] = []
        self.total = 0
        self._store, self._wanted = store, wanted
        self._reading = Reading({}, 0)
        self._closed_matches: dict[str, _Match] = {}
        """The finished calls that match the filter, by call id. This stays empty when there is no filter."""
        self._scan: asyncio.Task[None] | None = None

    @property
    def is_scanning(self) -> bool:
        """Whether older calls are still being searched, so that `total` may yet rise."""
        return bool(self._scan and not self._scan.done())

    async def update(self, reading: Reading, patience: float | None = None) -> None:
        """Update the list from a new snapshot of the store.

        If the filter needs a scan of the whole store, wait up to `patience` seconds for it, and leave it running after.
        """
        before, self._reading = self._reading.calls, reading
        matches = (call for call in reading.calls.values() if call.is_open and self._wanted.matches(call))
        self.open_calls, self.total = sorted(matches, key=lambda call: call.place), reading.total
        if self._wanted:
            await self._find_closed_matches(before, patience)
            self.total = len(self.open_calls) + len(self._closed_matches)

    async def calls(self, skip: int, limit: int) -> list[Summary]:
        first = self.open_calls[skip : skip + limit]
        skip, limit = max(skip - len(self.open_calls), 0), limit - len(first)
        ids = (await self._closed_ids(skip + limit))[skip : skip + limit] if limit else []
        known = self._reading.calls
        older = {call.call_id: call for call in await self._store.read([each for each in ids if each not in known])}
        return first + [call for each in ids if (call := known.get(each) or older.get(each))]

    def close(self) -> None:
        if self._scan:
            self._scan.cancel()

    async def _closed_ids(self, needed: int) -> list[str]:
        if self._wanted:
            return sorted(self._closed_matches, key=self._closed_matches.__getitem__)
        open_ids = {call.call_id for call in self.open_calls}
        return [each for each in await self._store.latest_ids(len(open_ids) + needed) if each not in open_ids]

    async def _find_closed_matches(self, before: dict[str, Summary], patience: float | None) -> None:
        reading = self._reading
        if not self.is_scanning and not _overlap(before, reading.calls):
            # This snapshot of recent calls shares no finished call with the previous one: it is the first, the store
            # was emptied, or many calls ended in between. Matches may have been missed, so search the store again.
            self._closed_matches = {}
            self._scan = asyncio.create_task(self._scan_store()) if reading.total > len(reading.calls) else None
        if self._scan:
            await asyncio.wait([self._scan], timeout=patience)
            if self._scan.done():
                scan, self._scan = self._scan, None
                if error := scan.exception():
                    # Forget the snapshot, so that the next update starts the scan again.
                    self._reading = Reading({}, 0)
                    raise error
        newly_closed = [each for each, call in before.items() if call.is_open and each not in reading.calls]
        self._note([*await self._store.read(newly_closed), *reading.calls.values()])
        now = time()
        self._closed_matches = {each: match for each, match in self._closed_matches.items() if match.stored_until > now}

    async def _scan_store(self) -> None:
        async for calls in self._store.scan():
            self._note(calls)

    def _note(self, calls: list[Summary]) -> None:
        for call in calls:
            is_listed_as_open = call.is_open and call.call_id in self._reading.calls
            if not is_listed_as_open and self._wanted.matches(call):
                self._closed_matches[call.call_id] = _Match(call.place, call.stored_until)
            else:
                self._closed_matches.pop(call.call_id, None)


def _overlap(before: dict[str, Summary], after: dict[str, Summary]) -> bool:
    """Whether two snapshots of recent calls share a finished call, which shows that none was missed between them."""
    return any(each in after for each, call in before.items() if not call.is_open)
