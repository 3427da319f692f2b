"""Why a request got no JSON-RPC answer, named by what that proves about the request."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import ClassVar, NamedTuple

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire.headers import Headers


class HttpAnswer(NamedTuple):
    status: int
    headers: Headers
    body: bytes = b""


class UpstreamFailure(Exception):
    kind: ClassVar[str]

    def __init__(self, problem: str, answer: HttpAnswer | None = None) -> None:
        super().__init__(problem)
        self.answer = answer

    @property
    def retry_after(self) -> float:
        """In seconds. A date is read against the server's own clock, which need not agree with ours."""
        headers = self.answer.headers if self.answer else {}
        asked = headers.get("retry-after", "")
        with suppress(ValueError, OverflowError):
            if asked.isdecimal():
                return float(asked)
            now = parsedate_to_datetime(headers["date"]).timestamp() if "date" in headers else time()
            return parsedate_to_datetime(asked).timestamp() - now
        return 0


class NotSent(UpstreamFailure):
    """No connection was made, so the request did not run."""

    kind = "not_sent"


class Rejected(UpstreamFailure):
    """A redirect or a 4xx turned the request away, so it did not run."""

    kind = "rejected"
    answer: HttpAnswer


class Challenged(Rejected):
    """A 401 or 403 for the client's credentials: the client can do something about it."""

    kind = "challenged"


class OwnCredentialRefused(Rejected):
    """A 401 or 403 for the proxy's configured headers: the operator's problem, and no challenge for a client."""


class Unanswered(UpstreamFailure):
    """The request went out and may have run."""

    kind = "unanswered"


class Oversized(Unanswered):
    """The answer is past a limit, so asking again is no use."""


@contextmanager
def reading_answer() -> Iterator[None]:
    """An answer that makes no sense is none. Further out, `Malformed` would be blamed on the client."""
    try:
        yield
    except Malformed as error:
        raise Unanswered(str(error)) from error
