"""A task server that remembers who made it do what."""

import asyncio
from dataclasses import dataclass, field
from math import inf

import httpx
from msgspec import json

from mcp_task_proxy.runtime.supervisor import Supervisor
from tests.simulation.troubles import Fault
from tests.support.protocol import MODERN, TASKS, elicitation, text_result

MARK = "simulation/request"
"""A `_meta` key. It tells the server which request it is running, and the proxy takes no notice of it."""

TOOLS = {"flash": 0, "flash_after_a_while": 3, "flash_if_confirmed": 0, "slow": inf, "quick": inf, "stammer": inf}
"""How long each takes to answer with a task. Some make none, and `stammer` asks for input without saying what."""

HANG_SECONDS = 15

SCHEMA = {"type": "object", "properties": {"board": {"type": "string"}, "verify": {"default": True}}}
_LATENCY = 0.005
_GATEWAY_SECONDS = 3
_STATE = "asked"
NO_SUCH_TASK = {"error": {"code": -32602, "message": "no such task"}}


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
    reports_progress: bool = False
    """If there is no task."""
    padding: int = 0
    transfer_seconds: float = 0
    """How long the padded result takes to cross the link from the gateway to the client."""
    gateway_answer: int = 0
    """The HTTP status or JSON-RPC code with which a gateway or a bridge answers for a tool that has no task."""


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
    asked_at: float = inf
    withdrawn_at: float = inf
    polls: list = field(default_factory=list)
    pollers: list = field(default_factory=list)
    own_polls: list = field(default_factory=list)
    """The time and the process of each poll by which the proxy followed the task."""
    cancels: list = field(default_factory=list)
    cancellers: list = field(default_factory=list)
    waiters: list = field(default_factory=list)

    def __repr__(self):
        return self.name

    def wake(self):
        while self.waiters:
            if not (waiter := self.waiters.pop()).done():
                waiter.set_result(None)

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
            self._server.hung.append((self._server.clock.now, self._process, _message_in(request).get("method")))
            await asyncio.sleep(min(request.extensions["timeout"]["read"] or inf, HANG_SECONDS))
            raise httpx.ReadTimeout("silence")
        if Fault.UNAVAILABLE in faults or Fault.THROTTLES in faults:
            await asyncio.sleep(_LATENCY)
            return httpx.Response(503 if Fault.UNAVAILABLE in faults else 429)
        response, execution = await self._server.serve(request, self._process, faults)
        await asyncio.sleep(_LATENCY)
        if Fault.DROPS in faults:
            await response.aclose()
            raise httpx.ReadError("dropped")
        if execution:
            execution.reported_at = self._server.clock.now
        return response


