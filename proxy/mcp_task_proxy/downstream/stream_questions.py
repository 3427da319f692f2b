"""Notices a legacy task's questions (requests such as elicitation) on the session's GET stream, as in FastMCP 3.4.

Such a question is relayed like everything else on that stream. It is also put in its call's record, so that it can be
asked again if the client dies and comes back on a new session.
"""

from contextlib import suppress

from mcp_task_proxy import limits
from mcp_task_proxy.core import events as on
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.repository import Repository
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.tasks import RELATED_TASK
from mcp_task_proxy.wire.values import canonical, detached, member, text


class StreamQuestions:
    def __init__(self, repository: Repository, session: str) -> None:
        self._repository, self._session = repository, session
        self._asking_task: str | None = None
        """The id of the task that has just reported `input_required`.

        The next request on the stream is taken to be that task's, since FastMCP names no task in the request itself.
        """

    def notice(self, data: bytes | bytearray) -> None:
        calls = self._repository.of_session(self._session)
        by_task = {live.call.task_id: live for live in calls if self._is_followed(live)}
        if by_task and len(data) <= limits.SMALL_BYTES:
            with suppress(Malformed):
                for message in jsonrpc.decode_from_upstream(data):
                    if isinstance(message, jsonrpc.Request):
                        self._notice(message, by_task)

    def _is_followed(self, live: LiveCall) -> bool:
        call = live.call
        return (
            bool(call.task_id) and not (call.outcome or call.gives_handle) and call.tickets[0].session == self._session
        )

    def _notice(self, message: jsonrpc.Request, by_task: dict[str, LiveCall]) -> None:
        if message.method == "notifications/tasks/status" and text(message.params.get("status")) == "input_required":
            self._asking_task = text(message.params.get("taskId"))
        elif message.method == "notifications/cancelled":
            for live in by_task.values():
                live.apply(on.AnswersSent(frozenset({canonical(message.params.get("requestId"))}), accepted=True))
        elif message.id is not None and not jsonrpc.is_ping(message):
            task_id = text(member(message.meta.get(RELATED_TASK), "taskId")) or self._asking_task
            self._asking_task = None
            if task_id in by_task:
                by_task[task_id].apply(on.Pushed(canonical(message.id), detached(message.fields), relayed=True))
