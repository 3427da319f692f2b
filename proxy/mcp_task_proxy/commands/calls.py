"""`mcp-task-proxy calls`. It works through the store, so it needs neither a running proxy nor an admin route."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from datetime import datetime
from time import monotonic, time
from typing import NamedTuple

from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from mcp_task_proxy.admin import wording
from mcp_task_proxy.admin.filters import Filter
from mcp_task_proxy.admin.listing import Listing, Reading
from mcp_task_proxy.admin.stored_calls import StoredCalls, stored_calls
from mcp_task_proxy.admin.summary import STATES, Summary, moment, value_text
from mcp_task_proxy.commands import call_view as view
from mcp_task_proxy.core.locks.boards import key_of
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.errors import Refused, StartupError, StoreUnavailable
from mcp_task_proxy.logs import printable
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.wire.values import Json, items

NOT_YET = 3
"""The exit status of `calls cancel` when the cancel is recorded, but the call has not ended yet."""

_ROWS = 100
_CANDIDATES_NAMED = 5
_WATCH_SECONDS = 1
_CANCEL_CHECK_SECONDS = 0.1

_Action = Callable[[StoredCalls, Summary], Awaitable[tuple[Summary, str]]]


class _Frame(NamedTuple):
    """One update of a command's output: `data` for `--json`, and `picture` for a terminal."""

    data: Json
    picture: RenderableType
    """If this is a plain string, it is printed as it is, and never parsed as markup of the `rich` library."""
    last: bool = False


def list_calls(settings: Settings, wanted: Filter, *, as_json: bool, watch: bool, limit: int | None) -> int:
    _check(wanted)
    if limit is None and not as_json:
        limit = _ROWS

    async def run() -> None:
        async def look() -> _Frame:
            await listing.update(await Reading.of(store))
            calls = await listing.calls(0, listing.total if limit is None else limit)
            data = [call.fields() for call in calls]
            if not listing.total:
                return _Frame(data, "No call matches." if wanted else f"No calls. {wording.WHAT_IS_KEPT}")
            return _Frame(data, "" if as_json else view.listing(calls, listing.total, view.console().width))

        async with _opened(settings, as_json=as_json) as store:
            with closing(Listing(store, wanted)) as listing:
                await _display(_frames(store, look, watch=watch), as_json=as_json, watch=watch)

    asyncio.run(run())
    return 0


def _check(wanted: Filter) -> None:
    """Refuse a misspelt filter. It would match nothing, and the operator would conclude that no such calls exist."""
    if wanted.state and wanted.state not in STATES:
        raise StartupError(f"--state should be one of {', '.join(STATES)}; not {wanted.state!r}")
    for argument in wanted.arguments:
        if "=" not in argument[1:]:
            raise StartupError(f"--argument should be NAME=VALUE, not {argument!r}")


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
            await _display(_frames(store, look, watch=watch), as_json=as_json, watch=watch)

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
    is_released = False

    async def act(store: StoredCalls, call: Summary) -> tuple[Summary, str]:
        nonlocal is_released
        released, is_released = await store.release(call), True
        if call.lock == "released":
            return released, "The lock had already been released."
        freed = "The lock is released" if call.lock else "The call no longer counts towards its caller's quota"
        return released, f"{freed}, so the next call can start. That does not stop this call's operation."

    asyncio.run(_act_on(settings, wanted, act, as_json=as_json))
    return int(not is_released)


async def _act_on(settings: Settings, wanted: str, act: _Action, *, as_json: bool) -> Summary:
    """Act on the call with the wanted id, print what came of that, and return the call as it then stands."""
    async with _opened(settings, as_json=as_json) as store:
        call = await _find(store, wanted)
        await _refuse_if_ambiguous(store, wanted, call)
        try:
            call, words = await act(store, call)
        except Refused as refusal:
            words = str(refusal)
    print(view.as_json(call.fields() | {"message": words}) if as_json else printable(words))
    return call


def _fate(call: Summary) -> str:
    if call.label == "stop_unconfirmed":
        words = f"The call was cancelled, but nothing confirms that the operation stopped: {call.reason}."
        return f"{words} Its lock is held until {view.how_to_release(call)}." if call.releasable else words
    if call.state == Outcome.CANCELLED:
        return (
            f"The {'task' if call.task_id else 'call'} was cancelled. The operation may have been partly carried out."
        )
    if call.ended_at:
        return f"The call ended ({call.state}) before the cancel took effect. See: calls show {call.call_id}"
    return f"Not cancelled yet. {wording.cancel_fate(call)} Follow: calls show --watch {call.call_id}"


@asynccontextmanager
async def _opened(settings: Settings, *, as_json: bool) -> AsyncIterator[StoredCalls]:
    """Open the store, and print its location on standard error unless the output is JSON.

    An operator who has opened the wrong store would otherwise just see no calls.
    """
    async with stored_calls(settings, "calls") as store:
        if not as_json:
            print(f"Store: {printable(store.location)}", file=sys.stderr)
        yield store


