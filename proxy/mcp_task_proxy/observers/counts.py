"""Updates the metrics for each event that happens to a call."""

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Closing
from mcp_task_proxy.observers.facts import is_ending, refusal
from mcp_task_proxy.runtime.live import LiveCall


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
        case on.Ended() if event.repeat_of:
            metrics.rejoins.inc()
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
