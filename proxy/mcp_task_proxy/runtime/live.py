"""A call in this process's memory: its record, and what is never stored."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Raw

from mcp_task_proxy import limits
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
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
        """The oldest that is kept of those after `number`, which must not be the last."""
        return self._messages[-min(self.last - number, len(self._messages))]


@dataclass(slots=True, eq=False, repr=False)
class LiveCall:
    call: Call
    """A merge replaces it, so read it again after each `await`."""
    driver: Driver
    on_event: Callable[["LiveCall", on.Event], None]
    version: str = ""
    """Of the stored record that this copy has taken in."""

    phase_before: Phase = Phase.SENDING
    """For observers: the phase in which the latest event found the call."""
    times_sent: int = 0
    """By this process. Each round of an `input_required` exchange is one."""

    caller: Caller | None = None
    """Whose credentials it is polled with."""
    refused: bool = False
    """The upstream no longer takes those."""
    challenged: float = 0
    """The `refused_at` that a resume was last challenged for."""
    cookies: Headers | None = None
    """Set by the upstream during this call, as a sticky load balancer does."""
    session_id: str = ""
    """The legacy upstream's session that the call was made in."""
    missed: bool = False
    """A poll has been told that there is no such task."""

    payload: Object | None = None
    """The `result` or `error` that goes with the outcome."""
    payload_saved: bool | None = None
    """False while it is being written."""
    http: HttpAnswer | None = None
    """The upstream's own status and headers, for a response that has not begun."""
    backlog: Backlog | None = None

    watchers: list[Waker] = field(default_factory=list)
    """One for each stream open here."""
    runner: asyncio.Task[None] | None = None
    """Its sender or its poller."""
    runner_waker: Waker = field(default_factory=Waker)
    timer: asyncio.TimerHandle | None = None
    settled_at: float = 0

    @property
    def upstream(self) -> Upstream:
        return self.driver.upstream

    def apply(self, event: on.Event) -> None:
        self.on_event(self, event)

    def notify(self) -> None:
        self.runner_waker.wake()
        for watcher in self.watchers:
            watcher.wake()
