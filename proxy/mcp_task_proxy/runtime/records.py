"""Converts calls and their results to and from store entries."""

from collections.abc import Iterator
from logging import ERROR
from math import inf
from secrets import token_hex
from time import time

import msgspec

from mcp_task_proxy.core import duties
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.call import apply
from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome, Phase, Reason
from mcp_task_proxy.digests import digest
from mcp_task_proxy.logs import log
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Entry, Store
from mcp_task_proxy.wire.values import Object, canonical, members, parse_tolerantly

ALL_CALLS = "calls"
OPEN_CALLS = "calls:open"
"""The tag of each tool call that is unfinished, whose result no client got, or whose operation may still be running."""
LOCKS = "locks"
"""The tag of each record that has locked a board, waits for one, or may have one reserved for its caller."""
CALL_PREFIX = "call:"
FORMAT_1_MAIL = "mail"
"""Older releases (store format 1) passed events between replicas as entries with this tag."""

UNFINISHED_SECONDS = 7 * 24 * 3600
"""How long the store keeps an unfinished call after its last write. The replica that polls it rewrites it daily."""
LOCKED_SECONDS = 100 * 365 * 24 * 3600
"""The lifetime of an entry that holds a lock. It stands for "for ever", since the store requires a finite lifetime.

A lock must not expire just because no proxy has been running.
"""

_REASONS_BY_SENTENCE = {
    "the proxy stopped before the upstream had answered": Reason.INTERRUPTED,
    "the proxy hung up on the upstream": Reason.HUNG_UP,
    "the upstream has forgotten the task, without confirming that it stopped": Reason.FORGOTTEN,
}

_read_call = msgspec.json.Decoder(Call).decode


def call_key(call_id: str) -> str:
    return CALL_PREFIX + call_id


def result_key(call_id: str) -> str:
    return f"result:{call_id}"


def call_id_of(key: str) -> str:
    return key.split(":")[1]


def unsettled_tag(upstream_id: str) -> str:
    """The tag of an upstream's calls that still run, hold a lock or await a client. Every replica loads them."""
    return f"unsettled:{upstream_id}"


def unknown_tag(upstream_id: str) -> str:
    """The tag of the tool calls that may or may not have run, by which a gauge counts them."""
    return f"unknown:{upstream_id}"


def request_tag(session: str, request_id: str) -> str:
    """The tag that finds a call by a client's session and request id.

    A cancel uses it to find a call whose result was sent just as the client gave up.
    """
    return digest(b"request", session, canonical(msgspec.Raw(request_id)))


def is_kept(call: Call) -> bool:
    """Whether the store keeps the call for operators after the proxies have forgotten it."""
    return call.method == TOOL_CALL and (not call.outcome or call.undelivered or call.is_shortened or call.in_doubt)


def stored_until(call: Call, settings: Settings) -> float:
    expiry = duties.expiry(call, settings.retention_seconds)
    # Some records are kept for operators after they expire. A call that expires while waiting for its client's input
    # (ASKING) is not kept: it never ran, but the next process would read its record as still holding a lock.
    outlives_expiry = is_kept(call) and call.phase is not Phase.ASKING
    return max(expiry, call.since + settings.keep_undelivered_seconds) if outlives_expiry else expiry


def call_entry(call: Call, replaces: str, now: float, settings: Settings) -> Entry:
    expiry = stored_until(call, settings)
    requests = {request_tag(ticket.session, ticket.request_id) for ticket in call.tickets if ticket.session}
    claims_board = (
        call.holds_lock or call.keeps_place or call.reserved_until or (call.lock and call.phase is Phase.QUEUED)
    )
    is_unknown = call.method == TOOL_CALL and call.outcome in (Outcome.UNKNOWN, Outcome.VANISHED)
    unexpiring = LOCKED_SECONDS if call.holds_lock else UNFINISHED_SECONDS
    return Entry(
        key=call_key(call.id),
        value=msgspec.json.encode(call),
        ttl=unexpiring if expiry == inf else max(expiry - now, 0),
        tags=(
            ALL_CALLS,
            *sorted(requests),
            *((OPEN_CALLS,) if is_kept(call) else ()),
            *((unknown_tag(call.upstream),) if is_unknown else ()),
            *call.keys,
            *(() if call.settled else (unsettled_tag(call.upstream),)),
            *((LOCKS,) if claims_board else ()),
        ),
        version=token_hex(8),
        replaces=replaces,
    )


def read_call(entry: Entry) -> Call | None:
    try:
        call = _read_call(entry.value)
    except msgspec.DecodeError as error:
        log(ERROR, "skipping a stored call that cannot be read", key=entry.key, reason=error)
        return None
    _fill_in(call)
    return call


def _fill_in(call: Call) -> None:
    """Fill in the fields that records of the older store formats 1 and 2 lack.

    Those records said why a call ended only in a sentence. Nor did they mark the tickets (client requests) whose
    clients follow the task by themselves.
    """
    call.reason = call.reason or _REASONS_BY_SENTENCE.get(call.detail)
    for ticket in call.tickets:
        ticket.takes_tasks |= call.gives_handle and not call.handle
        if _REASONS_BY_SENTENCE.get(ticket.reason) is Reason.INTERRUPTED:
            ticket.reason, ticket.told_interrupted = "", True


def read_result(entry: Entry) -> Object:
    return members(parse_tolerantly(entry.value))


async def apply_in_store(store: Store, call_id: str, event: on.Event, settings: Settings) -> Call | None:
    """Apply an event directly to a stored call, as an operator's command does. Returns the call if it changed."""
    entry = next(iter(await store.read([call_key(call_id)])), None)
    while entry and (call := read_call(entry)):
        now = max(time(), call.since + 0.001)
        if not apply(call, event, now):
            return None
        changed = call_entry(call, entry.version, now, settings)
        # Do not shorten the entry's life, since this process may have shorter retention settings than the proxy. The
        # exception is an entry that held a lock, and so never expired: it must expire once the lock is released.
        if entry.ttl < LOCKED_SECONDS / 2:
            changed = changed._replace(ttl=max(changed.ttl, entry.ttl))
        if not (entry := (await store.write([changed])).get(entry.key)):
            return call
    return None


class _Answered(msgspec.Struct, tag="Answered"):
    question: int
    answer: msgspec.Raw


_read_mail = msgspec.json.Decoder(tuple[on.Attached | on.Detached | on.Closed | on.CancelOrdered | _Answered, float])


def read_mail(entries: list[Entry]) -> Iterator[tuple[str, on.Event]]:
    """Yield (call id, event) for each unread message that replicas of an older release left each other in the store."""
    for entry in sorted(entries):
        event, _ = _read_mail.decode(entry.value)
        yield (
            call_id_of(entry.key),
            on.Answered(str(event.question), event.answer) if isinstance(event, _Answered) else event,
        )
