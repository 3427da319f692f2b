"""What `/metrics` reports. Label values come from the configuration or from fixed lists, never from a client."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_PREFIX = "mcp_task_proxy_"
_DURATION_BUCKETS = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600)
_FAILURE_KINDS = ("not_sent", "rejected", "challenged", "unanswered")


class UpstreamMetrics(NamedTuple):
    """One upstream's metrics. All are created in advance, since Prometheus would miss a new counter's first rise."""

    calls: dict[str, Counter]
    errors: dict[str, Counter]
    durations: Histogram
    polls: Counter
    cuts: Counter
    resumes: Counter
    rejoins: Counter
    handoffs: Counter
    refusals: Counter
    expired_undelivered: Counter
    upstream_up: Gauge
    oldest_running_seconds: Gauge
    unknown_outcomes: Gauge
    undelivered_results: Gauge
    oldest_undelivered_seconds: Gauge
    locks_awaiting_operator: Gauge


class Metrics:
    content_type = CONTENT_TYPE_PLAIN_0_0_4

    def __init__(self, outcomes: Iterable[str] = ()) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, ["upstream", *labels], registry=registry)

        self.held_calls = Gauge(_PREFIX + "held_calls", "Unfinished calls that this process holds", registry=registry)
        self.max_held_calls = Gauge(_PREFIX + "max_held_calls", "The setting max_held_calls", registry=registry)
        self.store_up = Gauge(_PREFIX + "store_up", "1 while the store takes writes", registry=registry)
        self.audit_file_up = Gauge(_PREFIX + "audit_file_up", "0 while audit_file takes no lines", registry=registry)
        self.audit_lines_lost = Counter(_PREFIX + "audit_lines_lost", "Audit lines given up on", registry=registry)
        self.before_render: Callable[[], Awaitable[None]] | None = None
        """Brings the gauges up to date for a scrape."""
        self._outcomes = tuple(outcomes)
        self._calls = counter("calls", "Tool calls that ended", "outcome")
        self._errors = counter("upstream_errors", "Upstream requests that got no JSON-RPC answer", "kind")
        self._durations = Histogram(
            _PREFIX + "call_duration_seconds",
            "Time from a tool call to its outcome",
            ["upstream"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self._families: dict[str, Any] = {
            name: counter(name, meaning)
            for name, meaning in {
                "polls": "Polls of a task",
                "cuts": "Responses that were broken off before their answer",
                "resumes": "Streams resumed with Last-Event-ID",
                "rejoins": "Repeated calls that joined an earlier one",
                "handoffs": "Clients told that their call is still running",
                "refusals": "Tool calls that the proxy turned down without sending them",
                "expired_undelivered": "Tool calls forgotten before their client had the outcome",
            }.items()
        }
        self._families |= {
            name: Gauge(_PREFIX + name, meaning, ["upstream"], registry=registry)
            for name, meaning in {
                "upstream_up": "1 if the upstream answered the latest request, 0 if not, and NaN before the first",
                "oldest_running_seconds": "The age of the oldest tool call that has been sent and has not ended",
                "unknown_outcomes": "Stored calls that may or may not have run. Every replica reports the same number",
                "undelivered_results": "Tool calls that have ended, and whose client has not come for the outcome",
                "oldest_undelivered_seconds": "How long the oldest undelivered result has waited",
                "locks_awaiting_operator": "Locks kept for a call whose fate is unknown",
            }.items()
        }

    def of(self, upstream: str) -> UpstreamMetrics:
        return UpstreamMetrics(
            calls={outcome: self._calls.labels(upstream, outcome) for outcome in self._outcomes},
            errors={kind: self._errors.labels(upstream, kind) for kind in _FAILURE_KINDS},
            durations=self._durations.labels(upstream),
            **{name: family.labels(upstream) for name, family in self._families.items()},
        )

    async def render(self) -> bytes:
        if self.before_render:
            await self.before_render()
        return generate_latest(self._registry)
