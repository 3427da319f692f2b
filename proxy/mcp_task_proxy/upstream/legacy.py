"""Sends tool calls to a legacy upstream (one that uses `initialize`), as 2025-11-25 tasks if it supports them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from mcp_task_proxy.core import resending
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.duties import PARKED_SECONDS
from mcp_task_proxy.core.record import TOOL_CALL, Call
from mcp_task_proxy.spec import INVALID_PARAMS
from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.tools import TaskSupport, Traits
from mcp_task_proxy.upstream.catalog import ORDINARY, Catalog
from mcp_task_proxy.upstream.driver import Link, Outgoing, Started
from mcp_task_proxy.upstream.failures import UpstreamFailure, reading_answer
from mcp_task_proxy.upstream.legacy_session import LegacySession, is_session_gone, new_request_number, own_session
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc, sse, tasks
from mcp_task_proxy.wire.headers import SESSION, VERSION, Headers
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object, canonical, detached

_T = TypeVar("_T")

# The params that ask for a task, with a long `ttl`. A server may delete even a running task once its `ttl` has passed,
# and FastMCP's default is only 15 minutes.
_AS_TASK = {"task": {"ttl": PARKED_SECONDS * 1000}}
_CANCELLED = "notifications/cancelled"
_STREAM_CHECK_SECONDS = 0.25


class LegacyDriver:
    name = "legacy"

    def __init__(self, upstream: Upstream, outage_seconds: float) -> None:
        self.upstream = upstream
        self.outage_seconds = outage_seconds
        self._catalog = Catalog(upstream, legacy_tasks.traits)
        self._open_streams: dict[str, asyncio.Task[Object | None]] = {}
        """By call id, a request left open in the background between polls: `tasks/result`, or a resumed stream.

        Each asyncio task returns the JSON-RPC answer, or None if the request failed.
        """

    async def traits(
        self, tool: str, caller: Caller, outgoing: Outgoing, *, fresh: bool = False, patience: float = 0
    ) -> Traits | None:
        if not fresh and (known := self._catalog.known(tool, _viewer(caller))) is not None:
            return known
        headers = caller.headers | {name: value for name, value in outgoing.headers.items() if name == VERSION}
        list_tools = partial(LegacySession(self.upstream, lambda: headers).request, "tools/list")
        return await self._catalog.traits(tool, _viewer(caller), list_tools, fresh=fresh, patience=patience)

    async def traits_of(self, link: Link, tool: str, *, fresh: bool = False) -> Traits | None:
        list_tools = partial(self._session(link).request, "tools/list")
        return await self._catalog.traits(tool, _viewer(link.caller), list_tools, fresh=fresh)

    async def call_tool(self, link: Link, tool: str, arguments: Object) -> Answer:
        params = {"name": tool, "arguments": arguments}
        answer = await self._in_session(link, lambda _, session: session.request(TOOL_CALL, params, read_timeout=None))
        link.keep_cookies(answer.cookies)
        return answer

    def saw_tools(self, caller: Caller, params: Object, result: Object) -> None:
        self._catalog.saw(_viewer(caller), params, result)

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        if outgoing.takes_tasks or outgoing.starts_job or not outgoing.may_make_task:
            return await self._call(link, outgoing, make_task=False)
        traits = await self.traits(link.call.name, link.caller, outgoing) or ORDINARY
        prefers_task = self.upstream.route.policy(link.call.name).use_tasks
        make_task = traits.task_support is TaskSupport.REQUIRED or (
            traits.task_support is TaskSupport.OPTIONAL and prefers_task
        )
        started = await self._call(link, outgoing, make_task=make_task)
        if make_task or not resending.blames_plain_call(started.answer.body):
            return started
        listed = await self.traits(link.call.name, link.caller, outgoing, fresh=True)
        return await self._call(link, outgoing, make_task=True) if resending.confirms_task_required(listed) else started

    async def watch(self, link: Link) -> Task | None:
        with reading_answer():
            return await (self._watch_stream(link) if link.call.taskless else self._in_session(link, self._poll))

    async def answer(self, link: Link, answers: Object) -> bool:
        """Always returns False: a client's reply to a legacy task's question is relayed, and not sent from here."""
        return False

    async def cancel(self, link: Link) -> bool:
        if link.call.taskless:
            if not link.lacks_session:
                await self._session(link).notify(_CANCELLED, {"requestId": _request_id(link.call)})
            return not link.lacks_session
        return await self._in_session(link, partial(_about_task, "tasks/cancel")) is not None

    async def accepts(self, link: Link) -> bool:
        return "result" in (await self._session(link).request("ping", {})).body

    async def _call(self, link: Link, outgoing: Outgoing, *, make_task: bool) -> Started:
        request, call_id, is_task = outgoing.request, new_request_number(), make_task or outgoing.takes_tasks
        session = self._session(link, outgoing.headers)
        is_taskless = not (is_task or outgoing.starts_job)
        link.sending(taskless=is_taskless, request_number=call_id)
        try:
            answer = await session.request(
                TOOL_CALL,
                request.params | _AS_TASK if make_task else request.params,
                id=call_id,
                fields=request.fields,
                read_timeout=None,
                on_message=partial(_pass_on, link),
                on_resumable=link.resumable if is_taskless else None,
            )
        except asyncio.CancelledError:
            if link.call.cancelled_at:  # In the legacy revisions, hanging up does not cancel a request.
                self.upstream.in_background(session.notify(_CANCELLED, {"requestId": call_id}))
            raise
        self.upstream.note_legacy_status(answer.status)
        link.keep_cookies(answer.cookies)
        if is_task and tasks.is_handle(result := answer.result):
            return Started(answer, tasks.read_task(result))
        return Started(answer)

    def _session(self, link: Link, given: Headers | None = None) -> LegacySession:
        own = {VERSION: link.call.tickets[0].revision} if given is None else given
        return LegacySession(self.upstream, lambda: link.headers | own, self.outage_seconds)

    async def _in_session(self, link: Link, work: Callable[[Link, LegacySession], Awaitable[_T]]) -> _T:
        """Do `work` in the call's session or, if the server has forgotten that, in one opened for the purpose.

        A task may outlive the session that it was made in, as FastMCP's do when the server restarts.
        """
        try:
            return await work(link, self._session(link))
        except UpstreamFailure as failure:
            if not (is_session_gone(failure) and SESSION in link.headers):
                raise
        with reading_answer():
            async with own_session(self.upstream, link.headers) as (session, _):
                return await work(link, session)

    async def _poll(self, link: Link, session: LegacySession) -> Task | None:
        call, report = link.call, await _about_task("tasks/get", link, session)
        task = None if report is None else tasks.read_report(report, call.task_id)
        if link.is_trial:
            return task
        stream = self._open_streams.get(call.id)
        body = stream.result() if stream and stream.done() else None
        if task is None:  # The server may have deleted the task right after sending its result on the open stream.
            return legacy_tasks.with_outcome(Task(call.task_id, "completed"), body) if body else None
        if task.status not in ("completed", "failed"):
            has_question = task.status == "input_required" and not (body or (stream and not stream.done()))
            wants_progress = bool(call.newest.progress_token) and not stream
            if (has_question or wants_progress) and not call.gives_handle:
                self._keep_open(link, partial(self._fetch_result, link))
            return task
        on_message = partial(_pass_on, link)
        body = body or (await session.request("tasks/result", {"taskId": call.task_id}, on_message=on_message)).body
        if task.status == "completed" and jsonrpc.error_code(body) == INVALID_PARAMS:
            return None
        return legacy_tasks.with_outcome(task, body)

    async def _fetch_result(self, link: Link) -> Object | None:
        """Send `tasks/result` while the task still runs, and return the eventual answer, or None if it is an error.

        It is sent early because a legacy task sends its questions and notifications on that request's stream.
        """
        answer = await self._session(link).request(
            "tasks/result", {"taskId": link.call.task_id}, read_timeout=None, on_message=partial(_pass_on, link)
        )
        return answer.body if "result" in answer.body else None

    async def _watch_stream(self, link: Link) -> Task | None:
        """Check on a call that has no task, by resuming its SSE stream after the proxy process that sent it has died.

        Returns a made-up `Task` that is "working" until the answer arrives, or None if the answer cannot be had.
        """
        call, working = link.call, Task(link.call.task_id, "working", poll_seconds=_STREAM_CHECK_SECONDS)
        if link.is_trial:
            return working if await self.accepts(link) else None
        if link.lacks_session:
            return None
        if call.cancel_sent:
            return Task(call.task_id, "cancelled")
        if call.id not in self._open_streams:
            position, on_message = sse.Position(call.resume_from), partial(_pass_on, link)
            self._keep_open(link, partial(self._session(link).resume, _request_id(call), position, on_message))
        if not (stream := self._open_streams[call.id]).done():
            return working
        return legacy_tasks.with_outcome(working, body) if (body := stream.result()) else None

    def _keep_open(self, link: Link, request: Callable[[], Awaitable[Object | None]]) -> None:
        """Run `request` in the background, where later polls find it, until the polling of this call ends."""

        async def answer() -> Object | None:
            with suppress(UpstreamFailure):
                return await request()
            return None

        async def clean_up() -> None:
            await link.polling_ends()
            self._open_streams.pop(link.call.id).cancel()

        if link.call.id not in self._open_streams:
            self.upstream.in_background(clean_up())
        self._open_streams[link.call.id] = self.upstream.in_background(answer())


def _request_id(call: Call) -> int | str:
    """The JSON-RPC id under which the call's request was sent upstream.

    A call stored by an older release has no `request_number`, because that release built the id from the call's id.
    """
    return call.request_number or f"mcp-task-proxy-{call.id}"


def _viewer(caller: Caller) -> str:
    """The key under which a caller's list of tools is kept. A legacy server may show each session its own list."""
    return caller.session + caller.credentials


async def _about_task(method: str, link: Link, session: LegacySession) -> Object | None:
    """Send `method` for the call's task. Returns the result, or None if the upstream does not know the task."""
    answer = await session.request(method, {"taskId": link.call.task_id})
    link.keep_cookies(answer.cookies)
    return answer.about_task(method)


async def _pass_on(link: Link, message: jsonrpc.Request) -> None:
    if message.method == _CANCELLED:
        link.withdraw(canonical(message.params.get("requestId")))
    if message.id is not None:
        link.push(canonical(message.id), detached(message.fields))
    elif message.method != "notifications/tasks/status":
        # Pass on any notification but a task's status, since the client does not know that its call is a task.
        await link.notify(message)
