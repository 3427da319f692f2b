"""What the proxy has learned of an upstream's tools."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from logging import WARNING
from time import monotonic
from typing import TypeAlias

from cachetools import LRUCache

from mcp_task_proxy import limits
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.logs import log
from mcp_task_proxy.translate.tools import Traits
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.values import Object, each_item, members, size, text

ListTools: TypeAlias = Callable[[Object], Awaitable[Answer]]
"""Asks for one page of `tools/list`, with these parameters."""

_KEPT_BYTES = 2 * limits.TOOL_LIST_BYTES
_LEAST_LISTING_BYTES = 16 * 1024  # Each page or cached list is counted as at least this size, to limit their number.
# How long a tool list is cached, which may be longer than the server's `ttlMs`. If a stale entry gives a call the wrong
# headers, the server refuses it with -32020 (header mismatch), and the list is fetched again.
_KEPT_SECONDS = 300
_RETRY_SECONDS = 30
_WAIT_SECONDS = 1
_LISTING_SECONDS = 30
ORDINARY = Traits()


async def pages(list_tools: ListTools) -> AsyncIterator[Answer]:
    """Yield each page of `tools/list`, up to the last or to an error. Raises `OverLimit` if the list is too long."""
    params: Object = {}
    total = 0
    while total < limits.TOOL_LIST_BYTES:
        yield (answer := await list_tools(params))
        cursor = text(answer.result.get("nextCursor"))
        if not cursor or cursor == params.get("cursor"):
            return
        params, total = {"cursor": cursor}, total + max(size(answer.body), _LEAST_LISTING_BYTES)
    raise OverLimit(f"its list of tools does not end within the limit of {limits.TOOL_LIST_BYTES // limits.MIB} MiB")


class _Listing:
    """One pass over `tools/list`, shared by all the calls that want it."""

    def __init__(self, before: "_Listing | None") -> None:
        self.began_at = monotonic()
        self.unusual: dict[str, tuple[Traits, int]] = dict(before.unusual) if before else {}
        """By tool name, what was read from each definition that needs special handling, and the definition's size.

        Tools whose `Traits` equal the default, `ORDINARY`, are left out. The size is an estimate of the entry's memory.
        """
        self.size: int = before.size if before else _LEAST_LISTING_BYTES
        self.whole = False
        """Whether every page has been read, so that a tool missing from `unusual` needs no special handling."""
        self.challenge: ClientCredentialRefused | None = None
        self.task: asyncio.Task[None] | None = None
        """The task that is reading the pages, or None once that has ended."""

    @property
    def is_stale(self) -> bool:
        return not self.task and monotonic() > self.began_at + (_KEPT_SECONDS if self.whole else _RETRY_SECONDS)

    def get(self, tool: str) -> Traits | None:
        return self.unusual[tool][0] if tool in self.unusual else ORDINARY if self.whole else None


class Catalog:
    """A cache of each tool's `Traits`: the facts that the proxy needs from its definition, such as argument defaults.

    Each `viewer` (a caller's identity) has its own list, since a server may show different tools to different callers.
    """

    def __init__(self, upstream: Upstream, describe: Callable[[Object], Traits]) -> None:
        self._upstream, self._describe = upstream, describe
        self._listings: LRUCache[str, _Listing] = LRUCache(_KEPT_BYTES, lambda listing: listing.size)

    def known(self, tool: str, viewer: str) -> Traits | None:
        try:
            listing = self._listings[viewer]
        except KeyError:
            return None
        return None if listing.is_stale else listing.get(tool)

    async def traits(
        self, tool: str, viewer: str, list_tools: ListTools, *, fresh: bool = False, patience: float = 0
    ) -> Traits | None:
        """Return what the tool's definition says, fetching `tools/list` if need be. None if the list is too slow.

        By default this waits until one second after the fetch began. With `fresh`, it fetches the list again and waits
        for all of it.

        With `patience`, it waits that many seconds instead, repeats a fetch that failed, and raises
        `ClientCredentialRefused` if the upstream refuses the credentials.
        """
        listing = self._listings.get(viewer)
        if listing is None or listing.is_stale or (not listing.task and (fresh or (patience and not listing.whole))):
            listing = self._listings[viewer] = _Listing(None if fresh else listing)
            listing.task = self._upstream.in_background(self._fill(viewer, listing, list_tools))
        wait = None if fresh else patience or listing.began_at + _WAIT_SECONDS - monotonic()
        if listing.task and (wait is None or wait > 0):
            await asyncio.wait([listing.task], timeout=wait)
        if patience and listing.challenge:
            raise listing.challenge
        return listing.get(tool)

    def saw(self, viewer: str, params: Object, result: Object) -> None:
        """Learn from a page of `tools/list` on its way to a client."""
        listing = self._listings.get(viewer)
        is_whole = text(params.get("cursor")) is None and text(result.get("nextCursor")) is None
        if is_whole:
            listing = self._listings[viewer] = _Listing(listing)
        with suppress(Malformed):
            self._learn(viewer, listing := listing or _Listing(None), result)
            listing.whole |= is_whole

    async def _fill(self, viewer: str, listing: _Listing, list_tools: ListTools) -> None:
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                async for answer in pages(list_tools):
                    self._learn(viewer, listing, answer.result)
            listing.whole = "result" in answer.body
        except (TimeoutError, Malformed, UpstreamFailure) as failure:
            listing.challenge = failure if isinstance(failure, ClientCredentialRefused) else None
        finally:
            listing.task = None

    def _learn(self, viewer: str, listing: _Listing, page: Object) -> None:
        try:
            for definition in each_item(page.get("tools")):
                tool = members(definition)
                name, found = text(tool.get("name")) or "", self._describe(tool)
                before, weight = listing.unusual.pop(name, (ORDINARY, 0))
                listing.size -= weight
                if found.invalid and found != before:
                    log(WARNING, "tool hidden", upstream=self._upstream.route.name, tool=name, reason=found.invalid)
                if found != ORDINARY:
                    if listing.size + (weight := size(definition)) > limits.TOOL_LIST_BYTES:
                        raise OverLimit("the list of tools is too large to keep")
                    listing.unusual[name] = found, weight
                    listing.size += weight
        finally:
            if self._listings.get(viewer) is listing:
                self._listings[viewer] = listing  # Storing the listing again makes the cache measure its new size.
