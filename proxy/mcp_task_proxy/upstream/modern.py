"""Calls to an upstream of the 2026-07-28 revision, with the Tasks extension."""

import asyncio
from collections.abc import Awaitable

from mcp_task_proxy import limits
from mcp_task_proxy.core import resending
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import MODERN_DRIVER, TOOL_CALL
from mcp_task_proxy.errors import Malformed, Refused, TooManyRounds
from mcp_task_proxy.spec import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    PROTOCOL_VERSION_META_KEY,
)
from mcp_task_proxy.translate.jobs import with_jobs
from mcp_task_proxy.translate.tools import Traits, traits
from mcp_task_proxy.upstream.catalog import ORDINARY, Catalog
from mcp_task_proxy.upstream.driver import Link, Outgoing, Started
from mcp_task_proxy.upstream.failures import Unanswered, reading_answer
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Json, Object, detached, encode, is_null, members, text, without

ENVELOPE = (PROTOCOL_VERSION_META_KEY, CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY)

_EMPTY_ROUND_SECONDS = 0.05


class ModernDriver:
    name = MODERN_DRIVER

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._catalog = Catalog(upstream, traits)

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, patience: float = 0) -> Traits | None:
        if (known := self._catalog.known(tool, caller.credentials)) is not None:
            return known
        meta = outgoing.request.params["_meta"]
        return await self._look_up(tool, caller, {key: meta[key] for key in ENVELOPE if key in meta}, patience=patience)

    async def traits_of(self, link: Link, tool: str, *, fresh: bool = False) -> Traits | None:
        return await self._look_up(tool, link.caller, link.call.envelope, fresh=fresh)

    async def call_tool(self, link: Link, tool: str, arguments: Object) -> Answer:
        mirrored = (await self.traits_of(link, tool) or ORDINARY).headers_for(arguments)
        params = _for_job({"name": tool, "arguments": arguments, "_meta": link.call.envelope}, tasks.FOLLOWS_JOB)
        answer = await self.upstream.request(TOOL_CALL, params, link.headers | mirrored, read_timeout=None)
        link.keep_cookies(answer.cookies)
        return answer

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        params = _for_job(outgoing.request.params, tasks.STARTS_JOB) if outgoing.starts_job else outgoing.request.params
        method = link.call.method
        is_proxys_choice = method == TOOL_CALL and not (outgoing.takes_tasks or outgoing.starts_job)
        stays_plain = is_proxys_choice and not self.upstream.route.policy(link.call.name).use_tasks
        for _ in range(limits.INPUT_ROUNDS + 1):
            answer = await self._request(link, outgoing, _without_tasks(params) if stays_plain else params)
            if stays_plain and resending.demands_tasks_extension(answer.status, answer.body):
                stays_plain = False
                answer = await self._request(link, outgoing, params)
            result = answer.result
            if method == "tools/list" and result:
                self._catalog.saw(link.caller.credentials, params, result)
                if self.upstream.route.jobs:
                    answer.body["result"] = with_jobs(result, self.upstream.route)
            if tasks.is_handle(result) and (link.call.lock or link.call.keys or not outgoing.takes_tasks):
                return Started(answer, tasks.read_task(result))
            kind = tasks.result_type(result)
            if kind == "input_required" and _asks_nothing(result):
                raise Malformed("the upstream answered input_required with neither inputRequests nor requestState")
            if kind == "complete" or not outgoing.translated:
                return Started(answer)
            if kind != "input_required":
                problem = f"the upstream answered with the resultType {kind[:100]!r}, which this client lacks"
                raise Unanswered(problem, unread=encode(result))
            params = await _next_round(link, params, result)
        raise TooManyRounds(f"the upstream asked for input more than the limit of {limits.INPUT_ROUNDS} times")

    async def watch(self, link: Link) -> Task | None:
        with reading_answer():
            result = await self._about_task(link, "tasks/get")
            return None if result is None else tasks.read_report(result, link.call.task_id)

    async def answer(self, link: Link, answers: Object) -> bool:
        return await self._about_task(link, "tasks/update", {"inputResponses": answers}) is not None

    async def cancel(self, link: Link) -> bool:
        return await self._about_task(link, "tasks/cancel") is not None

    async def accepts(self, link: Link) -> bool:
        answer = await self.upstream.request("server/discover", {"_meta": link.call.envelope}, link.caller.headers)
        return "result" in answer.body

    async def _look_up(
        self, tool: str, caller: Caller, envelope: Json, *, fresh: bool = False, patience: float = 0
    ) -> Traits | None:
        meta = {"_meta": detached(envelope)}

        async def list_tools(params: Object) -> Answer:
            return await self.upstream.request("tools/list", params | meta, caller.headers)

        return await self._catalog.traits(tool, caller.credentials, list_tools, fresh=fresh, patience=patience)

    async def _request(self, link: Link, outgoing: Outgoing, params: Object) -> Answer:
        call = link.call
        if not outgoing.translated or call.method != TOOL_CALL:
            return await self._post(link, outgoing, params, outgoing.headers)

        # Look up which arguments the tool wants copied into `Mcp-Param-*` headers. If the tools cannot be listed, the
        # call goes without those headers, and a server that needs them refuses it.
        tool, arguments = text(params.get("name")) or "", params.get("arguments")
        traits = await self.traits(tool, link.caller, outgoing) or ORDINARY
        answer = await self._post_tool(link, outgoing, params, traits)
        if not resending.blames_headers(answer.status, answer.body):
            return answer
        listed = await self._look_up(tool, link.caller, call.envelope, fresh=True)
        if listed and resending.confirms_other_headers(listed, traits, arguments):
            return await self._post_tool(link, outgoing, params, listed)
        return answer

    def _post_tool(self, link: Link, outgoing: Outgoing, params: Object, traits: Traits) -> Awaitable[Answer]:
        if traits.invalid:
            raise Refused(f"the tool is hidden because {traits.invalid}")
        wraps_output = traits.wraps_output and not outgoing.starts_job
        return self._post(link, outgoing, params, traits.headers_for(params.get("arguments")), wraps_output)

    async def _post(
        self, link: Link, outgoing: Outgoing, params: Object, headers: Headers, wraps_output: bool = False
    ) -> Answer:
        link.sending(wraps_output=wraps_output)
        answer = await self.upstream.request(
            link.call.method,
            params,
            link.headers | headers,
            fields=outgoing.request.fields,
            read_timeout=None,
            on_notification=link.notify,
        )
        link.keep_cookies(answer.cookies)
        return answer

    async def _about_task(self, link: Link, method: str, params: Object | None = None) -> Object | None:
        """Send `method` for the call's task. Returns the result, or None if the upstream does not know the task."""
        about = {"taskId": link.call.task_id, "_meta": link.call.envelope}
        answer = await self.upstream.request(method, about | (params or {}), link.headers)
        link.keep_cookies(answer.cookies)
        return answer.about_task(method)


