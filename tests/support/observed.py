"""Reading the audit file, and receiving spans."""

import json
from base64 import urlsafe_b64encode
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from .environment import LOOPBACK, wait_until
from .exchange import ExchangeHandler
from .threaded_server import ThreadedServer


def jwt_of(subject):
    return ".".join(
        urlsafe_b64encode(part).decode().rstrip("=") for part in (b"{}", b'{"sub": "%b"}' % subject.encode(), b"signed")
    )


def audit_lines(path, count=0, deliveries=False):
    """The lines, once there are at least `count`. Those about delivery are left out unless they are asked for."""

    def read():
        lines = map(json.loads, path.read_bytes().split(b"\n")[:-1])
        return [line for line in lines if deliveries or line.get("event") not in ("delivered", "undelivered")]

    wait_until(lambda: len(read()) >= count, f"{count} audit lines")
    return read()


def audit_story(path, count=0):
    return [(line["event"], line["outcome"]) for line in audit_lines(path, count)]


@dataclass
class Span:
    name: str
    trace: str
    parent: str
    attributes: dict
    events: list
    failed: bool
    resource: dict

    def own(self, name):
        return self.attributes.get(f"mcp_task_proxy.{name}")


class Collector(ThreadedServer):
    """Takes OTLP over HTTP."""

    def __init__(self):
        super().__init__()
        self.requests = []
        self.spans = []
        self.answers = True

    @property
    def variables(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{LOOPBACK}:{self.port}", "no_proxy": LOOPBACK}

    def wait_for_spans(self, count):
        wait_until(lambda: len(self.spans) >= count, f"{count} spans")
        return self.spans

    def serve(self, connection):
        ExchangeHandler(connection, connection.getpeername(), self)

    def handle(self, request):
        self.requests.append(request)
        if not self.answers:
            self._stopped.wait()
            return
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            self.spans += [_span(span, batch.resource) for scope in batch.scope_spans for span in scope.spans]
        request.respond(200)


def _span(span, resource):
    def values(owner):
        return {each.key: each.value.string_value for each in owner.attributes}

    events, failed = [event.name for event in span.events], span.status.code == span.status.STATUS_CODE_ERROR
    return Span(
        span.name, span.trace_id.hex(), span.parent_span_id.hex(), values(span), events, failed, values(resource)
    )
