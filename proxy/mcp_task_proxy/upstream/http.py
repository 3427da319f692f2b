"""HTTP to one upstream: no retries, no cookie jar, no other origin, and failures named by phase."""

import re
import socket
import ssl
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import suppress
from string import punctuation
from typing import TypeAlias, cast
from urllib.parse import quote, unquote_plus

import httpx

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Budget, Share
from mcp_task_proxy.errors import OverLimit, StartupError
from mcp_task_proxy.settings import Route
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, Oversized, Rejected, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.forward_proxy import forward_proxy
from mcp_task_proxy.upstream.http11 import HeadTooLarge
from mcp_task_proxy.upstream.own_headers import OwnHeaders
from mcp_task_proxy.upstream.transport import Pool, ProxyRefused, ProxyUnreachable
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, QUERY, Headers

Transport: TypeAlias = httpx.AsyncBaseTransport

_REDIRECTS = 5
_INFLATED_BYTES = 256 * 1024
_QUERY_SAFE = punctuation.replace("#", "")
_UNPASSABLE_NAME = re.compile(rb"[^!#-'*+.0-9A-Z^-z|~-]")
_UNPASSABLE_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_FAILURES = (httpx.RequestError, OSError, zlib.error)


class Incoming:
    """A response whose body is still to be read. Close it.

    A large body or event is read only once there is room for it. Until then, TCP keeps it at the upstream.
    """

    def __init__(self, response: httpx.Response, share: Share) -> None:
        self._response, self._share = response, share
        self.status = response.status_code
        self.headers = http_headers.from_pairs(
            (name, value)
            for name, value in response.headers.raw
            if not (_UNPASSABLE_NAME.search(name) or _UNPASSABLE_VALUE.search(value))
        )
        self.is_stream = http_headers.media_type(self.headers.get("content-type", "")) == EVENT_STREAM

    async def chunks(self) -> AsyncIterator[bytes]:
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Unanswered(f"the upstream answered in the encoding {encoding!r}, which was not offered")
        stream = cast(AsyncIterable[bytes], self._response.stream)
        try:
            async for chunk in stream if encoding == "identity" else _inflated(stream):
                yield chunk
        except _FAILURES as error:
            raise Unanswered(f"the upstream's answer broke off ({_reason(error)})") from error

    async def read(self) -> bytearray:
        body, announced = bytearray(), self.headers.get("content-length", "")
        if announced.isdecimal():
            await self._share.cover(min(int(announced), limits.UPSTREAM_MESSAGE_BYTES))
        async for chunk in self.chunks():
            await self._share.cover(len(body) + len(chunk))
            body += chunk
            if len(body) > limits.UPSTREAM_MESSAGE_BYTES:
                limit = limits.UPSTREAM_MESSAGE_BYTES // limits.MIB
                raise Oversized(f"the upstream's answer is larger than the limit of {limit} MiB")
        return body

    async def events(self) -> AsyncGenerator[sse.Event, None]:
        decoder = sse.Decoder(limits.UPSTREAM_MESSAGE_BYTES)
        try:
            async for chunk in self.chunks():
                await self._share.cover(decoder.size + len(chunk))
                for event in decoder.feed(chunk):
                    yield event
                    self._share.release()
        except OverLimit as error:
            raise Oversized(f"in the upstream's answer, {error}") from error

    def cookies(self) -> Headers:
        if "set-cookie" not in self.headers:
            return {}
        pairs = (line.partition(";")[0].partition("=") for line in self.headers["set-cookie"].split("\n"))
        return {name.strip(): value.strip() for name, _, value in pairs}

    async def close(self) -> None:
        self._share.release()
        await self._response.aclose()


