"""Records each tool call as an OpenTelemetry span in its caller's trace.

A span cannot pass between processes, so each replica that works on the call adds its own, under the same parent. Only
`tracing` imports this module, which needs the optional `otel` dependencies.
"""

import os
import threading
from logging import WARNING

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Call, Closing, Outcome
from mcp_task_proxy.logs import log
from mcp_task_proxy.observers.facts import clipped, passed_task
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.wire.values import canonical, member, text

FLUSH_SECONDS = 3
_NAME = "mcp-task-proxy"
_OWN = "mcp_task_proxy."
_QUEUED_SPANS = 2048
_BEGINNINGS = (on.Attached, on.Claimed, on.Adopted, on.Refused)
_STEPS: dict[type[on.Event], str] = {
    on.Sent: "sent",
    on.TaskCreated: "task created",
    on.InputRequired: "input required",
    on.Answered: "client answered",
    on.AnswerCut: "answer cut",
    on.CancelOrdered: "operator cancelled",
    on.CancelSent: "cancel sent",
    on.CredentialsRefused: "parked",
    on.PollFailed: "poll failed",
    on.ContactLost: "contact lost",
    on.Claimed: "polling",
    on.Adopted: "taken over",
    on.Expired: "expired",
}
_extract = TraceContextTextMapPropagator().extract


class Spans:
    """Exports a span for each tool call.

    It has its own tracer provider, and so leaves the global one to a program that embeds the proxy.
    """

    def __init__(self, replica: str, max_held_calls: int) -> None:
        self._replica = replica
        self._open: dict[str, tuple[LiveCall, Span]] = {}
        defaults = Resource.create({SERVICE_NAME: _NAME, SERVICE_INSTANCE_ID: replica})
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        # The spans of up to `max_held_calls` unfinished calls end together when the proxy stops, so the export queue
        # needs room for them all.
        room = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else max_held_calls + _QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=room))
        self._tracer = self._provider.get_tracer(_NAME)

    def observe(self, live: LiveCall, event: on.Event) -> None:
        call = live.call
        if call.id not in self._open:
            if call.method != TOOL_CALL or not isinstance(event, _BEGINNINGS):
                return
            self._open[call.id] = live, self._start(live, event)
        _, span = self._open[call.id]
        if step := _step(event):
            span.add_event(step)
        if type(event) is on.Refused:
            self._end(live, Outcome.NOT_STARTED, event.reason)
        elif type(event) is on.Expired:
            self._end(live, call.outcome or Outcome.UNKNOWN, call.detail)
        elif not self._has_part(call):
            if not call.outcome:
                span.add_event("left to another replica")
            self._end(live, call.outcome, call.detail)

    def close(self) -> None:
        """End the open spans and export them. The wait is bounded, so a silent collector cannot delay a restart."""
        for live, span in list(self._open.values()):
            span.add_event("proxy stopped")
            self._end(live, live.call.outcome, live.call.detail)
        flush = threading.Thread(target=self._provider.shutdown, name="spans", daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
        if flush.is_alive():
            log(WARNING, "stopping with spans that the collector never got")

    def _has_part(self, call: Call) -> bool:
        is_running_here = not call.outcome and call.poller == self._replica
        return is_running_here or (call.held and call.is_attached_at((self._replica,)))

    def _start(self, live: LiveCall, event: on.Event) -> Span:
        call, tool = live.call, clipped(live.call.name)
        attributes = {
            "mcp.method.name": call.method,
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            _OWN + "upstream": live.upstream.route.name,
            _OWN + "call.id": call.id,
        }
        for name, value in call.arguments.items():
            attributes[f"{_OWN}argument.{name}"] = text(value) or canonical(value)
        only_delivers = call.outcome and type(event) is on.Attached
        name = f"{'deliver' if only_delivers else call.method} {tool}"
        return self._tracer.start_span(name, _parent(call), SpanKind.SERVER, attributes)

    def _end(self, live: LiveCall, outcome: Outcome | None, reason: str) -> None:
        call = live.call
        _, span = self._open.pop(call.id)
        passed = passed_task(live)
        facts = {"caller": call.who, "task.id": clipped(call.task_id or passed), "outcome": "" if passed else outcome}
        span.set_attributes({_OWN + name: str(value) for name, value in facts.items() if value})
        if call.is_error or outcome not in (None, Outcome.COMPLETED, Outcome.CANCELLED):
            span.set_attribute("error.type", "tool_error" if call.is_error else str(outcome))
            span.set_status(StatusCode.ERROR, clipped(reason) or None)
        span.end()


def _parent(call: Call) -> Context:
    """The trace context in which the call's span is started, or an empty one if the client sent none.

    The `traceparent` in `_meta` is preferred: it names the agent's span, while the header may be a gateway's.
    """
    for traceparent in (text(member(call.envelope, "traceparent")), call.trace.get("traceparent")):
        if traceparent and (context := _extract({"traceparent": traceparent})):
            return context
    return Context()


def _step(event: on.Event) -> str:
    match event:
        case on.Attached(stream=1):
            return "rejoined" if event.ticket.joined and not event.ticket.round else ""
        case on.Attached():
            return "resumed"
        case on.Detached():
            return "response cut" if event.cut else ""
        case on.Closed():
            return "handed off" if event.closing is Closing.RESEND else event.closing.replace("_", " ")
    return _STEPS.get(type(event), "")
