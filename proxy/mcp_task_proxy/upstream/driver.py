"""The one interface between a call and its upstream. Each kind of upstream implements `Driver`."""

from typing import NamedTuple, Protocol

from msgspec import Raw, Struct

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.translate.tools import Traits
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object


class Outgoing(Struct):
    """A client's request as it goes upstream, with the facts about that client that a driver needs."""

    request: jsonrpc.Request
    headers: Headers = {}
    """The client's own protocol headers, such as `Mcp-Param-*`."""
    takes_tasks: bool = False
    """The client follows tasks by itself, so a task's handle is passed on to it."""
    translated: bool = False
    """The client is legacy: the proxy mirrors arguments into headers and runs `input_required` rounds."""
    may_make_task: bool = True
    """False if a legacy upstream has said that it has no tasks."""
    starts_job: bool = False
    """The request is a plain call of a job's start tool, whose answer stands for a task's handle."""


class Started(NamedTuple):
    answer: Answer
    task: Task | None = None
    """The new task, if the answer is a task's handle."""


class Link(Protocol):
    """A driver's view of one call."""

    @property
    def call(self) -> Call: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def headers(self) -> Headers:
        """The credentials, session, cookies and trace context to send with any request about this call."""

    @property
    def is_trial(self) -> bool:
        """Whether the requests are sent only to test a returning client's credentials, and so must change nothing."""

    @property
    def lacks_session(self) -> bool:
        """Whether the call was made in a legacy upstream's session whose id this process does not have.

        Session ids are never stored, so after a restart the id is unknown until a client sends it again.
        """

    def keep_cookies(self, cookies: Headers) -> None: ...

    def sending(self, *, wraps_output: bool = False, taskless: bool = False, request_number: int = 0) -> None:
        """A driver calls this just before each time it sends the request. Raises `Refused` if it must not send it."""

    async def notify(self, notification: jsonrpc.Request) -> None:
        """Pass a notification on to the client."""

    async def ask(self, requests: Object) -> Object:
        """Ask the client the questions of an `input_required` result (not of a task), and return its answers."""

    def push(self, key: str, request: Raw) -> None:
        """Pass a legacy upstream's request on to the client. The reply is relayed, so the driver never sees it."""

    def resumable(self, event_id: str) -> None:
        """Record the event id from which another process could resume the stream that will carry the answer."""

    def withdraw(self, key: str) -> None:
        """Record that the upstream has cancelled the request that was pushed under `key`."""

    async def polling_ends(self) -> None:
        """Wait until this replica stops following the task."""


class Driver(Protocol):
    """Starts and follows calls on one kind of upstream. An `UpstreamFailure`'s class says whether a request ran."""

    name: str
    """The name is stored with each call, so that any replica picks the same driver for it."""
    upstream: Upstream

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, patience: float = 0) -> Traits | None:
        """The traits in the tool's definition, or None if they are not known soon, or within `patience` seconds."""

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        """Send the call's request, and return the answer. Once the request may have run, it is never sent again.

        Cancelling this coroutine closes the connection to the upstream.
        """

    async def watch(self, link: Link) -> Task | None:
        """The task as it stands, with its result if it has one. None if the upstream does not know it."""

    async def answer(self, link: Link, answers: Object) -> bool:
        """Send the client's answers to the task's questions. Returns whether the task took them."""

    async def cancel(self, link: Link) -> bool:
        """Ask the upstream to cancel the task. Returns whether it knew the task."""

    async def accepts(self, link: Link) -> bool:
        """Whether the upstream accepts the link's credentials. This is for a call that has no task to ask about."""
