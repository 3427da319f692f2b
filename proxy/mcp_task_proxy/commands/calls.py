"""`mcp-task-proxy calls`. It works through the store, so it needs no running proxy, and the proxy no admin route."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from mcp_task_proxy.admin.stored_calls import StoredCalls, stored_calls
from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.commands import call_view as view
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.errors import Refused, StartupError, StoreUnavailable
from mcp_task_proxy.logs import printable
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.wire.values import Json

NOT_YET = 3
"""The exit status of a cancel that stands, but has not ended the call."""

_ROWS = 100
_CANDIDATES_NAMED = 5
_WATCH_SECONDS = 1
_CANCEL_CHECK_SECONDS = 0.1
_UNLIMITED_WIDTH = 10_000

_Action = Callable[[StoredCalls, Summary], Awaitable[tuple[Summary, str]]]


class _Frame(NamedTuple):
    """One look at the store, for programs and for people."""

    data: Json
    picture: RenderableType
    last: bool = False


def list_calls(settings: Settings, *, as_json: bool, watch: bool, limit: int | None) -> int:
    if limit is None and not as_json:
        limit = _ROWS

    async def run() -> None:
        async def look() -> _Frame:
            calls = sorted(await store.all(), key=_place)
            return _Frame(calls[:limit], "" if as_json else view.listing(calls[:limit], len(calls), _console().width))

        async with _opened(settings, as_json=as_json) as store:
            await _display(look, as_json=as_json, watch=watch)

    asyncio.run(run())
    return 0


def show(settings: Settings, wanted: str, *, as_json: bool, watch: bool) -> int:
    async def run() -> None:
        async def look() -> _Frame:
            call = await _one_call(store, call_id)
            try:
                payload = await store.result(call)
            except Refused as refusal:
                print(refusal, file=sys.stderr)
                payload = {}
            picture = "" if as_json else view.details(call, payload)
            return _Frame(call.fields() | payload, picture, last=bool(call.ended_at))

        async with _opened(settings, as_json=as_json) as store:
            call_id = (await _find(store, wanted)).call_id
            await _display(look, as_json=as_json, watch=watch)

    asyncio.run(run())
    return 0


def cancel(settings: Settings, wanted: str, *, as_json: bool, wait: float) -> int:
    async def act(store: StoredCalls, call: Summary) -> tuple[Summary, str]:
        call = await store.cancel(call)
        deadline = monotonic() + wait
        while not call.ended_at and monotonic() < deadline:
            await asyncio.sleep(_CANCEL_CHECK_SECONDS)
            call = await _one_call(store, call.call_id)
        return call, _fate(call)

    call = asyncio.run(_act_on(settings, wanted, act, as_json=as_json))
    return int(call.state != Outcome.CANCELLED) if call.ended_at else NOT_YET


def release(settings: Settings, wanted: str, *, as_json: bool) -> int:
    async def act(store: StoredCalls, call: Summary) -> tuple[Summary, str]:
        words = "The lock is released, so the next call can start. That does not stop this call's operation."
        return await store.release(call), "The lock had already been released." if call.lock == "released" else words

    return int(asyncio.run(_act_on(settings, wanted, act, as_json=as_json)).lock != "released")


async def _act_on(settings: Settings, wanted: str, act: _Action, *, as_json: bool) -> Summary:
    """Prints what came of it, and returns the call as it then stands."""
    async with _opened(settings, as_json=as_json) as store:
        call = await _find(store, wanted)
        try:
            call, words = await act(store, call)
        except Refused as refusal:
            words = str(refusal)
    print(view.as_json(call.fields() | {"message": words}) if as_json else printable(words))
    return call


def _fate(call: Summary) -> str:
    if call.state == Outcome.CANCELLED and call.task_id:
        return "The task was cancelled. The operation may have been partly carried out."
    if call.state == Outcome.CANCELLED:
        words = (
            f"The call was cancelled: {call.reason}. It had no task, so nothing confirms that the operation stopped."
        )
        return f"{words} Its lock is held until: calls release {call.call_id}" if call.releasable else words
    if call.ended_at:
        return f"The call ended ({call.state}) before the cancel took effect. See: calls show {call.call_id}"
    obstacle = {
        "parked": "the proxy cannot reach the task until the client returns with credentials",
        "orphaned": "no proxy is running for it",
    }.get(call.state, "the upstream has not ended the operation")
    return f"Not cancelled yet: the order stands, but {obstacle}. Follow: calls show --watch {call.call_id}"


@asynccontextmanager
async def _opened(settings: Settings, *, as_json: bool) -> AsyncIterator[StoredCalls]:
    """Names the store, since the wrong one looks just like a quiet lab. Standard output stays fit for a pipe."""
    async with stored_calls(settings, "calls") as store:
        if not as_json:
            print(f"Store: {printable(store.location)}", file=sys.stderr)
        yield store


def _place(call: Summary) -> tuple[bool, bool, float, str]:
    """The unfinished, then those undelivered or holding a lock, then the rest. The newest of each come first."""
    return bool(call.ended_at), call.delivered and call.lock != "held", -call.started_at.timestamp(), call.call_id


async def _one_call(store: StoredCalls, call_id: str) -> Summary:
    if call := await store.get(call_id):
        return call
    raise StartupError(f"the call {call_id} is no longer in the store")


async def _find(store: StoredCalls, wanted: str) -> Summary:
    if not wanted:  # an unset shell variable must not pick the only call there is
        raise StartupError("the id is empty")
    calls = [c for c in await store.all() if c.call_id.startswith(wanted) or c.task_id.startswith(wanted)]
    calls = [call for call in calls if wanted in (call.call_id, call.task_id)] or calls
    if not calls:
        raise StartupError(
            f"no call or task in {store.location} has the id {wanted}; a finished one is kept for retention_seconds"
        )
    if len(calls) > 1:
        some = ", ".join(call.call_id for call in calls[:_CANDIDATES_NAMED])
        raise StartupError(f"{wanted} matches {len(calls)} calls; give one call's id, such as {some}")
    return calls[0]


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


async def _display(look: Callable[[], Awaitable[_Frame]], *, as_json: bool, watch: bool) -> None:
    """Watching redraws a terminal in place. Anything else gets a new frame at each change."""
    console = _console()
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
