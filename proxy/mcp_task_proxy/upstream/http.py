"""HTTP to one upstream. It never retries, keeps no cookies and reaches no other origin.

Each failure says whether the request may have been sent.
"""

import asyncio
import re
import socket
import ssl
import zlib
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from string import punctuation
from typing import TypeAlias
from urllib.parse import quote, unquote_plus

import httpx

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Budget, Share
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.offload import decode_answer
from mcp_task_proxy.settings import Route
from mcp_task_proxy.upstream.codings import decompressed
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, Oversized, Rejected, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.http11 import Response
from mcp_task_proxy.upstream.httpx_transport import HttpxResponse, HttpxTransport
from mcp_task_proxy.upstream.own_headers import OwnHeaders
from mcp_task_proxy.upstream.response_parser import HeadTooLarge
from mcp_task_proxy.upstream.tls import TlsContexts
from mcp_task_proxy.upstream.transport import CertificateRefused, ConnectionPool, ProxyRefused, ProxyUnreachable
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, QUERY, Headers
from mcp_task_proxy.wire.values import is_array, is_object, parse_tolerantly

Transport: TypeAlias = ConnectionPool | httpx.AsyncBaseTransport

REDIRECT_STATUSES = (301, 302, 303, 307, 308)

_WITHOUT_CONTENT = (202, 204)
_REDIRECTS = 5
_UNTHROTTLED_BYTES = 8 * 1024
"""An answer of up to this size is always read at once.

Reading a larger one pauses while too many earlier results are in memory, waiting to be written to the store.
"""
_GATEWAY_FAILURES = (502, 503, 504)
_QUERY_SAFE = punctuation.replace("#", "")
_UNPASSABLE_NAME = re.compile(rb"[^!#-'*+.0-9A-Z^-z|~-]")
_UNPASSABLE_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_FORWARDED_HOST = re.compile(r'\bhost="?([^";,]+)', re.IGNORECASE)
_FAILURES = (httpx.RequestError, OSError, zlib.error)


class Incoming:
    """A response whose body is still to be read. The caller must close it.

    A large body or event is read only once the memory budget has room for it. Until then, TCP holds the upstream back.
    """

    def __init__(self, response: Response | HttpxResponse, share: Share) -> None:
        self._body, self._share = response, share
        self.status = response.status
        self.headers = http_headers.from_pairs(
            [
                (name, value)
                for name, value in response.headers
                if not (_UNPASSABLE_NAME.search(name) or _UNPASSABLE_VALUE.search(value))
            ]
        )
        media_type = http_headers.media_type(self.headers.get("content-type", ""))
        self.may_have_result = self.status < 400 and self.status not in REDIRECT_STATUSES
        self.is_stream = self.may_have_result and media_type == EVENT_STREAM and self.status not in _WITHOUT_CONTENT
        self.waited: float | None = response.waited
        """The seconds from the request's last byte to this response's head, if the transport knows them."""

    async def _make_room(self, size: int, more: int) -> None:
        """Wait until the memory budget lets a message of `size` bytes grow by `more` bytes."""
        if size <= _UNTHROTTLED_BYTES < size + more:
            await self._share.allowance.wait_for_backlog()
        await self._share.cover(size + more)

    async def read(self) -> bytearray:
        """Read and return the whole body.

        A connection that breaks early is no failure if the JSON is already complete, or if the status is an error
        anyway.
        """
        body, announced = bytearray(), self.headers.get("content-length", "")
        if announced.isdecimal():
            await self._share.cover(min(int(announced), limits.UPSTREAM_MESSAGE_BYTES))
        try:
            async for chunk in decompressed(self._body, self.headers):
                await self._make_room(len(body), len(chunk))
                body += chunk
                if len(body) > limits.UPSTREAM_MESSAGE_BYTES:
                    break
        except _FAILURES as error:
            if self.may_have_result and not await _is_whole_message(body):
                raise _broke_off(error, body) from error
        if len(body) > limits.UPSTREAM_MESSAGE_BYTES:
            limit = limits.UPSTREAM_MESSAGE_BYTES // limits.MIB
            raise Oversized(f"the upstream's answer is larger than the limit of {limit} MiB", unread=body)
        return body

    async def events(self) -> AsyncGenerator[sse.Event, None]:
        """The stream's events. A last one that lacks its closing blank line still counts if its JSON is complete."""
        decoder, failure = sse.Decoder(limits.UPSTREAM_MESSAGE_BYTES), None
        try:
            async for chunk in decompressed(self._body, self.headers):
                await self._make_room(decoder.size, len(chunk))
                for event in decoder.feed(chunk):
                    yield event
                    self._share.release()
        except OverLimit as error:
            raise Oversized(f"in the upstream's answer, {error}", unread=decoder.unfinished_event().data) from error
        except _FAILURES as error:
            failure = error
        if await _is_whole_message((last := decoder.unfinished_event()).data):
            yield last
            last = sse.Event(b"")
        if failure:
            raise _broke_off(failure, last.data) from failure
        if last.data:
            raise Unanswered("the upstream's stream ended in the middle of an event", unread=last.data)

    def cookies(self) -> Headers:
        if "set-cookie" not in self.headers:
            return {}
        pairs = (line.partition(";")[0].partition("=") for line in self.headers["set-cookie"].split("\n"))
        return {name.strip(): value.strip() for name, _, value in pairs}

    def close(self) -> Awaitable[None]:
        self._share.release()
        return self._body.aclose()


def _broke_off(error: Exception, received: bytes | bytearray) -> Unanswered:
    return Unanswered(f"the upstream's answer broke off ({_reason(error)})", unread=received)


