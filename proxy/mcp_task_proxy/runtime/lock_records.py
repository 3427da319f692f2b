"""Reads and writes the store entries that claim a board: calls, and holds by which operators take it out of use."""

from logging import ERROR
from secrets import token_hex

import msgspec

from mcp_task_proxy.core.locks.claims import Hold
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.logs import log
from mcp_task_proxy.runtime.records import CALL_PREFIX, LOCKED_SECONDS, LOCKS, read_call
from mcp_task_proxy.store import Entry, Store

_LIFTED = "lifted-holds"
"""The tag of a hold that an operator has lifted. It needs one, since replicas are told only of tagged entries."""
_LIFTED_SECONDS = 7 * 24 * 3600


def hold_entry(hold: Hold, *, lifted: bool = False) -> Entry:
    """The store entry for a hold, by which an operator takes a board out of service.

    A lifted hold leaves an empty entry, so that a replica which missed the lifting cannot write the hold back.
    """
    if lifted:
        return Entry(f"hold:{hold.id}", b"", _LIFTED_SECONDS, (_LIFTED,), token_hex(8))
    return Entry(f"hold:{hold.id}", msgspec.json.encode(hold), LOCKED_SECONDS, (LOCKS,), token_hex(8))


async def read_all(store: Store) -> list[Entry]:
    return await store.read(await store.find(LOCKS))


def read(entry: Entry) -> Call | Hold | None:
    if entry.key.startswith(CALL_PREFIX):
        return read_call(entry)
    if _LIFTED in entry.tags:  # The hold was lifted after its key had been found.
        return None
    try:
        return msgspec.json.decode(entry.value, type=Hold)
    except msgspec.DecodeError as error:
        log(ERROR, "skipping a stored hold that cannot be read", key=entry.key, reason=error)
        return None
