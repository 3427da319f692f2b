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
    """A request in the upstream's form, and what its client leaves to the proxy."""

    request: jsonrpc.Request
    headers: Headers = {}
    """The client's own protocol headers, such as `Mcp-Param-*`."""
    takes_tasks: bool = False
    translated: bool = False
    """From a legacy client, which neither mirrors arguments into headers nor repeats with input."""
    may_make_task: bool = True
    """False if a legacy upstream has said that it has none."""
    starts_job: bool = False
    """It is a plain call of a job's start tool. Its answer stands for a task's handle, and is not the result."""


class Started(NamedTuple):
    answer: Answer
    task: Task | None = None
    """If the answer is a task's handle."""


class Link(Protocol):
    """A driver's view of one call."""

    @property
    def call(self) -> Call: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def headers(self) -> Headers:
        """For any request about this call."""

    @property
    def is_trial(self) -> bool:
        """The request only tries a newcomer's credentials."""

    @property
    def lacks_session(self) -> bool:
        """The call was made in a session of the upstream's, whose id no client has brought to this process."""

    def keep_cookies(self, cookies: Headers) -> None: ...

    def sending(self, *, wraps_output: bool = False, taskless: bool = False) -> None:
        """Call it just before each time the request goes out. Raises `Refused` if it must not."""

    async def notify(self, notification: jsonrpc.Request) -> None:
        """Pass a notification on to the client."""

    async def ask(self, requests: Object) -> Object:
        """Put the upstream's questions to the client before there is a task, and return the answers."""

    def push(self, key: str, request: Raw) -> None:
        """Pass on a request of the upstream's own, whose reply does not come back this way."""

    def resumable(self, event_id: str) -> None:
        """The stream that will carry the answer can be resumed from here."""

    def withdraw(self, key: str) -> None:
        """The upstream no longer wants that reply."""

    async def polling_ends(self) -> None:
        """Wait until this replica stops following the task."""


class Driver(Protocol):
    """Its methods raise `UpstreamFailure`, whose kind says what is known about the request."""

    name: str
    """Stored with each call, so that any replica picks the same driver."""
    upstream: Upstream

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, patience: float = 0) -> Traits | None:
        """What the tool's definition says, if that can be learned within a moment, or within `patience` seconds."""

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        """Send the request, and never again once it may have run. Cancelling this hangs up on the upstream."""

    async def watch(self, link: Link) -> Task | None:
        """The task as it stands, with its result if it has one. None if the upstream does not know it."""

    async def answer(self, link: Link, answers: Object) -> bool:
        """Returns whether the task took them."""

    async def cancel(self, link: Link) -> bool:
        """Returns whether the upstream knew the task."""

    async def accepts(self, link: Link) -> bool:
        """Whether the upstream takes these credentials, for a call with no task to ask about."""
