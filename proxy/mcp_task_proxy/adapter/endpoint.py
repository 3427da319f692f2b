"""The adapter's MCP endpoint. It answers `server/discover`, `tasks/*` and `subscriptions/listen` itself.

Any other request becomes a `Call`, which is sent on to the adapted server.
"""

import asyncio
from contextlib import suppress
from math import inf

from mcp_task_proxy.adapter.call import Call
from mcp_task_proxy.adapter.calls import Calls
from mcp_task_proxy.adapter.changes import Changes, Listener
from mcp_task_proxy.adapter.http import Reply
from mcp_task_proxy.adapter.supervisor import Supervisor
from mcp_task_proxy.spec import (
    CACHEABLE_METHODS,
    CLIENT_CAPABILITIES_META_KEY,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    PROTOCOL_VERSION_META_KEY,
    UNSUPPORTED_PROTOCOL_VERSION,
)
from mcp_task_proxy.translate.envelope import envelope_fault
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object, members, text, without

QUICK_SECONDS = 0.2
"""A tool call that takes longer than this is answered with a task.

Until then the result can come only on the proxy's open connection, so a restart of the proxy would lose it.
"""
POLL_MS = 300
"""The poll interval that the adapter's tasks suggest.

The proxy may wait up to 10% longer between polls, and still sees a task's end within half a second.
"""

_SUBSCRIBE_SECONDS = 2
_STATE_PREFIX = "mcp-task-proxy-adapt."
_TASK_METHODS = ("tasks/get", "tasks/update", "tasks/cancel")
# These methods exist only in MCP revisions up to 2025-11-25, and are refused. All clients share the adapter's one
# session with the server, so passing them on would let one client change that session for the rest.
_LEGACY_METHODS = ("initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_HTTP_STATUS: dict[float | None, int] = {METHOD_NOT_FOUND: 404, MISSING_REQUIRED_CLIENT_CAPABILITY: 400}


class Endpoint:
    def __init__(self, supervisor: Supervisor, calls: Calls, changes: Changes) -> None:
        self._supervisor, self._calls, self._changes = supervisor, calls, changes

    async def handle(self, request: jsonrpc.Request, received: Headers, reply: Reply) -> None:
        method = request.method
        if method == "initialize" and PROTOCOL_VERSION_META_KEY not in request.meta:
            await reply.finish(jsonrpc.response(request.id, _legacy_client_error(request)), 400)
        elif fault := envelope_fault(request, received):
            await reply.finish(jsonrpc.response(request.id, fault), 400)
        elif method == "server/discover":
            await _answer(reply, request, {"result": self._discover()})
        elif method == "subscriptions/listen":
            await self._listen(request, reply)
        elif method in _TASK_METHODS:
            await self._about_task(request, reply)
        elif method in _LEGACY_METHODS or method.startswith("tasks/"):
            await _answer(reply, request, jsonrpc.error(METHOD_NOT_FOUND, "Method not found"))
        elif (state := text(request.params.get("requestState")) or "").startswith(_STATE_PREFIX):
            await self._continue(state.removeprefix(_STATE_PREFIX), request, reply)
        else:
            await self._wait_on(self._calls.start(request, received), request, reply)

    @property
    def _description(self) -> Object:
        assert self._supervisor.server, "requests are served only after the first handshake"
        return self._supervisor.server.description

    def _discover(self) -> Object:
        capabilities = tasks.with_tasks(without(members(self._description.get("capabilities")), "tasks"))
        return self._description | {"supportedVersions": [MODERN.name], "capabilities": capabilities}

    async def _wait_on(self, call: Call, request: jsonrpc.Request, reply: Reply) -> None:
        """Answer with the call's outcome or, if that does not come first, with a task or with the call's questions."""
        try:
            await _pass_on_notifications(call, reply)
        finally:
            call.notifications = None
        if reply.client_left:
            call.abandon()
        elif call.ended:
            await _answer(reply, request, call.body)
            self._calls.note_fetched(call)
        else:
            self._calls.publish(call)
            if call.may_become_task:
                result = _task(call) | {"resultType": "task"}
            else:
                state = _STATE_PREFIX + call.id
                result = {"resultType": "input_required", "inputRequests": call.input_requests, "requestState": state}
            await reply.finish(jsonrpc.response(request.id, {"result": result}))

    async def _continue(self, call_id: str, request: jsonrpc.Request, reply: Reply) -> None:
        """Serve a request that answers an `input_required` result: give the call its answers, and wait again."""
        call = self._calls.find(call_id)
        if call is None or call.request.method != request.method:
            await _answer(reply, request, jsonrpc.error(INVALID_PARAMS, "Unknown requestState"))
            return
        call.answer(members(request.params.get("inputResponses")))
        await self._wait_on(call, request, reply)

    async def _about_task(self, request: jsonrpc.Request, reply: Reply) -> None:
        call = self._calls.find(text(request.params.get("taskId")))
        if not tasks.declares_tasks(request.meta[CLIENT_CAPABILITIES_META_KEY]):
            needed = {"requiredCapabilities": tasks.with_tasks({})}
            body = jsonrpc.error(MISSING_REQUIRED_CLIENT_CAPABILITY, "Declare the Tasks extension", needed)
            await _answer(reply, request, body)
        elif call is None:
            await _answer(reply, request, jsonrpc.error(INVALID_PARAMS, "Unknown task"))
        elif request.method == "tasks/get":
            answer = jsonrpc.response(request.id, {"result": _complete(_task(call) | _details(call))})
            if not call.ended:
                await reply.finish(answer)
            elif await reply.deliver(answer):
                self._calls.note_fetched(call)
        else:
            if request.method == "tasks/cancel":
                call.cancel()
            else:
                call.answer(members(request.params.get("inputResponses")))
            await _answer(reply, request, {"result": {}})

    async def _listen(self, request: jsonrpc.Request, reply: Reply) -> None:
        listener = Listener(members(request.params.get("notifications")), self._description)
        subscription = {jsonrpc.SUBSCRIPTION_ID: request.id}
        with self._changes.listening(listener):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changes.in_step.wait(), _SUBSCRIBE_SECONDS)
            params = {"notifications": listener.honoured, "_meta": subscription}
            await reply.notify(jsonrpc.notification("notifications/subscriptions/acknowledged", params))
            while not (reply.client_left or self._changes.stopped):
                listener.changed.clear()
                for notification in listener.take(subscription):
                    await reply.notify(notification)
                await reply.wait(listener.changed)
        await _answer(reply, request, {"result": {"_meta": subscription}})


