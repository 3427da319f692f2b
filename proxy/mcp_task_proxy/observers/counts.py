"""A call's life, as metrics."""

from collections import Counter

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Closing, Phase
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers.facts import is_ending, refusal
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import CallService

_STALLED = (Phase.PARKED, Phase.UNREACHABLE)


def observe(live: LiveCall, event: on.Event) -> None:
    call, metrics = live.call, live.upstream.metrics
    match event:
        case on.Attached():
            if event.stream > 1:
                metrics.resumes.inc()
            elif event.ticket.joined and not event.ticket.round:
                metrics.rejoins.inc()
        case on.Sent():
            pass
        case on.Closed():
            if event.closing in (Closing.HANDED_OFF, Closing.RESEND):
                metrics.handoffs.inc()
        case on.Detached(cut=True):
            metrics.cuts.inc()
        case _ if call.method != TOOL_CALL:
            pass
        case on.Expired():
            if call.awaited:
                metrics.expired_undelivered.inc()
        case _:
            if refusal(live, event):
                metrics.refusals.inc()
            if call.outcome and is_ending(live, event):
                metrics.calls[call.outcome].inc()
                metrics.durations.observe(call.since - call.started_at)


def measure_waiting(service: CallService, metrics: Metrics) -> None:
    """Every replica has a copy of these calls. Only one counts each, so that the gauges add up."""
    undelivered, locks, oldest = Counter[str](), Counter[str](), dict[str, float]()
    now, alive = service.clock.now(), service.membership.alive
    for live in service.repository.calls.values():
        call = live.call
        if not (call.outcome or call.phase in _STALLED) or not call.held or not service.supervisor.speaks_for(live):
            continue
        name = live.upstream.route.name
        locks[name] += call.holds_lock
        if call.outcome and call.method == TOOL_CALL and call.awaited and not call.is_attached_at(alive):
            undelivered[name] += 1
            oldest[name] = max(oldest.get(name, 0), now - call.since)
    for name, series in metrics.upstreams.items():
        series.undelivered_results.set(undelivered[name])
        series.oldest_undelivered_seconds.set(oldest.get(name, 0))
        series.locks_awaiting_operator.set(locks[name])
