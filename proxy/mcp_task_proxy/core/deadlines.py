"""The limits that every response runs against."""

from math import inf

from mcp_task_proxy.settings import Settings

IMMEDIATE_SECONDS = 2
"""An answer this quick is passed on as it came. A later error is a failure of work that had begun."""


class Deadlines:
    def __init__(self, settings: Settings) -> None:
        self.drain_by = inf
        """Once the proxy is stopping, when it ends the responses that cannot be resumed."""
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.keepalive = settings.keepalive_seconds
        self.reconnect = settings.reconnect_seconds
        self.stream_life = short_of(settings.max_stream_seconds, by=1)
        self.client_deadline = settings.client_deadline_seconds
        self.outage = settings.upstream_outage_seconds
        self.grace = min(IMMEDIATE_SECONDS, self.keepalive, self.stream_life / 2)
        """How long a response waits for its answer before it begins without it."""

    @property
    def draining(self) -> bool:
        return self.drain_by < inf

    def end_of(self, began_at: float, *, resumable: bool, learned: float | None = None) -> float:
        """When a response must end, answered or not."""
        if resumable and self.draining:
            return 0
        return min(began_at + min(self.stream_life, learned or inf), self.drain_by)


def short_of(limit: float | None, by: float) -> float:
    """Another's clock started before ours, and our last bytes take time to arrive."""
    return inf if limit is None else limit - min(by, 0.15 * limit)