async def _inflated(stream: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """In pieces of a bounded size, however well the body was compressed."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with a gzip or a zlib header
    async for chunk in stream:
        while piece := inflater.decompress(chunk, _INFLATED_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail


class Connection:
    def __init__(self, route: Route, budget: Budget, transport: Transport | None = None) -> None:
        self._results = budget.results
        self._url = httpx.URL(route.url)
        self.path = self._url.path
        self._base_headers = {"host": self._url.netloc.decode(), "accept-encoding": "gzip"}
        self._own_headers = OwnHeaders(route)
        self._transport = transport or Pool(self._url, _tls_context(route), forward_proxy(route))

    async def open(
        self,
        method: str,
        headers: Headers,
        body: bytes = b"",
        *,
        read_timeout: float | None = None,
        path: str = "",
    ) -> Incoming:
        """Send one request, with the route's own headers laid over `headers`. `read_timeout` bounds each silence.

        `path` picks a public document of the same origin, which gets neither those headers nor a query.
        """
        headers = self._base_headers | (headers if path else self._own_headers.over(headers))
        query = headers.pop(QUERY, "")
        if method == "POST":
            headers["content-length"] = str(len(body))
        url = self._url.copy_with(path=path, query=None) if path else self._with_query(query)
        incoming = await self._send(method, url, headers, body, read_timeout)
        for _ in range(_REDIRECTS):
            # Both statuses say that the request did not run, so the last hop alone tells what became of it.
            if incoming.status not in (307, 308) or not (hop := self._hop(url, incoming.headers, headers["host"])):
                break
            await incoming.close()
            incoming = await self._send(method, url := hop, headers, body, read_timeout)
        if self._url.query and "location" in incoming.headers:  # it may be passed on, and may echo a configured key
            incoming.headers["location"] = incoming.headers["location"].partition("?")[0]
        return incoming

    async def close(self) -> None:
        await self._transport.aclose()

    async def _send(
        self, method: str, url: httpx.URL, headers: Headers, body: bytes, read_timeout: float | None
    ) -> Incoming:
        request = httpx.Request(
            method,
            url,
            headers=http_headers.to_pairs(headers),
            stream=httpx.ByteStream(body),  # unlike `content`, it does not have the headers parsed again
            extensions={"timeout": {"read": read_timeout}},
        )
        request.read()
        try:
            return Incoming(await self._transport.handle_async_request(request), self._results.share())
        except _FAILURES as error:
            raise _classify(error) from error

    def _with_query(self, query: str) -> httpx.URL:
        """The client's parameters follow the configured ones, as it wrote them, but cannot replace one."""
        if not query:
            return self._url
        own = [pair for pair in self._url.query.decode().split("&") if pair]
        taken = set(map(_key, own))
        added = [pair for pair in quote(query, _QUERY_SAFE, "latin-1").split("&") if _key(pair) not in taken]
        try:
            return self._url.copy_with(query="&".join(own + added).encode())
        except httpx.InvalidURL:
            raise Rejected("the query string is too long to pass on", HttpAnswer(414, {})) from None

    def _hop(self, url: httpx.URL, answer: Headers, host: str) -> httpx.URL | None:
        """Where a redirect leads, if that is within the origin. A server names itself by the Host that it was sent."""
        with suppress(KeyError, ValueError, httpx.InvalidURL):
            target = url.join(quote(answer["location"], punctuation, "latin-1"))
            if target.scheme == url.scheme and target.netloc.decode() in (url.netloc.decode(), host):
                return url.copy_with(raw_path=target.raw_path)
        return None


def _key(pair: str) -> str:
    """Some servers ignore a key's case."""
    return unquote_plus(pair.partition("=")[0]).lower()


def _classify(error: Exception) -> UpstreamFailure:
    match error:
        case ProxyUnreachable():
            return NotSent(f"the proxy could not connect to its forward proxy ({_reason(error)})")
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return NotSent(f"the proxy could not connect to the upstream ({_reason(error)})")
        case httpx.LocalProtocolError():
            return NotSent("the request has a header with a line break in it")
        case HeadTooLarge():
            return Oversized(f"the upstream answered, but {error}")
    return Unanswered(f"the upstream took the request and gave no answer ({_reason(error)})")


def _reason(error: BaseException) -> str:
    """The root cause in words. Not `str(error)`: libraries put URLs and headers there."""
    seen = {error}
    while error.__cause__ and error.__cause__ not in seen:
        seen.add(error := error.__cause__)
    match error:
        case ProxyRefused() | HeadTooLarge():
            return str(error)
        case ssl.SSLCertVerificationError():
            return f"TLS: {error.verify_message}"
        case ssl.SSLError():
            return f"TLS: {error.reason}"
        case socket.gaierror():
            return f"DNS: {error.strerror}"
        case ConnectionRefusedError():
            return "connection refused"
        case ConnectionResetError() | BrokenPipeError():
            return "connection closed"
        case TimeoutError() | httpx.TimeoutException():
            return "timed out"
        case httpx.RemoteProtocolError():
            return "what it sent is not HTTP/1.1"
        case zlib.error():
            return "it cannot be decompressed"
        case OSError(strerror=str(words)):
            return words
    return type(error).__name__


def _tls_context(route: Route) -> ssl.SSLContext | None:
    if not route.url.lower().startswith("https:"):
        return None
    try:
        context = ssl.create_default_context(cafile=route.ca_bundle)
        if route.client_cert:
            context.load_cert_chain(route.client_cert, route.client_key, password="")
    except OSError as error:
        raise StartupError(
            f"upstreams.{route.name}: ca_bundle, client_cert or client_key is not a usable PEM file ({error})"
        ) from error
    return context
