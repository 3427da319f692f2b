"""Starts tracing if the standard `OTEL_*` variables ask for it. Otherwise OpenTelemetry is not even imported."""

import os
from logging import WARNING
from typing import TYPE_CHECKING

from mcp_task_proxy.logs import log

if TYPE_CHECKING:
    from mcp_task_proxy.observers.spans import Spans

_PROTOCOL = "http/protobuf"


def start_tracing(replica: str, max_held_calls: int) -> "Spans | None":
    """Return the observer that exports spans, or None if the `OTEL_*` variables do not ask for that.

    An unusable setting only logs a warning, since a cluster may set these variables for every pod.
    """
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    exporters = _variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporters == "none" or _variable("SDK_DISABLED") == "true":
        return None
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL") or _PROTOCOL
    if "otlp" not in map(str.strip, exporters.split(",")):
        remedy = "set OTEL_TRACES_EXPORTER to otlp"
    elif protocol != _PROTOCOL:
        remedy = f"set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to {_PROTOCOL}, and use the collector's HTTP port"
    else:
        try:
            from mcp_task_proxy.observers.spans import Spans

            return Spans(replica, max_held_calls)
        except ImportError:
            remedy = "pip install 'mcp-task-proxy[otel]'"
        except ValueError as error:
            remedy = f"correct the OTEL_* variables: {error}"
    log(WARNING, "no spans will be exported", remedy=remedy)
    return None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
