"""Tool calls to an upstream of a revision with `initialize`, as tasks of 2025-11-25 where it offers them."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from mcp_types.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.duties import PARKED_SECONDS
from mcp_task_proxy.core.record import TOOL_CALL
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.tools import TaskSupport, Traits
from mcp_task_proxy.upstream.catalog import ORDINARY, Catalog
from mcp_task_proxy.upstream.driver import Link, Outgoing, Started
from mcp_task_proxy.upstream.failures import HttpAnswer, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.legacy_session import LegacySession, is_session_gone, own_session, request_id
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import SESSION, VERSION, Headers
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object, boolean, canonical, detached, member, size

_T = TypeVar("_T")

# A server may delete even a running task once this has passed. FastMCP's own default is 15 minutes.
_AS_TASK = {"task": {"ttl": PARKED_SECONDS * 1000}}
_CANCELLED = "notifications/cancelled"
# FastMCP and the TypeScript SDK both turn their refusal into a tool's error.
_NEEDS_TASK = re.compile(rb"task[- ]augment")
_LONGEST_REFUSAL = 4096


class LegacyDriver:
    name = "legacy"

    def __init__(self, upstream: Upstream, outage_seconds: float) -> None:
        self.upstream = upstream
        self.outage_seconds = outage_seconds
        self._catalog = Catalog(upstream, legacy_tasks.traits)
        self._awaited_results: dict[str, asyncio.Task[Answer | None]] = {}
        """By call id: the open `tasks/result` on which a task asks for input."""

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, fresh: bool = False) -> Traits | None:
        if not fresh and (known := self._catalog.known(tool, _viewer(caller))) is not None:
            return known
        headers = caller.headers | {name: value for name, value in outgoing.headers.items() if name == VERSION}
        list_tools = partial(LegacySession(self.upstream, lambda: headers).request, "tools/list")
        return await self._catalog.traits(tool, _viewer(caller), list_tools, fresh=fresh)

    def saw_tools(self, caller: Caller, params: Object, result: Object) -> None:
        self._catalog.saw(_viewer(caller), params, result)

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        if outgoing.takes_tasks or not outgoing.may_make_task:
            return await self._call(link, outgoing, make_task=False)
        traits = await self.traits(link.call.name, link.caller, outgoing) or ORDINARY
        make_task = traits.task_support is not TaskSupport.FORBIDDEN
        started = await self._call(link, outgoing, make_task=make_task)
        if make_task or not _asks_for_task(started.answer):
            return started
        # What was known of the tool may be out of date. Only if it needs a task is it certain not to have run.
        fresh = await self.traits(link.call.name, link.caller, outgoing, fresh=True) or ORDINARY
        return (
            await self._call(link, outgoing, make_task=True) if fresh.task_support is TaskSupport.REQUIRED else started
        )

    async def watch(self, link: Link) -> Task | None:
        return await self._in_session(link, self._poll)

    async def answer(self, link: Link, answers: Object) -> bool:
        """There are none: a client's reply to a pushed request is relayed."""
        return False

    async def cancel(self, link: Link) -> bool:
        return await self._in_session(link, partial(_about_task, "tasks/cancel")) is not None

    async def accepts(self, link: Link) -> bool:
        return "result" in (await self._session(link).request("ping", {})).body

    async def _call(self, link: Link, outgoing: Outgoing, *, make_task: bool) -> Started:
        request, call_id, is_task = outgoing.request, request_id(link.call.id), make_task or outgoing.takes_tasks
        session = self._session(link, outgoing.headers)
        link.sending(taskless=not is_task)
        try:
            answer = await session.request(
                TOOL_CALL,
                request.params | _AS_TASK if make_task else request.params,
                id=call_id,
                fields=request.fields,
                read_timeout=None,
                on_message=partial(_pass_on, link),
            )
        except asyncio.CancelledError:
            if link.call.cancelled_at:  # in these revisions, hanging up cancels nothing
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
        """A task may outlive the session that it was made in, as FastMCP's do when the server restarts."""
        try:
            return await work(link, self._session(link))
        except UpstreamFailure as failure:
            if not (is_session_gone(failure) and SESSION in link.headers):
                raise
        try:
            async with own_session(self.upstream, link.headers) as (session, _):
                return await work(link, session)
        except Malformed as error:
            raise Unanswered(str(error)) from error

    async def _poll(self, link: Link, session: LegacySession) -> Task | None:
        call, report = link.call, await _about_task("tasks/get", link, session)
        if report is None:
            return None
        task = tasks.read_report(report, call.task_id)
        if link.is_trial:
            return task
        if task.status == "input_required" and not call.gives_handle:
            self._await_result(link)
        if task.status not in ("completed", "failed"):
            return task
        awaited = self._awaited_results.get(call.id)
        answer = awaited.result() if awaited and awaited.done() else None
        answer = answer or await session.request("tasks/result", {"taskId": call.task_id})
        if task.status == "completed" and answer.error_code == INVALID_PARAMS:
            return None
        return legacy_tasks.with_outcome(task, answer.body)

    def _await_result(self, link: Link) -> None:
        """A task sends its requests on the stream of a `tasks/result`, which stays open until the task ends."""
        call = link.call
        earlier = self._awaited_results.get(call.id)
        if earlier and (not earlier.done() or earlier.result()):
            return

        async def fetch() -> Answer | None:
            with suppress(UpstreamFailure):  # the next poll asks again
                answer = await self._session(link).request(
                    "tasks/result", {"taskId": call.task_id}, read_timeout=None, on_message=partial(_pass_on, link)
                )
                return answer if "result" in answer.body else None
            return None

        async def clean_up() -> None:
            await link.polling_ends()
            self._awaited_results.pop(call.id).cancel()

        self._awaited_results[call.id] = self.upstream.in_background(fetch())
        if not earlier:
            self.upstream.in_background(clean_up())


def _viewer(caller: Caller) -> str:
    """A legacy server may show each session other tools."""
    return caller.session + caller.credentials


def _asks_for_task(answer: Answer) -> bool:
    result = answer.body.get("result")
    if size(result) <= _LONGEST_REFUSAL and boolean(member(result, "isError")):
        return bool(_NEEDS_TASK.search(bytes(detached(result))))
    return answer.error_code == METHOD_NOT_FOUND


async def _about_task(method: str, link: Link, session: LegacySession) -> Object | None:
    """The result, or None if the upstream refuses the parameters."""
    answer = await session.request(method, {"taskId": link.call.task_id})
    link.keep_cookies(answer.cookies)
    if "result" in answer.body:
        return answer.result
    if answer.error_code == INVALID_PARAMS:
        return None
    problem = f"{method} failed: {jsonrpc.error_message(answer.body)}"
    raise Unanswered(problem, HttpAnswer(answer.status, answer.headers))


async def _pass_on(link: Link, message: jsonrpc.Request) -> None:
    if message.method == _CANCELLED:
        link.withdraw(canonical(message.params.get("requestId")))
    if message.id is not None and message.method != "ping":  # a call must not end for want of a pong
        link.push(canonical(message.id), detached(message.fields))
    elif message.method != "notifications/tasks/status":  # the client asked for no task
        await link.notify(message)