async def _is_whole_message(data: bytes | bytearray) -> bool:
    """Whether `data` is a complete JSON object or array. One that was cut short would not parse."""
    with suppress(Malformed):
        value = await decode_answer(data, parse_tolerantly) if data else None
        return is_object(value) or is_array(value)
    return False


class HttpClient:
    def __init__(self, route: Route, budget: Budget, transport: Transport | None = None) -> None:
        self._results = budget.results
        self._url = httpx.URL(route.url)
        self.path = self._url.path
        self._base_headers = {"host": self._url.netloc.decode(), "accept-encoding": "gzip"}
        self._own_headers = OwnHeaders(route)
        transport = transport or ConnectionPool(route, TlsContexts())
        self._transport = transport if isinstance(transport, ConnectionPool) else HttpxTransport(transport)
        self.is_up: bool | None = None
        """Whether the latest request reached a server that answered. None until there has been one."""
        self.contact_at: float | None = None
        """When `is_up` was last set, by the event loop's clock."""

    async def open(
        self,
        method: str,
        headers: Headers,
        body: bytes = b"",
        *,
        read_timeout: float | None = None,
        path: str = "",
    ) -> Incoming:
        """Send one request, with the upstream's configured headers added. `read_timeout` limits each wait for data.

        `path`, which may have a query, replaces the configured URL's, to fetch a public document such as OAuth
        metadata. Such a request gets neither the configured headers nor the configured or the client's query.
        """
        headers = self._base_headers | (headers if path else self._own_headers.over(headers))
        query = headers.pop(QUERY, "")
        if method == "POST":
            headers["content-length"] = str(len(body))
        url = self._url.copy_with(raw_path=path.encode()) if path else self._with_query(query)
        redirects_left = _REDIRECTS
        while True:
            try:
                response = await self._transport.send(method, url, headers, body, read_timeout)
            except _FAILURES as error:
                self._note_contact(is_up=False)
                raise _classify(error) from error
            self._note_contact(is_up=response.status not in _GATEWAY_FAILURES)
            incoming = Incoming(response, self._results.share())
            # A POST that gets 307 or 308 has not run, so it is safe to send on. A GET follows any redirect.
            is_redirect = incoming.status in (REDIRECT_STATUSES if method == "GET" else (307, 308))
            if not (is_redirect and redirects_left and (hop := _redirect_target(url, headers, incoming.headers))):
                break
            await incoming.close()
            url, redirects_left = hop, redirects_left - 1
        if "location" in incoming.headers and self._url.query:
            # Remove the query from `Location`. The header may be passed on to a client, and the query could reveal a
            # secret from the configured upstream URL.
            incoming.headers["location"] = incoming.headers["location"].partition("?")[0]
        return incoming

    async def close(self) -> None:
        await self._transport.aclose()

    def _note_contact(self, *, is_up: bool) -> None:
        self.is_up, self.contact_at = is_up, asyncio.get_running_loop().time()

    def _with_query(self, query: str) -> httpx.URL:
        """The configured URL with the client's query appended as written, less any key that the URL already has."""
        if not query:
            return self._url
        own = [pair for pair in self._url.query.decode().split("&") if pair]
        taken = set(map(_key, own))
        added = [pair for pair in quote(query, _QUERY_SAFE, "latin-1").split("&") if _key(pair) not in taken]
        try:
            return self._url.copy_with(query="&".join(own + added).encode())
        except httpx.InvalidURL:
            raise Rejected("the query string is too long to pass on", HttpAnswer(414, {})) from None


def _redirect_target(url: httpx.URL, sent: Headers, answered: Headers) -> httpx.URL | None:
    """The URL to follow for a redirect, always on `url`'s own origin, or None if the redirect leads to another server.

    A server builds `Location` from the request's `Host` and forwarding headers, so it may refer to itself by a
    gateway's host or scheme. That counts as the same server, and only the path and the query are taken from it.
    """
    forwarded = [*sent.get("x-forwarded-host", "").split(","), *_FORWARDED_HOST.findall(sent.get("forwarded", ""))]
    own_names = {name.strip().lower() for name in (url.netloc.decode(), sent["host"], *forwarded)} - {""}
    with suppress(KeyError, ValueError, httpx.InvalidURL):
        target = url.join(quote(answered["location"], punctuation, "latin-1"))
        only_changes_scheme = target.scheme != url.scheme and target.raw_path == url.raw_path
        if target.netloc.decode() in own_names and not only_changes_scheme:
            return url.copy_with(raw_path=target.raw_path)
    return None


def _key(pair: str) -> str:
    """The key of a query's `key=value`, decoded and in lower case, since some servers ignore its case."""
    return unquote_plus(pair.partition("=")[0]).lower()


def _classify(error: Exception) -> UpstreamFailure:
    match error:
        case ProxyUnreachable():
            return NotSent(f"the proxy could not connect to its forward proxy ({_reason(error)})")
        case CertificateRefused():
            return NotSent(
                f"the upstream refused the proxy's client certificate ({_reason(error)}); "
                "its operator must check that client_cert is set, trusted and not expired"
            )
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return NotSent(f"the proxy could not connect to the upstream ({_reason(error)})")
        case httpx.LocalProtocolError():
            return NotSent("the request has a header with a line break in it")
        case HeadTooLarge():
            return Oversized(f"the upstream answered, but {error}")
    return Unanswered(f"the upstream took the request and gave no answer ({_reason(error)})")


def _reason(error: BaseException) -> str:
    """The root cause in words. `str(error)` is avoided, because libraries put URLs and headers there."""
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
