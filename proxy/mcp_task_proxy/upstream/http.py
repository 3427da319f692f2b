"""HTTP to one upstream: no retries, no redirects, no cookie jar, and failures named by phase."""

import re
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import TypeAlias, cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from mcp_task_proxy import limits
from mcp_task_proxy.errors import OverLimit, StartupError
from mcp_task_proxy.settings import Route
from mcp_task_proxy.upstream.failures import NotSent, Oversized, Unanswered, UpstreamFailure
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, Headers

Transport: TypeAlias = httpx.AsyncBaseTransport

_CONNECT_SECONDS = 10
# A request that meets the server closing an idle connection has an unknown outcome, so let go first.
# Uvicorn and Node close after 5 s, Gunicorn after 2 s.
_IDLE_CONNECTION_SECONDS = 1.5
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")  # a header with one could not be passed on
_FAILURES = (httpx.RequestError, aiohttp.ClientError, OSError)


class Incoming:
    """A response whose body is still to be read. Close it."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self.status = response.status_code
        self.headers = http_headers.from_pairs(pair for pair in response.headers.raw if not _CONTROL.search(pair[1]))
        self.is_stream = http_headers.media_type(self.headers.get("content-type", "")) == EVENT_STREAM

    async def chunks(self) -> AsyncIterator[bytes]:
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Unanswered(f"the upstream answered in the encoding {encoding!r}, which was not offered")
        undecoded = cast(AsyncIterable[bytes], self._response.stream)
        try:
            async for chunk in undecoded if encoding == "identity" else self._response.aiter_bytes():
                yield chunk
        except _FAILURES as error:
            raise Unanswered(f"the upstream's answer broke off ({_reason(error)})") from error

    async def read(self) -> bytearray:
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            if len(body) > limits.UPSTREAM_MESSAGE_BYTES:
                limit = limits.UPSTREAM_MESSAGE_BYTES // limits.MIB
                raise Oversized(f"the upstream's answer is larger than the limit of {limit} MiB")
        return body

    async def events(self) -> AsyncGenerator[sse.Event, None]:
        decoder = sse.Decoder(limits.UPSTREAM_MESSAGE_BYTES)
        try:
            async for chunk in self.chunks():
                for event in decoder.feed(chunk):
                    yield event
        except OverLimit as error:
            raise Oversized(f"in the upstream's answer, {error}") from error

    def cookies(self) -> Headers:
        if "set-cookie" not in self.headers:
            return {}
        pairs = (line.partition(";")[0].partition("=") for line in self.headers["set-cookie"].split("\n"))
        return {name.strip(): value.strip() for name, _, value in pairs}

    async def close(self) -> None:
        await self._response.aclose()


class Connection:
    def __init__(self, route: Route, transport: Transport | None = None) -> None:
        self._url = httpx.URL(route.url)
        self.path = self._url.path
        self._host = self._url.netloc.decode()
        # httpx's own pool costs time quadratic in the requests in flight. This transport does not.
        self._transport = transport or AiohttpTransport(
            verify=_tls_context(route),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_CONNECTION_SECONDS),
        )

    async def open(
        self,
        method: str,
        headers: Headers,
        body: bytes = b"",
        *,
        read_timeout: float | None = None,
        path: str = "",
    ) -> Incoming:
        """Send one request. `read_timeout` bounds each silence; `path` picks another page of the same origin."""
        length = {"content-length": str(len(body))} if method == "POST" else {}
        request = httpx.Request(
            method,
            self._url.copy_with(path=path, query=None) if path else self._url,
            headers=http_headers.to_pairs({"host": self._host, "accept-encoding": "gzip"} | length | headers),
            stream=httpx.ByteStream(body),  # unlike `content`, it does not have the headers parsed again
            extensions={"timeout": {"connect": _CONNECT_SECONDS, "read": read_timeout}},
        )
        request.read()
        try:
            return Incoming(await self._transport.handle_async_request(request))
        except _FAILURES as error:
            raise _classify(error) from error

    async def close(self) -> None:
        await self._transport.aclose()


def _classify(error: Exception) -> UpstreamFailure:
    """Go by the cause: the transport also calls a request that was read and then dropped a `ConnectError`."""
    cause = error.__cause__
    if isinstance(cause, aiohttp.ClientError):
        connected = not isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    else:
        connected = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    if connected:
        return Unanswered(f"the upstream took the request and gave no answer ({_reason(error)})")
    return NotSent(f"the proxy could not connect to the upstream ({_reason(error)})")


def _reason(error: BaseException) -> str:
    """The root cause in words. Not `str(error)`: libraries put URLs and headers there."""
    seen = {error}
    while error.__cause__ and error.__cause__ not in seen:
        seen.add(error := error.__cause__)
    match error:
        case ssl.SSLCertVerificationError():
            return f"TLS: {error.verify_message}"
        case ssl.SSLError():
            return f"TLS: {error.reason}"
        case socket.gaierror():
            return f"DNS: {error.strerror}"
        case ConnectionRefusedError():
            return "connection refused"
        case aiohttp.ServerDisconnectedError() | ConnectionResetError():
            return "connection closed"
        case TimeoutError() | httpx.TimeoutException():
            return "timed out"
        case OSError(strerror=str(words)):
            return words
    return type(error).__name__


def _tls_context(route: Route) -> ssl.SSLContext:
    if not route.url.lower().startswith("https:"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # never used, so skip loading the authorities
    try:
        context = ssl.create_default_context(cafile=route.ca_bundle)
        if route.client_cert:
            context.load_cert_chain(route.client_cert, route.client_key, password="")
    except OSError as error:
        raise StartupError(
            f"upstreams.{route.name}: ca_bundle, client_cert or client_key is not a usable PEM file ({error})"
        ) from error
    return context
