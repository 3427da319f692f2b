"""Stored calls, as an operator sees them. Tools' names, statuses and results are others' words, and stay text."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from time import time

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome, Phase
from mcp_task_proxy.logs import printable
from mcp_task_proxy.wire.values import Json, Object, detached, encode, items, members, text, without

_SHORT_ID = 8
_LONGEST_CELL = 200
_COLOURS = {"running": "cyan", Outcome.COMPLETED: "green", Outcome.FAILED: "red", Outcome.ERROR: "red"}


class Summary(msgspec.Struct, frozen=True, rename="camel"):
    """What may be shown of a call. Its record also holds secrets: a ticket's id lets a client in."""

    call_id: str
    task_id: str
    tool: str
    upstream_url: str
    state: str
    started_at: datetime
    ended_at: datetime | None
    status: str
    status_message: str
    reason: str
    attached: bool
    delivered: bool
    cancel_ordered: bool


def summarize(call: Call, alive: frozenset[str]) -> Summary:
    """A killed proxy leaves its records as they were, so they count only as far as their writer is `alive`."""
    return Summary(
        call_id=call.id,
        task_id=call.task_id,
        tool=call.name if call.method == TOOL_CALL else call.method,
        upstream_url=call.url,
        state=_state(call, served=call.poller in alive),
        started_at=_moment(call.started_at),
        ended_at=_moment(call.since) if call.outcome else None,
        status=call.status,
        status_message=call.message,
        reason=call.detail if call.phase in (Phase.FINISHED, Phase.UNREACHABLE) else "",
        attached=any(ticket.replica in alive and not ticket.closing for ticket in call.tickets),
        delivered=call.delivered,
        cancel_ordered=bool(call.cancelled_at),
    )


def _state(call: Call, *, served: bool) -> str:
    if call.outcome:
        return call.outcome.value
    if not served:
        return "orphaned"
    if call.phase in (Phase.PARKED, Phase.UNREACHABLE):
        return call.phase.value
    if call.cancelled_at:
        return "cancelling"
    return "asking" if call.open_questions else "running"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)


def listing(calls: Sequence[Summary], total: int) -> RenderableType:
    if not total:
        return Text("No calls. A quick call is never stored, and a finished one is kept for retention_seconds.")
    table = Table(box=None, pad_edge=False)
    for heading in ("CALL", "TOOL", "TASK", "STATE", "AGE", "CLIENT", "STATUS"):
        # In a narrow terminal, rich takes the room from the columns that may wrap.
        table.add_column(heading, no_wrap=heading not in ("TOOL", "TASK", "STATUS"))
    for call in calls:
        table.add_row(
            call.call_id[:_SHORT_ID],
            _cell(call.tool),
            _cell(call.task_id or "-"),
            Text(call.state, _COLOURS.get(call.state, "yellow")),
            _age(call),
            _client(call),
            _cell(call.reason or call.status_message or call.status),
        )
    left_out = total - len(calls)
    return Group(table, Text(f"{left_out} more: raise --limit to see them.")) if left_out else table


def details(call: Summary, payload: Object) -> RenderableType:
    facts = {
        "call": call.call_id,
        "task": call.task_id,
        "tool": call.tool,
        "upstream": call.upstream_url,
        "state": call.state,
        "reason": call.reason,
        "status": ": ".join(filter(None, (call.status, call.status_message))),
        "started": f"{call.started_at:%Y-%m-%d %H:%M:%S} UTC, {_age(call)} ago",
        "took": call.ended_at and str(call.ended_at - call.started_at),
        "client": _client(call),
    }
    lines = [f"{name:10}{fact}" for name, fact in facts.items() if fact]
    for part in _parts(payload):
        lines += ["", *part.expandtabs().splitlines()]
    return Text("\n".join(map(printable, lines)))


def _parts(payload: Object) -> Iterator[str]:
    """A result's text as text, and all else as JSON."""
    if "error" in payload:
        yield as_json(payload, indent=2)
    result = members(payload.get("result"))
    for block in items(result.get("content")):
        yield text(members(block).get("text")) or as_json(block, indent=2)
    if rest := without(result, "content", "resultType"):
        yield as_json(rest, indent=2)


def as_json(value: Json, indent: int = 0) -> str:
    """With the upstream's numbers as it wrote them, and nothing in it that a terminal would obey."""
    document = encode(msgspec.Raw(msgspec.json.format(detached(value), indent=indent))).decode()
    return "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in document)


def _cell(words: str) -> Text:
    return Text(printable(words[:_LONGEST_CELL]), no_wrap=True, overflow="ellipsis")


def _age(call: Summary) -> str:
    return str(timedelta(seconds=max(0, int(time() - call.started_at.timestamp()))))


def _client(call: Summary) -> str:
    if call.delivered:
        return "answered"
    return "attached" if call.attached else "detached"
