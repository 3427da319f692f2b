"""JSON-RPC with the server: matches answers to requests, and finds the call that any other message belongs to."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from itertools import count
from logging import DEBUG, INFO, WARNING
from typing import TypeAlias

from mcp_task_proxy.adapter.call import METHODS_THAT_ASK, TOOL_CALL, Call, Question
from mcp_task_proxy.adapter.failures import CancelUnconfirmed, InDoubt, NotStarted, Stopped
from mcp_task_proxy.logs import ThrottledLog, log
from mcp_task_proxy.spec import INTERNAL_ERROR, METHOD_NOT_FOUND
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.tasks import RELATED_TASK
from mcp_task_proxy.wire.values import Json, Object, encode, member, number, text, without

CONFIRM_SECONDS = 5
"""How long the server has to answer a request after being told to cancel it."""
MAY_STILL_ASK_SECONDS = 3600
"""How long a call is remembered after a cancel that the server did not confirm.

The tool may still be running, and its elicitation or sampling requests must not be taken for another call's.
"""

# The server numbers its own requests from 0 or 1. Ours start far above, so that a server which prints the
# messages it receives cannot seem to answer one of ours.
_FIRST_ID = 1_000_001
# The error code with which Python's `mcp` 1.x answers a request as soon as it is cancelled. It does not prove that the
# tool has stopped, since the tool's thread or subprocess goes on.
_CANCEL_RECEIVED = 0
_ELICIT = "elicitation/create"

Send: TypeAlias = Callable[[Object], None]
"""Queues a message for the server. Raises `NotStarted` if it cannot."""
Transport: TypeAlias = Callable[["Session"], AbstractAsyncContextManager[Send]]
"""Connects a session to the server, and gives the function that sends messages.

