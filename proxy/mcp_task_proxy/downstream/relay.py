"""An exchange passed on as it is, with keepalives added: all but the tool calls to a legacy upstream."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from logging import WARNING
from typing import TypeAlias

from mcp_task_proxy.core import answers
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.exchange import Exchange
from mcp_task_proxy.downstream.reply import relayable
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
from mcp_task_proxy.wire.values import Json, Object, canonical, encode, is_array, items, parse, without

OnResult: TypeAlias = Callable[[jsonrpc.Request, Json, Headers], Awaitable[Object | None]]
"""Sees a result, with its response's headers, before the client does. It may return another in its place."""

_WRITE_CHECK_SECONDS = 0.1


class Relay:
    def __init__(
        self,
        exchange: Exchange,
        protocol: Headers,
        requests: Sequence[jsonrpc.Request] = (),
        *,
        is_batch: bool = False,
        on_status: Callable[[int], None] = lambda status: None,
        on_result: OnResult | None = None,
    ) -> None:
        """`requests` must each get an answer, whatever the upstream does."""
        self._reply, self._upstream = exchange.reply, exchange.context.upstream
        self._deadlines = exchange.context.service.deadlines
        self._headers = exchange.caller.headers | without(protocol, HOP_PARAMETER)
        self._allows_tool = exchange.caller.allows_tool
        self._in_other_session = protocol.get(SESSION) != exchange.protocol.get(SESSION)
        self._on_status = on_status
        self._on_result = on_result
        self._owed = {canonical(request.id): request for request in requests}
        self._is_batch = is_batch
        self._unsent: list[Json] = []
        """Answers that wait for the end of a JSON response."""
        self._initializing = any(request.method == "initialize" for request in requests)
        self._client_resumes = bool(exchange.stated_revision and exchange.stated_revision.resumes)
        self._has_event_id = False

    async def run(self, method: str, body: bytes = b"") -> None:
        reply = self._reply
        pump = asyncio.create_task(self._pump(method, body))
        pump.add_done_callback(lambda _: reply.waker.wake())
        try:
            await self._keep_alive(pump)
            if pump.done() or reply.complete:
                await pump
            elif not reply.gone:
                pump.cancel()
                if not self._may_end():
                    raise Unanswered("the response had to end before the upstream answered")
                await reply.write(last=True)
        except UpstreamFailure as failure:
            await self._fail(failure)
        finally:
            pump.cancel()

    async def _keep_alive(self, pump: asyncio.Task[None]) -> None:
        """Until the exchange is over, or the response must end."""
        reply, deadlines, now = self._reply, self._deadlines, self._reply.clock.now
        # Only the upstream's own answer to `initialize` has the session id.
        may_begin = bool(self._owed) and not self._initializing
        while not (pump.done() or reply.gone or reply.complete):
            end_at = deadlines.end_of(reply.began_at, resumable=self._may_end())
            if self._initializing and not reply.started:  # a server may be starting from cold
                end_at = deadlines.drain_by
            due = reply.written_at + deadlines.keepalive
            if now() >= end_at and not reply.writes_under_way:
                return
            if now() >= due and (reply.started or may_begin):
                if not reply.started:
                    await reply.begin(stream=reply.accepts.events)
                await reply.keep_alive()
            else:
                end_at = end_at if now() < end_at else now() + _WRITE_CHECK_SECONDS
                await reply.wait(min(end_at, due if now() < due else now() + deadlines.keepalive))

    def _may_end(self) -> bool:
        """The client loses nothing if the stream ends now."""
        resumable = self._has_event_id and self._client_resumes
        return self._reply.streaming and (resumable or not self._owed)

    async def _pump(self, method: str, body: bytes) -> None:
        with self._upstream.budget.sending.share() as share:
            if not share.try_cover(len(body)):
                raise NotSent("the proxy has no room for another large request now (max_buffered_mib)")
            await self._exchange(method, body)

    async def _exchange(self, method: str, body: bytes) -> None:
        incoming = await self._upstream.http.open(method, self._headers, body)
        try:
            if self._in_other_session:  # that id is not this client's to learn
                incoming.headers.pop(SESSION, None)
            self._on_status(incoming.status)
            await (self._pass_events if incoming.is_stream and incoming.status == 200 else self._pass_body)(incoming)
        finally:
            await incoming.close()

    async def _pass_events(self, incoming: Incoming) -> None:
        reply = self._reply
        if not reply.started:
            await reply.begin(stream=True, headers=relayable(incoming.headers))
        async with aclosing(incoming.events()) as events:
            async for event in events:
                data, settled = await self._settle(event.data, incoming.headers)
                self._has_event_id |= b"\nid:" in b"\n" + event.fields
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
        if reply.takes_status and (not self._owed or 400 <= answer.status < 500):
            await reply.pass_on(answer._replace(body=bytes(data)))
        elif self._owed:
            raise failure
        else:
            await self._finish()

    async def _settle(self, data: bytes | bytearray, headers: Headers) -> tuple[bytes | bytearray, list[Json]]:
        """Strike off the requests that this answers. Returns what to pass on, and the answers in it."""
        settled: list[Json] = []
        if self._allows_tool:
            data = await offload(len(data), only_allowed, data, self._allows_tool)
        if self._owed and data:
            with suppress(Malformed):
                whole = await offload(len(data), parse, data)
                values, changed = items(whole) or [whole], False
                for index, value in enumerate(values):
                    message = jsonrpc.read_message(value)
                    if isinstance(message, jsonrpc.Response) and canonical(message.id) in self._owed:
                        if (result := await self._review(message, headers)) is not None:
                            values[index], changed = (
                                jsonrpc.response(message.id, message.body | {"result": result}),
                                True,
                            )
                        del self._owed[canonical(message.id)]
                        settled.append(values[index])
                if changed:
                    data = encode(values if is_array(whole) else values[0])
        return data, settled

    async def _review(self, response: jsonrpc.Response, headers: Headers) -> Object | None:
        if self._on_result and "result" in response.body:
            with suppress(Malformed):
                return await self._on_result(self._owed[canonical(response.id)], response.body["result"], headers)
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
