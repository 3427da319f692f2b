"""Writes a log line for each notable event that happens to a call."""

from collections.abc import Callable
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Closing, Outcome, Phase
from mcp_task_proxy.logs import ThrottledLog, is_logged, log
from mcp_task_proxy.observers.facts import refusal
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.wire.values import canonical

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
_STEPS: dict[type[on.Event], str] = {
    on.Answered: "client answered",
    on.CancelOrdered: "operator cancelled",
    on.CancelSent: "sending tasks/cancel",
    on.InputRequired: "input required",
    on.CredentialsRefused: "parked until the client returns with credentials",
    on.Held: "held",
    on.Queued: "queued",
    on.Locked: "locked, by settings newer than the call",
}
_ORDINARY = (Outcome.COMPLETED, Outcome.ERROR)
_REFUSALS_A_MINUTE = 20


class LogLines:
    def __init__(self) -> None:
        # A client can cause a refusal or a denial with every request, so these lines are rate-limited.
        self._refusals, self._denials = ThrottledLog(_REFUSALS_A_MINUTE), ThrottledLog(_REFUSALS_A_MINUTE)

    def observe(self, live: LiveCall, event: on.Event) -> None:
        call = live.call
        level = INFO if call.held else DEBUG
        match event:
            case on.Attached():
                _attached(live, event)
            case on.Sent():
                pass
            case on.Closed():
                log_call(live, level, _CLOSINGS[event.closing], reason=event.reason)
            case on.Ended() if event.repeat_of:
                log_call(live, INFO, "rejoined", reason=event.detail)
            case on.Ended() | on.Refused():
                if reason := refusal(live, event):
                    log_call(live, WARNING, "refused", self._refusals, reason=reason)
                else:
                    _ended(live)
            case on.Detached(cut=True):
                log_call(live, level, "response cut")
            case on.AnswerCut():
                remedy = f"its client gets only the beginning; calls show {call.id} prints it all"
                words = "large answer did not arrive"
                log_call(live, WARNING, words, bytes=call.result_bytes, remedy=remedy if call.is_shortened else "")
            case on.TaskCreated():
                log_call(live, INFO, "task created", status=call.status)
            case on.Reported():
                log_call(live, DEBUG, "task changed", status=call.status)
            case on.Claimed() if live.phase_before is Phase.POLLING:
                log_call(live, INFO, "handed over to the client's replica")
            case on.Claimed():
                log_call(live, INFO, "polling again")
            case on.Adopted():
                log_call(live, INFO, "taken over")
                if call.outcome:
                    _ended(live)
            case on.PollFailed():
                log_call(live, WARNING, "poll failed, retrying", reason=event.reason)
            case on.ContactLost():
                log_call(live, WARNING, "gave up polling until the call is repeated", reason=event.reason)
            case on.Released(expired=True):
                log_call(live, WARNING, "lock expired, though nothing shows that its operation has stopped")
            case on.AccessDenied():
                log_call(live, WARNING, "refused another caller", self._denials)
            case on.Expired() if call.awaited:
                log_call(live, INFO, "expired undelivered")
            case on.LargeEventSent():
                remedy = 'some clients refuse an SSE event over 1 MiB: set hold = "json" for this tool'
                log_call(live, WARNING, "large result sent as an event", bytes=event.size, remedy=remedy)
            case on.InternalError():
                log_call(live, ERROR, "internal error", exc_info=True)
            case _ if type(event) in _STEPS:
                log_call(live, INFO, _STEPS[type(event)])


def log_call(live: LiveCall, level: int, event: str, write: Callable[..., None] = log, /, **fields: Any) -> None:
    if not is_logged(level):
        return
    call = live.call
    tool = call.name if call.method == TOOL_CALL else call.method
    about = {"call": call.id, "task": call.task_id, "tool": tool, "upstream": live.upstream.route.name}
    shown = canonical(call.arguments) if call.arguments else ""
    write(level, event, **about, caller=call.who, arguments=shown, **fields)


def _attached(live: LiveCall, event: on.Attached) -> None:
    if event.stream == 1:
        if event.ticket.joined and not event.ticket.round:
            log_call(live, INFO, "rejoined")
    elif event.after_cut and live.call.stream_limit:
        # The client resumed a stream that broke, perhaps at a gateway's timeout. Advise measuring that timeout. Do not
        # quote `stream_limit`, which is only a guess from when the stream broke, and is often far too low.
        remedy = "if a gateway caps response time, `mcp-task-proxy check --through URL` finds max_stream_seconds"
        log_call(live, WARNING, "resumed after a cut", remedy=remedy)
    else:
        log_call(live, INFO, "resumed")


def _ended(live: LiveCall) -> None:
    call = live.call
    level = (INFO if call.held else DEBUG) if call.outcome in _ORDINARY else WARNING
    if is_logged(level):
        seconds = round(call.since - call.started_at, 3)
        log_call(live, level, "ended", outcome=call.outcome, reason=call.detail, seconds=seconds)
