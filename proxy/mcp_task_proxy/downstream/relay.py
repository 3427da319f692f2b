"""Relays a POST or DELETE to the upstream as it is, and adds keepalives to the response.

Tool calls that the proxy tracks do not come this way.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from logging import WARNING
from math import inf
from typing import TypeAlias

from msgspec.structs import replace

from mcp_task_proxy.core import answers
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.exchange import Exchange
from mcp_task_proxy.downstream.reply import relayable
from mcp_task_proxy.downstream.stream_loop import StreamLoop
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import log
from mcp_task_proxy.offload import offload
from mcp_task_proxy.translate.revisions import LATEST_LEGACY
from mcp_task_proxy.translate.visible_tools import only_allowed
from mcp_task_proxy.upstream.failures import (
    HttpAnswer,
    NotSent,
    OwnCredentialRefused,
    Rejected,
    Unanswered,
    UpstreamFailure,
)
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import SESSION, Headers
from mcp_task_proxy.wire.values import Json, Object, encode, is_array, items, parse_tolerantly, without

OnResult: TypeAlias = Callable[[jsonrpc.Request, Json, Headers], Awaitable[Object | None]]
"""A hook that sees a result and its response's headers before the client does, and may return a replacement."""

_WRITE_CHECK_SECONDS = 0.1
_ACCEPTED = 202
"""HTTP 202. A server that answers a request with it sends the JSON-RPC response on the session's GET stream."""


