"""What the proxy has learned of an upstream's tools."""

import asyncio
from contextlib import suppress
from logging import WARNING
from time import monotonic

from cachetools import LRUCache

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import log
from mcp_task_proxy.translate.tools import Traits, traits
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Json, Object, detached, items, members, text

_CALLERS = 1000
_KEPT_SECONDS = 300  # may outlast the server's ttlMs: a stale entry is refused with -32020, and mended
_RETRY_SECONDS = 30
_WAIT_SECONDS = 1
_LISTING_SECONDS = 30
_MOST_PAGES = 100
ORDINARY = Traits()


class _Listing:
    """One pass over `tools/list`, shared by all the calls that want it."""

    def __init__(self) -> None:
        self.began_at = monotonic()
        self.unusual: dict[str, Traits] = {}
        self.whole = False
        self.is_retry = False
        self.task: asyncio.Task[None] | None = None
        """While it is under way."""

    @property
    def is_stale(self) -> bool:
        kept = _KEPT_SECONDS if self.whole else _RETRY_SECONDS * self.is_retry
        return not self.task and monotonic() >= self.began_at + kept

    def get(self, tool: str) -> Traits | None:
        return self.unusual.get(tool, ORDINARY if self.whole else None)


class Catalog:
    """Kept per caller, since a server may show each one different tools."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._listings: LRUCache[str, _Listing] = LRUCache(_CALLERS)

    def known(self, tool: str, caller: Caller) -> Traits | None:
        listing = self._listings.get(caller.credentials)
        return None if listing is None or listing.is_stale else listing.get(tool)

    async def traits(self, tool: str, caller: Caller, envelope: Json, *, fresh: bool = False) -> Traits | None:
        """A list that hangs or is refused delays only the first calls, and briefly, unless it must be `fresh`."""
        listing = before = self._listings.get(caller.credentials)
        if listing is None or listing.is_stale or (fresh and not listing.task):
            listing = self._listings[caller.credentials] = _Listing()
            listing.is_retry = bool(before and not before.whole)
            listing.unusual = dict(before.unusual) if before and not fresh else {}
            listing.task = self._upstream.in_background(self._fill(listing, detached(envelope), caller.headers))
        wait = None if fresh else listing.began_at + _WAIT_SECONDS - monotonic()
        if listing.task and (wait is None or wait > 0):
            await asyncio.wait([listing.task], timeout=wait)
        return listing.get(tool)

    def saw(self, caller: Caller, params: Object, result: Object) -> None:
        """Learn from a page of `tools/list` on its way to a client."""
        listing = self._listings.get(caller.credentials)
        if text(params.get("cursor")) is None and text(result.get("nextCursor")) is None:
            listing, before = _Listing(), listing
            listing.unusual, listing.whole = before.unusual if before else {}, True
            self._listings[caller.credentials] = listing
        self._learn(list(map(members, items(result.get("tools")))), listing.unusual if listing else {})

    async def _fill(self, listing: _Listing, envelope: Json, headers: Headers) -> None:
        try:
            with suppress(TimeoutError, Malformed):
                async with asyncio.timeout(_LISTING_SECONDS):
                    tools, whole = await self._list(envelope, headers)
                self._learn(tools, listing.unusual)
                listing.whole = whole
        finally:
            listing.task = None

    async def _list(self, envelope: Json, headers: Headers) -> tuple[list[Object], bool]:
        """The tools, and whether they are all of them."""
        tools: list[Object] = []
        page: Object = {}
        for _ in range(_MOST_PAGES):
            try:
                answer = await self._upstream.request("tools/list", page | {"_meta": envelope}, headers)
            except UpstreamFailure:
                return tools, False
            result = answer.result
            tools += map(members, items(result.get("tools")))
            if (cursor := text(result.get("nextCursor"))) is None or cursor == page.get("cursor"):
                break
            page = {"cursor": cursor}
        return tools, "result" in answer.body

    def _learn(self, tools: list[Object], unusual: dict[str, Traits]) -> None:
        for tool in tools:
            name, found = text(tool.get("name")) or "", traits(tool)
            if unusual.pop(name, None) != found and found.invalid:
                log(WARNING, "tool hidden", upstream=self._upstream.route.name, tool=name, reason=found.invalid)
            if found != ORDINARY:
                unusual[name] = found
