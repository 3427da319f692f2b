"""Past a limit comes a refusal that names it. At the limit, all is well."""

import gzip
import json
import socket
import threading
from http.client import HTTPConnection

import httpx
import pytest

from tests.support import CONFIRMED, both_eras, elicitation, text_of, text_result, wait_until
from tests.support.calls import OWN_META, disconnect

KIB, MIB = 1024, 1024 * 1024
JSON, EVENTS = "application/json", "text/event-stream"


def tool_call(name, arguments=None, request_id=1):
    params = {"name": name, "arguments": arguments or {}}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def padded(message, size):
    """`message` as exactly `size` bytes, by stretching its one "@"."""
    data = json.dumps(message).encode()
    return data.replace(b"@", b"x" * (size - len(data) + 1))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def headers_of(client):
    return {"Mcp-Session-Id": client.session_id, "Content-Type": JSON, "Accept": f"{JSON}, {EVENTS}"}


def post(client, content):
    """For bodies too large for the raw client, which keeps every step."""
    return httpx.post(client.url, content=content, headers=headers_of(client), trust_env=False, timeout=60)


@pytest.fixture
def call_and_stop_reading(cleanup):
    def call_and_stop_reading(proxy, client, tool):
        connection = HTTPConnection("127.0.0.1", proxy.port, timeout=30)
        cleanup.callback(connection.close)
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 * KIB)
        connection.request("POST", "/mcp", json.dumps(tool_call(tool)), headers_of(client))
        return connection

    return call_and_stop_reading


# Sizes


def test_a_request_of_32_mib_is_served(upstream, client):
    upstream.tool("measure", lambda request: str(len(request.arguments["image"]) // KIB))
    response = post(client, padded(tool_call("measure", {"image": "@"}), 32 * MIB))

    assert '"32767"' in response.text


def test_a_larger_request_is_refused_by_its_declared_length_alone(upstream, proxy, client, cleanup):
    connection = HTTPConnection("127.0.0.1", proxy.port, timeout=30)
    cleanup.callback(connection.close)
    connection.request("POST", "/mcp", headers=headers_of(client) | {"Content-Length": str(32 * MIB + 1)})
    response = connection.getresponse()

    assert response.status == 413 and b"32 MiB" in response.read()


def test_a_larger_request_in_chunks_is_refused(upstream, client):
    response = post(client, iter([padded(tool_call("echo", {"image": "@"}), 32 * MIB + 1)]))

    assert response.status_code == 413 and "32 MiB" in response.text
    assert upstream.executions == 0


def test_a_compressed_request_is_refused(upstream, client):
    response = client.post(gzip.compress(json.dumps(tool_call("echo")).encode()), headers={"Content-Encoding": "gzip"})

    assert response.status == 415 and b"uncompressed" in response.body
    assert upstream.executions == 0


def answer_of_size(size, media_type=JSON, encoding="identity"):
    def answer(request):
        body = padded({"jsonrpc": "2.0", "id": request.id, "result": text_result("@")}, size)
        body = b"data: %b\n\n" % body if media_type == EVENTS else body
        body = gzip.compress(body, 1) if encoding == "gzip" else body
        request.respond(200, body, {"Content-Type": media_type, "Content-Encoding": encoding})

    return answer


def test_an_upstream_message_of_64_mib_is_delivered(upstream, client):
    upstream.tool("dump", answer_of_size(64 * MIB, encoding="gzip"))

    assert post(client, json.dumps(tool_call("dump"))).content.count(b"x") > 64 * MIB - KIB


@pytest.mark.parametrize("media_type", [JSON, EVENTS])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_larger_upstream_message_is_refused_however_small_it_came(upstream, client, media_type, encoding):
    upstream.tool("dump", answer_of_size(64 * MIB + 1, media_type, encoding))
    result = client.call("dump").result()

    assert result["_meta"][OWN_META]["outcome"] == "unknown" and "64 MiB" in text_of(result)
    assert upstream.executions == 1


def test_a_task_result_past_the_limit_is_refused_without_waiting_out_an_outage(upstream, client):
    upstream.methods["tasks/get"] = answer_of_size(64 * MIB + 1, encoding="gzip")
    text = client.call("flash").text()

    assert "64 MiB" in text and upstream.tasks[0].id in text


def test_a_handshake_past_64_kib_is_refused(upstream, proxy, connect):
    def initialize(size):
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "x" * size}}
        return connect(proxy, initialize=False).request("initialize", params)

    assert "64 KiB" in initialize(64 * KIB).error()["message"]
    assert upstream.requests == []
    assert initialize(63 * KIB).result()["protocolVersion"] == "2025-11-25"


