"""Gives an operator's command the calls of all the proxies that share a store, by reading that store directly."""

import asyncio
import os
import pwd
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic, time

from mcp_task_proxy.admin.summary import Summary, summarize
from mcp_task_proxy.admin.wording import how_it_runs
from mcp_task_proxy.core import duties, events
from mcp_task_proxy.core.record import WITH_PAYLOAD, Outcome
from mcp_task_proxy.errors import Refused, StartupError
from mcp_task_proxy.observers.audit import record_operator_action
from mcp_task_proxy.runtime import records
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Entry, Store, store_at
from mcp_task_proxy.store.formats import KEYS_PER_PAGE
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.values import Object, members

# How long to wait for an ended call's result to appear. A large one is stored later than the call's record.
_RESULT_WAIT_SECONDS = 3
_RESULT_CHECK_SECONDS = 0.1


class StoredCalls:
    def __init__(self, store: Store, settings: Settings, command: str) -> None:
        self.store, self.location = store, store.location
        self._settings, self._command = settings, command

    async def count(self) -> int:
        return await self.store.count(records.ALL_CALLS)

    async def open_ids(self) -> list[str]:
        return list(map(records.call_id_of, await self.store.find(records.OPEN_CALLS)))

    async def latest_ids(self, limit: int) -> list[str]:
        return list(map(records.call_id_of, await self.store.latest(records.ALL_CALLS, limit)))

    async def all_ids(self) -> list[str]:
        # Ask for more ids than were counted, since new calls may be stored between the count and the listing.
        return await self.latest_ids(await self.count() + KEYS_PER_PAGE)

    async def scan(self) -> AsyncIterator[list[Summary]]:
        """Every call, a page at a time, so that they are never all in memory."""
        ids = await self.all_ids()
        for start in range(0, len(ids), KEYS_PER_PAGE):
            yield await self.read(ids[start : start + KEYS_PER_PAGE])

    async def read(self, call_ids: Sequence[str]) -> list[Summary]:
        if not call_ids:
            return []
        entries = await self.store.read(list(map(records.call_key, call_ids)))
        alive, now = await self.store.alive(), time()
        return [call for entry in entries if (call := self._summarize(entry, alive, now))]

    async def get(self, call_id: str) -> Summary | None:
        return next(iter(await self.read([call_id])), None)

    async def result(self, call: Summary) -> Object:
        """The call's `{"result": ...}` or `{"error": ...}`, or `{}` if it has neither.

        Reading it here does not mark the result as delivered to its client.
        """
        if call.state not in WITH_PAYLOAD:
            return {}
        deadline = monotonic() + _RESULT_WAIT_SECONDS
        while (payload := await self._stored_result(call.call_id)) is None:
            if monotonic() > deadline:
                raise Refused("The result is not in the store: a large one may not be written yet, or it has expired.")
            await asyncio.sleep(_RESULT_CHECK_SECONDS)
        return payload

    async def _stored_result(self, call_id: str) -> Object | None:
        """The call's stored result or error, or `{}` if it failed without giving one. None if the store lacks it."""
        keys = records.call_key(call_id), records.result_key(call_id)
        entries = {entry.key: entry for entry in await self.store.read(keys)}
        record, result = map(entries.get, keys)
        if not (call := record and records.read_call(record)):
            return None
        payload = records.read_result(result) if result else {}
        if call.gives_handle and tasks.is_handle(members(payload.get("result"))):
            # The stored answer is only the handle with the task's id, which the client was given. The task's real
            # result has not replaced it yet.
            payload = {}
        may_have_none = call.outcome is Outcome.FAILED and not call.result_bytes
        return payload if payload or may_have_none else None

    async def cancel(self, call: Summary) -> Summary:
        """Record a cancel order in the call's stored record, for a proxy to carry out. Returns the updated call."""
        took_effect = False
        if not call.ended_at:
            call, took_effect = await self._apply(call.call_id, events.CancelOrdered(operator_name()), "cancel")
        if call.ended_at and not took_effect:
            raise Refused(f"The call had already ended ({call.state}), so there was nothing to cancel.")
        return call

    async def release(self, call: Summary) -> Summary:
        if call.lock == "released":
            return call
        if not (call.lock or call.fills_quota):
            raise Refused("The call holds no lock, so there was nothing to release.")
        if not call.releasable:
            raise Refused(
                f"The call {how_it_runs(are_polls_failing=bool(call.failing_since))}, so its lock stays. "
                "Wait, cancel it, or use `locks release BOARD --force` if you have seen that the operation has stopped."
            )
        call, _ = await self._apply(call.call_id, events.Released(), "release")
        return call

    async def _apply(self, call_id: str, event: events.Event, action: str) -> tuple[Summary, bool]:
        """Apply an operator's event to a stored call. Returns the updated call, and whether the event changed it.

        `action` is written to the audit file only if there was a change.
        """
        changed = await records.apply_in_store(self.store, call_id, event, self._settings)
        if changed and (path := self._settings.audit_file):
            await asyncio.to_thread(record_operator_action, path, changed, action, operator_name(), self._command)
        if not (call := await self.get(call_id)):
            raise Refused("The call is no longer in the store.")
        return call, bool(changed)

    def _summarize(self, entry: Entry, alive: frozenset[str], now: float) -> Summary | None:
        if not (call := records.read_call(entry)):
            return None
        expiry = duties.expiry(call, self._settings.retention_seconds)
        is_expired = expiry <= now and records.is_kept(call)
        return summarize(call, alive, expired_at=expiry if is_expired else None, stored_until=now + entry.ttl)


def operator_name() -> str:
    """The person who runs this command, as `user@host`. Under sudo, that is the user who ran sudo."""
    try:
        user = os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


@asynccontextmanager
async def stored_calls(settings: Settings, command: str) -> AsyncIterator[StoredCalls]:
    """Open the store for an operator's command. Raises `StartupError` if it does not exist.

    It is never created here, since an empty store at a mistaken location would look as if no calls were running.
    """
    store = store_at(settings.store, verify=False)
    try:
        if not await store.exists():
            raise StartupError(
                f"there is no store at {store.location}: start the proxy first, or give the --config or "
                "MCP_TASK_PROXY_STORE_URL that it runs with"
            )
        await store.open()
        yield StoredCalls(store, settings, command)
    finally:
        await store.close()
