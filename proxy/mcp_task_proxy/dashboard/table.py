"""What the page's table shows. The browser gets one page of rows, however many calls there are."""

import asyncio
from collections.abc import Callable
from time import monotonic, time
from typing import Annotated, Literal

import msgspec

from mcp_task_proxy.admin import wording
from mcp_task_proxy.admin.filters import Filter, has_terms, search_terms
from mcp_task_proxy.admin.listing import Listing, Reading
from mcp_task_proxy.admin.lock_summary import LockSummary
from mcp_task_proxy.admin.stored_calls import StoredCalls
from mcp_task_proxy.admin.stored_locks import StoredLocks
from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.wire.values import Object

ROWS_PER_PAGE = 50
_LONGEST_CELL = 300
_FILTERS_KEPT = 4
_SCAN_PATIENCE_SECONDS = 0.3
_SHORTEST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 5
_REST_PER_READ = 4
"""After reading the store, wait this many times as long as the read took before reading it again.

So a store that is slow to read is read less often, which leaves it free for the proxies.
"""

_OPEN_VIEWS: dict[str, Callable[[Summary], bool]] = {
    "attention": lambda call: call.needs_attention,
    "active": lambda call: not call.ended_at,
    "locks": lambda call: call.lock == "held" or call.state == "queued",
}


class Query(msgspec.Struct, frozen=True):
    view: Literal["all", "attention", "active", "locks"] = "all"
    search: str = ""
    state: str = ""
    upstream: str = ""
    caller: str = ""
    page: Annotated[int, msgspec.Meta(ge=1)] = 1


class Table:
    """Builds the pages of the dashboard's table.

    All requests share one cached snapshot of the store. A `Listing` of matches is kept for each recent filter.
    """

    def __init__(self, calls: StoredCalls, locks: StoredLocks) -> None:
        self._calls, self._stored_locks = calls, locks
        self._reading = Reading({}, 0)
        self._locks: list[LockSummary] = []
        self._notices: list[wording.Notice] = []
        self._good_at: float | None = None
        self._stale_at = 0.0
        self._listings: dict[Filter, Listing] = {}
        self._turn = asyncio.Lock()

    def invalidate(self) -> None:
        """Expire the cached snapshot of the store, so that the next page shows what an operator has just done."""
        self._stale_at = 0

    async def page(self, query: Query) -> Object:
        wanted = Filter(query.state, query.upstream, query.caller, terms=search_terms(query.search))
        async with self._turn:
            await self._read_if_stale()
            listing = self._listing(wanted)
            await listing.update(self._reading, _SCAN_PATIENCE_SECONDS)
            views = {name: list(filter(test, listing.open_calls)) for name, test in _OPEN_VIEWS.items()}
            counts = {"all": listing.total} | {name: len(calls) for name, calls in views.items()}
            pages = max(1, -(-counts[query.view] // ROWS_PER_PAGE))
            page = min(query.page, pages)
            skipped = (page - 1) * ROWS_PER_PAGE
            if query.view == "all":
                calls = await listing.calls(skipped, ROWS_PER_PAGE)
            else:
                calls = views[query.view][skipped : skipped + ROWS_PER_PAGE]
            locks = _matching_locks(self._locks, wanted, views["locks"])
            return {
                "calls": [_clipped(row(call)) for call in calls],
                "matching": counts[query.view],
                "skipped": skipped,
                "page": page,
                "pages": pages,
                "counts": counts | {"locks": len(locks)},
                "locks": locks if query.view == "locks" else [],
                "stored": self._reading.total,
                "scanning": listing.is_scanning and query.view == "all",
                "choices": self._choices(),
                "notices": [notice.words for notice in self._notices],
                "stale": any(notice.is_stale for notice in self._notices),
                "goodAt": self._good_at,
            }

    async def _read_if_stale(self) -> None:
        if (began := monotonic()) < self._stale_at:
            return
        self._reading, health = await Reading.of(self._calls), await self._calls.store.health()
        self._locks, self._notices = await self._stored_locks.all(), wording.notices(health)
        if not any(notice.is_stale for notice in self._notices):
            self._good_at = time() - max(health.lags.values())
        rest = max(_REST_PER_READ * (monotonic() - began), _SHORTEST_REST_SECONDS)
        self._stale_at = monotonic() + min(rest, _LONGEST_REST_SECONDS)

    def _listing(self, wanted: Filter) -> Listing:
        """Return the cached `Listing` for this filter, or a new one.

        Each keystroke in the search box makes a new filter, so only the latest few are kept. The least recently used is
        closed, which stops its scan of the store.
        """
        listing = self._listings.pop(wanted) if wanted in self._listings else Listing(self._calls, wanted)
        self._listings[wanted] = listing
        if len(self._listings) > _FILTERS_KEPT:
            self._listings.pop(next(iter(self._listings))).close()
        return listing

    def _choices(self) -> dict[str, list[str]]:
        calls = self._reading.calls.values()
        return {
            "state": sorted({state for call in calls for state in call.states}),
            "upstream": sorted({call.upstream for call in calls} - {""}),
            "caller": sorted({call.caller for call in calls} - {""}),
        }


def _matching_locks(locks: list[LockSummary], wanted: Filter, matching_calls: list[Summary]) -> list[LockSummary]:
    """The locks to show under the filter `wanted`.

    A lock is shown if its own fields match the filter, or if one of `matching_calls` holds it or waits for it.
    """
    call_ids = {call.call_id for call in matching_calls}
    names = {term.partition("=")[0] for term in wanted.terms if "=" in term}

    def matches_itself(lock: LockSummary) -> bool:
        # A lock stores its values but not the arguments' names. So pair each value with every name in the search, which
        # lets `board=7` find the lock whose value is 7.
        arguments = [f"{name}={value.casefold()}" for name in names for value in lock.values]
        words = (lock.name, lock.upstream, lock.state.replace("_", " "), lock.reason, lock.operator, lock.caller)
        is_chosen = not wanted.state and wanted.caller in ("", lock.caller) and wanted.upstream in ("", lock.upstream)
        return is_chosen and has_terms(wanted.terms, arguments, words)

    return [
        lock
        for lock in locks
        if matches_itself(lock) or call_ids.intersection([lock.call_id, *(each.call_id for each in lock.waiting)])
    ]


def row(call: Summary) -> Object:
    return call.fields() | {
        "arguments": call.argument_texts,
        "client": call.client,
        "label": call.label,
        "headline": wording.headline(call),
        "needsAttention": call.needs_attention,
        "releasable": call.releasable,
    }


def details(call: Summary) -> Object:
    return row(call) | {
        "advice": wording.advice(call),
        "progress": wording.status(call),
        "cancelObstacle": wording.cancel_obstacle(call),
        "cancelGivenUp": call.cancel_given_up,
    }


def _clipped(fields: Object) -> Object:
    return {name: value[:_LONGEST_CELL] if isinstance(value, str) else value for name, value in fields.items()}
