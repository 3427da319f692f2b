"""The stored calls that no configured upstream will serve, because theirs was renamed, removed or given a new URL."""

from collections import defaultdict
from collections.abc import Sequence
from time import time
from typing import NamedTuple

from mcp_task_proxy.core import duties
from mcp_task_proxy.core.locks.boards import Scopes
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.runtime import records
from mcp_task_proxy.settings import Route
from mcp_task_proxy.store import Store

_MOST_READ = 2000
"""Limits the search of the store for calls whose upstream is no longer configured.

The search reads this many of the newest calls, and this many of the newest open calls. The unfinished or undelivered
calls of the configured upstreams do not count towards the limit.
"""


class LeftBehind(NamedTuple):
    upstream: str
    url: str
    calls: int
    locks: int
    successor: str
    """The configured upstream with the same address or `lock_group`, which respects these calls' locks, or ""."""

    @property
    def sentence(self) -> str:
        words = (
            f"The store has unfinished or undelivered calls ({self.calls}) of the upstream {self.upstream} at "
            f"{self.url}, under a name or URL that these settings do not have. A repeat of one would run again."
        )
        if self.locks:
            fate = f"hold for {self.successor} until released" if self.successor else "protect nothing here"
            words += f" Their locks ({self.locks}) {fate}."
        return f"{words} To finish them, restore the old name and URL."


async def left_behind(store: Store, routes: Sequence[Route], retention_seconds: float) -> list[LeftBehind]:
    """Summarize, for each upstream that is no longer configured, its unsettled calls in the store.

    A call is unsettled while it runs, holds a lock, or has a result that a client may come for. Calls that a running
    proxy still follows are left out, since proxies with different settings may share a store.
    """
    served, alive = {route.id for route in routes}, await store.alive()
    own = {key for upstream_id in served for key in await store.find(records.unsettled_tag(upstream_id))}
    locking = [key for key in await store.find(records.LOCKS) if key.startswith(records.CALL_PREFIX)]
    newest = await store.latest(records.ALL_CALLS, len(own) + _MOST_READ)
    still_open = await store.latest(records.OPEN_CALLS, len(own) + _MOST_READ)
    keys = sorted({*locking, *still_open, *newest} - own)
    found: dict[tuple[str, str, str], list[Call]] = defaultdict(list)
    findable = set(map(records.call_id_of, locking))
    for entry in await store.read(keys):
        call = records.read_call(entry)
        if not call or call.is_done or duties.expiry(call, retention_seconds) <= time():
            continue
        if call.upstream not in served and call.poller not in alive:
            found[call.upstream, call.route, call.url].append(call)
    scopes, left = Scopes(routes), []
    for (upstream_id, name, url), calls in found.items():
        in_group = (route for route in routes if route.lock_group and route.lock_group == calls[0].locking.group)
        successor = scopes.route(upstream_id, name, url) or next(in_group, None)
        locks = sum(call.holds_lock for call in calls)
        # The successor is the configured upstream that would respect these calls' locks. It finds them by the `LOCKS`
        # tag, which an older release did not set. So if any lock lacks the tag, no successor is reported.
        if any(call.holds_lock and call.id not in findable for call in calls):
            successor = None
        left.append(LeftBehind(name, url, len(calls), locks, successor.name if successor else ""))
    return left
