"""Every call that is running, and every outcome that is kept for a client to fetch."""

import asyncio
from logging import ERROR, INFO, WARNING
from math import inf
from time import monotonic

from mcp_task_proxy import limits
from mcp_task_proxy.adapter.call import TOOL_CALL, Call, Status
from mcp_task_proxy.adapter.failures import CancelUnconfirmed, InDoubt, NotStarted, SessionForgotten, Stopped
from mcp_task_proxy.adapter.supervisor import Supervisor
from mcp_task_proxy.logs import log
from mcp_task_proxy.spec import INTERNAL_ERROR
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.tasks import FOLLOWS_JOB, IN_DOUBT_META_KEY, IN_DOUBT_PREFIX, JOB_META_KEY, NOT_STARTED_KEY
from mcp_task_proxy.wire.values import Object, size, text

UNFETCHED_SECONDS = 24 * 3600
FETCHED_SECONDS = 3600
"""How long an outcome is kept after it has been fetched, if there is room.

The proxy may die before it has stored the outcome, and then needs to fetch it again.
"""
MOST_CALLS = 10_000
MOST_BYTES = 256 * limits.MIB
"""The memory allowed for requests and outcomes together.

Past this limit new calls are refused. Past twice this limit, the result of a running call is dropped too.
"""
_JOB_POLL_SECONDS = 12
"""How long after the last call of one of a job's tools the job is assumed to be still running.

A job is background work that one tool starts and other tools report on. While it runs, the proxy calls those tools at
least this often, even if the calls fail.
"""


class Calls:
    def __init__(self, supervisor: Supervisor) -> None:
        self.draining = False
        self._supervisor = supervisor
        self._running: dict[Call, asyncio.Task[None]] = {}
        self._published: dict[str, Call] = {}
        self._unfetched: dict[Call, asyncio.TimerHandle] = {}
        self._fetched: dict[Call, asyncio.TimerHandle] = {}
        self._bytes = 0
        self._job_call_ended_at = -inf

    @property
    def running(self) -> int:
        """How many tool calls are running."""
        return sum(call.request.method == TOOL_CALL for call in self._running)

    @property
    def unfetched(self) -> int:
        return len(self._unfetched)

    @property
    def awaits_job_poll(self) -> bool:
        """Whether the proxy may be about to poll a job, which is background work that a tool call started.

        No call is running between two polls of the job's status tool, so this goes by how recently the last one ended.
        """
        return monotonic() < self._job_call_ended_at + _JOB_POLL_SECONDS

    def start(self, request: jsonrpc.Request, received: Headers) -> Call:
        """Start a call in the background, so that it does not depend on the client's connection, and return it.

        If the adapter is stopping or full, the call that is returned has already failed.
        """
        call = Call(request, received)
        begins_work = request.method == TOOL_CALL and text(request.meta.get(JOB_META_KEY)) != FOLLOWS_JOB
        if self.draining and begins_work:
            call.end("failed", _not_started("the adapter is stopping"))
        elif not self._make_room(calls=1, most_bytes=MOST_BYTES - request.size):
            call.end("failed", _not_started("the adapter is full of running calls and unfetched results"))
        else:
            self._bytes += request.size
            self._running[call] = asyncio.create_task(self._run(call))
        return call

    def publish(self, call: Call) -> None:
        """Let a running call be found by its id, and keep its outcome when it ends."""
        if not call.is_published:
            self._published[call.id], call.is_published = call, True
            log(INFO, "call held", exc_info=False, **_named(call))

    def find(self, call_id: str | None) -> Call | None:
        return self._published.get(call_id or "")

    def note_fetched(self, call: Call) -> None:
        if timer := self._unfetched.pop(call, None):
            timer.cancel()
            self._fetched[call] = asyncio.get_running_loop().call_later(FETCHED_SECONDS, self._drop, call)

    async def _run(self, call: Call) -> None:
        try:
            body = await self._perform(call)
            if call.is_published and not self._make_room(calls=0, most_bytes=2 * MOST_BYTES - size(body)):
                raise InDoubt("the server answered, but the adapter has no room to keep the answer")
            call.end("failed" if "error" in body else "completed", body)
        except NotStarted as failure:
            call.end("failed", _not_started(str(failure)))
        except Stopped:
            call.end("cancelled", jsonrpc.error(INTERNAL_ERROR, "The call was cancelled."))
        except InDoubt as failure:
            status: Status = "cancelled" if isinstance(failure, CancelUnconfirmed) else "failed"
            call.end(status, _in_doubt(str(failure)), in_doubt=True)
        except Exception:
            log(ERROR, "internal error", exc_info=True)
            call.end("failed", _in_doubt("the adapter had an internal error"), in_doubt=True)
        self._retire(call)

    async def _perform(self, call: Call) -> Object:
        try:
            return await (await self._supervisor.connected()).perform(call)
        except SessionForgotten:
            return await (await self._supervisor.connected()).perform(call)

    def _retire(self, call: Call) -> None:
        del self._running[call]
        if JOB_META_KEY in call.request.meta:
            self._job_call_ended_at = monotonic()
        if call.in_doubt:
            log(WARNING, "call in doubt", exc_info=False, **_named(call), reason=call.message)
        elif call.is_abandoned and call.request.method == TOOL_CALL:
            log(WARNING, "call ended after its client left", exc_info=False, **_named(call), status=call.status)
        elif call.is_published:
            log(INFO, "call ended", exc_info=False, **_named(call), status=call.status)
        if call.is_published:
            self._bytes += size(call.body)
            self._unfetched[call] = asyncio.get_running_loop().call_later(UNFETCHED_SECONDS, self._drop, call)
        else:
            self._bytes -= call.request.size

    def _make_room(self, *, calls: int, most_bytes: int) -> bool:
        """Drop fetched outcomes, oldest first, until `calls` more calls fit and at most `most_bytes` are kept.

        Returns whether that could be achieved.
        """

        def fits() -> bool:
            kept = len(self._running) + len(self._unfetched) + len(self._fetched)
            return kept + calls <= MOST_CALLS and self._bytes <= most_bytes

        while self._fetched and not fits():
            self._drop(next(iter(self._fetched)))
        return fits()

    def _drop(self, call: Call) -> None:
        (self._fetched.pop(call, None) or self._unfetched.pop(call)).cancel()
        del self._published[call.id]
        self._bytes -= call.request.size + size(call.body)


def _named(call: Call) -> dict[str, str | None]:
    """Fields for a log line. The whole id would let the log's readers fetch the result, so only its start is shown."""
    return {"task": call.id[:8], "tool": text(call.request.params.get("name"))}


def _not_started(reason: str) -> Object:
    return jsonrpc.error(INTERNAL_ERROR, f"The request was not started: {reason}.", {NOT_STARTED_KEY: True})


def _in_doubt(reason: str) -> Object:
    return jsonrpc.error(INTERNAL_ERROR, f"{IN_DOUBT_PREFIX}{reason}.", {IN_DOUBT_META_KEY: True})
