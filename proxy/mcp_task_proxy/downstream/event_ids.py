"""The SSE event ids of a call's streams. An id has all that is needed to resume from it, at any replica."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple, Self

from msgspec import Raw

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire.values import number, parse, text

END = "end"
"""The `mark` in the id of a stream's last event, when the proxy ends the stream on purpose before the answer.

If a client resumes from an earlier event, its stream was broken off.
"""
DONE = "done"
"""The `mark` in the id of the event that carries the answer."""

_LONGEST_REQUEST_ID = 512
_FORM = re.compile(
    r"([0-9a-f]+)\.([0-9a-f]+)\.(\d{1,9})\.(\d{1,9}|end|done)\.(\d{1,9})\.(\d{1,12})\.([tr])([\w-]*)",
    re.ASCII,
)


class EventId(NamedTuple):
    call: str
    ticket: str
    stream: int
    mark: str
    """The event's number within its stream, or `END`, or `DONE`."""
    questions: int
    """The number of the last question (a request for input, such as an elicitation) that the client was sent."""
    notifications: int
    """The number of the last upstream notification that the client has been sent."""
    is_tool_call: bool
    request_id: str
    """The request's JSON-RPC id, so that a resume can be answered even after its call has been forgotten."""

    def __str__(self) -> str:
        fits = len(self.request_id) <= _LONGEST_REQUEST_ID
        request = urlsafe_b64encode(self.request_id.encode()).decode().rstrip("=") if fits else ""
        return ".".join(map(str, self[:6])) + (".t" if self.is_tool_call else ".r") + request

    @classmethod
    def read(cls, header: str) -> Self | None:
        found = _FORM.fullmatch(header)
        if not found:
            return None
        call, ticket, stream, mark, questions, notifications, kind, request = found.groups()
        return cls(
            call,
            ticket,
            int(stream),
            mark,
            int(questions),
            int(notifications),
            kind == "t",
            _decoded(request),
        )

    @property
    def json_rpc_id(self) -> Raw | None:
        return Raw(self.request_id) if self.request_id else None


def _decoded(request: str) -> str:
    try:
        value = parse(urlsafe_b64decode(request + "=="))
    except (ValueError, Malformed):
        return ""
    return "" if text(value) is None and number(value) is None else bytes(value).decode()
