"""Stored calls on a terminal. Names, statuses and results come from clients and servers, so they are escaped."""

import sys
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from mcp_task_proxy.admin import results, wording
from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.logs import printable, printable_json
from mcp_task_proxy.settings import DEFAULT_ROUTE
from mcp_task_proxy.wire.values import Json, Object

SHORT_ID = 8
_LONGEST_CELL = 200
_UNLIMITED_WIDTH = 10_000
_COLOURS = {"running": "cyan", "completed": "green", "failed": "red", "error": "red"}

_USUAL = ("CALL", "TOOL", "TASK", "STATE", "AGE", "CLIENT")
_ONLY_IF_USED = ("UPSTREAM", "CALLER", "ARGUMENTS", "LOCK")
_NEVER_CUT = {"CALL", "STATE", "AGE", "CLIENT", "LOCK"}
_ROOM_FOR_ALL = 160
_TWO_LINES = (("CALL", "AGE"), ("TOOL", "ARGUMENTS"), ("CALLER", "UPSTREAM"), ("STATE", "LOCK"), ("STATUS", "CLIENT"))


def console() -> Console:
    """Return a console for standard output. In a pipe or a file its width is unlimited, so no row is cut short."""
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def print_unpadded(output: Console, picture: RenderableType) -> None:
    """Print without the spaces that would make every row of a table as long as its longest."""
    with output.capture() as capture:
        output.print(picture)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def listing(calls: Sequence[Summary], total: int, width: int) -> RenderableType:
    rows = [_cells(call) for call in calls]
    used = [heading for heading in _ONLY_IF_USED if any(row[heading] for row in rows)]
    if all(call.upstream == DEFAULT_ROUTE for call in calls):
        used = [heading for heading in used if heading != "UPSTREAM"]
    columns = _TWO_LINES if used and width < _ROOM_FOR_ALL else [(each,) for each in (*_USUAL, *used, "STATUS")]

    table = Table(box=None, pad_edge=False)
    for headings in columns:
        # Mark the short columns as `no_wrap`, so that in a narrow terminal rich shrinks only the others.
        table.add_column("\n".join(headings), no_wrap=_NEVER_CUT.issuperset(headings))
    for row in rows:
        table.add_row(*(Group(*(_cell(heading, row[heading]) for heading in headings)) for headings in columns))
    left_out = total - len(calls)
    return Group(table, Text(f"{left_out} more: raise --limit to see them.")) if left_out else table


def _cells(call: Summary) -> dict[str, str]:
    return {
        "CALL": call.call_id[:SHORT_ID],
        "TOOL": call.tool,
        "TASK": call.task_id,
        "STATE": call.label,
        "AGE": wording.age(call.started_at).replace(" ", ""),
        "CLIENT": call.client,
        "UPSTREAM": call.upstream,
        "CALLER": call.caller,
        "ARGUMENTS": ",".join(call.argument_texts),
        "LOCK": call.lock,
        "STATUS": wording.headline(call),
    }


def _cell(heading: str, words: str) -> Text:
    colour = _COLOURS.get(words, "yellow") if heading == "STATE" else ""
    return Text(printable(words[:_LONGEST_CELL] or "-"), colour, no_wrap=True, overflow="ellipsis")


def details(call: Summary, payload: Object) -> str:
    facts = {
        "call": call.call_id,
        "task": call.task_id,
        "tool": call.tool,
        "arguments": ", ".join(call.argument_texts),
        "caller": call.caller,
        "upstream": f"{call.upstream_url} ({call.upstream})" if call.upstream else call.upstream_url,
        "state": call.label,
        "reason": call.reason,
        "status": wording.status(call),
        "polls": call.failing_since and f"failing since {wording.utc(call.failing_since)}: {call.failure}",
        "started": f"{wording.utc(call.started_at)}, {wording.age(call.started_at)} ago",
        "took": call.ended_at and str(call.ended_at - call.started_at),
        "client": call.client,
        "lock": f"held until {how_to_release(call)}" if call.releasable and call.lock else call.lock,
        "note": wording.advice(call),
    }
    lines = [f"{name:10}{fact}" for name, fact in facts.items() if fact]
    texts = [_words(part) for part in results.parts(payload)]
    if call.unread_answer:
        texts.append(f"The upstream's answer, which the proxy could not read:\n{call.unread_answer}")
    for text in texts:
        lines += ["", *text.expandtabs().splitlines()]
    return "\n".join(map(printable, lines))


def how_to_release(call: Summary) -> str:
    return f"you run `locks release` for its board, or `calls release {call.call_id}`"


def _words(part: results.Prose | results.Binary) -> str:
    if isinstance(part, results.Prose):
        return f"[{part.uri}]\n{part.readable}" if part.uri else part.readable
    return f"[{', '.join(filter(None, (part.uri, part.mime_type, part.size)))}: --json has the data]"


def as_json(value: Json) -> str:
    """One line of JSON, with numbers as the upstream wrote them and no characters that a terminal would obey."""
    return printable_json(results.json_text(value))
