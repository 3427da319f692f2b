"""Make entries, and wait for what a store says of them."""

from contextlib import suppress

import anyio

from mcp_task_proxy.errors import StoreUnavailable
from mcp_task_proxy.store import Entry

MIB = 1024 * 1024


def entry(key, value=b"value", *, ttl=600, tags=(), version="", replaces=None):
    return Entry(key, value, ttl, tags, version, replaces)


def plain(entries):
    """Entries without what differs between writing and reading them."""
    return [each._replace(ttl=each.ttl > 0, replaces=None) for each in entries]


async def holds(store, *entries):
    """Whether the store has just these values. A bare answer, since pytest must not diff megabytes."""
    return plain(await store.read([each.key for each in entries])) == plain(entries)


async def peers_of(store):
    return set((await store.heartbeat(1)).peers)


async def all_changes(store):
    pages = [await store.changes()]
    while pages[-1].more:
        pages.append(await store.changes())
    assert not any(page.missed for page in pages)
    return [each for page in pages for each in page.entries]


async def until(condition):
    """The first true answer of an async `condition`. An unavailable store has given none yet."""
    with anyio.fail_after(20):
        while True:
            with suppress(StoreUnavailable):
                if answer := await condition():
                    return answer
            await anyio.sleep(0.05)


async def expiry_of(store, key):
    async def absent():
        return await store.read([key]) == []

    await until(absent)


async def departure_of_peers(store):
    async def alone():
        return not await peers_of(store)

    await until(alone)
