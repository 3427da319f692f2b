"""The base class for talking to the adapted server. It has one subclass for MCP 2026-07-28, and one for older ones."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Self

from mcp_task_proxy.adapter.call import Call
from mcp_task_proxy.adapter.failures import InDoubt, NotStarted, Stopped
from mcp_task_proxy.adapter.session import Session
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object

CLIENT_INFO = {"name": "mcp-task-proxy-adapt", "version": version("mcp-task-proxy")}

_POLL_SECONDS = 0.25
_MOST_MISSED_POLLS = 40


class Server(ABC):
    """A server that has answered the handshake."""

    def __init__(self, session: Session, description: Object) -> None:
        self.session = session
        self.description = description
        """The server's capabilities, instructions and name, in the form of a `server/discover` result."""

    @classmethod
    @abstractmethod
    async def greet(cls, session: Session) -> Self:
        """Make the handshake. Raises `NotStarted` if the server refuses it."""

    @abstractmethod
    async def perform(self, call: Call) -> Object:
        """Run the call to its end, and return the server's `result` or `error`.

        If the server gives neither, raises `NotStarted`, `InDoubt` or `Stopped`.
        """

    @abstractmethod
    async def watch_resources(self, uris: frozenset[str]) -> None:
        """Have the server report changes to exactly these resources."""

    @abstractmethod
    def tools_changed(self) -> None:
        """Forget what is known of the server's tools."""

    async def _reports(self, call: Call, about: Object) -> AsyncIterator[Task]:
        """Poll a task that the server itself created, and yield each report. `about` is the params that name the task.

        The task's status message is copied to the call, and the client's cancel is sent on to the server.
        """
        missed, cancel_sent = 0, False
        while True:
            try:
                if call.cancel_requested.done() and not cancel_sent:
                    await self.session.request("tasks/cancel", about)
                    call.decline_questions()
                    cancel_sent = True
                body = await self.session.request("tasks/get", about)
                if "error" in body:
                    raise InDoubt(jsonrpc.error_message(body))
                task = tasks.read_report(body["result"], about["taskId"])
            except (NotStarted, InDoubt, Malformed) as failure:
                missed += 1
                if self.session.closed.done() or missed == _MOST_MISSED_POLLS:
                    raise InDoubt(f"the server's task cannot be followed: {failure}") from failure
            else:
                missed = 0
                if task.status == "cancelled":
                    raise Stopped
                call.show_status(task.message)
                yield task
            await asyncio.sleep(_POLL_SECONDS)
