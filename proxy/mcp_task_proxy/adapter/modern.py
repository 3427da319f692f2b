"""Talks to a server of MCP 2026-07-28, which has no session, asks for input in its results, and may have tasks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from mcp_task_proxy import limits
from mcp_task_proxy.adapter.call import Call, Question
from mcp_task_proxy.adapter.failures import InDoubt, NotStarted
from mcp_task_proxy.adapter.server import CLIENT_INFO, Server
from mcp_task_proxy.adapter.session import Session, declined
from mcp_task_proxy.spec import CLIENT_CAPABILITIES_META_KEY, INTERNAL_ERROR
from mcp_task_proxy.translate import handshake
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.values import Json, Object, members, text, without

_ENVELOPE = handshake.envelope({}, CLIENT_INFO)
_EMPTY_ROUND_SECONDS = 0.05


class ModernServer(Server):
    _listening: asyncio.Task[None] | None = None

    @classmethod
    async def greet(cls, session: Session) -> Self:
        session.revision = MODERN.name
        body = await session.request("server/discover", {"_meta": _ENVELOPE})
        if "error" in body:
            raise NotStarted(f"the server refused server/discover: {jsonrpc.error_message(body)}")
        return cls(session, body["result"])

    async def perform(self, call: Call) -> Object:
        params, meta = call.request.params, call.request.meta
        meta = meta | {CLIENT_CAPABILITIES_META_KEY: tasks.with_tasks(meta[CLIENT_CAPABILITIES_META_KEY])}
        for _ in range(limits.INPUT_ROUNDS):
            with self.session.working_on(call) as request_id:
                body = await self.session.forward(request_id, params, meta)
                if call.server_task_id:
                    return await self._follow(call)
            result = body.get("result", {})
            # Return any final answer. Also return `input_required` if the client is still waiting on its original
            # request, since it can then answer the server's questions itself. Once the client has been given a task
            # (`is_published`), the adapter collects its answers below and sends the request again.
            if tasks.result_type(result) != "input_required" or not call.is_published:
                return body
            params = without(params, "requestState", "inputResponses")
            if "requestState" in result:
                params["requestState"] = result["requestState"]
            if requests := members(result.get("inputRequests")):
                params["inputResponses"] = await _ask_all(call, requests)
            elif "requestState" in result:
                await asyncio.sleep(_EMPTY_ROUND_SECONDS)
            else:  # Without answers or a state, the next request would be identical, and might run the tool twice.
                raise InDoubt("the server answered input_required with neither inputRequests nor requestState")
        return jsonrpc.error(INTERNAL_ERROR, f"The server asked for input more than {limits.INPUT_ROUNDS} times.")

    async def watch_resources(self, uris: frozenset[str]) -> None:
        if self._listening:
            self._listening.cancel()
        wanted: Object = dict.fromkeys(handshake.list_changes(self.description), True)
        self._listening = asyncio.create_task(self._listen(wanted | {"resourceSubscriptions": sorted(uris)}))

    def tools_changed(self) -> None:
        """Do nothing, since this class caches nothing about the server's tools."""

    async def _listen(self, wanted: Object) -> None:
        with suppress(NotStarted, InDoubt):
            await self.session.request("subscriptions/listen", {"notifications": wanted, "_meta": _ENVELOPE})

    async def _follow(self, call: Call) -> Object:
        about = {"taskId": call.server_task_id, "_meta": _ENVELOPE}
        asked: set[str] = set()
        answers: Object = {}
        async for task in self._reports(call, about):
            if task.status in ("completed", "failed"):
                break
            for key in task.input_requests.keys() - asked:
                asked.add(key)
                _ask(call, task.input_requests[key], partial(answers.__setitem__, key))
            # An answer is sent with each poll for as long as the task still wants it, so a lost update does no harm.
            if wanted := {key: answers[key] for key in task.input_requests if key in answers}:
                with suppress(NotStarted, InDoubt):
                    await self.session.request("tasks/update", about | {"inputResponses": wanted})
        if not task.body:
            raise InDoubt(f"the server says that its task {task.status}, but gave no result")
        return {kind: members(value) for kind, value in task.body.items()}


def _ask(call: Call, request: Json, on_answer: Callable[[Json], None]) -> None:
    """Ask the call's client a question. `on_answer` gets the answer, or a refusal if the client gives none."""
    fields = members(request)
    refusal = declined(text(fields.get("method"))).get("result", {})
    if not call.ask(Question(fields, lambda answer: on_answer(refusal if answer is None else answer))):
        on_answer(refusal)


async def _ask_all(call: Call, requests: Object) -> Object:
    answers: dict[str, asyncio.Future[Json]] = {key: asyncio.Future() for key in requests}
    for key, request in requests.items():
        _ask(call, request, answers[key].set_result)
    await asyncio.wait((asyncio.gather(*answers.values()), call.cancel_requested), return_when=asyncio.FIRST_COMPLETED)
    return {key: answer.result() for key, answer in answers.items() if answer.done()}