def test_subscribed_uris_past_64_kib_are_refused_until_one_is_dropped(client):
    first, second = ({"uri": f"file:///{letter * 40 * KIB}"} for letter in "ab")

    assert client.request("resources/subscribe", first).result() == {}
    assert "64 KiB" in client.request("resources/subscribe", second).error()["message"]
    assert client.request("resources/unsubscribe", first).result() == {}
    assert client.request("resources/subscribe", second).result() == {}


# Nesting and batches


def test_256_levels_pass_both_ways_and_brackets_in_strings_do_not_count(client):
    arguments = {"deep": nested(256 - 3), "text": '\\"' + "[" * 1000}

    assert client.call("echo", arguments).result()["structuredContent"] == arguments


@pytest.mark.parametrize("depth", [257, 100_000])
def test_a_deeper_request_is_refused(upstream, client, depth):
    deep = b"[" * (depth - 3) + b"]" * (depth - 3)
    response = client.post(json.dumps(tool_call("echo", {"deep": "@"})).encode().replace(b'"@"', deep))

    assert response.status == 400 and "256 levels" in response.json()["error"]["message"]
    assert upstream.executions == 0


@pytest.mark.parametrize("sse", [False, True])
def test_a_deeper_answer_is_refused(upstream, client, sse):
    upstream.sse = sse
    upstream.tool("deep", lambda request: text_result("deep", structuredContent={"deep": nested(257 - 3)}))

    assert "256 levels" in client.call("deep").text()


def test_a_tool_schema_at_the_nesting_limit_is_listed_and_called(upstream, client):
    schema = {"type": "array"}
    for _ in range(256 - 5):
        schema = {"type": "array", "items": schema}
    upstream.tool("deep", lambda request: "done", inputSchema=schema, outputSchema=schema)

    assert "deep" in [tool["name"] for tool in client.request("tools/list").result()["tools"]]
    assert client.call("deep").text() == "done"


def test_a_batch_may_have_100_messages_and_no_more(upstream, proxy, connect):
    client = connect(proxy, "2025-03-26")
    batch = [tool_call("echo", {"n": n}, request_id=n) for n in range(101)]

    assert "100 messages" in client.post(batch).json()["error"]["message"]
    assert upstream.executions == 0
    response = client.post(batch[:100])
    response.wait_for_end()
    assert sorted(message["id"] for message in response.messages) == list(range(100))


# Rounds


def test_a_call_that_asks_for_ever_ends_after_100_rounds(upstream, proxy, connect):
    upstream.tool("nag", lambda request: {"resultType": "input_required", "inputRequests": {"again": elicitation()}})
    client = connect(proxy, capabilities={"elicitation": {}})
    call = client.call("nag")
    for number in range(100):
        client.reply(call.wait_for("elicitation/create", number), CONFIRMED)

    assert call.result()["isError"] and "limit of 100" in call.text()
    assert len(call.received("elicitation/create")) == 100


def test_a_task_that_asks_for_ever_is_cancelled_after_100_rounds(upstream, proxy, connect):
    client = connect(proxy, capabilities={"elicitation": {}})
    call = client.call("flash")
    task = upstream.wait_for_task()

    def ask_again(request):
        task.ask(**{f"question-{len(upstream.received('tasks/update'))}": elicitation()})
        return {}

    upstream.methods["tasks/update"] = ask_again
    ask_again(None)
    for number in range(100):
        client.reply(call.wait_for("elicitation/create", number), CONFIRMED)

    assert call.result()["isError"] and "limit of 100" in call.text()
    wait_until(lambda: task.cancels, "the cancel")


