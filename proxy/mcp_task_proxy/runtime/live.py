"""A call in this process's memory: its storable record, plus what is never stored, such as credentials and timers."""

import asyncio
from collections import deque
from collections.abc import Callable

from msgspec import Raw, Struct, field

from mcp_task_proxy import limits
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.endings import Ending
from mcp_task_proxy.core.record import Call, Phase
from mcp_task_proxy.runtime.waker import Waker
from mcp_task_proxy.upstream.driver import Driver
from mcp_task_proxy.upstream.failures import HttpAnswer
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object


class Backlog:
    """The upstream's recent notifications, numbered so that a resumed stream gets those it missed."""

    def __init__(self) -> None:
        self.last = 0
        self._messages: deque[tuple[int, Raw]] = deque()
        self._size = 0

    def add(self, message: Raw) -> None:
        self.last += 1
        self._messages.append((self.last, message))
        self._size += len(message)
        while self._size > limits.BACKLOG_BYTES and len(self._messages) > 1:
            self._size -= len(self._messages.popleft()[1])

    def after(self, number: int) -> tuple[int, Raw]:
        """Return the first kept notification that is later than `number`, as (its number, the message).

        One must exist.
        """
        return self._messages[-min(self.last - number, len(self._messages))]


class LiveCall(Struct, eq=False):
    call: Call
    """The call's record. Merging in another replica's changes replaces the object, so reread it after each `await`."""
    driver: Driver
    upstream: Upstream
    on_event: Callable[["LiveCall", on.Event], None]
    version: str = ""
    """The version of the store's entry that this replica last read or wrote. The next write must replace that one."""

    phase_before: Phase = Phase.SENDING
    """The call's phase before the latest event was applied, so that logs and metrics can tell what changed."""
    delivered_before: bool = False
    """Whether the outcome had reached the client before the latest event was applied, for logs and metrics."""
    times_sent: int = 0
    """How often this process has sent the request. Each round of an `input_required` exchange counts."""

    caller: Caller | None = None
    """The caller with whose credentials the task is polled."""
    refused: bool = False
    """The upstream no longer accepts the credentials of `caller`."""
    challenged: float = 0
    """The value that `call.refused_at` had when the proxy last answered the client's resume with a 401.

    `refused_at` is when the upstream began to refuse the credentials. Comparing the two gives one 401 for each refusal.
    """
    cookies: Headers | None = None
    """The cookies that the upstream set during this call. A sticky load balancer needs them on each poll."""
    session_id: str = ""
    """The `Mcp-Session-Id` that the call was made with, if the upstream's MCP revision has sessions."""
    missed: bool = False
    """A poll has been told that there is no such task."""
    has_queue: bool = False
    """Another call is waiting for a board that this call has locked."""

    payload: Object | None = None
    """The JSON-RPC `result` or `error` that the call ended with."""
    payload_saved: bool | None = None
    """False while the payload is being written to the store, and True once it is there."""
    payload_kept: bool = False
    """This replica has stored the payload with the longer expiry that undelivered results get."""
    http: HttpAnswer | None = None
    """The upstream's HTTP status and headers, which are passed on if the response to the client has not begun yet."""
    backlog: Backlog | None = None

    watchers: list[Waker] = field(default_factory=list)
    """One waker for each response that is waiting on this call in this process. Each is woken when the call changes."""
    runner: asyncio.Task[None] | None = None
    """The asyncio task that sends the call, or the one that polls it."""
    runner_waker: Waker = field(default_factory=Waker)
    timer: asyncio.TimerHandle | None = None
    settled_at: float = 0

    def __repr__(self) -> str:
        """Name only the call, since the other fields hold credentials."""
        return f"<LiveCall {self.call.id}>"

    def apply(self, event: on.Event) -> None:
        self.on_event(self, event)

    def end(self, ending: Ending) -> None:
        if not self.call.outcome:
            self.payload, self.payload_saved = ending.payload, None
            self.apply(ending.event)

    def notify(self) -> None:
        self.runner_waker.wake()
        for watcher in self.watchers:
            watcher.wake()
