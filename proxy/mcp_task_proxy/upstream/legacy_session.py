"""Requests within a session of a legacy upstream: a client's session, or one of the proxy's own."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from secrets import token_hex

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.translate.revisions import LATEST_LEGACY
from mcp_task_proxy.upstream.failures import (
    Challenged,
    HttpAnswer,
    Oversized,
    Rejected,
    Unanswered,
    UpstreamFailure,
)
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.upstream.responses import POSTING, Answer, OnMessage, answer_in_stream, answer_to, has_id
from mcp_task_proxy.upstream.server import OWN_INFO, READ_TIMEOUT_SECONDS, Upstream
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, LAST_EVENT_ID, SESSION, VERSION, Headers, with_cookies
from mcp_task_proxy.wire.values import Object, encode, text, without

_ID_PREFIX = "mcp-task-proxy-"
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_LIVELY_SECONDS = 1
# Some event stores replay what they have and then deliver nothing more, so a resumed stream is opened anew.
_FIRST_STREAM_SECONDS = 10
_LONGEST_STREAM_SECONDS = 120
_WORTH_RETRYING = (408, 409, 425, 429)  # 409: the server has yet to notice that the old stream is dead


def request_id(name: str = "") -> str:
    """The session's ids are its client's, which must never meet one of the proxy's."""
    return _ID_PREFIX + (name or token_hex(8))


class LegacySession:
    def __init__(self, upstream: Upstream, headers: Callable[[], Headers], outage_seconds: float = 0) -> None:
        """`headers` is asked each time, as a token may be renewed. `outage_seconds` bounds the tries to resume."""
        self._upstream, self._headers, self._outage_seconds = upstream, headers, outage_seconds

    async def request(
        self,
        method: str,
        params: Object,
        *,
        id: str = "",
        fields: Object | None = None,
        read_timeout: float | None = READ_TIMEOUT_SECONDS,
        on_message: OnMessage | None = None,
        on_resumable: Callable[[str], None] | None = None,
    ) -> Answer:
        """Send a request, once. If its stream ends early and has event ids, the rest is fetched."""
        id, position = id or request_id(), sse.Position(on_first_id=on_resumable)
        body = encode((fields or {}) | {"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        try:
            incoming = await self._upstream.http.open(
                "POST", POSTING | self._headers(), body, read_timeout=read_timeout
            )
            del body
            try:
                if incoming.is_stream and incoming.status == 200:
                    answer = await answer_in_stream(incoming, id, on_message, position)
                else:
                    answer = await self._upstream.answer_in_body(
                        incoming, partial(_answer_to, id, method, incoming.status)
                    )
            except Unanswered as failure:
                if isinstance(failure, Oversized) or not position.event_id:
                    raise
                await incoming.close()
                answer = await self.resume(id, position, on_message, incoming.cookies(), read_timeout)
            finally:
                await incoming.close()
        except UpstreamFailure as failure:
            self._upstream.metrics.errors[failure.kind].inc()
            raise
        return Answer(answer, incoming.status, incoming.headers, incoming.cookies())

    async def notify(self, method: str, params: Object) -> None:
        """A notification has no answer, so nobody hears that one was lost."""
        await self._send("POST", encode(jsonrpc.notification(method, params)))

    async def delete(self) -> None:
        await self._send("DELETE")

    async def _send(self, method: str, body: bytes = b"") -> None:
        with suppress(UpstreamFailure):
            headers = POSTING | self._headers()
            await (await self._upstream.http.open(method, headers, body, read_timeout=READ_TIMEOUT_SECONDS)).close()

    async def resume(
        self,
        id: str,
        position: sse.Position,
        on_message: OnMessage | None,
        cookies: Headers | None = None,
        read_timeout: float | None = None,
    ) -> Object:
        """The answer, from the rest of a request's stream. It has run, so any failure leaves it `Unanswered`."""
        now = asyncio.get_running_loop().time
        heard_at, backoff, stream_seconds = now(), _FIRST_PAUSE_SECONDS, _FIRST_STREAM_SECONDS
        while True:
            await asyncio.sleep(max(backoff, min(position.retry_seconds, _LONGEST_PAUSE_SECONDS)))
            asked_at, asked_from, backoff = now(), position.event_id, min(2 * backoff, _LONGEST_PAUSE_SECONDS)
            try:
                incoming = await self._reopen(asked_from, cookies or {}, read_timeout)
                try:
                    async with asyncio.timeout(stream_seconds):
                        return await answer_in_stream(incoming, id, on_message, position)
                except TimeoutError:
                    stream_seconds = min(2 * stream_seconds, _LONGEST_STREAM_SECONDS)
                finally:
                    await incoming.close()
                    if position.event_id != asked_from or now() > asked_at + _LIVELY_SECONDS:
                        heard_at, backoff = now(), _FIRST_PAUSE_SECONDS
            except Oversized:
                raise
            except UpstreamFailure as failure:
                if _is_final(failure) or now() >= heard_at + self._outage_seconds:
                    problem = f"the upstream's stream ended early, and resuming it failed: {failure}"
                    raise Unanswered(problem) from failure

    async def _reopen(self, event_id: str, cookies: Headers, read_timeout: float | None) -> Incoming:
        headers = with_cookies(self._headers(), cookies) | {"accept": EVENT_STREAM, LAST_EVENT_ID: event_id}
        incoming = await self._upstream.http.open("GET", headers, read_timeout=read_timeout)
        if incoming.is_stream and incoming.status == 200:
            return incoming
        await incoming.close()
        answer = HttpAnswer(incoming.status, incoming.headers)
        raise self._upstream.failure(f"the upstream answered HTTP {answer.status}", answer)


def _answer_to(id: str, method: str, status: int, message: jsonrpc.Request | jsonrpc.Response) -> Object:
    """An error of no request, such as "session not found", says no more than its HTTP status."""
    if status == 200 or (status == 400 and method == "initialize") or has_id(message, id):
        return answer_to(id, message)
    raise Malformed("its message does not answer the request")


def _is_final(failure: UpstreamFailure) -> bool:
    """A refused token is not: the client may bring a new one."""
    if failure.answer is None or isinstance(failure, Challenged):
        return False
    return failure.answer.status < 500 and failure.answer.status not in _WORTH_RETRYING


def is_session_gone(failure: UpstreamFailure) -> bool:
    """The spec says 404. The TypeScript SDK's examples, which many servers follow, say 400."""
    return isinstance(failure, Rejected) and failure.answer.status in (400, 404)


@asynccontextmanager
async def own_session(
    upstream: Upstream, headers: Headers, read_timeout: float | None = READ_TIMEOUT_SECONDS
) -> AsyncIterator[tuple[LegacySession, Answer]]:
    """A session of the proxy's own, with the answer to its `initialize`. Raises `Malformed` if that makes no sense."""
    headers = without(headers, SESSION, VERSION)
    session = LegacySession(upstream, lambda: headers)
    hello = {"protocolVersion": LATEST_LEGACY.name, "capabilities": {}, "clientInfo": OWN_INFO}
    answer = await session.request("initialize", hello, read_timeout=read_timeout)
    headers = with_cookies(headers, answer.cookies)
    if SESSION in answer.headers:
        headers[SESSION] = answer.headers[SESSION]
    try:
        if "result" in answer.body:
            headers[VERSION] = revision = text(answer.result.get("protocolVersion")) or ""
            if not (revision.isascii() and revision.replace("-", "").isalnum()):
                del headers[VERSION]
                raise Malformed("its answer to initialize names no protocol version")
            await session.notify("notifications/initialized", {})
        yield session, answer
    finally:
        if SESSION in headers:
            await session.delete()
