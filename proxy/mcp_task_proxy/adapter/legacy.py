"""Talks to a server of MCP 2025-11-25 or earlier, which needs `initialize` and may have that revision's tasks."""

import asyncio
from contextlib import suppress
from typing import Self

from mcp_task_proxy.adapter.call import TOOL_CALL, Call
from mcp_task_proxy.adapter.failures import InDoubt, NotStarted
from mcp_task_proxy.adapter.server import CLIENT_INFO, Server
from mcp_task_proxy.adapter.session import Session
from mcp_task_proxy.spec import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    INVALID_PARAMS,
    LOG_LEVEL_META_KEY,
    PROTOCOL_VERSION_META_KEY,
    SERVER_INFO_META_KEY,
)
from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.revisions import LATEST_LEGACY
from mcp_task_proxy.translate.tools import TaskSupport
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object, array, each_item, is_null, member, members, text, without

# The capabilities that the adapter declares to the server. Roots are left out: a server keeps them for the session,
# which all clients share, so one client's roots would apply to all.
_CAPABILITIES: Object = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
_MODERN_META = (PROTOCOL_VERSION_META_KEY, CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY, LOG_LEVEL_META_KEY)
_TASK_TTL_MS = 24 * 3600 * 1000
_RESOURCE_NOT_FOUND = -32002
_MOST_TOOL_PAGES = 100
_FETCH_ATTEMPTS = 5
_FETCH_PAUSE_SECONDS = 1


class LegacyServer(Server):
    def __init__(self, session: Session, initialized: Object) -> None:
        meta = members(initialized.get("_meta")) | {SERVER_INFO_META_KEY: initialized.get("serverInfo", CLIENT_INFO)}
        super().__init__(session, without(initialized, "protocolVersion", "serverInfo") | {"_meta": meta})
        self._offers_tasks = legacy_tasks.offers_tasks(initialized.get("capabilities"))
        self._task_support: dict[str | None, TaskSupport] = {}
        self._watched: frozenset[str] = frozenset()

    @classmethod
    async def greet(cls, session: Session) -> Self:
        params = {"protocolVersion": LATEST_LEGACY.name, "capabilities": _CAPABILITIES, "clientInfo": CLIENT_INFO}
        body = await session.request("initialize", params)
        if "error" in body:
            raise NotStarted(f"the server refused initialize: {jsonrpc.error_message(body)}")
        session.revision = text(body["result"].get("protocolVersion"))
        session.notify("notifications/initialized", {})
        return cls(session, body["result"])

    async def perform(self, call: Call) -> Object:
        method, params = call.request.method, without(call.request.params, "task")
        # A `requestState` continues an earlier call, but servers before 2026-07-28 have no such thing. This server
        # would ignore the field, and run the tool a second time.
        if not is_null(params.get("requestState")):
            return jsonrpc.error(INVALID_PARAMS, "Unknown requestState")
        if method == TOOL_CALL and self._offers_tasks and await self._should_be_task(call):
            params["task"] = {"ttl": _TASK_TTL_MS}
        with self.session.working_on(call) as request_id:
            body = await self.session.forward(request_id, params, without(call.request.meta, *_MODERN_META))
            if call.server_task_id:
                return await self._follow(call)
        return _in_modern_form(method, body)

    async def watch_resources(self, uris: frozenset[str]) -> None:
        before, self._watched = self._watched, uris
        for method, changed in (("resources/subscribe", uris - before), ("resources/unsubscribe", before - uris)):
            for uri in changed:
                await self.session.request(method, {"uri": uri})

    def tools_changed(self) -> None:
        self._task_support = {}

    async def _should_be_task(self, call: Call) -> bool:
        tool = text(call.request.params.get("name"))
        if tool not in self._task_support:
            try:
                await self._list_tools()
            except InDoubt as failure:  # `tools/list` got no answer, but the tool call itself was never sent.
                raise NotStarted(str(failure)) from failure
        support = self._task_support.get(tool)
        return support is TaskSupport.REQUIRED or (support is TaskSupport.OPTIONAL and call.takes_tasks)

    async def _list_tools(self) -> None:
        found, params = {}, Object()
        for _ in range(_MOST_TOOL_PAGES):
            page = (await self.session.request("tools/list", params)).get("result", {})
            for tool in map(members, each_item(page.get("tools"))):
                found[text(tool.get("name"))] = legacy_tasks.traits(tool).task_support
            if not (cursor := text(page.get("nextCursor"))):
                break
            params = {"cursor": cursor}
        self._task_support = found

    async def _follow(self, call: Call) -> Object:
        about = {"taskId": call.server_task_id}
        questions: asyncio.Task[None] | None = None
        try:
            async for task in self._reports(call, about):
                if task.status in ("completed", "failed"):
                    break
                if task.status == "input_required" and (questions is None or questions.done()):
                    questions = asyncio.create_task(self._invite_questions(about))
        finally:
            if questions:
                questions.cancel()
        return legacy_tasks.with_outcome(task, await self._fetch_outcome(task)).body

    async def _fetch_outcome(self, task: Task) -> Object:
        for _ in range(_FETCH_ATTEMPTS):
            try:
                body = await self.session.request("tasks/result", {"taskId": task.id})
                if "result" in body or task.status == "failed":
                    return body
                problem = jsonrpc.error_message(body)
            except (NotStarted, InDoubt) as failure:
                problem = str(failure)
            await asyncio.sleep(_FETCH_PAUSE_SECONDS)
        raise InDoubt(f"the server's task {task.status}, but its result cannot be fetched: {problem}")

    async def _invite_questions(self, about: Object) -> None:
        """Keep a `tasks/result` request open.

        A 2025-11-25 server sends a task's elicitation and sampling requests only while such a request is waiting.
        """
        with suppress(NotStarted, InDoubt):
            await self.session.request("tasks/result", about)


def _in_modern_form(method: str, body: Object) -> Object:
    if method == "tools/list" and "result" in body:
        # Remove each tool's `execution` field. It tells a client to ask for a 2025-11-25 task, which the adapter does
        # in the client's place.
        tools = each_item(member(body["result"], "tools"))
        return body | {"result": body["result"] | {"tools": array(without(members(t), "execution") for t in tools)}}
    if method == "resources/read" and jsonrpc.error_code(body) == _RESOURCE_NOT_FOUND:
        return body | {"error": body["error"] | {"code": INVALID_PARAMS}}
    return body
