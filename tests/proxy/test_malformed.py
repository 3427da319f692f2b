"""A malformed message from either side gets one clear answer: never a 500, a traceback or a hang."""

import copy
import json
import logging
from functools import reduce
from operator import getitem

import httpx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import CONFIRMED, MODERN, TASKS, both_eras, elicitation, text_of, text_result
from tests.support.calls import OWN_META
from tests.support.protocol import CLIENT_CAPABILITIES, CLIENT_INFO, PROTOCOL_VERSION, SERVER_INFO, routing_headers
from tests.support.raw_client import INFO, is_answer
from tests.support.sse import EventReader

JSON = {"Content-Type": "application/json"}
ABILITIES = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {"listChanged": True}}
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # one mutation is already minimal
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def no_traceback_in_the_log(caplog):
    yield
    records = caplog.get_records("call")
    assert [caplog.handler.format(each) for each in records if each.exc_info or each.levelno >= logging.ERROR][:1] == []


# Mutations: one value of a valid message is removed, or replaced by JSON text of the wrong kind.

REMOVED = "removed"
ODD_VALUES = [
    *("null", "true", "0", "-1", "1.5", "1e400", "-1e299", "9" * 5000, "[]", "[null]", "{}", '{"":{"":[]}}'),
    *('""', '"x"', r'"a\r\nb: c"', r'"\u0000"', r'"\ud83d"', r'{"\udc00":1}', '"é\u2028"', '"0.0.²"', REMOVED),
]


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, child in children for found in [(*path, key), *paths_in(child, (*path, key))]]


def mutations_of(message):
    return st.tuples(st.sampled_from(paths_in(message)), st.sampled_from(ODD_VALUES))


def mutated(message, mutation):
    (*parents, key), odd = mutation
    message = copy.deepcopy(message)
    parent = reduce(getitem, parents, message)
    if odd == REMOVED:
        del parent[key]
    else:
        parent[key] = "<odd>"
    return json.dumps(message).replace('"<odd>"', odd).encode()


def messages_in(response):
    if not response.headers.get("content-type", "").startswith("text/event-stream"):
        texts = [response.text] if "json" in response.headers.get("content-type", "") else []
    else:
        reader = EventReader()
        reader.feed(response.content)
        texts = [event.data for event in reader.events if event.data]
    return [json.loads(text, parse_int=float) for text in texts]


@pytest.fixture
def post(cleanup):
    """One exchange on a kept connection, which is much quicker than the raw client's."""
    http = cleanup.enter_context(httpx.Client(trust_env=False, timeout=20))

    def post(client, body, headers=None):
        session = {"Mcp-Session-Id": client.session_id} if client.session_id else {}
        standing = JSON | session | {"Accept": "application/json, text/event-stream"}
        return http.post(client.url, content=body, headers=standing | (headers or {}))

    return post


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


# From the client


@both_eras
def test_what_is_not_json_rpc_is_refused_with_its_cause(upstream, proxy, connect, revision):
    client = connect(proxy, revision)
    before = len(upstream.requests)
    for body, code, cause in [
        (b"", -32700, "not JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping"', -32700, "not JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping"} {}', -32700, "not JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"n":NaN}}', -32700, "not JSON"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"s":"\xff"}}', -32700, "UTF-8"),
        ('{"jsonrpc":"2.0"}'.encode("utf-16"), -32700, "UTF-8"),
        (b"null", -32600, "object"),
        (b'"ping"', -32600, "object"),
        (b'{"jsonrpc":"1.0","id":1,"method":"ping"}', -32600, "jsonrpc"),
        (b'{"jsonrpc":"2.0","id":1}', -32600, "method"),
        (b'{"jsonrpc":"2.0","id":1,"method":7}', -32600, "method"),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600, '"id"'),
        (b'{"jsonrpc":"2.0","id":{},"method":"ping"}', -32600, '"id"'),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":[]}', -32602, "params"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"_meta":1}}', -32602, "_meta"),
        (b'{"jsonrpc":"2.0","id":1,"result":{},"error":{"code":1}}', -32600, "result"),
    ]:
        response = client.post(body)
        error = response.json()["error"]
        assert (response.status, error["code"]) == (400, code) and cause in error["message"], body
    assert len(upstream.requests) == before


