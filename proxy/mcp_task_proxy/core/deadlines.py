"""The time limits that apply to every response."""

from math import inf

from mcp_task_proxy.settings import Settings

IMMEDIATE_SECONDS = 2
"""An upstream error within this time of the request counts as a refusal to run the tool. A later error does not."""


class Deadlines:
    def __init__(self, settings: Settings) -> None:
        self.draining = False
        """The proxy is shutting down. It starts no calls, and ends the streams that clients can resume elsewhere."""
        self.drain_by = inf
        """The time at which a proxy that is shutting down ends even the responses that cannot be resumed."""
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.keepalive = settings.keepalive_seconds
        self.reconnect = settings.reconnect_seconds
        self.stream_life = short_of(settings.max_stream_seconds, by=1)
        """How long the proxy lets a response last. It is a little less than the gateway's limit, to be safe."""
        self.client_deadline = settings.client_deadline_seconds
        self.outage = settings.upstream_outage_seconds
        self.grace = min(IMMEDIATE_SECONDS, self.keepalive, self.stream_life / 2)
        """How long a response waits for its answer before it sends its headers and starts keepalives."""


def short_of(limit: float | None, by: float) -> float:
    """Return a gateway's or a client's time limit less a margin, or infinity if there is no limit.

    The margin is `by` seconds, or 15% if that is less. It is needed because the other side's clock started before the
    proxy's, and the proxy's last bytes take time to arrive.
    """
    return inf if limit is None else limit - min(by, 0.15 * limit)
