"""A 2026-07-28 task server that costs next to nothing. `python -m bench.upstream PORT`

The methods under `bench/` are for the benchmark to steer and audit it.
"""

import asyncio
import sys
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from time import monotonic
from typing import Any, TypedDict

import httptools
from msgspec import json

from bench.contract import LOOPBACK, MODERN, POLL_SECONDS, QUICK_TOOL, TASK_TOOL, tool_result

UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
DISCOVERY = {
    "supportedVersions": [MODERN],
    "capabilities": {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}},
    "_meta": {"io.modelcontextprotocol/serverInfo": {"name": "bench", "version": "1"}},
    **UNCACHED,
}
SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string"}, "size": {"type": "integer"}, "seconds": {"type": "number"}},
    "required": ["key"],
}
# A lifetime lets a proxy keep the list, as it would a real server's.
TOOLS = {
    "tools": [{"name": name, "inputSchema": SCHEMA} for name in (QUICK_TOOL, TASK_TOOL)],
    "ttlMs": 300_000,
    "cacheScope": "public",
}


class Arguments(TypedDict, total=False):
    """Leaves out the filler, which would take long to decode."""

    key: str
    size: int
    shape: str
    seconds: float
    hint: float
    polls: str
    statusMessage: str


class Params(TypedDict, total=False):
    name: str
    arguments: Arguments
    taskId: str
    seconds: float


class Request(TypedDict, total=False):
    id: Any
    method: str
    params: Params


read_request = json.Decoder(Request).decode


@dataclass(slots=True)
class Task:
    id: str
    arguments: dict
    ends_at: float
    created_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    polled_at: float = field(default_factory=monotonic)
    cancelled: bool = False

    def describe(self, status: str) -> dict:
        message = {"statusMessage": self.arguments["statusMessage"]} if "statusMessage" in self.arguments else {}
        return message | {
            "taskId": self.id,
            "status": status,
            "createdAt": self.created_at,
            "lastUpdatedAt": self.created_at,
            "ttlMs": None,
            "pollIntervalMs": round(self.arguments.get("hint", POLL_SECONDS) * 1000),
        }


class Server:
    def __init__(self, port: int) -> None:
        self.port = port
        self.transports: set[asyncio.Transport] = set()
        self.outages: asyncio.Queue[float] = asyncio.Queue()
        self.tasks: dict[str, Task] = {}
        self.runs: Counter[str] = Counter()
        self.polls = 0
        self.longest_poll_gap = 0.0
        self.methods = {
            "server/discover": lambda _: DISCOVERY,
            "tools/list": lambda _: TOOLS,
            "tools/call": self.call_tool,
            "tasks/get": self.get_task,
            "tasks/cancel": self.cancel_task,
            "bench/finish": self.finish_tasks,
            "bench/ledger": self.take_ledger,
            "bench/polls": self.take_polls,
            "bench/outage": self.begin_outage,
        }

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            listener = await loop.create_server(lambda: Peer(self), LOOPBACK, self.port, backlog=4096)
            seconds = await self.outages.get()
            listener.close()
            for transport in list(self.transports):
                transport.abort()
            await asyncio.sleep(seconds)

    def answer(self, request: dict) -> dict:
        method, params = request["method"], request.get("params", {})
        if method not in self.methods:
            return {"error": {"code": -32601, "message": "Method not found"}}
        if method.startswith("tasks/") and params["taskId"] not in self.tasks:
            return {"error": {"code": -32602, "message": "Task not found"}}
        return {"result": {"resultType": "complete"} | self.methods[method](params)}

    def stall(self, request: dict) -> str | None:
        """How a poll is to go unanswered, if it is."""
        task = self.tasks.get(request["params"]["taskId"]) if request["method"] == "tasks/get" else None
        return task and task.arguments.get("polls")

    def call_tool(self, params: dict) -> dict:
        arguments = params["arguments"]
        self.runs[arguments["key"]] += 1
        if params["name"] == QUICK_TOOL:
            return tool_result(arguments)
        task = Task(f"{len(self.tasks):032x}", arguments, monotonic() + arguments.get("seconds", inf))
        self.tasks[task.id] = task
        return {"resultType": "task"} | task.describe("working")

    def get_task(self, params: dict) -> dict:
        task, now = self.tasks[params["taskId"]], monotonic()
        self.polls += 1
        self.longest_poll_gap = max(self.longest_poll_gap, now - task.polled_at)
        task.polled_at = now
        if task.cancelled:
            return task.describe("cancelled")
        if now < task.ends_at:
            return task.describe("working")
        return task.describe("completed") | {"result": tool_result(task.arguments)}

    def cancel_task(self, params: dict) -> dict:
        self.tasks[params["taskId"]].cancelled = True
        return {}

    def finish_tasks(self, _: dict) -> dict:
        for task in self.tasks.values():
            task.ends_at = 0
        return {}

    def take_ledger(self, _: dict) -> dict:
        """How often each call ran since the last ledger, and which were cancelled."""
        runs, self.runs = self.runs, Counter()
        return {"runs": runs, "cancelled": [task.arguments["key"] for task in self.tasks.values() if task.cancelled]}

    def take_polls(self, _: dict) -> dict:
        """The polls since the last look. A task that is still waiting for one counts towards the gap."""
        now = monotonic()
        waits = [now - task.polled_at for task in self.tasks.values() if now < task.ends_at]
        polls = {"count": self.polls, "longestGap": max([self.longest_poll_gap, *waits])}
        self.polls, self.longest_poll_gap = 0, 0.0
        return polls

    def begin_outage(self, params: dict) -> dict:
        """Drop every connection and refuse new ones for a while. The tasks go on."""
        self.outages.put_nowait(params["seconds"])
        return {}


class Peer(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.server = server
        self.parser = httptools.HttpRequestParser(self)
        self.body = bytearray()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.server.transports.add(transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.server.transports.discard(self.transport)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        body, self.body = self.body, bytearray()
        if self.parser.get_method() != b"POST":
            self.respond(b"405 Method Not Allowed")
        elif "id" not in (request := read_request(body)):
            self.respond(b"202 Accepted")
        elif (stall := self.server.stall(request)) == "ping":
            self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            self.ping()
        elif (params := request.get("params", {})).get("name") == QUICK_TOOL and "seconds" in params["arguments"]:
            asyncio.get_running_loop().call_later(params["arguments"]["seconds"], self.answer, request)
        elif not stall:
            self.answer(request)

    def answer(self, request: dict) -> None:
        self.respond(b"200 OK", json.encode({"jsonrpc": "2.0", "id": request["id"]} | self.server.answer(request)))

    def ping(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(b": ping\n\n")
            asyncio.get_running_loop().call_later(1, self.ping)

    def respond(self, status: bytes, body: bytes = b"") -> None:
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
        self.transport.write(head + body)


if __name__ == "__main__":
    asyncio.run(Server(int(sys.argv[1])).serve())
