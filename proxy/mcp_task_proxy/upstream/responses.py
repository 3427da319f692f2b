"""Finding the answer to one JSON-RPC request in an HTTP response."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple, TypeAlias

from mcp_task_proxy.budget import SMALL_BYTES
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.offload import offload
from mcp_task_proxy.spec import INVALID_PARAMS
from mcp_task_proxy.upstream.failures import HttpAnswer, Oversized, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, JSON, Headers
from mcp_task_proxy.wire.values import Object, members, number, text

POSTING = {"content-type": JSON, "accept": f"{JSON}, {EVENT_STREAM}"}

OnMessage: TypeAlias = Callable[[jsonrpc.Request], Awaitable[None]]
"""Takes what the server sends before the answer."""

_STREAM_END_SECONDS = 0.05


class Answer(NamedTuple):
    body: Object
    """`result` or `error`."""
    status: int
    headers: Headers
    cookies: Headers

    @property
    def result(self) -> Object:
        return members(self.body.get("result"))

    @property
    def error_code(self) -> float | None:
        return jsonrpc.error_code(self.body)

    def about_task(self, method: str) -> Object | None:
        """The result, or None if the upstream refuses the task's id. Any other error says nothing of the task."""
        if "result" in self.body:
            return self.result
        if self.error_code == INVALID_PARAMS:
            return None
        raise Unanswered(f"{method} failed: {jsonrpc.error_message(self.body)}", HttpAnswer(self.status, self.headers))


def answer_to(request_id: int | str, message: jsonrpc.Request | jsonrpc.Response) -> Object:
    """An error counts whatever its id: a server that could not read the request does not know it."""
    if isinstance(message, jsonrpc.Response) and ("error" in message.body or has_id(message, request_id)):
        return message.body
    raise Malformed("its message does not answer the request")


def has_id(message: jsonrpc.Request | jsonrpc.Response, request_id: int | str) -> bool:
    return (text if isinstance(request_id, str) else number)(message.id) == request_id


async def answer_in_stream(
    incoming: Incoming, request_id: int | str, on_message: OnMessage | None, position: sse.Position | None = None
) -> Object:
    """Only a legacy stream has a `position`, and only it may carry requests of the server's."""
    problem = "the upstream's stream ended with no answer"
    async with aclosing(incoming.events()) as events:
        async for event in events:
            if position:
                position.advance(event)
            if not event.data:
                continue
            try:
                message = await offload(len(event.data), jsonrpc.decode, event.data)
                if isinstance(message, jsonrpc.Request) and (position or message.id is None):
                    if on_message:
                        await on_message(message)
                    continue
                if position and message.id is not None and not has_id(message, request_id):
                    continue  # some event stores replay the whole session
                body = answer_to(request_id, message)
            except OverLimit as error:
                raise Oversized(f"in the upstream's answer, {error}") from error
            except Malformed as error:  # the answer may still follow
                problem = f"the upstream's stream ended with no answer, after a bad event: {error}"
                continue
            if len(event.data) > SMALL_BYTES:
                return body  # to read on would give up its share
            with suppress(TimeoutError, UpstreamFailure):  # a stream read to its end frees its connection for reuse
                async with asyncio.timeout(_STREAM_END_SECONDS):
                    await anext(events, None)
            return body
    raise Unanswered(problem)
