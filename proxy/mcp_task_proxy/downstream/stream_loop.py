"""The base class for every response that stays open: a tool call's, a relayed request's or a notification stream."""

from abc import ABC, abstractmethod

from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.wire import sse


class StreamLoop(ABC):
    """Keeps a response open until it is complete or its client has gone.

    It calls the subclass's `_take_turn` again and again, and sends a keepalive whenever the response has been idle.
    """

    __slots__ = ("_reply", "_stream")

    def __init__(self, reply: Reply, stream: Stream) -> None:
        self._reply, self._stream = reply, stream

    @abstractmethod
    async def _take_turn(self) -> float | None:
        """Do what is due, and return None to get another turn at once.

        If nothing is due, return the time of the next turn. Waking `reply.waker` brings that turn forward.
        """

    async def _keep_open(self) -> None:
        reply, stream = self._reply, self._stream
        while not (reply.gone or reply.complete):
            reply.waker.clear()
            if (next_turn_at := await self._take_turn()) is None:
                continue
            if reply.clock.now() >= stream.keepalive_at:
                await self._keep_alive()
            await reply.wait(min(next_turn_at, stream.keepalive_at))

    async def _keep_alive(self) -> None:
        await self._reply.keep_alive()

    async def _begin(self, *, events: bool, event_id: str | None = None) -> None:
        """Start the response and write to it, since gateways hold back a head that no body follows.

        With `event_id`, the first write is an empty event that tells the client where and how soon to resume.
        """
        reply, stream = self._reply, self._stream
        await reply.begin(stream=events)
        if event_id:
            await reply.event(fields=sse.fields(event_id, stream.retry_field(stream.deadlines.reconnect)))
        else:
            await reply.keep_alive()
