"""The observer that turns a call's life into log lines and metrics. Answers and results appear in neither."""

from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Closing, Outcome
from mcp_task_proxy.logs import is_logged, log
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.wire.values import encode

_CLOSINGS = {
    Closing.DELIVERED: "answer delivered",
    Closing.HANDED_OFF: "handed off",
    Closing.RESEND: "handed off",
    Closing.ROUND: "client asked to continue",
    Closing.TIMED_OUT: "client timed out, call goes on",
    Closing.WITHDRAWN: "client cancelled",
    Closing.UNANSWERABLE: "client cannot give the input",
    Closing.ASKED: "client asked for input",
    Closing.OUT_OF_CONTACT: "client told that contact is lost",
}
_STEPS: dict[type[on.Event], tuple[int, str]] = {
    on.Answered: (INFO, "client answered"),
    on.CancelOrdered: (INFO, "operator cancelled"),
    on.CancelSent: (INFO, "sending tasks/cancel"),
    on.InputRequired: (INFO, "input required"),
    on.CredentialsRefused: (INFO, "parked until the client returns with credentials"),
    on.Held: (INFO, "held"),
    on.AccessDenied: (WARNING, "refused another caller"),
    on.Expired: (INFO, "expired undelivered"),
}
_ORDINARY = (Outcome.COMPLETED, Outcome.ERROR)


def log_call(live: LiveCall, level: int, event: str, **fields: Any) -> None:
    if not is_logged(level):
        return
    call = live.call
    tool = call.name if call.method == TOOL_CALL else call.method
    shown = encode(call.arguments).decode() if call.arguments else ""
    about: dict[str, Any] = {"call": call.id, "task": call.task_id, "tool": tool, "upstream": live.upstream.route.name}
    log(level, event, **about, caller=call.who, arguments=shown, **fields)


def observe(live: LiveCall, event: on.Event) -> None:
    call, metrics = live.call, live.upstream.metrics
    level = INFO if call.held else DEBUG
    match event:
        case on.Attached(stream=1):
            if event.ticket.joined and not event.ticket.round:
                metrics.rejoins.inc()
                log_call(live, INFO, "rejoined")
        case on.Sent():
            pass
        case on.Ended():
            _ended(live)
        case on.Attached():
            metrics.resumes.inc()
            if event.after_cut and call.stream_limit:
                remedy = f"if a gateway caps response time, set max_stream_seconds = {call.stream_limit:.3g} or less"
                log_call(live, WARNING, "resumed after a cut", remedy=remedy)
            else:
                log_call(live, INFO, "resumed")
        case on.Detached(cut=True):
            metrics.cuts.inc()
            log_call(live, level, "response cut")
        case on.Closed():
            if event.closing in (Closing.HANDED_OFF, Closing.RESEND):
                metrics.handoffs.inc()
            log_call(live, level, _CLOSINGS[event.closing], reason=event.reason)
        case on.TaskCreated():
            log_call(live, INFO, "task created", status=call.status)
        case on.Reported():
            log_call(live, DEBUG, "task changed", status=call.status)
        case on.Claimed():
            log_call(
                live, INFO, "polling again" if call.refused_at or call.detail else "handed over to the client's replica"
            )
        case on.Adopted():
            log_call(live, INFO, "taken over")
            if call.outcome:
                _ended(live)
        case on.PollFailed():
            log_call(live, WARNING, "poll failed, retrying", reason=event.reason)
        case on.ContactLost():
            log_call(live, WARNING, "gave up polling until the call is repeated", reason=event.reason)
        case on.Refused():
            log_call(live, INFO, "refused", reason=event.reason)
        case on.LargeEventSent():
            remedy = 'some clients refuse an SSE event over 1 MiB: set hold = "json" for this tool'
            log_call(live, WARNING, "large result sent as an event", bytes=event.size, remedy=remedy)
        case on.InternalError():
            log_call(live, ERROR, "internal error", exc_info=True)
        case _ if type(event) in _STEPS:
            log_call(live, *_STEPS[type(event)])


def _ended(live: LiveCall) -> None:
    call, metrics = live.call, live.upstream.metrics
    seconds = call.since - call.started_at
    if call.method == TOOL_CALL and call.outcome:
        metrics.calls[call.outcome].inc()
        metrics.durations.observe(seconds)
    level = (INFO if call.held else DEBUG) if call.outcome in _ORDINARY else WARNING
    log_call(live, level, "ended", outcome=call.outcome, reason=call.detail, seconds=round(seconds, 3))
