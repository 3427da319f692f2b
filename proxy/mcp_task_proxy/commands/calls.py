"""`mcp-task-proxy calls`. It works through the store, so it needs no running proxy, and the proxy no admin route."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple

import msgspec
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from mcp_task_proxy.commands import call_view as view
from mcp_task_proxy.commands.call_view import Summary
from mcp_task_proxy.core import events
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.errors import StartupError, StoreUnavailable
from mcp_task_proxy.logs import printable
from mcp_task_proxy.runtime import records
from mcp_task_proxy.store import Store, store_at
from mcp_task_proxy.wire.values import Json, Object

NOT_YET = 3
"""The exit status of a cancel that stands, but has not ended the call."""

_ROWS = 100
_CANDIDATES_NAMED = 5
_WATCH_SECONDS = 1
_CANCEL_CHECK_SECONDS = 0.1
_UNLIMITED_WIDTH = 10_000


class _Frame(NamedTuple):
    """One look at the store, for programs and for people."""

    data: Json
    picture: RenderableType
    last: bool = False


def list_calls(store_url: str, *, as_json: bool, watch: bool, limit: int | None) -> int:
    if limit is None and not as_json:
        limit = _ROWS

    async def run() -> None:
        async def look() -> _Frame:
            calls = await _every_call(store)
            return _Frame(calls[:limit], "" if as_json else view.listing(calls[:limit], len(calls)))

        async with _existing(store_url) as store:
            await _display(look, as_json=as_json, watch=watch)

    asyncio.run(run())
    return 0


def show(store_url: str, wanted: str, *, as_json: bool, watch: bool) -> int:
    async def run() -> None:
        async def look() -> _Frame:
            call = await _one_call(store, call_id)
            stored = await store.read([records.result_key(call_id)]) if call.ended_at else []
            payload = records.read_result(stored[0]) if stored else {}
            return _Frame(_fields(call) | payload, view.details(call, payload), last=bool(call.ended_at))

        async with _existing(store_url) as store:
            call_id = (await _find(store, wanted)).call_id
            await _display(look, as_json=as_json, watch=watch)

    asyncio.run(run())
    return 0


def cancel(store_url: str, wanted: str, *, as_json: bool, wait: float) -> int:
    async def run() -> tuple[Summary, str]:
        async with _existing(store_url) as store:
            call = await _find(store, wanted)
            if call.ended_at:
                return call, f"The call had already ended ({call.state}), so there was nothing to cancel."
            await records.apply_in_store(store, call.call_id, events.CancelOrdered())
            call = await _one_call(store, call.call_id)
            deadline = monotonic() + wait
            while not call.ended_at and monotonic() < deadline:
                await asyncio.sleep(_CANCEL_CHECK_SECONDS)
                call = await _one_call(store, call.call_id)
            return call, _fate(call)

    call, words = asyncio.run(run())
    print(view.as_json(_fields(call) | {"message": words}) if as_json else printable(words))
    return int(call.state != Outcome.CANCELLED) if call.ended_at else NOT_YET


def _fate(call: Summary) -> str:
    if call.state == Outcome.CANCELLED and call.task_id:
        return "The task was cancelled. The operation may have been partly carried out."
    if call.state == Outcome.CANCELLED:
        return f"The call was cancelled: {call.reason}. It had no task, so nothing confirms that the operation stopped."
    if call.ended_at:
        return f"The call ended ({call.state}) before the cancel took effect. See: calls show {call.call_id}"
    obstacle = {
        "parked": "it cannot reach the task until the client returns with credentials",
        "orphaned": "no proxy is running for it",
    }.get(call.state, "the upstream has not ended the operation")
    return f"Not cancelled yet: the order stands, but {obstacle}. Follow: calls show --watch {call.call_id}"


@asynccontextmanager
async def _existing(url: str) -> AsyncIterator[Store]:
    store = store_at(url)
    try:
        if not await store.exists():
            raise StartupError(
                f"there is no store at {store.location}: give the --config or MCP_TASK_PROXY_STORE_URL "
                "that the proxy runs with"
            )
        await store.open()
        yield store
    finally:
        await store.close()


async def _read(store: Store, keys: Sequence[str]) -> list[Summary]:
    entries, alive = await store.read(keys), await store.alive()
    return [view.summarize(call, alive) for entry in entries if (call := records.read_call(entry))]


async def _every_call(store: Store) -> list[Summary]:
    """The unfinished, then the undelivered, then the rest. The newest of each come first."""
    calls = await _read(store, list(await store.find(records.ALL_CALLS)))
    return sorted(calls, key=lambda c: (bool(c.ended_at), c.delivered, -c.started_at.timestamp(), c.call_id))


async def _one_call(store: Store, call_id: str) -> Summary:
    for call in await _read(store, [records.call_key(call_id)]):
        return call
    raise StartupError(f"the call {call_id} is no longer in the store")


async def _find(store: Store, wanted: str) -> Summary:
    if not wanted:  # an unset shell variable must not pick the only call there is
        raise StartupError("the id is empty")
    calls = [c for c in await _every_call(store) if c.call_id.startswith(wanted) or c.task_id.startswith(wanted)]
    calls = [call for call in calls if wanted in (call.call_id, call.task_id)] or calls
    if not calls:
        raise StartupError(
            f"no call or task in {store.location} has the id {wanted}; a finished one is kept for retention_seconds"
        )
    if len(calls) > 1:
        some = ", ".join(call.call_id for call in calls[:_CANDIDATES_NAMED])
        raise StartupError(f"{wanted} matches {len(calls)} calls; give one call's id, such as {some}")
    return calls[0]


def _fields(call: Summary) -> Object:
    fields: Object = msgspec.to_builtins(call)
    return fields


async def _display(look: Callable[[], Awaitable[_Frame]], *, as_json: bool, watch: bool) -> None:
    """Watching redraws a terminal in place. Anything else gets a new frame at each change."""
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    frames = _frames(look, watch=watch)
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            async for frame in frames:
                live.update(frame.picture, refresh=True)
        return
    shown = None
    async for frame in frames:
        if frame.data != shown:
            shown = frame.data
            if as_json:
                print(view.as_json(frame.data), flush=True)
            else:
                console.print(frame.picture, soft_wrap=isinstance(frame.picture, Text))


async def _frames(look: Callable[[], Awaitable[_Frame]], *, watch: bool) -> AsyncIterator[_Frame]:
    yield (frame := await look())
    reachable = True
    while watch and not frame.last:
        await asyncio.sleep(_WATCH_SECONDS)
        try:
            frame = await look()
        except StoreUnavailable as error:
            if reachable:
                print(f"{printable(str(error))}. Still trying.", file=sys.stderr)
            reachable = False
        else:
            reachable = True
            yield frame
