"""Calls and their results, as store entries."""

from collections.abc import Iterator
from logging import ERROR
from math import inf
from secrets import token_hex
from time import time

import msgspec

from mcp_task_proxy.core import duties
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.call import apply
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.logs import log
from mcp_task_proxy.store import Entry, Store
from mcp_task_proxy.wire.values import Object, members, parse

FORMAT = 2
ALL_CALLS = "calls"
CALL_PREFIX = "call:"
FORMAT_1_MAIL = "mail"
"""Format 1 passed events between replicas as entries with this tag."""

UNFINISHED_SECONDS = 7 * 24 * 3600
"""From the last write. A call's poller writes it again long before that."""

_read_call = msgspec.json.Decoder(Call).decode


def call_key(call_id: str) -> str:
    return CALL_PREFIX + call_id


def result_key(call_id: str) -> str:
    return f"result:{call_id}"


def call_id_of(key: str) -> str:
    return key.split(":")[1]


def unsettled_tag(upstream_id: str) -> str:
    """Marks the calls that every replica keeps a copy of."""
    return f"unsettled:{upstream_id}"


def call_entry(call: Call, replaces: str, now: float, retention_seconds: float) -> Entry:
    """A cancel that crosses a settled call's result finds it by its session."""
    expiry = duties.expiry(call, retention_seconds)
    sessions = {ticket.session for ticket in call.tickets} - {""}
    return Entry(
        key=call_key(call.id),
        value=msgspec.json.encode(call),
        ttl=UNFINISHED_SECONDS if expiry == inf else max(expiry - now, 0),
        tags=(ALL_CALLS, *sorted(sessions), *(() if call.settled else (unsettled_tag(call.upstream),))),
        version=token_hex(8),
        replaces=replaces,
    )


def read_call(entry: Entry) -> Call | None:
    try:
        return _read_call(entry.value)
    except msgspec.DecodeError as error:
        log(ERROR, "skipping a stored call that cannot be read", key=entry.key, reason=error)
        return None


def read_result(entry: Entry) -> Object:
    return members(parse(entry.value))


async def apply_in_store(store: Store, call_id: str, event: on.Event) -> Call | None:
    """For a process that serves no calls. Returns the call as it then stands, or None if there is none."""
    entry = next(iter(await store.read([call_key(call_id)])), None)
    while entry and (call := read_call(entry)):
        if not apply(call, event, max(time(), call.since + 0.001)):
            return call
        changed = call_entry(call, entry.version, 0, 0)._replace(ttl=entry.ttl)
        if not (entry := (await store.write([changed])).get(entry.key)):
            return call
    return None


class _Answered(msgspec.Struct, tag="Answered"):
    question: int
    answer: msgspec.Raw


_read_mail = msgspec.json.Decoder(tuple[on.Attached | on.Detached | on.Closed | on.CancelOrdered | _Answered, float])


def read_mail(entries: list[Entry]) -> Iterator[tuple[str, on.Event]]:
    """Each call id and event that a replica of format 1 posted, and that none took."""
    for entry in sorted(entries):
        event, _ = _read_mail.decode(entry.value)
        yield (
            call_id_of(entry.key),
            on.Answered(str(event.question), event.answer) if isinstance(event, _Answered) else event,
        )