def test_a_refusal_carries_the_id_if_that_could_be_read(client):
    assert client.post({"jsonrpc": "2.0", "id": "mine", "method": "ping", "params": 1}).json()["id"] == "mine"


def test_a_bad_member_of_a_batch_spoils_no_other(proxy, connect):
    client = connect(proxy, "2025-03-26")
    response = client.post([7, request("ping"), [], request("initialize") | {"id": 2}])
    response.wait_for_end()

    assert sorted("result" in each for each in response.messages) == [False, False, False, True]
    assert client.post([]).status == 400


@both_eras
@pytest.mark.parametrize("value", [b"", b"\xff\xfe", b"=?base64?!?=", b"a.b.1.1.1.1.t_", b"mtp-\xe9", b";q=,="])
def test_an_odd_header_gets_an_answer(proxy, connect, revision, value):
    client = connect(proxy, revision)
    names = ["Mcp-Session-Id", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name", "Mcp-Param-X", "Last-Event-ID"]
    for name in [*names, "Accept", "Content-Type", "Authorization", "Cookie", "Traceparent", "Origin", "X-Other"]:
        response = client.call("echo", headers={name: value}).response
        assert response.status < 500 and response.body, name
        assert client.get("unknown", headers={name: value}).status < 500, name


CALL = {"name": "mirror", "arguments": {"region": "east", "n": 1.0}, "_meta": {"progressToken": "p"}}
ENVELOPE = {PROTOCOL_VERSION: MODERN, CLIENT_CAPABILITIES: ABILITIES | {"extensions": {}}, CLIENT_INFO: INFO}
MIRROR = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
FROM_CLIENT = {
    "initialize": request("initialize", protocolVersion="2025-06-18", capabilities=ABILITIES, clientInfo=INFO),
    "call": request("tools/call", **CALL),
    "list": request("tools/list", cursor="next"),
    "level": request("logging/setLevel", level="info"),
    "subscribe": request("resources/subscribe", uri="file:///a"),
    "cancel": notification("notifications/cancelled", requestId=1, reason="enough"),
    "answer": {"jsonrpc": "2.0", "id": "ab.cd.1", "result": CONFIRMED},
    "refusal": {"jsonrpc": "2.0", "id": "ab.cd.1", "error": {"code": -1, "message": "no"}},
    "batch": [request("tools/call", **CALL), notification("notifications/other")],
    "modern call": request("tools/call", **CALL | {"_meta": ENVELOPE | CALL["_meta"]}),
    "modern answer": request(
        "tools/call", name="mirror", requestState="mcp-task-proxy:a.b", inputResponses={"k": CONFIRMED}, _meta=ENVELOPE
    ),
}


@pytest.mark.parametrize("kind", FROM_CLIENT)
def test_a_mutated_message_from_the_client_gets_one_answer(upstream, proxy, connect, post, kind):
    def lenient(exchange):
        exchange.message = json.loads(exchange.body, parse_int=float)
        if exchange.id is None:
            return exchange.respond(202)
        return upstream.discovery | text_result("done") | {"tools": [{"name": "mirror", "inputSchema": MIRROR}]}

    upstream.routes["/mcp"] = lenient
    message, modern = FROM_CLIENT[kind], kind.startswith("modern")
    client = connect(proxy, MODERN if modern else "2025-03-26")
    headers = routing_headers(message["method"], message["params"]) if modern else {}

    @settings(SEEDED, max_examples=100)
    @given(mutations_of(message))
    def check(mutation):
        body = mutated(message, mutation)
        response = post(client, body, headers)
        sent = json.loads(body, parse_int=float)
        answers = list(filter(is_answer, messages_in(response)))

        assert response.status_code in (200, 202, 400)
        if kind != "batch":
            is_request = "id" in sent and "method" in sent
            assert len(answers) == (is_request or response.status_code == 400)
        if response.status_code == 400:
            assert answers[0]["error"]["message"]

    check()
    assert connect(proxy).call("mirror").text() == "done"


# From the upstream


def body_of(data, **headers):
    return lambda request: request.respond(200, data.replace(b"ID", b"%d" % request.id), JSON | headers)


def stream_of(data):
    return body_of(data, **{"Content-Type": "text/event-stream"})


def on_the_wire(data):
    def answer(request):
        request._handler.wfile.write(data)
        request.drop()

    return answer


FAULTS = {
    "empty": body_of(b""),
    "accepted": lambda request: request.respond(202),
    "html": body_of(b"<html>", **{"Content-Type": "text/html"}),
    "truncated": body_of(b'{"jsonrpc":"2.0","id":ID,"result":{'),
    "not text": body_of(b"\xff\xfe\x00"),
    "empty array": body_of(b"[]"),
    "other id": body_of(b'{"jsonrpc":"2.0","id":"other","result":{}}'),
    "null result": body_of(b'{"jsonrpc":"2.0","id":ID,"result":null}'),
    "error with no code": body_of(b'{"jsonrpc":"2.0","id":ID,"error":{"message":"?"}}'),
    "request": body_of(b'{"jsonrpc":"2.0","id":ID,"method":"ping"}'),
    "false gzip": body_of(b"{}", **{"Content-Encoding": "gzip"}),
    "unknown encoding": body_of(b"{}", **{"Content-Encoding": "br"}),
    "bad event": stream_of(b"data: {\n\n"),
    "unfinished event": stream_of(b'data: {"jsonrpc":"2.0","id":ID,"result":{}'),
    "not HTTP": on_the_wire(b"hello\r\n\r\n"),
    "short body": on_the_wire(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"),
    "bad chunk": on_the_wire(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_garbage_from_the_upstream_is_survived_at_every_step(upstream, proxy, connect, fault):
    for method in ("server/discover", "tools/list", "tools/call", "tasks/get"):
        upstream.intercept(method, FAULTS[fault])

    handshake = connect(proxy, initialize=False).request("initialize", {"protocolVersion": "2025-11-25"})
    assert handshake.error() and len(upstream.received("initialize")) == 1  # in case it is a legacy server
    client = connect(proxy)
    lost = client.call("flash").result()
    assert lost["_meta"][OWN_META]["outcome"] == "unknown" and "upstream" in text_of(lost)
    assert len(upstream.received("tools/call")) == 1
    call = client.call("flash")
    upstream.wait_for_task().complete("flashed")
    assert call.text() == "flashed"


def test_the_answer_may_follow_a_bad_event(upstream, client):
    answer = json.dumps({"jsonrpc": "2.0", "id": "ID", "result": text_result("done")}).replace('"ID"', "ID")
    upstream.tool("noisy", stream_of(b"data: \xff\n\ndata: []\n\ndata: %b\n\n" % answer.encode()))

    assert client.call("noisy").text() == "done"


@pytest.mark.parametrize("value", ["\xff", "a\x01b", "a\x7fb", "a\r\n b"])
def test_an_odd_header_from_the_upstream_does_not_lose_the_answer(upstream, client, value):
    def odd(request):
        request.response_headers |= {"X-Odd": value, "Set-Cookie": f"odd={value}"}
        return "done"

    upstream.tool("odd", odd)

    assert client.call("odd").text() == "done"


def result(**fields):
    return {"jsonrpc": "2.0", "id": 0, "result": {"resultType": "complete", **fields}}


TASK = {"taskId": "t", "status": "working", "statusMessage": "busy", "pollIntervalMs": 1, "ttlMs": 1}
ERROR = {"code": -32603, "message": "broken", "data": {}}
OUTPUT = {
    "content": [{"type": "audio", "data": "", "mimeType": "a/b"}, {"type": "resource_link", "uri": "a:b", "name": "n"}],
    "structuredContent": [1],
    "_meta": {},
}
CHOICE = {"properties": {"pick": {"type": "string", "oneOf": [{"const": "a", "title": "A"}]}}}
QUESTIONS = {
    "form": {"method": "elicitation/create", "params": elicitation()["params"] | {"requestedSchema": CHOICE}},
    "sample": {"method": "sampling/createMessage", "params": {"messages": [{"content": [{"type": "text"}]}]}},
}
DISCOVERY = {
    "supportedVersions": [MODERN],
    "capabilities": {"tools": {"listChanged": True}, "extensions": {TASKS: {}}},
    "instructions": "None.",
    "_meta": {SERVER_INFO: INFO},
}
TOOL = {"name": "flash", "inputSchema": MIRROR, "outputSchema": {"type": "array", "items": {"$ref": "#"}}}
FROM_UPSTREAM = {
    "discovery": ("server/discover", result(**DISCOVERY)),
    "tools": ("tools/list", result(tools=[TOOL], nextCursor=None)),
    "result": ("tools/call", result(**OUTPUT)),
    "error": ("tools/call", {"jsonrpc": "2.0", "id": 0, "error": ERROR}),
    "progress": ("tools/call", notification("notifications/progress", progressToken="p", progress=1, _meta={})),
    "question": ("tools/call", result(resultType="input_required", inputRequests=QUESTIONS, requestState="s")),
    "new task": ("tools/call", result(resultType="task", **TASK)),
    "working task": ("tasks/get", result(**TASK)),
    "completed task": ("tasks/get", result(**TASK | {"status": "completed", "result": OUTPUT})),
    "failed task": ("tasks/get", result(**TASK | {"status": "failed", "error": ERROR})),
    "asking task": ("tasks/get", result(**TASK | {"status": "input_required", "inputRequests": QUESTIONS})),
}


@pytest.mark.parametrize("kind", FROM_UPSTREAM)
def test_a_mutated_message_from_the_upstream_ends_in_one_answer(upstream, start_proxy, connect, post, kind):
    method, message = FROM_UPSTREAM[kind]
    # The deadline ends the calls that are left waiting with reason: for input that nobody gives.
    deadline = 0.3 if kind in ("question", "asking task") else 5
    proxy = start_proxy(upstream, rejoin=False, client_deadline_seconds=deadline)
    upstream.tool("flash", lambda request: result(resultType="task", **TASK)["result"])
    upstream.methods["tasks/get"] = lambda request: TASK | {"status": "completed", "result": text_result("done")}
    clients = [connect(proxy, revision, capabilities=ABILITIES) for revision in ("2024-11-05", "2025-06-18")]
    asking = {
        "server/discover": FROM_CLIENT["initialize"],
        "tools/list": request("tools/list"),
    }.get(method, request("tools/call", **CALL | {"name": "flash"}))

    @settings(SEEDED, max_examples=60 if kind in ("discovery", "tools", "result", "error", "progress") else 20)
    @given(mutations_of(message), st.sampled_from(range(len(clients))))
    def check(mutation, client):
        def answer(request):
            data = mutated(message | ({"id": request.id} if "id" in message else {}), mutation)
            request.respond(200, b"data: %b\n\n" % data, {"Content-Type": "text/event-stream"})

        upstream.intercept(method, answer)
        response = post(clients[client], json.dumps(asking))
        answers = list(filter(is_answer, messages_in(response)))

        assert response.status_code == 200 or (kind == "discovery" and response.status_code == 400)
        assert [each["id"] for each in answers] == [1]

    check()
