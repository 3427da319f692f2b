"""A 2025-03-26 batch: several requests that share one response."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from mcp_task_proxy.downstream.asgi_state import Receipt
from mcp_task_proxy.downstream.exchange import Exchange, Responder
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.spool import Spool
from mcp_task_proxy.translate.revisions import Revision
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Json

_Member = jsonrpc.Request | Malformed
_Serve = Callable[[_Member, Reply], Coroutine[Any, Any, None]]


async def handle(
    exchange: Exchange,
    revision: Revision | None,
    values: list[Json],
    take_in: Callable[[jsonrpc.Request | jsonrpc.Response, Json], Awaitable[None]],
    request: Callable[[Exchange, jsonrpc.Request], Awaitable[Responder]],
) -> Responder:
    """Serve a batch: `take_in` gets its notifications and responses, and `request` gets each of its requests."""
    if revision and not revision.batches:
        raise Malformed(f"MCP {revision.name} has no batches")
    members: list[_Member] = []
    for value in values:
        try:
            message = jsonrpc.read_message(value)
        except Malformed as error:
            members.append(error)
            continue
        if jsonrpc.wants_answer(message):
            members.append(message)
        else:
            await take_in(message, value)

    async def serve(member: _Member, part: Reply) -> None:
        own = replace(exchange, reply=part)
        if isinstance(member, Malformed):
            await own.complain(member)
        else:
            await (await request(own, member))

    return _respond(exchange.reply, members, serve) if members else exchange.reply.whole(202)


def unheard(exchange: Exchange) -> Exchange:
    """An exchange whose response is discarded, for a notification that is taken out of its batch and relayed."""

    async def discard(message: object) -> None:
        pass

    return replace(exchange, reply=Reply(discard, exchange.reply.clock))


async def _respond(reply: Reply, members: list[_Member], serve: _Serve) -> None:
    """Serve a batch's requests concurrently, and send each answer when ready, as an event or a JSON array's item."""
    await reply.begin(stream=reply.accepts.events)
    shared = _Shared(reply)
    parts = [_Part(shared) for _ in members]
    async with asyncio.TaskGroup() as group:
        running = [group.create_task(serve(member, part)) for member, part in zip(members, parts, strict=True)]
        for task in running:
            task.add_done_callback(lambda _: reply.waker.wake())
        while not all(task.done() or part.is_written for task, part in zip(running, parts, strict=True)):
            await _pass_on_news(reply, parts)
        await reply.write(b"" if reply.streaming else b"]", last=True)
        shared.closed.set()
        # The response has ended, but a request's task that wrote a large answer is still watching the connection, to
        # learn whether the client received all of it. Keep waking those tasks until they finish.
        while not all(task.done() for task in running):
            await _pass_on_news(reply, parts)


async def _pass_on_news(reply: Reply, parts: list["_Part"]) -> None:
    """Wait until the batch's response is woken, as by a disconnect or a shutdown, and wake its members."""
    await reply.waker.sleep()
    for part in parts:
        part.gone = reply.gone
        part.waker.wake()


class _Shared:
    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.turn = asyncio.Lock()
        self.separator = b"["
        self.closed = asyncio.Event()


class _Part(Reply):
    """The `Reply` for one request of a batch. It acts like a whole response, but writes into the batch's."""

    def __init__(self, shared: _Shared) -> None:
        super().__init__(shared.reply.send, shared.reply.clock, shared.reply.accepts)
        self._shared = shared
        self.is_written = False

    @property
    def takes_status(self) -> bool:
        return False

    @property
    def ends_with_others(self) -> bool:
        return not self._shared.reply.streaming

    def watch_receipt(self) -> Receipt | None:
        return self._shared.reply.watch_receipt()

    async def begin(self, *, stream: bool, headers: Headers | None = None) -> None:
        self.started, self.streaming = True, self._shared.reply.streaming

    async def write(self, *pieces: bytes | bytearray | Spool, last: bool = False, is_answer: bool = False) -> None:
        async with self._shared.turn:
            await self._shared.reply.write(*pieces, is_answer=last)
        self._wrote(last=last)

    async def finish_encoded(
        self, data: bytes | Spool, *, fields: bytes = b"", status: int = 200, headers: Headers | None = None
    ) -> None:
        shared = self._shared
        if shared.reply.streaming:
            await self.event(data, last=True)
        else:
            separator, shared.separator = shared.separator, b","
            await self.write(separator, data)
        self.is_written = True
        shared.reply.waker.wake()
        if self.ends_with_others:
            # A client cannot read any item of an unfinished JSON array, so this answer counts as delivered only once
            # the whole array has been written.
            await shared.closed.wait()
            self._wrote(last=True)

    def _wrote(self, *, last: bool) -> None:
        self.gone = self._shared.reply.gone
        self.complete, self.written_at = last and not self.gone, self.clock.now()
