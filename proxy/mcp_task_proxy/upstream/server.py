"""One upstream MCP server: whether it is modern or legacy, and how a modern request is sent to it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from enum import Enum, auto
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any, TypeVar

from mcp_task_proxy import limits
from mcp_task_proxy.budget import Budget
from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.settings import Route
from mcp_task_proxy.spec import (
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    UNSUPPORTED_PROTOCOL_VERSION,
)
from mcp_task_proxy.translate import handshake
from mcp_task_proxy.translate.revisions import LEGACY, MODERN
from mcp_task_proxy.upstream.failures import (
    ClientCredentialRefused,
    HttpAnswer,
    Oversized,
    OwnCredentialRefused,
    Rejected,
    Unanswered,
    UpstreamFailure,
)
from mcp_task_proxy.upstream.http import REDIRECT_STATUSES, HttpClient, Incoming, Transport
from mcp_task_proxy.upstream.responses import POSTING, Answer, OnMessage, answer_in_stream, answer_to, decode_messages
from mcp_task_proxy.upstream.session_streams import SessionStreams
from mcp_task_proxy.wire import headers as http_headers
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import JSON, SESSION, VERSION, Headers
from mcp_task_proxy.wire.values import Object, encode, items, members, size, text, without

OWN_INFO = {"name": "mcp-task-proxy", "version": version("mcp-task-proxy")}
READ_TIMEOUT_SECONDS = 15
"""How long the proxy's own requests, such as polls, may stay silent. A client's request has no limit."""

_POLLS_IN_FLIGHT = 64
# The time limit for probing whether a server is modern or legacy. It is short, because a client's response waits for
# the probe and gets no keepalives meanwhile.
_PROBE_SECONDS = 2
_MODERN_ERRORS = (HEADER_MISMATCH, MISSING_REQUIRED_CLIENT_CAPABILITY, UNSUPPORTED_PROTOCOL_VERSION)
# The error codes with which the SDKs' legacy servers refuse a request that has no session.
_LEGACY_COMPLAINTS = (INVALID_REQUEST, -32000)

_T = TypeVar("_T")


class Era(Enum):
    """Which revisions a server speaks: the modern one, or only those that begin with `initialize`."""

    UNKNOWN = auto()
    MODERN = auto()
    LEGACY = auto()
    DOUBTED = auto()
    """The server seemed modern but refused a request as a legacy one would, or the reverse. It must be probed again."""


class Upstream:
    def __init__(self, route: Route, metrics: Metrics, budget: Budget, transport: Transport | None = None) -> None:
        self.route = route
        self.id = digest(b"upstream", route.path, route.url)
        """Stored with this server's calls and sessions, so that a proxy with another upstream leaves them alone."""
        self.retired = False
        """Whether a reload has dropped this upstream. It then finishes its calls, and takes no more."""
        self.budget = budget
        self.http = HttpClient(route, budget, transport)
        self.session_streams = SessionStreams()
        self.poll_slots = asyncio.Semaphore(_POLLS_IN_FLIGHT)
        """Bounds the polls in flight. Waiters are served in order, so an overload delays every call's polls alike."""
        self.era = Era.UNKNOWN
        """Whether the server's own answers last showed it to be modern or legacy. A gateway's errors do not count."""
        self.metrics = metrics.of(route.name)
        self._request_ids = count(1)
        self._probes_open_sessions = False
        """Whether the server is known to open a new session for each `server/discover` probe, even as it refuses it."""
        self._background: set[asyncio.Task[Any]] = set()

    def in_background(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Run work that no client waits for. It is cancelled when the upstream is closed."""
        task = asyncio.create_task(work, context=Context())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self.http.close()

    async def request(
        self,
        method: str,
        params: Object,
        headers: Headers,
        *,
        fields: Object | None = None,
        read_timeout: float | None = READ_TIMEOUT_SECONDS,
        on_notification: OnMessage | None = None,
    ) -> Answer:
        """Send a request, once. `fields` are members of the message that JSON-RPC does not define."""
        request_id = next(self._request_ids)
        message = (fields or {}) | {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        try:
            incoming = await self._post(message, headers, read_timeout)
            try:
                if incoming.is_stream:
                    body = await answer_in_stream(incoming, request_id, on_notification)
                else:
                    body = await self.answer_in_body(incoming, partial(answer_to, request_id))
            finally:
                await incoming.close()
        except UpstreamFailure as failure:
            self.metrics.errors[failure.kind].inc()
            raise
        if incoming.status == 400 and jsonrpc.error_code(body) in _LEGACY_COMPLAINTS:
            self.era = Era.DOUBTED if self.era is not Era.LEGACY else self.era
        elif self.era is Era.DOUBTED and "resultType" in members(body.get("result")):
            self.era = Era.MODERN
        return Answer(body, incoming.status, incoming.headers, incoming.cookies())

    async def notify(self, method: str, params: Object, headers: Headers) -> None:
        """Send a notification. A failure is ignored, since no client waits for an answer to it."""
        with suppress(UpstreamFailure), self.budget.sending.share() as share:
            if share.try_cover(size(params)):
                message = jsonrpc.notification(method, params)
                await (await self._post(message, headers, READ_TIMEOUT_SECONDS)).close()

    async def discover(self, envelope: Object, headers: Headers) -> Answer | None:
        """Send `server/discover`, and return a modern server's answer, or None if the server looks legacy.

        Raises `UpstreamFailure` if the response shows neither. There is no timeout, since a server may be starting from
        cold. The caller decides how long to wait.
        """
        try:
            answer = await self.request("server/discover", {"_meta": envelope}, headers, read_timeout=None)
        except Rejected as rejection:
            if rejection.answer.status in (400, 404, 405, 406, 415, 422):
                await self._end_probe_session(rejection.answer.headers, envelope, headers)
                return None
            raise
        error_data = members(members(answer.body.get("error")).get("data"))
        versions = {text(each) for each in items(answer.result.get("supportedVersions") or error_data.get("supported"))}
        if MODERN.name in versions and "result" in answer.body:
            self.era = Era.MODERN
        elif answer.status == 429 or answer.status >= 500 or answer.error_code == INTERNAL_ERROR:
            raise Unanswered(f"the upstream failed at server/discover: {jsonrpc.error_message(answer.body)}")
        elif answer.error_code not in _MODERN_ERRORS or (versions & LEGACY.keys() and MODERN.name not in versions):
            await self._end_probe_session(answer.headers, envelope, headers)
            return None
        return answer

    async def _end_probe_session(self, answered: Headers, envelope: Object, headers: Headers) -> None:
        """Delete the session that a legacy server opened while refusing `server/discover`, as `mcp` 1.16 does.

        Some servers have only one session, and name it in every answer. That one must not be deleted. So the first
        time, a second probe is sent, and sessions are deleted only if the two probes got different ones.
        """
        if SESSION not in answered or answered[SESSION] == headers.get(SESSION):
            return
        opened = {answered[SESSION]}
        with suppress(UpstreamFailure, TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                if not self._probes_open_sessions:
                    probe = jsonrpc.notification("server/discover", {"_meta": envelope})
                    second = await self._post(probe | {"id": next(self._request_ids)}, headers, None)
                    await second.close()
                    opened.add(second.headers.get(SESSION, answered[SESSION]))
                    self._probes_open_sessions |= len(opened) > 1
                for session_id in opened if self._probes_open_sessions else ():
                    of_session = POSTING | without(headers, VERSION) | {SESSION: session_id}
                    await (await self.http.open("DELETE", of_session)).close()

    async def may_be_legacy(self, headers: Headers) -> bool:
        """Whether the upstream may be legacy, in which case a legacy client's request is relayed instead of translated.

        If a `server/discover` probe cannot tell, this returns True. That is safe, since a modern server would simply
        refuse the relayed request.
        """
        if self.era in (Era.UNKNOWN, Era.DOUBTED):
            await self._looks_legacy(headers)
        return self.era is not Era.MODERN

    async def has_turned_legacy(self, headers: Headers) -> bool:
        """Whether a server that was modern has been replaced by a legacy one.

        The server is probed only if one of its answers has put its era in doubt, or has shown it to be legacy.
        """
        return self.era in (Era.LEGACY, Era.DOUBTED) and await self._looks_legacy(headers)

    async def _looks_legacy(self, headers: Headers) -> bool:
        with suppress(UpstreamFailure, TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self.discover(handshake.envelope({}), headers) is None
        return False

    def note_legacy_status(self, status: int) -> None:
        """Update the belief that the server is legacy, from the HTTP status that it gave to a legacy request."""
        if status < 300:
            self.era = Era.LEGACY
        elif status in (400, 404) and self.era is Era.LEGACY:
            self.era = Era.DOUBTED

    async def ping(self) -> None:
        """Send a request that no server acts on, only so that `http.is_up` shows whether one is there.

        It names a session that cannot exist, because some legacy servers open a session for any request without one.
        """
        message = encode({"jsonrpc": "2.0", "id": next(self._request_ids), "method": "ping"})
        with suppress(UpstreamFailure):
            headers = POSTING | {SESSION: "mcp-task-proxy-probe"}
            await (await self.http.open("POST", headers, message, read_timeout=READ_TIMEOUT_SECONDS)).close()

    async def page(self, path: str) -> HttpAnswer:
        """GET a public document from the upstream's origin."""
        incoming = await self.http.open("GET", {"accept": JSON}, read_timeout=READ_TIMEOUT_SECONDS, path=path)
        try:
            return HttpAnswer(incoming.status, incoming.headers, bytes(await incoming.read()))
        finally:
            await incoming.close()

    def _post(self, message: Object, headers: Headers, read_timeout: float | None) -> Awaitable[Incoming]:
        routing = http_headers.routing(MODERN.name, message["method"], message["params"])
        return self.http.open("POST", headers | POSTING | routing, encode(message), read_timeout=read_timeout)

    async def answer_in_body(
        self, incoming: Incoming, as_answer: Callable[[jsonrpc.Request | jsonrpc.Response], Object]
    ) -> Object:
        """The JSON-RPC answer in a response that is not a stream. If it has none, the HTTP status names the failure.

        `as_answer` returns a message's body, or raises `Malformed` if that message is not the answer.
        """
        status, data = incoming.status, await incoming.read()
        problem = f"the upstream answered HTTP {status}"
        if status not in (401, 403):
            try:
                messages = await decode_messages(data)
                responses = [each for each in messages if isinstance(each, jsonrpc.Response)]
                return as_answer((responses or messages)[0])
            except OverLimit as error:
                raise Oversized(f"in the upstream's answer, {error}", unread=data) from error
            except Malformed as error:
                if incoming.may_have_result:
                    answer = HttpAnswer(status, incoming.headers)
                    raise Unanswered(f"{problem}, but {error}", answer, unread=data) from error
        # The body is not given as the failure's `unread`, which is stored for the operator to see, since an error page
        # may echo the request's credentials.
        raise self.failure(problem, HttpAnswer(status, incoming.headers, bytes(data[: limits.MIB]), incoming.waited))

    def failure(self, problem: str, answer: HttpAnswer) -> UpstreamFailure:
        """Return the exception for an HTTP response with no JSON-RPC answer. Its class says whether the request ran."""
        if answer.status in (401, 403):
            if self.route.headers:
                remedy = f"its operator must check upstreams.{self.route.name}.headers"
                return OwnCredentialRefused(f"{problem} to the proxy's own credential; {remedy}", answer)
            return ClientCredentialRefused(f"{problem}: it refused the client's credentials", answer)
        # A redirect or a 4xx means that the request did not run, with three exceptions. A 303 follows a POST that was
        # carried out, and a 408 or 499 says only that someone stopped waiting.
        is_refusal = answer.status in REDIRECT_STATUSES or 400 <= answer.status < 500
        turned_away = is_refusal and answer.status not in (303, 408, 499)
        return (Rejected if turned_away else Unanswered)(problem, answer)
