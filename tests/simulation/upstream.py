"""A task server that remembers who made it do what."""

import asyncio
from dataclasses import dataclass, field
from math import inf

import httpx
from msgspec import json

from tests.simulation.troubles import Fault
from tests.support.protocol import MODERN, TASKS, elicitation, text_result

MARK = "simulation/request"
"""A `_meta` key. It tells the server which request it is running, and the proxy takes no notice of it."""

TOOLS = {"flash": 0, "flash_after_a_while": 3, "flash_if_confirmed": 0, "slow": inf, "quick": inf, "stammer": inf}
"""How long each takes to answer with a task. Some make none, and `stammer` asks for input without saying what."""

HANG_SECONDS = 15

_SCHEMA = {"type": "object", "properties": {"board": {"type": "string"}, "verify": {"default": True}}}
_LATENCY = 0.005
_STATE = "asked"
_NO_SUCH_TASK = {"error": {"code": -32602, "message": "no such task"}}


@dataclass
class Plan:
    """What the server does with a call, if left alone."""

    seconds: float = inf
    status: str = "completed"
    asks_after: float = inf
    withdraws_after: float = inf
    """Counted from the question."""
    forgets_after: float = inf
    """Counted from its end."""
    padding: int = 0


@dataclass(eq=False)
class Execution:
    name: str
    request: object
    process: object
    started_at: float
    has_task: bool
    poll_interval_ms: int
    reported_at: float = inf
    """When the proxy got the task id or, with no task, the result."""
    status: str = "working"
    ended_at: float = inf
    forgotten_at: float = inf
    hung_up_at: float = inf
    question: str | None = None
    withdrawn_at: float = inf
    polls: list = field(default_factory=list)
    pollers: list = field(default_factory=list)
    cancels: list = field(default_factory=list)
    cancellers: list = field(default_factory=list)
    waiter: asyncio.Future | None = None

    def __repr__(self):
        return self.name

    @property
    def tool(self):
        return self.request.tool

    @property
    def plan(self):
        return self.request.intent.plan

    @property
    def task(self):
        task = {"taskId": self.name, "status": self.status, "pollIntervalMs": self.poll_interval_ms}
        if self.status == "working" and self.question:
            return task | {"status": "input_required", "inputRequests": {self.question: elicitation(self.question)}}
        return task | (self.ending if self.status in ("completed", "failed") else {})

    @property
    def ending(self):
        if self.status == "completed":
            return {"result": text_result(f"result of {self.name}" + " " * self.plan.padding, resultType="complete")}
        return {"error": {"code": -32603, "message": f"failure of {self.name}"}}


class Transport(httpx.AsyncBaseTransport):
    """The network between one process and the server."""

    def __init__(self, server, process):
        self._server, self._process = server, process

    async def handle_async_request(self, request):
        faults = self._server.troubles.now(self._process)
        if Fault.REFUSES in faults or self._process.gone:
            await asyncio.sleep(_LATENCY)
            raise httpx.ConnectError("refused")
        if Fault.HANGS in faults or Fault.UNAVAILABLE in faults or Fault.DROPS in faults:
            self._server.leave_unanswered(request)
        if Fault.HANGS in faults:
            await asyncio.sleep(min(request.extensions["timeout"]["read"] or inf, HANG_SECONDS))
            raise httpx.ReadTimeout("silence")
        if Fault.UNAVAILABLE in faults or Fault.THROTTLES in faults:
            await asyncio.sleep(_LATENCY)
            return httpx.Response(503 if Fault.UNAVAILABLE in faults else 429)
        response, execution = await self._server.serve(request, self._process, faults)
        await asyncio.sleep(_LATENCY)
        if Fault.DROPS in faults:
            raise httpx.ReadError("dropped")
        if execution:
            execution.reported_at = self._server.clock.now
        return response