# Calls and sessions


@both_eras
def test_past_max_held_calls_a_call_is_not_started_until_another_ends(upstream, start_proxy, connect, revision):
    client = connect(start_proxy(upstream, max_held_calls=2), revision)
    first, _ = client.call("flash", {"board": "a"}), client.call("flash", {"board": "b"})
    upstream.wait_for_task(1)
    refusal = client.call("echo").result()

    assert "max_held_calls" in text_of(refusal)
    assert refusal["_meta"][OWN_META] == {"outcome": "not_started", "repeat": "safe"}
    assert upstream.executions == 2
    next(task for task in upstream.tasks if task.request.arguments == {"board": "a"}).complete()
    assert first.text() == "done"
    assert client.call("echo").text() == "echo"


def test_at_max_held_calls_a_held_call_can_still_be_resumed_and_rejoined(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_held_calls=1, rejoin_after_seconds=0))
    call = client.call("flash")
    call.wait_for_event_id()
    call.cut()
    assert call.resume().is_stream
    repeat = client.call("flash")
    assert repeat.response.is_stream
    upstream.wait_for_task().complete("flashed")

    assert call.text() == "flashed" and repeat.text().startswith("flashed")


def test_past_max_sessions_the_longest_idle_goes_and_a_busy_one_stays(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, max_sessions=3)
    busy = connect(proxy)
    call = busy.call("flash")
    task = upstream.wait_for_task()
    idle = [connect(proxy) for _ in range(8)]

    # A request would count as use, and this one is refused first for its version.
    wait_until(lambda: idle[0].get(headers={"MCP-Protocol-Version": "0"}).status == 404, "a drop", interval=0.2)
    assert idle[-1].request("ping").result() == busy.request("ping").result() == {}
    task.complete()
    assert call.text() == "done"


def test_when_every_session_is_busy_a_new_one_is_refused(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, max_sessions=1)
    connect(proxy).call("flash")
    upstream.wait_for_task()
    attempt = connect(proxy, initialize=False).request("initialize", {"protocolVersion": "2025-11-25"})

    assert "max_sessions" in attempt.error()["message"]


# A client that stops reading


def test_a_client_that_stops_reading_loses_the_oldest_notifications_but_not_the_answer(
    upstream, proxy, client, call_and_stop_reading
):
    count, sent = 800, threading.Event()  # 50 MiB, which is far more than the sockets buffer

    def chatter(request):
        for number in range(count):
            request.notify("notifications/message", level="info", logger=str(number), data="x" * 64 * KIB)
        sent.set()
        return "finished"

    upstream.tool("chatter", chatter)
    stalled = call_and_stop_reading(proxy, client, "chatter")
    wait_until(sent.is_set, "the upstream to send everything")
    assert client.call("echo").text() == "echo"

    lines = stalled.getresponse().read().splitlines()
    *notifications, answer = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    numbers = [int(each["params"]["logger"]) for each in notifications]
    assert text_of(answer["result"]) == "finished"
    assert numbers == sorted(set(numbers)) and numbers[-1] == count - 1 and len(numbers) < count / 2


def test_a_large_result_waits_for_a_client_that_has_stopped_reading(upstream, proxy, client, call_and_stop_reading):
    stalled = call_and_stop_reading(proxy, client, "flash")
    upstream.wait_for_task().complete("@" * 16 * MIB)
    response = stalled.getresponse()
    start = response.read(64 * KIB)

    assert client.call("echo").text() == "echo"
    assert (start + response.read()).count(b"@") == 16 * MIB


def test_a_request_left_waiting_for_input_gives_up_its_place(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, max_held_calls=1, retention_seconds=0.1)
    client = connect(proxy, capabilities={"elicitation": {}})
    upstream.methods["prompts/get"] = lambda request: None
    call = client.request("prompts/get", {"name": "setup"})
    [request] = wait_until(lambda: upstream.received("prompts/get"), "the request")
    disconnect(call, proxy)
    request.result({"resultType": "input_required", "inputRequests": {"go": elicitation()}})

    wait_until(lambda: client.call("echo").text() == "echo", "room for another call")
