"""A scripted server of the revisions with `initialize`: sessions, pushed requests and the tasks of 2025-11-25."""

import itertools
import time

from .environment import wait_until
from .protocol import text_result
from .task_server import Task, TaskServer

RELATED_TASK = "io.modelcontextprotocol/related-task"
OFFERS_TASKS = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}


def report(task):
    described = task.describe()
    kept = {key: described[key] for key in described.keys() - {"result", "error", "inputRequests", "ttlMs"}}
    kept["pollInterval"] = kept.pop("pollIntervalMs")
    failed = described.get("result", {}).get("isError")
    return kept | {"ttl": None} | ({"status": "failed"} if failed else {})


class LegacyTaskServer(TaskServer):
    """`flash` needs a task, which belongs to its session unless `tasks_outlive_sessions`. The test answers `manual`."""

    def __init__(self, *, stateless=False, tasks_outlive_sessions=False, **options):
        super().__init__(**options)
        self.capabilities = OFFERS_TASKS
        self.sessions = set()
        self.replies = []
        self.on_get = lambda request: request.respond(405)
        self._stateless, self._tasks_outlive_sessions = stateless, tasks_outlive_sessions
        self._session_numbers = itertools.count(1)
        self.methods = {
            "initialize": self._initialize,
            "ping": lambda request: {},
            "tools/list": lambda request: {"tools": list(self.tools.values())},
            "tools/call": self._call_tool,
            "tasks/get": self._for_task(lambda task, request: task.polls.append(request) or report(task)),
            "tasks/cancel": self._for_task(lambda task, request: task.on_cancel(request) or report(task)),
            "tasks/result": self._for_task(self._result),
        }
        self.tool("flash", self.create_task, execution={"taskSupport": "required"})
        self.tool("manual", lambda request: None)

    @property
    def deletes(self):
        return [request for request in self.requests if request.http_method == "DELETE"]

    def wait_for_reply(self):
        return wait_until(lambda: self.replies, "a reply")[0]

    def create_task(self, request, task_id=None):
        self.tasks.append(task := Task(request, f"task-{len(self.tasks)}", self.poll_interval_ms))
        return {"task": report(task)}

    def dispatch(self, request):
        if self.tokens is not None:
            request.caller = self.tokens.get(request.headers.get("authorization", "").removeprefix("Bearer "))
            if request.caller is None:
                return request.respond(401, headers={"WWW-Authenticate": self.challenge})
        session = request.headers.get("mcp-session-id")
        if session in self.sessions:  # as the Python SDK does
            request.response_headers["Mcp-Session-Id"] = session
        if not (self._stateless or session in self.sessions or request.method == "initialize"):
            error = {"code": -32600, "message": "Session not found" if session else "Missing session ID"}
            return request.send(
                {"jsonrpc": "2.0", "id": "server-error", "error": error}, status=404 if session else 400
            )
        if request.http_method == "GET":
            return self.on_get(request)
        if request.http_method == "DELETE":
            self.sessions.remove(session)
            return request.respond(200)
        if request.method is None:
            self.replies.append(request)
        if request.method is None or request.id is None:
            return request.respond(202)
        return self.methods.get(request.method, lambda _: request.error(-32601, "Method not found"))(request)

    def _choose_handler(self, request):
        plain = request.http_method == "POST" or request.path in self.routes
        return super()._choose_handler(request) if plain else self.dispatch

    def _initialize(self, request):
        if not self._stateless:
            self.sessions.add(session := f"secret-session-{next(self._session_numbers)}")
            request.response_headers["Mcp-Session-Id"] = session
        info = {"name": "old", "version": "0.9"}
        return {
            "protocolVersion": request.params["protocolVersion"],
            "capabilities": self.capabilities,
            "serverInfo": info,
        }

    def _call_tool(self, request):
        support = self.tools.get(request.params["name"], {}).get("execution", {}).get("taskSupport")
        if support == "required" and "task" not in request.params:
            return text_result("The tool requires task-augmented execution", isError=True)
        return super()._call_tool(request)

    def _for_task(self, action):
        def in_session(task, request):
            sessions = {each.headers.get("mcp-session-id") for each in (request, task.request)}
            if len(sessions) > 1 and not self._tasks_outlive_sessions:
                return request.error(-32602, "Task not found")
            return action(task, request)

        return super()._for_task(in_session)

    def _result(self, task, request):
        """Blocks until the task ends, and meanwhile carries its requests."""
        pushed = set()
        while (state := task.describe())["status"] in ("working", "input_required"):
            for key in state.get("inputRequests", {}).keys() - pushed:
                request.event({"jsonrpc": "2.0", "id": key, **state["inputRequests"][key]})
                pushed.add(key)
            if request.disconnected:
                return None
            time.sleep(0.01)
        if "result" not in state:
            return request.error(**state.get("error", {"code": -32603, "message": "The task has no result"}))
        return state["result"] | {"_meta": {RELATED_TASK: {"taskId": task.id}}}
