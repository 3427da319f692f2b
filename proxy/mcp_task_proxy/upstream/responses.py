"""Finding the answer to one JSON-RPC request in an HTTP response."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeAlias

from msgspec import Struct

from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.limits import SMALL_BYTES
from mcp_task_proxy.offload import offload
from mcp_task_proxy.spec import INVALID_PARAMS
from mcp_task_proxy.upstream.failures import HttpAnswer, Oversized, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.headers import EVENT_STREAM, JSON, Headers
from mcp_task_proxy.wire.values import Object, is_object, members, parse_tolerantly

POSTING = {"content-type": JSON, "accept": f"{JSON}, {EVENT_STREAM}"}

OnMessage: TypeAlias = Callable[[jsonrpc.Request], Awaitable[None]]
"""Takes each notification or request that the server sends before its answer."""

_STREAM_END_SECONDS = 0.05
_NO_ANSWER = "the upstream's stream ended with no answer"


class Answer(Struct, frozen=True):
    body: Object
    """The JSON-RPC response without its id. It has a `result` or an `error`."""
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
        """Read the answer to a `tasks/*` request: its result, or None if the upstream does not know the task.

        Any other error says nothing about the task, and raises `Unanswered`.
        """
        if "result" in self.body:
            return self.result
        if self.error_code == INVALID_PARAMS:
            return None
        raise Unanswered(f"{method} failed: {jsonrpc.error_message(self.body)}", HttpAnswer(self.status, self.headers))


async def decode_messages(data: bytes | bytearray) -> list[jsonrpc.Request | jsonrpc.Response]:
    """The messages in an upstream's body or event. As in `decode_answer`, small ones do not queue for the thread."""
    if len(data) <= SMALL_BYTES:
        return jsonrpc.decode_from_upstream(data)
    # Each pass over a large message holds the GIL, so each is offloaded by itself, and the event loop runs in between.
    whole = await offload(len(data), parse_tolerantly, data)
    opened = await offload(len(data), members, whole) if is_object(whole) else whole
    return await offload(len(data), jsonrpc.read_all_from_upstream, opened)


def answer_to(request_id: int | str, message: jsonrpc.Request | jsonrpc.Response) -> Object:
    """The body of `message`, if it answers the request. Raises `Malformed` otherwise.

    An error response is accepted with any id, because a server that could not read the request does not know that id.
    """
    if isinstance(message, jsonrpc.Response) and ("error" in message.body or has_id(message, request_id)):
        return message.body
    raise Malformed("its message does not answer the request")


def has_id(message: jsonrpc.Request | jsonrpc.Response, request_id: int | str) -> bool:
    return jsonrpc.id_text(message.id) == str(request_id)


async def answer_in_stream(
    incoming: Incoming, request_id: int | str, on_message: OnMessage | None, position: sse.Position | None = None
) -> Object:
    """Read an event stream up to the request's answer.

    `position` is given for a legacy upstream, whose stream can be resumed and may carry requests of the server's own.
    """
    bad_event: Unanswered | None = None
    try:
        async with aclosing(incoming.events()) as events:
            async for event in events:
                if position:
                    position.advance(event)
                try:
                    body = await _answer_in_event(event, request_id, on_message, is_legacy=position is not None)
                except OverLimit as error:
                    raise Oversized(f"in the upstream's answer, {error}", unread=event.data) from error
                except Malformed as error:  # The answer may still follow a bad event.
                    if not bad_event or len(event.data) > len(bad_event.unread):
                        bad_event = Unanswered(f"{_NO_ANSWER}, after a bad event: {error}", unread=event.data)
                    continue
                if body is not None:
                    await _read_to_end(events, event)
                    return body
    except Unanswered as failure:
        if failure.unread or not bad_event:
            raise
    raise bad_event or Unanswered(_NO_ANSWER)


async def _read_to_end(events: AsyncGenerator[sse.Event, None], answer: sse.Event) -> None:
    """Wait briefly for the stream to end after its answer, so that the connection can be reused.

    This is skipped after a large answer. Asking `events` for another event releases the memory budget that it reserved
    for the last one, and the answer is still in memory.
    """
    if len(answer.data) <= SMALL_BYTES:
        with suppress(TimeoutError, UpstreamFailure):
            async with asyncio.timeout(_STREAM_END_SECONDS):
                await anext(events, None)


async def _answer_in_event(
    event: sse.Event, request_id: int | str, on_message: OnMessage | None, *, is_legacy: bool
) -> Object | None:
    if not event.data:
        return None
    for message in await decode_messages(event.data):
        if isinstance(message, jsonrpc.Request) and (is_legacy or message.id is None):
            if on_message:
                await on_message(message)
        elif is_legacy and message.id is not None and not has_id(message, request_id):
            # This response has another request's id. Some legacy servers replay the whole session's events on a resume,
            # so it is not taken as the answer even if it is an error.
            raise Malformed("it answers another request")
        else:
            return answer_to(request_id, message)
    return None
