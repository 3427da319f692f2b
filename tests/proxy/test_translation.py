"""What a modern upstream looks like to each legacy revision, and what it sees of each client."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support import CONFIRMED, LEGACY_REVISIONS, MODERN, TASKS, text_of, text_result, wait_until
from tests.support.protocol import CLIENT_CAPABILITIES, CLIENT_INFO, LOG_LEVEL, PROTOCOL_VERSION, header_value

AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
LINK = {"type": "resource_link", "uri": "lab://trace", "name": "trace"}
TEXT = {"type": "text", "text": "Hello"}
TITLED = {"type": "string", "oneOf": [{"const": "a", "title": "Board A"}, {"const": "b", "title": "Board B"}]}
URL = {"mode": "url", "message": "Sign in", "url": "https://lab.example/login"}
EVERYTHING = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {"listChanged": True}}


def tools_of(client):
    return {tool["name"]: tool for tool in client.request("tools/list").result()["tools"]}


def mirroring(**properties):
    """An input schema whose properties are each given as (type, header)."""
    fields = {name: {"type": kind, "x-mcp-header": header} for name, (kind, header) in properties.items()}
    return {"type": "object", "properties": fields}


def mirrored(request):
    return {name: value for name, value in request.headers.items() if name.startswith("mcp-param-")}


def form(field):
    schema = {"type": "object", "properties": {"board": field}}
    return {"method": "elicitation/create", "params": {"mode": "form", "message": "Which?", "requestedSchema": schema}}


def sampling(content, **params):
    params |= {"messages": [{"role": "user", "content": content}], "maxTokens": 10}
    return {"method": "sampling/createMessage", "params": params}


@pytest.fixture
def ask(connect, proxy, upstream):
    """The call of a client that declares everything, once its task has a question."""

    def ask(revision, question):
        call = connect(proxy, revision, capabilities=EVERYTHING).call("flash")
        upstream.wait_for_task().ask(key=question)
        return call

    return ask


# The handshake and the envelope


@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_initialize_is_built_from_discovery(connect, proxy, upstream, revision):
    upstream.discovery["capabilities"] |= {"logging": {}, "extensions": {TASKS: {}, "com.example/ui": {}}}
    assert connect(proxy, revision).initialized == {
        "protocolVersion": revision,
        "capabilities": {"tools": {"listChanged": True}, "logging": {}, "extensions": {"com.example/ui": {}}},
        "serverInfo": {"name": "scripted", "version": "1.0"},
        "instructions": "A scripted server.",
    }


def test_a_nameless_server_goes_by_the_proxys_name_and_its_tasks_are_hidden(connect, proxy, upstream):
    del upstream.discovery["_meta"]
    initialized = connect(proxy).initialized
    assert initialized["serverInfo"]["name"] == "mcp-task-proxy"
    assert initialized["capabilities"] == {"tools": {"listChanged": True}}


def test_an_unknown_revision_is_offered_the_latest_legacy_one(connect, proxy):
    assert connect(proxy, "2024-01-01").initialized["protocolVersion"] == "2025-11-25"


def test_what_the_modern_revision_dropped_is_answered_locally(client, upstream):
    assert client.request("ping").result() == {}
    assert client.request("logging/setLevel", {"level": "error"}).result() == {}
    assert client.notify("notifications/roots/list_changed").status == 202
    client.request("tools/list").result()
    assert [request.method for request in upstream.requests] == ["server/discover", "tools/list"]


def test_a_sessions_log_level_travels_with_its_later_requests(client, connect, proxy, upstream):
    client.call("echo").result()
    client.request("logging/setLevel", {"level": "warning"}).result()
    assert client.request("logging/setLevel", {"level": "loud"}).error()["code"] == -32602
    client.call("echo").result()
    connect(proxy).call("echo").result()
    assert [request.meta.get(LOG_LEVEL) for request in upstream.calls] == [None, "warning", None]


def test_log_messages_reach_the_client_on_the_calls_stream(client, upstream):
    upstream.tool("noisy", lambda request: request.notify("notifications/message", level="info", data=[1]) or "done")
    call = client.call("noisy")
    assert call.text() == "done"
    assert [each["params"] for each in call.received("notifications/message")] == [{"level": "info", "data": [1]}]


def test_every_upstream_request_has_the_envelope_and_routing_headers(connect, proxy, upstream):
    upstream.tool("flâsh", lambda request: upstream.create_task(request, " tâche\n"))
    client = connect(proxy, capabilities={"elicitation": {}})
    call = client.call("flâsh")
    task = upstream.wait_for_task()
    task.ask(key=form({"type": "string"}))
    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    wait_until(lambda: task.updates)
    call.cancel()
    wait_until(lambda: task.cancels)
    assert upstream.rejections == []
    assert task.request.headers["mcp-name"] == header_value("flâsh")
    for request in upstream.requests:
        assert request.meta[PROTOCOL_VERSION] == request.headers["mcp-protocol-version"] == MODERN
        assert request.meta[CLIENT_INFO]["name"] == "raw-client"
        assert request.capabilities == {"elicitation": {}, "extensions": {TASKS: {}}}


@pytest.mark.parametrize(
    ("revision", "carried"),
    [
        ("2025-11-25", {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}}),
        ("2025-06-18", {"elicitation": {"form": {}}, "sampling": {}}),
        ("2025-03-26", {"sampling": {}}),
    ],
)
def test_the_upstream_hears_only_of_capabilities_that_can_be_used(connect, proxy, upstream, revision, carried):
    connect(proxy, revision, capabilities=EVERYTHING | {"tasks": {"list": {}}}).call("echo").result()
    assert upstream.calls[0].capabilities == carried | {"roots": {}, "extensions": {TASKS: {}}}


@pytest.mark.parametrize(("status", "code"), [(400, -32602), (404, -32601)])
@pytest.mark.parametrize("method", ["tools/call", "resources/read"])
def test_an_upstream_error_status_is_200_only_for_a_legacy_client(connect, proxy, upstream, method, status, code):
    upstream.methods[method] = lambda request: request.error(code, "No", status=status, data={"why": None})
    for revision, expected in [("2025-11-25", 200), (MODERN, status)]:
        call = connect(proxy, revision).request(method, {"name": "echo", "uri": "lab://log"})
        assert call.error() == {"code": code, "message": "No", "data": {"why": None}}
        assert call.response.status == expected


@pytest.mark.parametrize(
    "header",
    [
        {"Mcp-Name": "flash"},
        {"Mcp-Name": None},
        {"Mcp-Name": "=?base64?!?="},
        {"Mcp-Method": "tools/list"},
        {"Mcp-Method": None},
        {"MCP-Protocol-Version": "2025-11-25"},
        {"MCP-Protocol-Version": None},
    ],
    ids=str,
)
def test_a_modern_clients_headers_must_match_its_body(connect, proxy, upstream, header):
    call = connect(proxy, MODERN).call("echo", headers=header)
    assert (call.error()["code"], call.response.status, upstream.requests) == (-32020, 400, [])


def test_a_modern_request_needs_a_whole_envelope_of_a_known_revision(connect, proxy, upstream):
    client = connect(proxy, MODERN)
    assert client.call("echo", meta={CLIENT_CAPABILITIES: None}).error()["code"] == -32602
    error = client.call("echo", meta={PROTOCOL_VERSION: "2030-01-01"}, headers={"MCP-Protocol-Version": "2030-01-01"})
    assert error.error()["code"] == -32022 and MODERN in error.error()["data"]["supported"]
    assert upstream.requests == []


def test_a_client_of_the_http_and_sse_transport_is_told_that_it_is_unsupported(client, connect, proxy):
    response = connect(proxy, "2024-11-05", initialize=False).get()
    assert response.status == 405 and b"HTTP+SSE" in response.body


# Arguments mirrored into headers


def test_arguments_are_mirrored_for_a_client_that_never_listed(client, upstream):
    schema = mirroring(site=("string", "Site"), slot=("integer", "Slot"), dry=("boolean", "Dry"), no=("string", "No"))
    schema["properties"]["rig"] = mirroring(name=("string", "Rig"))
    upstream.tool("flash", lambda request: "done", inputSchema=schema)
    client.call("flash", {"site": "Zürich\r\n", "slot": 7, "dry": False, "no": None, "rig": {"name": "a"}}).result()
    assert mirrored(upstream.calls[0]) == {
        "mcp-param-site": header_value("Zürich\r\n"),
        "mcp-param-slot": "7",
        "mcp-param-dry": "false",
        "mcp-param-rig": "a",
    }


def test_a_tool_on_a_later_page_is_mirrored_too(client, upstream):
    tool = {"name": "echo", "inputSchema": mirroring(site=("string", "Site"))}
    pages = {None: {"tools": [], "nextCursor": "2"}, "2": {"tools": [tool]}}
    upstream.methods["tools/list"] = lambda request: pages[request.params.get("cursor")]
    client.call("echo", {"site": "a"}).result()
    assert mirrored(upstream.calls[0]) == {"mcp-param-site": "a"}


@pytest.mark.parametrize(("revision", "seen"), [(MODERN, {"mcp-param-site": "a"}), ("2025-11-25", {})])
def test_only_a_modern_clients_own_param_headers_are_passed_on(connect, proxy, upstream, revision, seen):
    connect(proxy, revision).call("echo", {"site": "a"}, headers={"Mcp-Param-Site": "a"}).result()
    assert mirrored(upstream.calls[0]) == seen


@pytest.mark.parametrize(
    "schema",
    [
        mirroring(a=("string", "")),
        mirroring(a=("string", "Two Words")),
        mirroring(a=("string", "Site"), b=("string", "SITE")),
        mirroring(a=("number", "Volts")),
        {"type": "object", "anyOf": [mirroring(a=("string", "Site"))]},
    ],
    ids=["empty", "not a token", "duplicate", "not a header type", "not reached by properties"],
)
def test_a_tool_with_an_invalid_annotation_is_hidden_and_never_called(client, upstream, schema):
    upstream.tool("broken", lambda request: "ran", inputSchema=schema)
    assert tools_of(client).keys() == {"flash", "echo", "slow"}
    assert "x-mcp-header" in client.call("broken").text()
    assert upstream.executions == 0


def test_a_header_mismatch_is_mended_by_listing_again(client, upstream):
    tools_of(client)
    upstream.tool("echo", lambda request: "done", inputSchema=mirroring(site=("string", "Site")))
    upstream.intercept("tools/call", lambda request: request.error(-32020, "Header mismatch", status=400))
    assert client.call("echo", {"site": "a"}).text() == "done"
    assert list(map(mirrored, upstream.received("tools/call"))) == [{}, {"mcp-param-site": "a"}]


@pytest.mark.parametrize(
    ("status", "schema_changed", "sent"),
    [(400, True, 2), (400, False, 1), (200, True, 1)],
    ids=["proven once", "the same headers", "not a rejection"],
)
def test_a_header_mismatch_is_retried_only_on_proof(client, upstream, status, schema_changed, sent):
    def refuse(request):
        if schema_changed:
            header = f"Site-{len(upstream.requests)}"
            upstream.tool("echo", lambda request: "done", inputSchema=mirroring(site=("string", header)))
        request.error(-32020, "Header mismatch", status=status)

    upstream.intercept("tools/call", refuse)
    upstream.methods["tools/call"] = refuse
    assert client.call("echo", {"site": "a"}).error()["code"] == -32020
    assert len(upstream.received("tools/call")) == sent


def test_a_header_mismatch_is_not_retried_if_the_tools_cannot_be_listed_again(client, upstream):
    def refuse(request):
        upstream.intercept("tools/list", lambda listing: listing.respond(503))
        request.error(-32020, "Header mismatch", status=400)

    upstream.tool("flash", refuse, inputSchema=mirroring(site=("string", "Site")))
    assert (client.call("flash", {"site": "a"}).error()["code"], upstream.executions) == (-32020, 1)


def test_parallel_calls_are_all_mended_after_a_schema_change(client, upstream):
    def flash(request):
        return "done" if header in mirrored(request) else request.error(-32020, "Header mismatch", status=400)

    for number in range(5):
        header = f"mcp-param-site{number}"
        upstream.tool("flash", flash, inputSchema=mirroring(site=("string", f"Site{number}")))
        with ThreadPoolExecutor(30) as pool:
            assert set(pool.map(lambda site: client.call("flash", {"site": str(site)}).text(), range(30))) == {"done"}


def test_an_error_on_a_later_page_of_tools_spares_the_earlier_ones(client, upstream):
    first_page = {"tools": [{"name": "echo", "inputSchema": mirroring(site=("string", "Site"))}], "nextCursor": "2"}
    upstream.methods["tools/list"] = lambda request: (
        request.error(-32603, "busy") if request.params.get("cursor") else first_page
    )
    client.call("echo", {"site": "a"}).answer()
    assert mirrored(upstream.calls[0]) == {"mcp-param-site": "a"}


def test_an_error_is_not_remembered_as_an_empty_tool_list(client, upstream, monkeypatch):
    monkeypatch.setattr("mcp_task_proxy.upstream.catalog._RETRY_SECONDS", 0)
    upstream.tool("flash", lambda request: "done", inputSchema=mirroring(site=("string", "Site")))
    upstream.intercept("tools/list", lambda request: request.error(-32603, "busy"))
    for _ in range(2):
        client.call("flash", {"site": "a"}).answer()
    assert mirrored(upstream.calls[-1]) == {"mcp-param-site": "a"}


def test_each_callers_own_tool_list_is_cached(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"a": "Alice", "b": "Bob"})
    upstream.methods["tools/list"] = lambda request: {
        "tools": [{"name": "echo", "inputSchema": mirroring(site=("string", request.caller))}],
        "ttlMs": 60_000,
        "cacheScope": "private",
    }
    proxy = start_proxy(upstream)
    for token in "abab":
        connect(proxy, token=token).call("echo", {"site": "x"}).result()
    assert list(map(mirrored, upstream.calls)) == [{"mcp-param-alice": "x"}, {"mcp-param-bob": "x"}] * 2
    assert len(upstream.received("tools/list")) == 2


# Results


def test_modern_result_fields_are_stripped_for_a_legacy_client_alone(client, connect, proxy, upstream):
    assert client.request("tools/list").result().keys() == {"tools"}
    assert connect(proxy, MODERN).request("tools/list").result().keys() == {
        "tools",
        "resultType",
        "ttlMs",
        "cacheScope",
    }
    call = client.call("flash")
    upstream.wait_for_task().complete("flashed", resultType="complete")
    assert call.result() == text_result("flashed")


def test_boolean_property_schemas_are_spelled_out(client, upstream):
    schema = {"type": "object", "properties": {"any": True, "none": False}}
    upstream.tool("odd", None, inputSchema=schema, outputSchema=schema)
    tool = tools_of(client)["odd"]
    assert tool["inputSchema"]["properties"] == tool["outputSchema"]["properties"] == {"any": {}, "none": {"not": {}}}


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": {"$ref": "#/$defs/volts"}, "$defs": {"volts": {"type": "number"}}}, [3.3], ["x"]),
        ({"anyOf": [{"type": "integer"}, {"type": "array", "items": {"$ref": "#"}}]}, [1, [2]], [["x"]]),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, {"volts": 3.3}, 1),
        ({"type": ["string", "null"]}, None, 1),
    ],
    ids=["definitions", "recursion", "an object in a union", "null"],
)
def test_a_non_object_output_and_its_schema_are_wrapped_alike(connect, proxy, upstream, revision, schema, good, bad):
    upstream.tool("measure", upstream.create_task, outputSchema=schema)
    client = connect(proxy, revision)
    call = client.call("measure")
    upstream.wait_for_task().complete(structuredContent=good)
    assert call.result()["structuredContent"] == {"result": good}
    listed = tools_of(client)["measure"]["outputSchema"]
    validator = jsonschema.Draft202012Validator(listed)
    assert listed["type"] == "object"
    assert validator.is_valid({"result": good}) and not validator.is_valid({"result": bad})


def test_a_modern_client_gets_a_non_object_output_as_it_is(connect, proxy, upstream):
    upstream.tool("measure", upstream.create_task, outputSchema={"type": "array"})
    client = connect(proxy, MODERN)
    assert tools_of(client)["measure"] == upstream.tools["measure"]
    call = client.call("measure")
    upstream.wait_for_task().complete(structuredContent=[3.3])
    assert call.result()["structuredContent"] == [3.3]


@pytest.mark.parametrize("revision", ["2024-11-05", "2025-03-26"])
@pytest.mark.parametrize("content", [[], [{"type": "text", "text": '{"volts": 3.3}'}]], ids=["alone", "also as text"])
def test_structured_output_is_given_once_as_text_before_2025_06(connect, proxy, upstream, revision, content):
    result = {"content": content, "structuredContent": {"volts": 3.3}}
    upstream.tool("measure", lambda request: result, outputSchema={"type": "object"})
    client = connect(proxy, revision)
    result = client.call("measure").result()
    assert "structuredContent" not in result and json.loads(text_of(result)) == {"volts": 3.3}
    assert "outputSchema" not in tools_of(client)["measure"]


@pytest.mark.parametrize(
    ("revision", "kinds"),
    [("2024-11-05", ["text", "text"]), ("2025-03-26", ["audio", "text"]), ("2025-06-18", ["audio", "resource_link"])],
)
def test_content_that_a_revision_lacks_becomes_text(connect, proxy, upstream, revision, kinds):
    upstream.tool("record", lambda request: {"content": [AUDIO, LINK]})
    messages = [{"role": "user", "content": block} for block in (AUDIO, LINK)]
    upstream.methods["prompts/get"] = lambda request: {"messages": messages}
    client = connect(proxy, revision)
    blocks = client.call("record").result()["content"]
    assert [block["type"] for block in blocks] == kinds
    assert "audio/wav" in str(blocks[0]) and LINK["uri"] in str(blocks[1])
    assert [each["content"] for each in client.request("prompts/get", {"name": "a"}).result()["messages"]] == blocks


# Questions


def test_url_elicitation_gets_an_id_in_2025_11(ask):
    call = ask("2025-11-25", {"method": "elicitation/create", "params": URL})
    params = call.wait_for("elicitation/create")["params"]
    assert params.pop("elicitationId") and params == URL


@pytest.mark.parametrize(
    ("revision", "field"),
    [
        ("2025-11-25", TITLED),
        ("2025-06-18", {"type": "string", "enum": ["a", "b"], "enumNames": ["Board A", "Board B"]}),
    ],
)
def test_a_titled_enum_is_put_in_the_revisions_form(ask, revision, field):
    params = ask(revision, form(TITLED)).wait_for("elicitation/create")["params"]
    assert params["requestedSchema"]["properties"] == {"board": field}
    assert ("mode" in params) == (revision == "2025-11-25")


def test_a_sampling_message_of_several_blocks_is_split_before_2025_11(ask):
    messages = ask("2025-06-18", sampling([TEXT, AUDIO])).wait_for("sampling/createMessage")["params"]["messages"]
    assert messages == [{"role": "user", "content": TEXT}, {"role": "user", "content": AUDIO}]


@pytest.mark.parametrize(
    ("revision", "question", "lacking"),
    [
        ("2025-06-18", {"method": "elicitation/create", "params": URL}, "URL elicitation"),
        ("2025-06-18", form({"type": "array", "items": {"type": "string", "enum": ["a"]}}), "multi-select"),
        ("2025-06-18", sampling(TEXT, tools=[{"name": "a", "inputSchema": {"type": "object"}}]), "with tools"),
        ("2025-06-18", sampling({"type": "tool_result", "toolUseId": "1", "content": [TEXT]}), "with tools"),
        ("2025-03-26", form({"type": "string"}), "elicitation"),
    ],
)
def test_a_question_that_the_revision_cannot_carry_is_not_put(ask, revision, question, lacking):
    call = ask(revision, question)
    call.follow_until(lambda: call.messages)
    assert call.received(question["method"]) == []
    assert call.result()["isError"] and lacking in call.text()