async def _one_call(store: StoredCalls, call_id: str) -> Summary:
    if call := await store.get(call_id):
        return call
    raise StartupError(f"the call {call_id} is no longer in the store")


async def _find(store: StoredCalls, wanted: str) -> Summary:
    # An empty id, as from an unset shell variable, is a prefix of every id, and could select a call by accident.
    if not wanted:
        raise StartupError("the id is empty")
    # First try `wanted` as the start of a call id, which needs only the store's keys. If that does not find exactly one
    # call, read every call, since `wanted` may be a task's id.
    ids = [each for each in await store.all_ids() if each.startswith(wanted)] if len(wanted) >= view.SHORT_ID else []
    if len(ids) == 1:
        return await _one_call(store, ids[0])
    calls = [call async for page in store.scan() for call in page if _may_mean(wanted, call)]
    calls = [call for call in calls if wanted == call.task_id] or calls
    if not calls:
        raise StartupError(f"no call or task in {store.location} has the id {wanted}. {wording.WHAT_IS_KEPT}")
    if len(calls) > 1:
        some = ", ".join(call.call_id for call in calls[:_CANDIDATES_NAMED])
        raise StartupError(f"{wanted} matches {len(calls)} calls; give one call's id, such as {some}")
    return calls[0]


async def _refuse_if_ambiguous(store: StoredCalls, wanted: str, found: Summary) -> None:
    """Refuse a short id that is also an argument of another call, since `calls cancel 7` may be meant for board 7.

    A task's whole id is accepted without this check, unless the call is a job (work begun by a server's own start
    tool). Job ids are often small numbers, just like board numbers.
    """
    if len(wanted) >= view.SHORT_ID or (wanted == found.task_id and not found.is_job):
        return
    async for page in store.scan():
        for call in page:
            if call.call_id != found.call_id and (name := _argument_with_value(call, wanted)):
                meant, other = (each.call_id[: view.SHORT_ID] for each in (found, call))
                raise StartupError(
                    f"{wanted} is ambiguous: it matches an id of the call {meant}, and is the {printable(name)} of the "
                    f"call {other}. Nothing was changed. Give the call's id as `calls list` shows it"
                )


def _argument_with_value(call: Summary, wanted: str) -> str | None:
    """The name of the call's argument that equals `wanted`, or is a list that contains it. `07` equals `7` here."""
    for name, value in call.arguments.items():
        if any(key_of((value_text(each),)) == key_of((wanted,)) for each in (value, *items(value))):
            return name
    return None


def _may_mean(wanted: str, call: Summary) -> bool:
    """Whether `wanted` is the start of the call's id or of its task's id.

    If the call is a job (work begun by a server's own start tool), `task_id` is the job's id and must match in full.
    Servers number their jobs, and `job-1` must not select `job-12`.
    """
    names_task = call.task_id == wanted if call.is_job else call.task_id.startswith(wanted)
    return names_task or call.call_id.startswith(wanted)


async def _display(frames: AsyncIterator[_Frame], *, as_json: bool, watch: bool) -> None:
    """Print each update of the output. With `watch`, a terminal is redrawn in place.

    Anywhere else, such as in a pipe, an update is printed only if it differs from the last.
    """
    console = view.console()
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            async for _, picture, _ in frames:
                live.update(Text(picture) if isinstance(picture, str) else picture, refresh=True)
        return
    shown = None
    async for data, picture, _ in frames:
        if data != shown:
            shown = data
            if as_json or isinstance(picture, str):
                print(view.as_json(data) if as_json else picture, flush=True)
            else:
                view.print_unpadded(console, picture)


async def _frames(store: StoredCalls, look: Callable[[], Awaitable[_Frame]], *, watch: bool) -> AsyncIterator[_Frame]:
    """Yield the output that `look` builds from the store: once or, with `watch`, every second.

    Warnings that the output may be out of date are printed on standard error whenever they change. If the store fails
    after a first success, the previous output is yielded again.
    """
    warned: list[str] = []
    frame: _Frame | None = None
    good_at: datetime | None = None
    while True:
        try:
            latest, notices = await look(), wording.notices(await store.store.health())
        except StoreUnavailable as error:
            if not frame:
                raise
            latest, notices = frame, [wording.Notice(f"{error}. Still trying.")]
        is_stale = any(notice.is_stale for notice in notices)
        if (warnings := [notice.words for notice in notices]) != warned:
            since = [f"The last good reading was at {wording.utc(good_at)}."] if is_stale and good_at else []
            print(printable(" ".join(warnings + since) or "Up to date again."), file=sys.stderr)
        warned, good_at = warnings, good_at if is_stale else moment(time())
        yield (frame := latest)
        if frame.last or not watch:
            return
        await asyncio.sleep(_WATCH_SECONDS)
