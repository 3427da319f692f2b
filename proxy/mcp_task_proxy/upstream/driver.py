"""The one interface between a call and its upstream. Each kind of upstream implements `Driver`."""

from typing import Protocol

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
    """A client's request on its way upstream, with the facts that decide how it is sent and how its answer is read."""

    request: jsonrpc.Request
    headers: Headers = {}
    """The client's own protocol headers, such as `Mcp-Param-*`."""
    takes_tasks: bool = False
    """Whether the client polls tasks by itself, so that an answer with a new task's id is passed on to it."""
    translated: bool = False
    """Whether a legacy client's request is going to a modern upstream.

    The proxy then does what a modern client would: it sets `Mcp-Param-*` headers, and continues `input_required`
    results.
    """
    may_make_task: bool = True
    """False if a legacy upstream has said that it has no tasks."""
    starts_job: bool = False
    """Whether the request calls a tool that starts work and returns a job id, which the proxy uses as a task's id."""


class Started(Struct, frozen=True):
    answer: Answer
    task: Task | None = None
    """The new task, if the upstream answered by creating one and not with the tool's result."""


class Link(Protocol):
    """What a driver (the code that talks to one kind of upstream) is given for each call.

    Through it the driver reads the call's record and credentials, reports that it is sending the request, and passes
    the upstream's notifications and requests on to the client.
    """

    @property
    def call(self) -> Call: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def headers(self) -> Headers:
        """The credentials, session, cookies and trace context to send with any request about this call."""

    @property
    def is_trial(self) -> bool:
        """Whether the driver is being used only to test if the upstream accepts a returning client's credentials.

        If so, it must send nothing that changes the task or uses up its result.
        """

    @property
    def lacks_session(self) -> bool:
        """Whether the call was made in a legacy upstream's session whose id this process does not have.

        Session ids are never stored, so after a restart the id is unknown until a client sends it again.
        """

    def keep_cookies(self, cookies: Headers) -> None: ...

    def sending(self, *, wraps_output: bool = False, taskless: bool = False, request_number: int = 0) -> None:
        """Record that the call's request is about to be sent upstream. Call this before every attempt.

        Raises `Refused` if the request must not be sent, because the call was cancelled or its client has gone.
        """

    async def notify(self, notification: jsonrpc.Request) -> None:
        """Pass a notification on to the client."""

    async def ask(self, requests: Object) -> Object:
        """Pass the `inputRequests` of an `input_required` result to the client, and return its responses."""

    def push(self, key: str, request: Raw) -> None:
        """Pass a legacy upstream's request, such as an elicitation, on to the client. `key` is its JSON-RPC id.

        Nothing is returned, because the client's response is relayed straight to the upstream.
        """

    def resumable(self, event_id: str) -> None:
        """Record the event id from which another process could resume the stream that will carry the answer."""

    def withdraw(self, key: str) -> None:
        """Record that the upstream has cancelled its request to the client, which `push` passed on under `key`."""

    async def polling_ends(self) -> None:
        """Wait until this proxy process stops polling the call's task."""


class Driver(Protocol):
    """Sends calls to one kind of upstream, and polls, answers and cancels their tasks.

    A method that gets no answer raises a subclass of `UpstreamFailure`, which tells whether the request may have run.
    """

    name: str
    """The name is stored with each call, so that any replica picks the same driver for it."""
    upstream: Upstream

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, patience: float = 0) -> Traits | None:
        """Return what the proxy needs from the tool's definition in `tools/list`, such as its arguments' defaults.

        Returns None if the list does not come within one second or, if `patience` is given, within that many seconds.
        """

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        """Send the call's request, and return the answer. Once the request may have run, it is never sent again.

        Cancelling this coroutine closes the connection to the upstream.
        """

    async def watch(self, link: Link) -> Task | None:
        """Poll the call's task once, and return it with any result. Returns None if the upstream does not know it."""

    async def answer(self, link: Link, answers: Object) -> bool:
        """Send the client's answers to the task's questions. Returns whether the task took them."""

    async def cancel(self, link: Link) -> bool:
        """Ask the upstream to cancel the task. Returns whether it knew the task."""

    async def accepts(self, link: Link) -> bool:
        """Test whether the upstream accepts the credentials in `link.headers`, for a call with no task to poll."""
