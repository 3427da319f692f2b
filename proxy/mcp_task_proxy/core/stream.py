"""The timing and size rules for any response that stays open, which depend on its client and on the gateway."""

from math import inf
from typing import Protocol

from msgspec import Struct

from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.translate.revisions import Revision
from mcp_task_proxy.wire.headers import Accepts


class Http(Protocol):
    """The state of an HTTP response: what its client accepts, and whether and when anything has been written."""

    accepts: Accepts
    began_at: float
    """When the request arrived, which is when a gateway's clock started."""
    written_at: float
    started: bool
    streaming: bool
    """The response has started as an event stream, and not as JSON."""

    @property
    def takes_status(self) -> bool: ...


class Stream(Struct):
    """One HTTP response, with the client that reads it and the time limits that apply to it."""

    http: Http
    deadlines: Deadlines
    client: Client
    revision: Revision

    @property
    def client_resumes(self) -> bool:
        """Whether the client comes back with `Last-Event-ID` when an event stream ends."""
        return self.client.can_resume(self.revision)

    @property
    def keepalive_at(self) -> float:
        """When the next keepalive is due.

        It is infinite for a response that has not started, which cannot carry one.
        """
        return self.http.written_at + self.deadlines.keepalive if self.http.started else inf

    def end_at(self, *, resumable: bool, learned: float | None = None) -> float:
        """When the response must end, answered or not.

        `learned` is the gateway's time limit in seconds, as estimated after it broke off an earlier stream.
        """
        deadlines = self.deadlines
        if resumable and deadlines.draining:
            return 0
        return min(self.http.began_at + min(deadlines.stream_life, learned or inf), deadlines.drain_by)

    def retry_field(self, seconds: float) -> float | None:
        """The value for an SSE `retry` field, or None for a client that fails on that field."""
        return seconds if self.client.takes_retry_field else None

    def takes_event(self, size: int) -> bool:
        """Whether the client accepts an SSE event of this many bytes."""
        return size <= (self.client.largest_event or inf)