async def _pass_on_notifications(call: Call, reply: Reply) -> None:
    """Write the call's notifications to the response for as long as the request has to wait.

    Returns once the call has ended, has a question, or is due to become a task, or once the client has left.
    """
    loop, notifications = asyncio.get_running_loop(), call.open_response()
    task_at = loop.time() + QUICK_SECONDS if call.may_become_task else inf
    while True:
        call.changed.clear()
        while notifications:
            await reply.notify(notifications.popleft())
        if call.ended or call.questions or reply.client_left or (seconds := task_at - loop.time()) <= 0:
            return
        await reply.wait(call.changed, seconds)


async def _answer(reply: Reply, request: jsonrpc.Request, body: Object) -> None:
    if "result" in body:
        # The modern revision wants caching fields on some results, and a legacy server gives none. Default to "do not
        # cache". A modern server's own values override these.
        is_cacheable = request.method in CACHEABLE_METHODS and tasks.result_type(body["result"]) == "complete"
        caching = {"ttlMs": 0, "cacheScope": "private"} if is_cacheable else {}
        body = body | {"result": caching | _complete(body["result"])}
    await reply.finish(jsonrpc.response(request.id, body), _HTTP_STATUS.get(jsonrpc.error_code(body), 200))


def _complete(result: Object) -> Object:
    return {"resultType": "complete"} | result


def _task(call: Call) -> Object:
    return {
        "taskId": call.id,
        "status": call.status,
        **({"statusMessage": call.message} if call.message else {}),
        "createdAt": call.created_at,
        "lastUpdatedAt": call.updated_at,
        "ttlMs": None,
        "pollIntervalMs": POLL_MS,
    }


def _details(call: Call) -> Object:
    """The fields that `tasks/get` adds to a task's status: its result, its error or its open questions."""
    if call.status == "completed":
        return {"result": _complete(call.body["result"])}
    if call.status == "failed":
        return {"error": call.body["error"]}
    if call.status == "cancelled":
        return {"_meta": {tasks.IN_DOUBT_META_KEY: True}} if call.in_doubt else {}
    return {"status": "input_required", "inputRequests": call.input_requests} if call.questions else {}


def _legacy_client_error(initialize: jsonrpc.Request) -> Object:
    versions = {"supported": [MODERN.name], "requested": initialize.params.get("protocolVersion", "")}
    words = f"The adapter speaks only MCP {MODERN.name}. Connect through `mcp-task-proxy serve`, which speaks them all."
    return jsonrpc.error(UNSUPPORTED_PROTOCOL_VERSION, words, versions)
