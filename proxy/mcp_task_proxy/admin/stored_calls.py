"""The calls of every replica, read from the store by a process that is not one of them."""

import asyncio
import os
import pwd
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic

from mcp_task_proxy.admin.summary import Summary, summarize
from mcp_task_proxy.core import events
from mcp_task_proxy.core.record import WITH_PAYLOAD, Outcome
from mcp_task_proxy.errors import Refused, StartupError
from mcp_task_proxy.observers.audit import record_operator_action
from mcp_task_proxy.runtime import records
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.store import Store, store_at
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.values import Object, members

_RESULT_WAIT_SECONDS = 3  # a large result is written after the record that says its call has ended
_RESULT_CHECK_SECONDS = 0.1


class StoredCalls:
    def __init__(self, store: Store, audit_file: Path | None, command: str) -> None:
        self._store, self._audit_file, self._command = store, audit_file, command
        self.location = store.location

    async def all(self) -> list[Summary]:
        return await self._read(await self._store.find(records.ALL_CALLS))

    async def get(self, call_id: str) -> Summary | None:
        return next(iter(await self._read([records.call_key(call_id)])), None)

    async def result(self, call: Summary) -> Object:
        """`{"result": ...}`, `{"error": ...}`, or empty if the call has neither. Looking is not taking delivery."""
        if call.state not in WITH_PAYLOAD:
            return {}
        deadline = monotonic() + _RESULT_WAIT_SECONDS
        while (payload := await self._stored_result(call.call_id)) is None:
            if monotonic() > deadline:
                raise Refused("The result is not in the store: a large one may not be written yet, or it has expired.")
            await asyncio.sleep(_RESULT_CHECK_SECONDS)
        return payload

    async def _stored_result(self, call_id: str) -> Object | None:
        """None if there should be one."""
        keys = records.call_key(call_id), records.result_key(call_id)
        entries = {entry.key: entry for entry in await self._store.read(keys)}
        record, result = map(entries.get, keys)
        if not (call := record and records.read_call(record)):
            return None
        payload = records.read_result(result) if result else {}
        if call.gives_handle and tasks.is_handle(members(payload.get("result"))):  # the result will replace it
            payload = {}
        may_have_none = call.outcome is Outcome.FAILED and not call.result_bytes
        return payload if payload or may_have_none else None

    async def cancel(self, call: Summary) -> Summary:
        """The order stands in the call's record until a proxy carries it out."""
        if call.ended_at:
            raise Refused(f"The call had already ended ({call.state}), so there was nothing to cancel.")
        return await self._apply(call.call_id, events.CancelOrdered(), "cancel")

    async def release(self, call: Summary) -> Summary:
        if call.lock == "released":
            return call
        if not call.lock:
            raise Refused("The call holds no lock, so there was nothing to release.")
        if not call.releasable:
            raise Refused(
                "The call is still running, so its lock stays: another call would overlap it. "
                "Wait, or cancel it. The lock is freed when the upstream ends the operation."
            )
        return await self._apply(call.call_id, events.Released(), "release")

    async def _apply(self, call_id: str, event: events.Event, action: str) -> Summary:
        alive = await self._store.alive()
        call = await records.apply_in_store(self._store, call_id, event)
        if not call:
            raise Refused("The call is no longer in the store.")
        if self._audit_file:
            await asyncio.to_thread(record_operator_action, self._audit_file, call, action, _operator(), self._command)
        return summarize(call, alive)

    async def _read(self, keys: Sequence[str]) -> list[Summary]:
        entries, alive = await self._store.read(keys), await self._store.alive()
        return [summarize(call, alive) for entry in entries if (call := records.read_call(entry))]


def _operator() -> str:
    """Who runs this command. They often need sudo to be the store's user."""
    try:
        user = os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


@asynccontextmanager
async def stored_calls(settings: Settings, command: str) -> AsyncIterator[StoredCalls]:
    """Never creates a store: an empty one at the wrong place would pass for a lab with no calls."""
    store = store_at(settings.store)
    try:
        if not await store.exists():
            raise StartupError(
                f"there is no store at {store.location}: start the proxy first, or give the --config or "
                "MCP_TASK_PROXY_STORE_URL that it runs with"
            )
        await store.open()
        yield StoredCalls(store, settings.audit_file, command)
    finally:
        await store.close()
