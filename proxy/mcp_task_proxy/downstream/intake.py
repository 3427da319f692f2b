"""Reading a client's HTTP request, and turning away one that is not MCP."""

from contextlib import closing

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Allowance, Share
from mcp_task_proxy.spool import ArrivingMessage
from mcp_task_proxy.wire import headers
from mcp_task_proxy.wire.headers import Headers

NO_OLD_TRANSPORT = "The HTTP+SSE transport of 2024-11-05 is not supported: use Streamable HTTP."


class HttpError(Exception):
    """Raised to answer a request with an HTTP error in plain text, and not with a JSON-RPC message."""

    def __init__(self, status: int, words: str, extra: Headers | None = None) -> None:
        self.answer = (status, words, extra)


def unknown_session() -> HttpError:
    """The 404 for an unknown session. It is plain text, because ADK starts no new session after a JSON-RPC error."""
    return HttpError(404, "Unknown session. Initialize again.")


def read_headers(scope: Scope) -> Headers:
    received = headers.from_pairs(scope["headers"])
    for name in headers.SINGLE_VALUED:
        # Repeated headers arrive joined by a comma and a space. A session id may itself have a comma, but no space.
        separator = ", " if name == headers.SESSION else ","
        if separator in received.get(name, "") and len(headers.distinct_values(name, received[name])) > 1:
            raise HttpError(400, f"The {name} header is given more than once, with different values.")
    return received


async def read_body(receive: Receive, received: Headers, share: Share, disk: Allowance) -> bytes:
    """Read and return a request's body. Raises `HttpError` if it is too large, compressed or not labelled as JSON.

    `share` is the request's reservation in the memory budget. It grows with the bytes that arrive, not with
    `Content-Length`, so a slow sender cannot tie up much memory.
    """
    _check_size(int(received.get("content-length", 0)))
    plain = received.get("content-encoding", "identity").lower() == "identity"
    if not plain or headers.media_type(received.get("content-type", headers.JSON)) != headers.JSON:
        raise HttpError(415, f"Send the body as {headers.JSON}, uncompressed.")
    message = await receive()
    chunk: bytes = message.get("body", b"")
    # A small body that arrives in one piece is returned at once, without reserving memory for it.
    if chunk and len(chunk) <= limits.SMALL_BYTES and not message.get("more_body"):
        return chunk
    with closing(ArrivingMessage(share, disk)) as body:
        while message["type"] == "http.request":
            chunk = message.get("body", b"")
            _check_size(body.size + len(chunk))
            await body.add(chunk)
            if not message.get("more_body"):
                return await body.whole()
            message = await receive()
    raise ClientDisconnect


def _check_size(size: int) -> None:
    if size > limits.REQUEST_BYTES:
        raise HttpError(413, f"The request is larger than the limit of {limits.REQUEST_BYTES // limits.MIB} MiB.")
