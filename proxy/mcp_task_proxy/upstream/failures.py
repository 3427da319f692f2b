"""Exceptions for a request that got no JSON-RPC answer. The class tells whether the request may have run upstream."""

from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import ClassVar

from msgspec import Struct

from mcp_task_proxy.core.endings import Failure, Fate
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire.headers import Headers

_KEPT_BYTES = 4096


class HttpAnswer(Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes = b""
    waited: float | None = None
    """The seconds from the request's last byte to this answer, if the transport knows them."""


class UpstreamFailure(Exception):
    kind: ClassVar[str]
    """The label under which the metrics count this failure."""
    fate: ClassVar[Fate]

    def __init__(self, problem: str, answer: HttpAnswer | None = None, unread: bytes | bytearray = b"") -> None:
        """`unread` is what arrived of an answer that could not be read. Its beginning is kept for the operator."""
        super().__init__(problem)
        self.answer = answer
        self.unread = bytes(unread[:_KEPT_BYTES])

    @property
    def facts(self) -> Failure:
        status = self.answer.status if self.answer else None
        return Failure(self.fate, str(self), status, self.retry_after, self.unread.decode(errors="replace"))

    @property
    def retry_after(self) -> float:
        """The seconds that `Retry-After` asks for. A date is read against the server's own clock."""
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

    kind, fate = "not_sent", Fate.NOT_SENT


class Rejected(UpstreamFailure):
    """The upstream answered with a redirect or a 4xx.

    If that came promptly, the request did not run. If it came late, it may be from a gateway that blocked the result.
    """

    kind, fate = "rejected", Fate.REJECTED
    answer: HttpAnswer


class ClientCredentialRefused(Rejected):
    """A 401 or 403 for the client's credentials. It is passed on, so that the client can renew them."""

    kind, fate = "challenged", Fate.CHALLENGED


class OwnCredentialRefused(Rejected):
    """A 401 or 403 for the proxy's configured headers. Only the operator can mend it, so it is not passed on."""


class Unanswered(UpstreamFailure):
    """The request went out and may have run."""

    kind, fate = "unanswered", Fate.UNANSWERED


class Oversized(Unanswered):
    """The upstream's answer is over a limit on size or nesting, so asking for it again is no use."""

    fate = Fate.OVERSIZED


class reading_answer:
    """A context manager that turns `Malformed`, raised while reading the upstream's answer, into `Unanswered`.

    Otherwise the error would be reported as a fault in the client's request. It is a class because every call uses it,
    and a class is faster than `contextmanager`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Malformed):
            raise Unanswered(str(error)) from error