class Server:
    def __init__(self, world, poll_interval_ms):
        self.executions = {}
        self.users = {}
        """Whose each token is, while it is valid."""
        self.clock, self.troubles = world.clock, world.troubles
        self._world, self._poll_interval_ms = world, poll_interval_ms

    def end(self, execution, status):
        if execution.status == "working":
            execution.status, execution.ended_at = status, self.clock.now
            execution.forgotten_at = self.clock.now + (0 if status == "forgotten" else execution.plan.forgets_after)
            if execution.waiter and not execution.waiter.done():
                execution.waiter.set_result(None)

    def ask(self, execution):
        execution.question = f"question of {execution.name}"
        if execution.plan.withdraws_after < inf:
            self.clock.later(execution.plan.withdraws_after, self.withdraw, execution)

    def withdraw(self, execution):
        execution.question, execution.withdrawn_at = None, self.clock.now

    def first_held(self, tool):
        """When a call of this tool first showed that it is slow, and to which process."""
        runs = [each for each in self.executions.values() if each.tool == tool]
        posts = [each.request.posts[-1] for each in runs]
        held = [(each.began_at, each.process) for each in posts if len(each.writes) > 1]
        return min(held, key=lambda each: each[0], default=(inf, None))

    def leave_unanswered(self, request):
        message = json.decode(request.content or b"{}")
        if message.get("method") == "tools/call":
            self._world.requests[message["params"]["_meta"][MARK]].was_unanswered = True

    async def serve(self, request, process, faults):
        """The response, and the execution that it is the first to tell of."""
        user = self._user_of(request.headers)
        if user is None:
            return httpx.Response(401, headers={"www-authenticate": "Bearer"}), None
        message, execution = json.decode(request.content), None
        method, params = message["method"], message.get("params", {})
        if method == "tools/call":
            body, execution = await self._call(params, process)
        elif method.startswith("tasks/"):
            body = _NO_SUCH_TASK if Fault.LAGS in faults else self._serve_task(method, params, user, process)
            if Fault.SLOW_POLLS in faults:
                await asyncio.sleep(3)
        else:
            body = self._describe(method)
        return self.respond(message, body), execution

    def respond(self, message, body, headers=()):
        content = httpx.ByteStream(json.encode({"jsonrpc": "2.0", "id": message.get("id")} | body))
        return httpx.Response(200, headers=[(b"content-type", b"application/json"), *headers], stream=content)

    def _user_of(self, headers):
        if token := headers.get("authorization"):
            return self.users.get(token)
        return headers.get("x-forwarded-user", "nobody")

    def _describe(self, method):
        if method == "server/discover":
            capabilities = {"tools": {}, "extensions": {TASKS: {}}}
            return {"result": {"supportedVersions": [MODERN], "capabilities": capabilities}}
        if method == "tools/list":
            return {"result": {"tools": [{"name": name, "inputSchema": _SCHEMA} for name in TOOLS]}}
        return {"error": {"code": -32601, "message": "no such method"}}

    async def _call(self, params, process):
        tool, request = params["name"], self._world.requests[params["_meta"][MARK]]
        request.times_sent += 1
        if tool == "stammer":
            return {"result": {"resultType": "input_required"}}, None
        if tool == "flash_if_confirmed" and "requestState" not in params:
            asking = {"inputRequests": {"sure?": elicitation("sure?")}, "requestState": _STATE}
            return {"result": {"resultType": "input_required", **asking}}, None
        if params.get("requestState", _STATE) != _STATE:
            self._world.crashes.append(f"{request} went upstream with the proxy's own requestState")
        execution = self.start(request, process, has_task=TOOLS[tool] < inf)
        if not execution.has_task:
            await self.wait_for(execution, process)
            return execution.ending, execution
        if TOOLS[tool]:
            await asyncio.sleep(TOOLS[tool])
        task = {"taskId": execution.name, "status": "working", "pollIntervalMs": execution.poll_interval_ms}
        return {"result": {"resultType": "task", **task}}, execution

    def start(self, request, process, *, has_task):
        name = f"run#{len(self.executions)}"
        execution = Execution(name, request, process, self.clock.now, has_task, self._poll_interval_ms)
        self.executions[name] = execution
        request.executions.append(execution)
        if execution.plan.asks_after < inf and has_task:
            self.clock.later(execution.plan.asks_after, self.ask, execution)
        if execution.plan.seconds < inf:
            self.clock.later(execution.plan.seconds, self._finish, execution)
        return execution

    async def wait_for(self, execution, process):
        if execution.status == "working":
            execution.waiter = process.loop.create_future()
            try:
                await execution.waiter
            except asyncio.CancelledError:
                execution.hung_up_at = inf if process.gone else self.clock.now
                raise

    def _finish(self, execution):
        if execution.question and execution.status == "working":
            self.clock.later(1, self._finish, execution)
        else:
            self.end(execution, execution.plan.status)

    def _serve_task(self, method, params, user, process):
        execution, now = self.executions[params["taskId"]], self.clock.now
        if execution.forgotten_at <= now or execution.request.client.user.name != user:
            return _NO_SUCH_TASK
        if method == "tasks/get":
            execution.polls.append(now)
            execution.pollers.append(process)
            return {"result": execution.task}
        if method == "tasks/cancel":
            execution.cancels.append(now)
            execution.cancellers.append(process)
            self.clock.later(3, self.end, execution, "cancelled")  # long enough for a second cancel to be sent
        for key, answer in params.get("inputResponses", {}).items():
            if answer["content"] != {"to": key, "from": user}:
                self._world.crashes.append(f"{key} got the answer {answer}")
            if key == execution.question:
                execution.question = None
        return {"result": {}}
