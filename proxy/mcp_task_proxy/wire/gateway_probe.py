"""The messages between `check --through` and a running proxy. They are not MCP, and never reach an upstream."""

from enum import StrEnum, auto

from msgspec import Struct

METHOD = "mcp-task-proxy/probe-gateway"
"""The JSON-RPC method of a probe request.

Its params are `seconds`, how long the response lasts, and `silent`, to send no events in between. Any other params are
ignored, and serve to make a request larger.
"""
TICK_SECONDS = 0.1


class InUse(Struct):
    """The proxy's settings that must suit its gateway's timeouts. A probe request without `seconds` returns them."""

    keepalive_seconds: float
    max_stream_seconds: float | None


class Ending(StrEnum):
    COMPLETE = auto()
    STOPPING = auto()
    """The proxy is shutting down, so the stream's length says nothing of the gateway."""


class Tick(Struct):
    """One SSE event of the test stream with which the command `check --through` measures a gateway's timeouts.

    The proxy sends one every `TICK_SECONDS`. To test an idle timeout, the command asks for a `silent` stream, which has
    only one event at its start and one at its end.
    """

    age: float
    """The response's age in seconds when the proxy wrote this event."""
    ending: Ending | None = None