class Relay(StreamLoop):
    def __init__(
        self,
        exchange: Exchange,
        stream: Stream,
        protocol: Headers,
        requests: Sequence[jsonrpc.Request] = (),
        *,
        is_batch: bool = False,
        on_status: Callable[[int], None] = lambda status: None,
        on_result: OnResult | None = None,
    ) -> None:
        """`requests` are the JSON-RPC requests in the body. The proxy answers any that the upstream does not."""
        super().__init__(exchange.reply, stream)
        self._upstream = exchange.context.upstream
        self._headers = exchange.caller.headers | without(protocol, HOP_PARAMETER)
        self._allows_tool = exchange.caller.allows_tool
        self._in_other_session = protocol.get(SESSION) != exchange.protocol.get(SESSION)
        self._on_status = on_status
        self._on_result = on_result
        self._owed = {jsonrpc.id_text(request.id): request for request in requests}
        self._is_batch = is_batch
        self._unsent: list[Json] = []
        """The answers collected for a JSON response, which can be written only once it has them all."""
        self._initializing = any(request.method == "initialize" for request in requests)
        self._has_event_id = False

    async def run(self, method: str, body: bytes = b"") -> None:
        reply = self._reply
        pump = self._pumping = asyncio.create_task(self._pump(method, body))
        pump.add_done_callback(lambda _: reply.waker.wake())
        try:
            await self._keep_open()
            # `reply.complete` is set just before the last write. If that write is still under way, wait for it, so that
            # the `finally` below does not cancel it.
            if pump.done() or (reply.complete and reply.writes_under_way):
                await pump
        except UpstreamFailure as failure:
            await self._fail(failure)
        finally:
            pump.cancel()

    async def _take_turn(self) -> float | None:
        reply, stream, now = self._reply, self._stream, self._reply.clock.now()
        if self._pumping.done():
            await self._pumping
        # The response to `initialize` cannot begin before the upstream's headers bring the session id. So it waits with
        # no time limit, unless the proxy is stopping. A server that starts from cold may outlast the gateway's timeout,
        # but an earlier answer could only be a failure.
        awaits_session = self._initializing and not reply.started
        end_at = stream.deadlines.drain_by if awaits_session else stream.end_at(resumable=self._may_end())
        may_begin = self._owed and not (self._initializing or reply.started)
        begin_at = reply.began_at + stream.deadlines.keepalive if may_begin else inf
        if now < min(begin_at, end_at):
            return min(begin_at, end_at)
        if now < end_at:
            await self._begin(events=self._begins_as_events())
        elif reply.writes_under_way:
            return now + _WRITE_CHECK_SECONDS
        else:
            self._pumping.cancel()
            if not self._may_end():
                raise Unanswered("the response had to end before the upstream answered")
            await reply.write(last=True)
        return None

    def _begins_as_events(self) -> bool:
        """For a response that must begin before the upstream's has: True to begin an event stream, False for JSON.

        A silent upstream will most likely answer with JSON, which may be of any size. So a client that limits the size
        of an event gets JSON, if it accepts that.
        """
        accepts = self._reply.accepts
        return accepts.events and not (accepts.json and self._stream.client.largest_event)

    def _may_end(self) -> bool:
        """Whether the client would lose nothing if the stream ended now."""
        resumable = self._has_event_id and self._stream.client_resumes
        return self._reply.streaming and (resumable or not self._owed)

    async def _pump(self, method: str, body: bytes) -> None:
        with self._upstream.budget.sending.share() as share:
            if not share.try_cover(len(body)):
                raise NotSent("the proxy has no room for another large request now (max_buffered_mib)")
            await self._exchange(method, body)

    async def _exchange(self, method: str, body: bytes) -> None:
        incoming = await self._upstream.http.open(method, self._headers, body)
        try:
            # A client's reply to a question is sent in the session that asked it, which may not be that client's own.
            # The other session's id is then removed from the response, since knowing it would let the client use it.
            if self._in_other_session:
                incoming.headers.pop(SESSION, None)
            self._on_status(incoming.status)
            await (self._pass_events if incoming.is_stream else self._pass_body)(incoming)
        finally:
            await incoming.close()

    async def _pass_events(self, incoming: Incoming) -> None:
        reply = self._reply
        if not reply.started:
            await reply.begin(stream=True, headers=relayable(incoming.headers))
            reply.waker.wake()
        async with aclosing(incoming.events()) as events:
            async for event in events:
                data, settled = await self._settle(event.data, incoming.headers)
                if not self._has_event_id and b"\nid:" in b"\n" + event.fields:
                    # With this first event id the client can resume, so the proxy may now end the stream early, as at a
                    # shutdown. Wake `_take_turn` to work out again when the stream ends.
                    self._has_event_id = True
                    reply.waker.wake()
                if reply.streaming:
                    await reply.event(data, event.fields)
                else:
                    self._unsent += settled
        if self._owed:
            raise Unanswered("the upstream's stream ended with no answer")
        await self._finish()

    async def _pass_body(self, incoming: Incoming) -> None:
        reply = self._reply
        answer = HttpAnswer(incoming.status, incoming.headers, bytes(await incoming.read()))
        failure = self._upstream.failure(f"the upstream answered HTTP {answer.status}", answer)
        if isinstance(failure, OwnCredentialRefused):
            raise failure
        if self._initializing and type(failure) is Rejected:
            self._warn("cannot initialize", failure, remedy="check the upstream's URL with mcp-task-proxy check")
        data, settled = await self._settle(answer.body, answer.headers)
        self._unsent += settled
        if reply.takes_status and (not self._owed or answer.status == _ACCEPTED or 400 <= answer.status < 500):
            await reply.pass_on(replace(answer, body=bytes(data)))
        elif self._owed:
            raise failure
        else:
            await self._finish()

    async def _settle(self, data: bytes | bytearray, headers: Headers) -> tuple[bytes | bytearray, list[Json]]:
        """Remove the requests that `data` answers from those still waiting for an answer.

        Returns the data to pass on, with any results filtered or replaced, and the list of the answers in it.
        """
        settled: list[Json] = []
        if self._allows_tool:
            data = await offload(len(data), only_allowed, data, self._allows_tool)
        if self._owed and data:
            with suppress(Malformed):
                whole = await offload(len(data), parse_tolerantly, data)
                values, changed = items(whole) or [whole], False
                for index, value in enumerate(values):
                    message = jsonrpc.read_from_upstream(value)
                    if isinstance(message, jsonrpc.Response) and jsonrpc.id_text(message.id) in self._owed:
                        if (result := await self._review(message, headers)) is not None:
                            values[index], changed = (
                                jsonrpc.response(message.id, message.body | {"result": result}),
                                True,
                            )
                        del self._owed[jsonrpc.id_text(message.id)]
                        settled.append(values[index])
                if changed:
                    data = encode(values if is_array(whole) else values[0])
        return data, settled

    async def _review(self, response: jsonrpc.Response, headers: Headers) -> Object | None:
        if self._on_result and "result" in response.body:
            with suppress(Malformed):
                return await self._on_result(self._owed[jsonrpc.id_text(response.id)], response.body["result"], headers)
        return None

    async def _finish(self) -> None:
        reply = self._reply
        if self._is_batch and not reply.streaming:
            await reply.finish(self._unsent)
            return
        for message in self._unsent[:-1]:
            await reply.event(encode(message))
        await (reply.finish(self._unsent[-1]) if self._unsent else reply.write(last=True))

    async def _fail(self, failure: UpstreamFailure) -> None:
        reply = self._reply
        self._upstream.metrics.errors[failure.kind].inc()
        self._warn("relayed request failed", failure)
        if self._owed and not self._may_end():
            tell = answers.not_started if isinstance(failure, NotSent | Rejected) else answers.unknown
            for request in self._owed.values():
                self._unsent.append(jsonrpc.response(request.id, tell(request.method, LATEST_LEGACY, failure)))
        if reply.started or self._unsent:
            await self._finish()
        else:
            await reply.text(502, f"Bad gateway: {failure}.")

    def _warn(self, event: str, failure: UpstreamFailure, remedy: str = "") -> None:
        log(WARNING, event, upstream=self._upstream.route.name, reason=failure, remedy=remedy)