def _without_tasks(params: Object) -> Object:
    """The params with the Tasks extension removed from the client's capabilities, so that no task is created."""
    meta = members(params["_meta"])
    capabilities = members(meta[CLIENT_CAPABILITIES_META_KEY])
    capabilities["extensions"] = without(members(capabilities.get("extensions")), tasks.EXTENSION)
    return params | {"_meta": meta | {CLIENT_CAPABILITIES_META_KEY: capabilities}}


def _for_job(params: Object, role: str) -> Object:
    """The params for calling a job's start, status, result or cancel tool, without asking for a task.

    `role` says in `_meta` whether the call starts the job or follows it up, so that `mcp-task-proxy adapt`, if it is
    the upstream, does not shut down during the job.
    """
    plain = _without_tasks(params)
    return plain | {"_meta": plain["_meta"] | {tasks.JOB_META_KEY: role}}


def _asks_nothing(result: Object) -> bool:
    """Whether an `input_required` result has no question and no state, so the next request would just be the same."""
    return not members(result.get("inputRequests")) and is_null(result.get("requestState"))


async def _next_round(link: Link, params: Object, result: Object) -> Object:
    requests, state = members(result.get("inputRequests")), result.get("requestState")
    answers = await link.ask(requests)
    if not requests:
        await asyncio.sleep(_EMPTY_ROUND_SECONDS)
    params = without(params, "inputResponses", "requestState") | ({"inputResponses": answers} if answers else {})
    return params if is_null(state) else params | {"requestState": state}
