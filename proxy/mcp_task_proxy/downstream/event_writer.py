"""What a ticket's event stream carries before the answer: notifications, progress and questions."""

from msgspec import Raw

from mcp_task_proxy.core.record import TOOL_CALL, Question, Ticket
from mcp_task_proxy.core.response import Stream, is_resumable
from mcp_task_proxy.downstream.event_ids import EventId
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.translate import questions
from mcp_task_proxy.translate.revisions import REVISIONS
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Json, Object, encode, members, number

_PROGRESS_STEP = 0.001


class EventWriter:
    """Knows how far the client has read, and writes that into each event's id."""

    __slots__ = ("_events", "_live", "_reply", "_stream", "_ticket", "_told", "_upstream_reports_progress", "progress")

    def __init__(self, reply: Reply, live: LiveCall, ticket: Ticket, stream: Stream, resumed: EventId | None) -> None:
        self._reply, self._live, self._stream, self._ticket = reply, live, stream, ticket
        self._events = 0
        stream.asked, self._told = (resumed.questions, resumed.notifications) if resumed else (0, 0)
        if (ticket.joined or ticket.round) and not resumed and live.backlog:
            self._told = live.backlog.last
        self.progress = ticket.progress
        self._upstream_reports_progress = False

    @property
    def has_notifications(self) -> bool:
        return self._live.backlog is not None and self._live.backlog.last > self._told

    def fields(self, mark: str | None = None, retry_seconds: float | None = None) -> bytes:
        """The next event's id. A client that cannot resume gets none."""
        call, ticket, stream = self._live.call, self._ticket, self._stream
        if not is_resumable(ticket, stream):
            return b""
        self._events += 1
        position = (stream.number, mark or str(self._events), stream.asked, self._told)
        event_id = EventId(call.id, ticket.id, *position, call.method == TOOL_CALL, ticket.request_id)
        return sse.fields(str(event_id), retry_seconds)

    async def prime(self) -> None:
        retry = self._stream.deadlines.reconnect if self._ticket.client.takes_retry_field else None
        fields = self.fields(retry_seconds=retry)
        await (self._reply.event(fields=fields) if fields else self._reply.keep_alive())

    async def ask(self, question: Question) -> None:
        call = self._live.call
        if not any(each.number == question.number for each in call.open_questions):
            return  # it was answered or withdrawn while the store was written
        self._stream.asked = question.number
        request_id, revision = f"{call.id}.{self._ticket.id}.{question.ref}", REVISIONS[self._ticket.revision]
        await self._send(
            question.request if question.pushed else questions.legacy_request(question.request, request_id, revision)
        )

    async def pass_notification(self) -> None:
        assert self._live.backlog
        self._told, notification = self._live.backlog.after(self._told)
        message = members(notification)
        params = members(message.get("params"))
        if "progressToken" in params and (progress := number(params.get("progress"))) is not None:
            if not self._ticket.progress_token:
                return
            self._upstream_reports_progress = True
            params["progressToken"] = Raw(self._ticket.progress_token)  # a rejoined request has its own
            if self._advance(progress) != progress:
                params["progress"] = self.progress
            message["params"] = params
        await self._send(message)

    async def report_progress(self) -> None:
        """A task's progress is its age in seconds, which rises across resumes, restarts and replicas alike."""
        call, token = self._live.call, self._ticket.progress_token
        self._stream.shown = (call.status, call.message)
        if token and self._reply.streaming and (call.task_id or not self._upstream_reports_progress):
            progress = self._advance(round(self._reply.clock.now() - call.started_at, 3) if call.task_id else 0)
            params: Object = {"progressToken": Raw(token), "progress": progress}
            if call.message:
                params["message"] = call.message
            await self._send(jsonrpc.notification("notifications/progress", params))

    async def _send(self, message: Json) -> None:
        """An event that the client refuses would cost it the whole call."""
        data, largest = encode(message), self._ticket.client.largest_event
        if largest is None or len(data) <= largest:
            await self._reply.event(data, self.fields())

    def _advance(self, progress: float) -> float:
        self.progress = progress if progress > self.progress else round(self.progress + _PROGRESS_STEP, 6)
        return self.progress