It reports what comes back by calling the session's `receive`, `fail` and `close`.
"""


class Session:
    def __init__(self, on_change: Callable[[jsonrpc.Request], None]) -> None:
        self.send: Send = self._refuse
        self.revision: str | None = None
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves, with the reason in words, when the session closes."""
        self._on_change = on_change
        self._ids = count(_FIRST_ID)
        self._answers: dict[float | None, asyncio.Future[Object]] = {}
        self._calls: dict[float | None, Call] = {}
        """The calls that the server may be working on, by request id, which is also their progress token."""
        self._calls_by_task: dict[str | None, Call] = {}
        self._open_questions: dict[bytes, tuple[Call, str]] = {}
        self._log_declined = ThrottledLog()

    # Methods that send to the server

    async def request(self, method: str, params: Object) -> Object:
        """Send a request of the adapter's own, and return the `result` or `error` that answers it."""
        request_id = next(self._ids)
        try:
            return await self._start({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        except asyncio.CancelledError:
            if method != "initialize":  # The specification forbids cancelling the handshake.
                self.notify("notifications/cancelled", {"requestId": request_id})
            raise
        finally:
            self._answers.pop(request_id, None)

    def param_headers(self, request_id: int) -> Headers:
        call = self._calls.get(request_id)
        return call.param_headers if call else {}

    def notify(self, method: str, params: Object) -> None:
        with suppress(NotStarted):
            self.send(jsonrpc.notification(method, params))

    @contextmanager
    def working_on(self, call: Call) -> Iterator[int]:
        """Register the call under a new request id, and yield that id for use with `forward`.

        Inside the block, the server's progress and requests for input are passed to the call.
        """
        request_id, is_over = next(self._ids), True
        self._calls[request_id] = call
        try:
            yield request_id
        except CancelUnconfirmed:
            is_over = False
            asyncio.get_running_loop().call_later(MAY_STILL_ASK_SECONDS, self._forget, request_id)
            raise
        finally:
            if is_over:
                self._forget(request_id)

    async def forward(self, request_id: int, params: Object, meta: Object) -> Object:
        """Send a client's request, once, and return the answer. If the client cancels, tell the server."""
        call = self._calls[request_id]
        if call.cancel_requested.done():
            raise Stopped
        if call.request.method in METHODS_THAT_ASK:
            meta = meta | {"progressToken": request_id}
        params = without(params, "_meta") | ({"_meta": meta} if meta else {})
        answer = self._start(call.request.fields | {"id": request_id, "params": params})
        await asyncio.wait((answer, call.cancel_requested), return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()

        self.notify("notifications/cancelled", {"requestId": request_id, "reason": "The client cancelled."})
        call.decline_questions()
        await asyncio.wait((answer,), timeout=CONFIRM_SECONDS)
        if not answer.done():
            answer.add_done_callback(lambda _: self._note_late_answer(request_id, call, answer))
            raise CancelUnconfirmed(f"the server did not confirm within {CONFIRM_SECONDS} s that it stopped")
        if jsonrpc.error_code(answer.result()) == _CANCEL_RECEIVED:
            raise CancelUnconfirmed("the server received the cancel, but did not say that the tool stopped")
        if "error" in answer.result():
            raise Stopped
        return answer.result()

    def _start(self, request: Object) -> asyncio.Future[Object]:
        self.send(request)
        answer = self._answers[request["id"]] = asyncio.get_running_loop().create_future()
        return answer

    def _refuse(self, _: Object) -> None:
        raise NotStarted(self.closed.result() if self.closed.done() else "the server is not connected")

    def _forget(self, request_id: int) -> None:
        if call := self._calls.pop(request_id, None):
            self._calls_by_task.pop(call.server_task_id, None)
        self._answers.pop(request_id, None)

    def _note_late_answer(self, request_id: int, call: Call, answer: asyncio.Future[Object]) -> None:
        self._forget(request_id)
        if not answer.exception():
            tool = text(call.request.params.get("name"))
            log(INFO, "a cancelled call has now ended", tool=tool, ran_to_its_end="result" in answer.result())

    # Methods that the transport calls with what comes from the server

    def receive(self, message: jsonrpc.Request | jsonrpc.Response, stream_of: int | None = None) -> None:
        """Handle one message from the server.

        `stream_of` is the id of the request on whose HTTP response the message came, if it came on one.
        """
        if isinstance(message, jsonrpc.Response):
            self._take_answer(number(message.id), message.body)
        elif message.id is None:
            self._take_notification(message, stream_of)
        elif message.method in (_ELICIT, "sampling/createMessage"):
            self._take_question(message, stream_of)
        elif message.method == "ping":
            self._reply(message, {"result": {}})
        elif number(message.id) not in self._answers:
            # Refuse any other request. One with the id of a pending request of ours is ignored instead: it is our own
            # request, which the server has echoed to its output.
            self._reply(message, jsonrpc.error(METHOD_NOT_FOUND, "Method not found"))

    def fail(self, request_id: float | None, failure: NotStarted | InDoubt) -> None:
        if (answer := self._answers.pop(request_id, None)) and not answer.done():
            answer.set_exception(failure)

    def close(self, reason: str) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
        self.send = self._refuse
        for request_id in list(self._answers):
            self.fail(request_id, InDoubt(reason))

    def _take_answer(self, request_id: float | None, body: Object) -> None:
        """Give the server's answer to the request that is waiting for it.

        If the answer creates a task, the task's id is noted at once, since the server's very next message may be a
        request for input that names the task.
        """
        if not (answer := self._answers.pop(request_id, None)) or answer.done():
            return
        call, result = self._calls.get(request_id), body.get("result", {})
        if call and call.request.method == TOOL_CALL and tasks.is_handle(result):
            call.server_task_id = text(tasks.task_fields(result).get("taskId"))
            self._calls_by_task[call.server_task_id] = call
        answer.set_result(body)

    def _take_notification(self, message: jsonrpc.Request, stream_of: int | None) -> None:
        params = message.params
        match message.method:
            case "notifications/progress":
                if call := self._calls.get(number(params.get("progressToken"))):
                    call.show_progress(params)
            case "notifications/tasks/status":
                if call := self._calls_by_task.get(text(params.get("taskId")) or ""):
                    call.show_status(text(params.get("statusMessage")))
            case "notifications/message":
                log(DEBUG, "server log message", severity=text(params.get("level")), data=text(params.get("data")))
                if call := self._source_of(message, stream_of):
                    call.show_log(params)
            case "notifications/cancelled":
                if asked := self._open_questions.pop(encode(params.get("requestId")), None):
                    call, key = asked
                    call.withdraw(key)
            case _:
                self._on_change(message)

    def _source_of(self, message: jsonrpc.Request, stream_of: int | None) -> Call | None:
        """The call that caused a message from the server, or None if that is not certain.

        A message may name its task, or arrive on a request's HTTP response. Failing both, as over stdio, its call is
        known only if the server is working on just one.
        """
        if task_id := text(member(message.meta.get(RELATED_TASK), "taskId")):
            return self._calls_by_task.get(task_id)
        if stream_of is not None:
            return self._calls.get(stream_of)
        candidates = (call for call in self._calls.values() if call.request.method in METHODS_THAT_ASK)
        first, second = next(candidates, None), next(candidates, None)
        return None if second else first

    def _take_question(self, message: jsonrpc.Request, stream_of: int | None) -> None:
        question_id = encode(message.id)

        def on_answer(answer: Json) -> None:
            self._open_questions.pop(question_id, None)
            self._reply(message, declined(message.method) if answer is None else {"result": answer})

        meta = without(message.meta, RELATED_TASK)
        params = without(message.params, "_meta", "task") | ({"_meta": meta} if meta else {})
        call = self._source_of(message, stream_of)
        if call and (key := call.ask(Question({"method": message.method, "params": params}, on_answer))):
            self._open_questions[question_id] = call, key
            return
        reason = "its caller cannot answer it" if call else "it cannot be told which call asked"
        self._log_declined(WARNING, "question declined", method=message.method, reason=reason)
        on_answer(None)

    def _reply(self, request: jsonrpc.Request, body: Object) -> None:
        with suppress(NotStarted):
            self.send(jsonrpc.response(request.id, body))


def declined(method: str | None) -> Object:
    if method == _ELICIT:
        return {"result": {"action": "decline"}}
    return jsonrpc.error(INTERNAL_ERROR, "No client can be asked this question.")
