"""Writes the events that a call's stream carries before the answer: notifications, progress and questions."""

from msgspec import Raw

from mcp_task_proxy.core.locks import wording
from mcp_task_proxy.core.record import TOOL_CALL, Question, Ticket
from mcp_task_proxy.core.response import Response, is_resumable
from mcp_task_proxy.downstream.event_ids import EventId
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.translate import questions
from mcp_task_proxy.wire import jsonrpc, sse
from mcp_task_proxy.wire.values import Json, Object, encode, members, number

_PROGRESS_STEP = 0.001


class EventWriter:
    """Writes the events of one stream. Each event's id records what the client has been sent, for use in a resume."""

    __slots__ = (
        "_events",
        "_live",
        "_reply",
        "_response",
        "_ticket",
        "_told",
        "_upstream_reports_progress",
        "progress",
    )

    def __init__(
        self, reply: Reply, live: LiveCall, ticket: Ticket, response: Response, resumed: EventId | None
    ) -> None:
        self._reply, self._live, self._response, self._ticket = reply, live, response, ticket
        self._events = 0
        response.asked, self._told = (resumed.questions, resumed.notifications) if resumed else (0, 0)
        if (ticket.joined or ticket.round) and not resumed and live.backlog:
            self._told = live.backlog.last
        self.progress = ticket.progress
        self._upstream_reports_progress = False

    @property
    def has_notifications(self) -> bool:
        return self._live.backlog is not None and self._live.backlog.last > self._told

    def next_id(self, mark: str | None = None) -> str | None:
        """The next event's id, or None if the client could not resume from it."""
        call, ticket, response = self._live.call, self._ticket, self._response
        if not response.client_resumes:
            return None
        self._events += 1
        position = (response.number, mark or str(self._events), response.asked, self._told)
        return str(EventId(call.id, ticket.id, *position, call.method == TOOL_CALL, ticket.request_id))

    def fields(self, mark: str | None = None) -> bytes:
        return sse.fields(self.next_id(mark)) if is_resumable(self._response) else b""

    async def ask(self, question: Question) -> None:
        call = self._live.call
        # This question (a server's request for input) may have been answered or withdrawn while the response was
        # waiting for the store. If so, do not send it.
        if not any(each.number == question.number for each in call.open_questions):
            return
        self._response.asked = question.number
        request_id, revision = f"{call.id}.{self._ticket.id}.{question.ref}", self._response.revision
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
            # Use this request's own progress token. If it joined an earlier call, the upstream knows only the token of
            # the call's first request.
            params["progressToken"] = Raw(self._ticket.progress_token)
            if self._advance(progress) != progress:
                params["progress"] = self.progress
                # Progress must always rise, and the proxy has already reported a higher value, such as the task's age
                # in seconds. For a task, scale `total` by the same factor, so that the fraction done stays true.
                if self._live.call.task_id and (total := number(params.pop("total", None))) and progress > 0:
                    params["total"] = total * self.progress / progress
            message["params"] = params
        await self._send(message)

    async def report_progress(self) -> None:
        """Send a progress notification of the proxy's own, unless the upstream is sending them.

        For a task, the value is the call's age in seconds, which keeps rising across restarts and replicas.
        """
        call, token = self._live.call, self._ticket.progress_token
        self._response.shown = (call.status, call.message)
        place = self._response.shown_place = self._response.place
        # An upstream normally stops sending progress once it has answered with a task, and the proxy must take over.
        # The exception is a legacy upstream (`relayed`) with a real task. A job has none, since the proxy only imitates
        # a task by calling its status tool.
        upstream_keeps_reporting = self._upstream_reports_progress and (
            not call.task_id or (call.relayed and not call.is_job)
        )
        if token and self._reply.streaming and not upstream_keeps_reporting:
            progress = self._advance(round(self._reply.clock.now() - call.started_at, 3) if call.task_id else 0)
            params: Object = {"progressToken": Raw(token), "progress": progress}
            if message := wording.place(place) if place else call.message:
                params["message"] = message
            await self._send(jsonrpc.notification("notifications/progress", params))

    async def _send(self, message: Json) -> None:
        """Send a message, unless it is too large for the client, which would then fail the whole call."""
        data = encode(message)
        if self._response.takes_event(len(data)):
            await self._reply.event(data, self.fields())

    def _advance(self, progress: float) -> float:
        """The value to report next. MCP requires each to be higher than the last."""
        self.progress = progress if progress > self.progress else round(self.progress + _PROGRESS_STEP, 6)
        return self.progress
