"""Which calls the table shows, and in what order. The browser gets one page, however many calls there are."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec

from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.wire.values import Object

ROWS_PER_PAGE = 50
_LONGEST_CELL = 300

_IN_DOUBT = ("unknown", "vanished")
_NOTHING_TO_DELIVER = ("cancelled", "not_started")


class Query(msgspec.Struct, frozen=True):
    view: Literal["all", "attention", "active", "locks"] = "all"
    search: str = ""
    state: str = ""
    upstream: str = ""
    caller: str = ""
    page: Annotated[int, msgspec.Meta(ge=1)] = 1


def _undelivered(call: Summary) -> bool:
    return bool(call.ended_at) and call.client == "detached" and call.state not in _NOTHING_TO_DELIVER


def _rank(call: Summary) -> int:
    """Lowest first: what may have happened, what nobody has heard of, what is stuck, what is at work, the rest."""
    in_doubt = call.state in _IN_DOUBT and call.lock != "released"  # whoever released it has looked
    tests = (in_doubt or call.releasable, _undelivered(call), call.stalled, not call.ended_at)
    return (*tests, True).index(True)


def _needs_attention(call: Summary) -> bool:
    return _rank(call) < 3


_VIEWS: dict[str, Callable[[Summary], bool]] = {
    "all": lambda call: True,
    "attention": _needs_attention,
    "active": lambda call: not call.ended_at,
    "locks": lambda call: call.lock == "held",
}


class Table:
    """One look at the store."""

    def __init__(self, calls: Sequence[Summary]) -> None:
        self._calls = sorted(calls, key=lambda call: (_rank(call), -call.started_at.timestamp(), call.call_id))
        self._views = {name: list(filter(test, self._calls)) for name, test in _VIEWS.items()}
        self._choices = {
            name: sorted({getattr(call, name) for call in calls} - {""}) for name in ("state", "upstream", "caller")
        }

    def page(self, query: Query) -> Object:
        calls = self._views[query.view]
        for name in self._choices:
            if wanted := getattr(query, name):
                calls = [call for call in calls if getattr(call, name) == wanted]
        if words := query.search.casefold().split():
            calls = [call for call in calls if all(map(_searchable(call).__contains__, words))]
        pages = max(1, -(-len(calls) // ROWS_PER_PAGE))
        page = min(query.page, pages)
        skipped = (page - 1) * ROWS_PER_PAGE
        return {
            "calls": [_clipped(row(call)) for call in calls[skipped : skipped + ROWS_PER_PAGE]],
            "matching": len(calls),
            "skipped": skipped,
            "page": page,
            "pages": pages,
            "counts": {name: len(view) for name, view in self._views.items()},
            "choices": self._choices,
        }


def row(call: Summary) -> Object:
    return call.fields() | {
        "arguments": call.argument_texts,
        "client": "undelivered" if _undelivered(call) else call.client,
        "headline": call.headline,
        "needsAttention": _needs_attention(call),
        "releasable": call.releasable,
    }


def _clipped(fields: Object) -> Object:
    return {name: value[:_LONGEST_CELL] if isinstance(value, str) else value for name, value in fields.items()}


def _searchable(call: Summary) -> str:
    names = (call.call_id, call.task_id, call.tool, call.upstream, call.caller, call.state)
    return "\n".join((*names, call.headline, *call.argument_texts)).casefold()
