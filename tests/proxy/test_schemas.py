"""All that the proxy emits, either way, fits the official JSON Schema of its revision.

MCP_SCHEMA_DIR names a folder with one `<revision>.json` for each, and `tasks.json` for the Tasks extension.
"""

import json
import os
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from tests.support import CONFIRMED, LEGACY_REVISIONS, MODERN, both_eras, elicitation, unavailable, wait_until
from tests.support.calls import OWN_META

TEXT = {"type": "text", "text": "Hello"}
AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
BLOCKS = [
    TEXT,
    AUDIO,
    {"type": "image", "data": "AAAA", "mimeType": "image/png"},
    {"type": "resource_link", "uri": "lab://trace", "name": "trace"},
    {"type": "resource", "resource": {"uri": "lab://log", "text": "ok"}},
]
CACHED = {"ttlMs": 1000, "cacheScope": "public"}
EVERYTHING = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {"listChanged": True}}
OPTIONS = [{"const": "a", "title": "Board A"}]
TOOL = {"name": "measure", "inputSchema": {"type": "object"}}


def form(**fields):
    params = {"mode": "form", "message": "Which?", "requestedSchema": {"type": "object", "properties": fields}}
    return {"method": "elicitation/create", "params": params}


def sampling(content, **params):
    params |= {"messages": [{"role": "user", "content": content}], "maxTokens": 10}
    return {"method": "sampling/createMessage", "params": params}


