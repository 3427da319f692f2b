"""`mcp-task-proxy locks`. Like `calls`, it works through the store, and needs no running proxy."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec
from rich.console import Group
from rich.table import Table
from rich.text import Text

from mcp_task_proxy.admin.lock_summary import LockSummary, Waiter
from mcp_task_proxy.admin.stored_calls import stored_calls
from mcp_task_proxy.admin.stored_locks import Change, StoredLocks
from mcp_task_proxy.commands.call_view import SHORT_ID, console
from mcp_task_proxy.commands.call_view import as_json as json_line
from mcp_task_proxy.errors import Refused, StartupError
from mcp_task_proxy.logs import printable
from mcp_task_proxy.settings import Settings

_T = TypeVar("_T")

_WAITERS_NAMED = 5


def list_locks(settings: Settings, *, as_json: bool) -> int:
    locks = _with_store(settings, StoredLocks.all, as_json=as_json)
    if as_json:
        print(json_line(locks))
    elif not locks:
        print("Nothing is locked, reserved or out of service.")
    else:
        console().print(_table(locks))
        if not all(lock.values for lock in locks):
            print("A lock is listed by its id unless show_arguments names its arguments.", file=sys.stderr)
    return 0


def hold(settings: Settings, values: Sequence[str], reason: str, upstream: str | None, *, as_json: bool) -> int:
    return _report(_with_store(settings, lambda it: it.hold(values, reason, upstream), as_json=as_json), as_json)


def release(settings: Settings, values: Sequence[str], upstream: str | None, *, force: bool, as_json: bool) -> int:
    changes = _with_store(settings, lambda it: it.release(values, upstream, force=force), as_json=as_json)
    return _report(changes, as_json)


def _with_store(settings: Settings, work: Callable[[StoredLocks], Awaitable[_T]], *, as_json: bool) -> _T:
    async def run() -> _T:
        async with stored_calls(settings, "locks") as calls:
            # Print the store's location, since an operator who has opened the wrong store would otherwise just see no
            # locks.
            if not as_json:
                print(f"Store: {printable(calls.location)}", file=sys.stderr)
            return await work(StoredLocks(calls.store, settings, "locks"))

    try:
        return asyncio.run(run())
    except Refused as refusal:
        raise StartupError(str(refusal)) from None


def _report(changes: Sequence[Change], as_json: bool) -> int:
    for lock, message, _ in changes:
        fields = msgspec.to_builtins(lock) | {"message": message}
        print(json_line(fields) if as_json else printable(f"{lock.name}: {message}"))
    return int(not all(change.done for change in changes))


def _table(locks: Sequence[LockSummary]) -> Table:
    table = Table("LOCK", "GROUP/UPSTREAM", "STATE", "FOR", "BY", "WAITING", "NOTE", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for lock in locks:
        waiting = [_call(each) + ("" if each.attached else " (away)") for each in lock.waiting[:_WAITERS_NAMED]]
        if more := len(lock.waiting) - len(waiting):
            waiting.append(f"and {more} more")
        users = [lock.operator, _call(lock) if lock.call_id else ""]
        notes = [lock.reason, f"until {lock.until:%Y-%m-%d %H:%M:%S} UTC" if lock.until else ""]
        cells = ([lock.name], [lock.upstream], [lock.state], [_age(lock.since)], users, waiting, notes)
        table.add_row(*(Group(*(Text(printable(line)) for line in list(filter(None, cell)) or "-")) for cell in cells))
    return table


def _call(user: LockSummary | Waiter) -> str:
    return " ".join(filter(None, (user.call_id[:SHORT_ID], user.tool, user.caller)))


def _age(since: datetime | None) -> str:
    return str(timedelta(seconds=max(0, int((datetime.now(UTC) - since).total_seconds())))) if since else ""