class Server:
    issues_event_ids = False

    def __init__(self, world, poll_interval_ms):
        self.executions = {}
        self.users = {}
        """Whose each token is, while it is valid."""
        self.reached_at = {}
        """When each client's request first reached the server, even if it was refused or asked to confirm."""
        self.hung = []
        """The time, the process and the method of each request that hung."""
        self.clock, self.troubles = world.clock, world.troubles
        self.world, self._poll_interval_ms = world, poll_interval_ms

    def start(self, request, process, *, has_task):
        name = f"run#{len(self.executions)}"
        execution = Execution(name, request, process, self.clock.now, has_task, self._poll_interval_ms)
        self.executions[name] = execution
        request.executions.append(execution)
        if execution.plan.asks_after < inf:
            self.clock.later(execution.plan.asks_after, self.ask, execution)
        if execution.plan.seconds < inf:
            self.clock.later(execution.plan.seconds, self._finish, execution)
        return execution

    def end(self, execution, status):
        if execution.status == "working":
            execution.status, execution.ended_at = status, self.clock.now
            execution.forgotten_at = self.clock.now + (0 if status == "forgotten" else execution.plan.forgets_after)
            execution.wake()

    def ask(self, execution):
        execution.question, execution.asked_at = f"question of {execution.name}", self.clock.now
        execution.wake()
        if execution.plan.withdraws_after < inf:
            self.clock.later(execution.plan.withdraws_after, self.withdraw, execution)

    def withdraw(self, execution):
        execution.question, execution.withdrawn_at = None, self.clock.now
        execution.wake()

    def take_answer(self, execution, key, answer, user):
        if answer["content"] != {"to": key, "from": user}:
            self.world.crashes.append(f"{key} got the answer {answer}")
        if key == execution.question:
            execution.question = None

    def cancel(self, execution, process):
        execution.cancels.append(self.clock.now)
        execution.cancellers.append(process)
        self.clock.later(3, self.end, execution, "cancelled")  # long enough for a second cancel to be sent

    def shows(self, execution, user):
        return self.clock.now < execution.forgotten_at and execution.request.client.user.name == user

    def note_poll(self, execution, process):
        execution.polls.append(self.clock.now)
        execution.pollers.append(process)
        # The supervisor's tasks follow calls. A poll from any other task only checks a token, and changes no call.
        if asyncio.current_task().get_coro().__qualname__.startswith(Supervisor.__name__):
            execution.own_polls.append((self.clock.now, process))

    def first_held(self, tool):
        """When a call of this tool first showed that it is slow, and to which process."""
        runs = [each for each in self.executions.values() if each.tool == tool]
        posts = [each.request.posts[-1] for each in runs]
        held = [(each.began_at, each.process) for each in posts if len(each.writes) > 1]
        return min(held, key=lambda each: each[0], default=(inf, None))

    def leave_unanswered(self, request):
        if call := self._call_in(request):
            call.was_unanswered = True

    async def serve(self, request, process, faults):
        """The response, and the execution that it is the first to tell of."""
        if call := self._call_in(request):
            self.reached_at.setdefault(call, self.clock.now)
        user = self._user_of(request.headers)
        if user is None:
            return httpx.Response(401, headers={"www-authenticate": "Bearer"}), None
        return await self.answer(request, user, process, faults)

    async def answer(self, request, user, process, faults):
        message = json.decode(request.content)
        method, params = message["method"], message.get("params", {})
        if method == "tools/call":
            return await self._call(message, process)
        if not method.startswith("tasks/"):
            return self.respond(message, self._describe(method)), None
        body = NO_SUCH_TASK if Fault.LAGS in faults else self._serve_task(method, params, user, process)
        if Fault.SLOW_POLLS in faults:
            await asyncio.sleep(3)
        return self.respond(message, body), None

    def stream(self, message, execution, process):
        """A response that tells of an execution until it ends."""
        events = self._events(message, execution, process)
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=events)

    async def give_up_on(self, message, execution):
        """Answer as a gateway or a bridge does that has stopped waiting for a tool."""
        execution.request.was_unanswered = True
        await asyncio.sleep(_GATEWAY_SECONDS)
        if (code := execution.plan.gateway_answer) > 0:
            return httpx.Response(code)
        return self.respond(message, {"error": {"code": code, "message": "Request timed out"}})

    def respond(self, message, body, headers=()):
        content = httpx.ByteStream(json.encode({"jsonrpc": "2.0", "id": message.get("id")} | body))
        return httpx.Response(200, headers=[(b"content-type", b"application/json"), *headers], stream=content)

    def _call_in(self, request):
        """The client's request that an HTTP request passes on, if that is a tool call."""
        message = _message_in(request)
        return self.world.requests[message["params"]["_meta"][MARK]] if message.get("method") == "tools/call" else None

    def _user_of(self, headers):
        if token := headers.get("authorization"):
            return self.users.get(token)
        return headers.get("x-forwarded-user", "nobody")

    def _describe(self, method):
        if method == "server/discover":
            capabilities = {"tools": {}, "extensions": {TASKS: {}}}
            return {"result": {"supportedVersions": [MODERN], "capabilities": capabilities}}
        if method == "tools/list":
            return {"result": {"tools": [{"name": name, "inputSchema": SCHEMA} for name in TOOLS]}}
        return {"error": {"code": -32601, "message": "no such method"}}

    async def _call(self, message, process):
        params = message["params"]
        tool, request = params["name"], self.world.requests[params["_meta"][MARK]]
        request.times_sent += 1
        if tool == "stammer":
            return self.respond(message, {"result": {"resultType": "input_required"}}), None
        if tool == "flash_if_confirmed" and "requestState" not in params:
            asking = {"inputRequests": {"sure?": elicitation("sure?")}, "requestState": _STATE}
            return self.respond(message, {"result": {"resultType": "input_required", **asking}}), None
        if params.get("requestState", _STATE) != _STATE:
            self.world.crashes.append(f"{request} went upstream with the proxy's own requestState")
        execution = self.start(request, process, has_task=TOOLS[tool] < inf)
        if execution.has_task:
            await asyncio.sleep(TOOLS[tool])
            task = {"taskId": execution.name, "status": "working", "pollIntervalMs": execution.poll_interval_ms}
            return self.respond(message, {"result": {"resultType": "task", **task}}), execution
        if execution.plan.gateway_answer:
            return await self.give_up_on(message, execution), None
        if execution.plan.reports_progress:
            return self.stream(message, execution, process), None
        while execution.status == "working":
            await self._news_of(execution, process)
        return self.respond(message, execution.ending), execution

    async def _events(self, message, execution, process):
        def event(fields):
            return b"data: " + json.encode({"jsonrpc": "2.0"} | fields) + b"\n\n"

        if self.issues_event_ids:
            yield f"id: {execution.name}\ndata:\n\n".encode()
        if execution.plan.reports_progress and not execution.has_task and "params" in message:
            progress = {"progressToken": message["params"]["_meta"]["progressToken"], "progress": 1}
            yield event({"method": "notifications/progress", "params": progress})
        asked = None
        while execution.status == "working":
            if execution.question and not asked:
                yield event({"id": (asked := execution.question)} | elicitation(asked))
            elif asked and execution.withdrawn_at < inf:
                yield event({"method": "notifications/cancelled", "params": {"requestId": asked}})
                asked = None
            else:
                await self._news_of(execution, process)
        if not execution.has_task:
            execution.reported_at = min(execution.reported_at, self.clock.now)
        yield event({"id": message["id"]} | execution.ending)

    async def _news_of(self, execution, process):
        execution.waiters.append(waiter := process.loop.create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            execution.hung_up_at = inf if process.gone else self.clock.now
            raise

    def _finish(self, execution):
        if execution.question and execution.status == "working":
            self.clock.later(1, self._finish, execution)
        else:
            is_possible = execution.has_task or execution.plan.status == "completed"
            self.end(execution, execution.plan.status if is_possible else "failed")

    def _serve_task(self, method, params, user, process):
        execution = self.executions[params["taskId"]]
        if not self.shows(execution, user):
            return NO_SUCH_TASK
        if method == "tasks/get":
            self.note_poll(execution, process)
            return {"result": execution.task}
        if method == "tasks/cancel":
            self.cancel(execution, process)
        for key, answer in params.get("inputResponses", {}).items():
            self.take_answer(execution, key, answer, user)
        return {"result": {}}


def _message_in(request):
    return json.decode(request.content or b"{}")
