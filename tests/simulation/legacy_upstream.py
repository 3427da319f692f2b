"""The server as one of a revision with `initialize`: it has sessions, pushes its questions, and may offer tasks."""

import asyncio

import httpx
from msgspec import json

from tests.simulation.troubles import Fault
from tests.simulation.upstream import MARK, NO_SUCH_TASK, SCHEMA, TOOLS, Server
from tests.simulation.users import SECRET

_TASK_SUPPORT = {"flash": "required", "flash_after_a_while": "optional", "flash_if_confirmed": "optional"}


class LegacyServer(Server):
    def __init__(self, world, poll_interval_ms):
        super().__init__(world, poll_interval_ms)
        self._offers_tasks, self.issues_event_ids = (
            world.legacy == "with tasks",
            world.legacy == "with resumable streams",
        )
        self._sessions = {}
        """Whose each is."""
        self._calls = {}
        self._streams = set()
        """Each execution, with each session in which it can ask a question."""

    async def answer(self, request, user, process, faults):
        session = request.headers.get("mcp-session-id")
        message = json.decode(request.content or b"{}")
        method = message.get("method")
        if method == "initialize":
            return self._initialize(message, user), None
        if self._sessions.get(session) != user:
            return httpx.Response(404 if session else 400), None
        if request.method == "GET":
            return self._resume(request.headers["last-event-id"], session, process), None
        if not (method and "id" in message):
            self._take_in(message, session, user, process)
            return httpx.Response(202), None
        if method == "tools/call":
            return await self._call_in_session(message, session, process)
        if method.startswith("tasks/"):
            return await self._about_task(message, session, user, process, faults), None
        tools = [{"name": name, "inputSchema": SCHEMA} | self._execution(name) for name in TOOLS]
        return self.respond(message, {"result": {"tools": tools} if method == "tools/list" else {}}), None

    def _initialize(self, message, user):
        session = f"{SECRET}session-{len(self._sessions)}"
        self._sessions[session] = user
        tasks = {"tasks": {"requests": {"tools": {"call": {}}}}} if self._offers_tasks else {}
        result = {"protocolVersion": message["params"]["protocolVersion"], "capabilities": {"tools": {}} | tasks}
        return self.respond(message, {"result": result}, [(b"mcp-session-id", session.encode())])

    def _execution(self, tool):
        return {"execution": {"taskSupport": _TASK_SUPPORT.get(tool, "forbidden")}} if self._offers_tasks else {}

    def _take_in(self, message, session, user, process):
        if message.get("method") == "notifications/cancelled":
            if execution := self._calls.get((session, message["params"]["requestId"])):
                self.cancel(execution, process)
        elif (
            "result" in message and (execution := self.executions[message["id"].split()[-1]], session) in self._streams
        ):
            self.take_answer(execution, message["id"], message["result"], user)

    async def _call_in_session(self, message, session, process):
        params = message["params"]
        tool, request = params["name"], self.world.requests[params["_meta"][MARK]]
        if self._offers_tasks and _TASK_SUPPORT.get(tool) == "required" and "task" not in params:
            return self.respond(message, {"error": {"code": -32601, "message": "it needs a task"}}), None
        execution = self._calls[session, message["id"]] = self.start(request, process, has_task="task" in params)
        if execution.plan.gateway_answer:
            return await self.give_up_on(message, execution), None
        if not execution.has_task:
            return self._stream_in(session, message, execution, process), None
        await asyncio.sleep(TOOLS[tool])
        return self.respond(message, {"result": {"task": _report(execution) | {"status": "working"}}}), execution

    async def _about_task(self, message, session, user, process, faults):
        method, execution = message["method"], self.executions[message["params"]["taskId"]]
        if Fault.LAGS in faults or not self.shows(execution, user):
            return self.respond(message, NO_SUCH_TASK)
        if method == "tasks/result":
            return self._stream_in(session, message, execution, process)
        if method == "tasks/cancel":
            self.cancel(execution, process)
        else:
            self.note_poll(execution, process)
        response = self.respond(message, {"result": _report(execution)})
        if Fault.SLOW_POLLS in faults:
            await asyncio.sleep(3)
        return response

    def _resume(self, event_id, session, process):
        execution = self.executions[event_id]
        for (own_session, request_id), each in self._calls.items():
            if each is execution and own_session == session and self.clock.now < execution.forgotten_at:
                return self._stream_in(session, {"id": request_id}, execution, process)
        return httpx.Response(400)

    def _stream_in(self, session, message, execution, process):
        self._streams.add((execution, session))
        return self.stream(message, execution, process)


def _report(execution):
    task = execution.task
    return {"taskId": task["taskId"], "status": task["status"], "pollInterval": task["pollIntervalMs"]}