QUESTIONS = {
    "form": form(board={"type": "string", "oneOf": OPTIONS}, volts={"type": "number", "default": 3.3}),
    "multi-select": form(boards={"type": "array", "items": {"anyOf": OPTIONS}}),
    "url": {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://lab.example"}},
    "sampling": sampling([TEXT, AUDIO]),
    "sampling with tools": sampling(TEXT, tools=[TOOL]),
    "sampling after tools": sampling([{"type": "tool_result", "toolUseId": "1", "content": [TEXT]}]),
    "roots": {"method": "roots/list"},
}


@cache
def load(name):
    folder = os.environ.get("MCP_SCHEMA_DIR") or unavailable("MCP_SCHEMA_DIR does not name the official schemas")
    return json.loads((Path(folder) / f"{name}.json").read_text())


def check(schema_name, definition, value):
    schema = load(schema_name)
    section = "$defs" if "$defs" in schema else "definitions"
    validator = jsonschema.validators.validator_for(schema)(schema | {"$ref": f"#/{section}/{definition}"})
    error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    assert not error, f"Not a {schema_name} {definition}: {error.message} at {error.json_path} of {value}"


def check_messages(call):
    revision = call.client.revision
    assert call.messages
    for message in call.messages:
        check(revision, "JSONRPCMessage", message)
        if "method" in message:
            check(revision, "ServerRequest" if "id" in message else "ServerNotification", message)


def check_call(call, definition="CallToolResult"):
    result = call.result()
    check_messages(call)
    asks = result.get("resultType") == "input_required"
    check(call.client.revision, "InputRequiredResult" if asks else definition, result)
    return result


def outcome_of(call):
    return check_call(call)["_meta"][OWN_META]["outcome"]


@pytest.fixture(params=[*LEGACY_REVISIONS, MODERN])
def revision(request):
    load(request.param)
    return request.param


@pytest.fixture
def client(revision, connect, proxy):
    return connect(proxy, revision, capabilities=EVERYTHING)


def test_the_check_refuses_what_a_revision_lacks():
    with pytest.raises(AssertionError, match="Not a 2024-11-05 CallToolResult"):
        check("2024-11-05", "CallToolResult", {"content": [AUDIO]})


def test_the_handshake_is_valid(revision, client):
    if revision == MODERN:
        check_call(client.request("server/discover"), "DiscoverResult")
        return
    check(revision, "InitializeResult", client.initialized)
    check_call(client.request("ping"), "EmptyResult")
    check_call(client.request("logging/setLevel", {"level": "info"}), "EmptyResult")
    check_call(client.request("resources/subscribe", {"uri": "lab://log"}), "EmptyResult")


def test_lists_prompts_and_reads_are_valid(client, upstream):
    loose = {"type": "object", "properties": {"any": True, "none": False}}
    upstream.tool("loose", None, inputSchema=loose, outputSchema=loose)
    upstream.tool("array", None, outputSchema={"type": "array", "items": {"$ref": "#"}})
    upstream.methods["prompts/get"] = lambda _: {"messages": [{"role": "user", "content": each} for each in BLOCKS]}
    upstream.methods["resources/read"] = lambda _: {"contents": [{"uri": "lab://log", "text": "ok"}], **CACHED}
    check_call(client.request("tools/list"), "ListToolsResult")
    check_call(client.request("prompts/get", {"name": "review"}), "GetPromptResult")
    check_call(client.request("resources/read", {"uri": "lab://log"}), "ReadResourceResult")


def test_a_tasks_progress_and_results_of_every_shape_are_valid(client, upstream):
    for index, structured in enumerate([{"volts": 3.3}, [3.3], "3.3", None]):
        call = client.call("flash", progress=True)
        task = upstream.wait_for_task(index)
        task.status_message = "Erasing"
        call.follow_until(lambda call=call: any(each.get("message") == "Erasing" for each in call.progress))
        task.complete({"content": BLOCKS, "structuredContent": structured})
        check_call(call)


def test_the_proxys_own_endings_are_valid(revision, client, upstream):
    for index, (end, outcome) in enumerate([("fail", "failed"), ("cancel", "cancelled"), ("forget", "vanished")]):
        call = client.call("flash")
        getattr(upstream.wait_for_task(index), end)()
        assert outcome_of(call) == outcome
    upstream.tool("dropped", lambda request: request.drop())
    assert outcome_of(client.call("dropped")) == "unknown"
    if revision != MODERN:
        call = client.call("flash")
        upstream.wait_for_task(3)
        call.cancel()
        assert outcome_of(call) == "cancelled"
    upstream.stop()
    assert outcome_of(client.call("echo")) == "not_started"
    failed_read = client.request("resources/read", {"uri": "lab://log"})
    assert failed_read.error()
    check_messages(failed_read)


def test_a_hand_off_and_the_rejoined_result_are_valid(revision, start_proxy, connect, upstream):
    client = connect(start_proxy(upstream, client_deadline_seconds=1), revision)
    assert outcome_of(client.call("flash")) == "still_running"
    upstream.wait_for_task().complete({"content": BLOCKS})
    assert check_call(client.call("flash"))["_meta"][OWN_META]["rejoined"]


def test_each_question_is_put_validly_or_declined_validly(client, upstream):
    for index, (kind, question) in enumerate(QUESTIONS.items()):
        check(MODERN, "InputRequest", question)
        call = client.call("flash", {"kind": kind})
        task = upstream.wait_for_task(index)
        task.ask(key=question)
        call.follow_until(lambda call=call: call.messages)
        task.complete()
        check_call(call)


def test_notifications_on_the_standalone_stream_are_valid(revision, client, upstream):
    wanted = {"notifications": {"toolsListChanged": True}}
    stream = client.request("subscriptions/listen", wanted) if revision == MODERN else client.listen()
    wait_until(upstream.listeners.copy)
    upstream.publish("notifications/tools/list_changed")
    upstream.publish("notifications/resources/updated", uri="lab://log")
    stream.wait_for("notifications/resources/updated")
    check_messages(stream)


@both_eras
def test_the_refusal_of_a_message_with_no_readable_id_is_valid(revision, client):
    """Earlier schemas have no form for it, though their transport pages allow an error with no id."""
    check(revision, "JSONRPCErrorResponse", client.post(b"{").json())


def test_a_batchs_answer_is_valid(connect, proxy):
    batch = [{"jsonrpc": "2.0", "id": method, "method": method} for method in ("ping", "tools/list", "no/such")]
    response = connect(proxy, "2025-03-26").post(batch, headers={"Accept": "application/json"})
    check("2025-03-26", "JSONRPCBatchResponse", response.json())


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
def test_what_goes_upstream_is_valid(revision, client, upstream):
    asking = {"resultType": "input_required", "inputRequests": {"first": elicitation()}, "requestState": "one"}
    upstream.intercept("tools/call", lambda request: asking)
    client.request("logging/setLevel", {"level": "info"}).result()
    client.request("resources/subscribe", {"uri": "lab://log"}).result()
    client.listen()
    call = client.call("flash", progress=True)
    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    task = upstream.wait_for_task()
    task.ask(second=elicitation())
    client.reply(call.wait_for("elicitation/create", 1), CONFIRMED)
    wait_until(lambda: task.updates and upstream.listeners)
    call.cancel()
    wait_until(lambda: task.cancels)
    for method, schema, definition in [
        ("server/discover", MODERN, "DiscoverRequest"),
        ("subscriptions/listen", MODERN, "SubscriptionsListenRequest"),
        ("tools/list", MODERN, "ListToolsRequest"),
        ("tools/call", MODERN, "CallToolRequest"),
        ("tasks/get", "tasks", "GetTaskRequest"),
        ("tasks/update", "tasks", "UpdateTaskRequest"),
        ("tasks/cancel", "tasks", "CancelTaskRequest"),
    ]:
        assert upstream.received(method)
        for request in upstream.received(method):
            check(schema, definition, request.message)
            check(MODERN, "RequestMetaObject", request.meta)
