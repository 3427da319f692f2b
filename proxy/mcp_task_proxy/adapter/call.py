"""One client request, from its arrival until its outcome has been collected."""

import asyncio
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from secrets import token_urlsafe
from typing import Literal, NamedTuple, TypeAlias

from mcp_task_proxy.spec import CLIENT_CAPABILITIES_META_KEY, LOG_LEVEL_META_KEY, LOG_LEVELS
from mcp_task_proxy.translate import questions
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import PARAM_PREFIX, Headers
from mcp_task_proxy.wire.values import Json, Object, is_object, number, text

TOOL_CALL = "tools/call"
METHODS_THAT_ASK = (TOOL_CALL, "prompts/get", "resources/read")

_MOST_UNSENT_NOTIFICATIONS = 100
_MOST_OPEN_QUESTIONS = 100
_LONGEST_STATUS = 2000

Status: TypeAlias = Literal["working", "completed", "failed", "cancelled"]


class Question(NamedTuple):
    request: Object
    """The question's `method` and `params`."""
    on_answer: Callable[[Json], None]
    """Takes the client's answer, or None if none will come."""


class Call:
    def __init__(self, request: jsonrpc.Request, received: Headers) -> None:
        self.id = token_urlsafe(24)
        """The call's id. The client gets it as a task id, or inside the `requestState` of an `input_required` result.

        Whoever knows the id may read, answer and cancel the call.
        """
        self.is_published = False
        """Whether the client has been given the call's id, in a task or a `requestState`, to come back with."""
        self.request = request
        self.param_headers = {name: value for name, value in received.items() if name.startswith(PARAM_PREFIX)}
        """The client's `Mcp-Param-*` headers, which copy tool arguments. A 2026-07-28 HTTP server expects them."""
        self.takes_tasks = tasks.declares_tasks(request.meta[CLIENT_CAPABILITIES_META_KEY])
        self.server_task_id: str | None = None
        """Set if the server answered with a task of its own, which the adapter then follows."""
        self.status: Status = "working"
        self.message: str | None = None
        self.body: Object = {}
        """The `result` or `error`, once the call has ended."""
        self.in_doubt = False
        self.created_at = self.updated_at = datetime.now(UTC)
        self.questions: dict[str, Question] = {}
        self.notifications: deque[Object] | None = None
        """The notifications not yet written to the client's response. None while no response is open."""
        self.changed = asyncio.Event()
        self.cancel_requested: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_abandoned = False
        self._asked = 0

    @property
    def ended(self) -> bool:
        return self.status != "working"

    @property
    def may_become_task(self) -> bool:
        return self.takes_tasks and self.request.method == TOOL_CALL

    @property
    def input_requests(self) -> Object:
        return {key: question.request for key, question in self.questions.items()}

    def open_response(self) -> deque[Object]:
        """Start a queue of notifications for the client's open HTTP response, and return it.

        If the client reads too slowly, the oldest are dropped.
        """
        self.notifications = deque(maxlen=_MOST_UNSENT_NOTIFICATIONS)
        return self.notifications

    def end(self, status: Status, body: Object, *, in_doubt: bool = False) -> None:
        self.status, self.body, self.in_doubt = status, body, in_doubt
        self.message = jsonrpc.error_message(body) if "error" in body else None
        self.decline_questions()
        self._touch()

    def cancel(self) -> None:
        if not self.cancel_requested.done():
            self.cancel_requested.set_result(None)

    def abandon(self) -> None:
        """Note that the client has hung up, and cancel the request unless it is a tool call.

        A tool is left to run, since stopping it halfway could do harm, as in a firmware flash.
        """
        self.is_abandoned = True
        self.decline_questions()
        if self.request.method != TOOL_CALL:
            self.cancel()

    def show_status(self, message: str | None) -> None:
        if message and not self.ended and message != self.message:
            self.message = message[:_LONGEST_STATUS]
            self._touch()

    def show_progress(self, params: Object) -> None:
        self.show_status(_progress_in_words(params))
        if "progressToken" in self.request.meta:
            self._notify("notifications/progress", params | {"progressToken": self.request.meta["progressToken"]})

    def show_log(self, params: Object) -> None:
        """Pass a server's log message to the client, if it is at or above the log level that the request asked for."""
        wanted, level = text(self.request.meta.get(LOG_LEVEL_META_KEY)), text(params.get("level"))
        if wanted in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(wanted) :]:
            self._notify("notifications/message", params)

    def ask(self, question: Question) -> str | None:
        """Add a question for the client to answer. Returns its key, or None if the client cannot be asked it."""
        abilities = questions.abilities(self.request.meta[CLIENT_CAPABILITIES_META_KEY], MODERN)
        is_listening = not (self.ended or self.is_abandoned or self.cancel_requested.done())
        has_room = len(self.questions) < _MOST_OPEN_QUESTIONS
        if not (is_listening and has_room and questions.ability_needed(question.request) in abilities):
            return None
        self._asked += 1
        key = f"question-{self._asked}"
        self.questions[key] = question
        self._touch()
        return key

    def answer(self, responses: Object) -> None:
        for key, response in responses.items():
            if key in self.questions and is_object(response):
                self.questions.pop(key).on_answer(response)
                self._touch()

    def withdraw(self, key: str) -> None:
        if self.questions.pop(key, None):
            self._touch()

    def decline_questions(self) -> None:
        while self.questions:
            self.questions.popitem()[1].on_answer(None)

    def _notify(self, method: str, params: Object) -> None:
        if self.notifications is not None:
            self.notifications.append(jsonrpc.notification(method, params))
            self.changed.set()

    def _touch(self) -> None:
        self.updated_at = datetime.now(UTC)
        self.changed.set()


def _progress_in_words(params: Object) -> str | None:
    """A progress notification as one line of text, such as "Erasing (40%)", for a task's `statusMessage`."""
    message, done, total = text(params.get("message")), number(params.get("progress")), number(params.get("total"))
    if done is None:
        return message
    if not total:
        return message or f"{done:g} done"
    return f"{message} ({done / total:.0%})" if message else f"{done / total:.0%}"
