"""Legacy servers that work with a direct client, in ways that the official servers do not show."""

import asyncio
import json

import httpx
import pytest

from mcp_task_proxy.runtime.records import ALL_CALLS
from mcp_task_proxy.store import store_at
from tests.support import CONFIRMED, ROOT, elicitation, text_of, text_result, wait_until
from tests.support.calls import disconnect, verdict
from tests.support.environment import PATIENCE, Runtime
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.processes import Process
from tests.support.raw_client import is_answer

PING = {"jsonrpc": "2.0", "id": "ping-1", "method": "ping"}
PONG = {"jsonrpc": "2.0", "id": "ping-1", "result": {}}


class IntegerIdServer(LegacyTaskServer):
    def dispatch(self, request):
        is_int32 = type(request.id) is int and abs(request.id) < 2**31
        return super().dispatch(request) if is_int32 or request.id is None else request.respond(400)


class GetStreamServer(LegacyTaskServer):
    """Allows one GET stream. `accepted` answers its POST with 202, and the test sends the result on that stream."""

    def __init__(self):
        super().__init__()
        self.stream = None
        self.on_get = self._open
        self.tool("accepted", lambda request: request.respond(202))

    def _open(self, request):
        if self.stream and not (self.stream.finished or self.stream.disconnected):
            return request.respond(409)
        request.open_stream()
        self.stream = request
        return None

    def send(self, message):
        wait_until(lambda: self.stream and not self.stream.finished, "a GET stream")
        self.stream.event(message)

    def finish(self, request, text):
        self.send({"jsonrpc": "2.0", "id": request.id, "result": text_result(text)})


@pytest.fixture
def upstream(running):
    return running(GetStreamServer())


def listen(client, upstream):
    stream = client.listen()
    wait_until(lambda: upstream.stream and stream.response.status == 200, "the GET stream")
    return stream


def test_a_server_that_takes_only_integer_ids_is_called_polled_and_cancelled(running, start_proxy, connect):
    upstream = running(IntegerIdServer())
    direct, client = connect(upstream), connect(start_proxy(upstream))
    assert direct.call("echo", id="a string").response.status == 400
    assert client.call("echo", id="a string").text() == direct.call("echo").text() == "echo"

    call = client.call("flash")
    upstream.wait_for_task().complete("flashed")
    assert call.text() == "flashed"

    call = client.call("manual")
    request = upstream.wait_for_call(3)
    call.wait_for_event_id()
    call.cancel()
    assert wait_until(lambda: upstream.received("notifications/cancelled"))[0].params["requestId"] == request.id


def test_a_result_on_the_get_stream_reaches_a_direct_client(upstream, connect):
    client = connect(upstream)
    stream, call = listen(client, upstream), client.call("accepted")
    upstream.finish(upstream.wait_for_call(), "flashed")

    assert (call.response.status, stream.answer()["id"], stream.text()) == (202, call.id, "flashed")


@pytest.mark.parametrize("client_listens", [True, False])
def test_results_on_the_get_stream_reach_their_own_calls(upstream, client, client_listens):
    stream = listen(client, upstream) if client_listens else None
    calls = [client.call("accepted", {"board": board}) for board in "ab"]
    upstream.wait_for_call(1)
    for request in reversed(upstream.calls):
        upstream.finish(request, f"flashed {request.arguments['board']}")

    assert [call.text() for call in calls] == ["flashed a", "flashed b"]
    assert upstream.executions == 2
    if stream:
        upstream.stream.notify("notifications/tools/list_changed")
        stream.wait_for("notifications/tools/list_changed")
        assert not any(map(is_answer, stream.messages))
    else:
        wait_until(lambda: upstream.stream.disconnected, "the proxy to leave the stream to the client")


def test_what_comes_on_the_get_stream_goes_to_a_call_and_not_to_a_pending_poll(upstream, proxy, connect):
    client, polls = connect(proxy, capabilities={"elicitation": {}}), []
    upstream.methods["tasks/get"] = polls.append
    client.call("flash")
    wait_until(lambda: polls, "a poll that stays unanswered")
    call = client.call("accepted")
    upstream.send({"jsonrpc": "2.0", "id": "question-1", **elicitation()})
    upstream.stream.notify("notifications/message", level="info", data="erasing")

    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    assert upstream.wait_for_reply().message == {"jsonrpc": "2.0", "id": "question-1", "result": CONFIRMED}
    assert call.wait_for("notifications/message")["params"]["data"] == "erasing"


def test_a_result_on_the_get_stream_may_overtake_the_202(upstream, client):
    def answer_first(request):
        upstream.finish(request, "flashed")
        request.respond(202)

    upstream.tool("quick", answer_first)
    listen(client, upstream)

    assert client.call("quick").text() == "flashed"


def test_the_get_stream_is_opened_again_if_it_ends_before_the_result(upstream, client):
    call = client.call("accepted")
    wait_until(lambda: upstream.stream).end()
    upstream.finish(upstream.calls[0], "flashed")

    assert call.text() == "flashed"


def test_a_result_on_the_get_stream_counts_while_the_calls_own_stream_is_being_resumed(upstream, client):
    listen(client, upstream)
    call = client.call("manual")
    upstream.wait_for_call().write(b"id: 1\ndata:\n\n")
    upstream.calls[0].end()
    wait_until(lambda: any("last-event-id" in each.headers for each in upstream.requests), "a resume")
    upstream.finish(upstream.calls[0], "flashed")

    assert call.text() == "flashed"


def test_a_relayed_request_gets_its_202_and_its_answer_on_the_get_stream(upstream, client):
    upstream.methods["resources/read"] = lambda request: request.respond(202)
    stream, read = listen(client, upstream), client.request("resources/read", {"uri": "log://a"})
    assert read.response.status == 202
    upstream.send({"jsonrpc": "2.0", "id": read.id, "result": {"contents": []}})

    assert stream.answer() == {"jsonrpc": "2.0", "id": read.id, "result": {"contents": []}}


def test_a_202_from_a_server_with_no_get_stream_leaves_the_outcome_unknown(upstream, client):
    upstream.on_get = lambda request: request.respond(405)
    call = client.call("accepted")

    assert verdict(call)["outcome"] == "unknown"
    assert "HTTP 202" in text_of(call.result())


@pytest.mark.parametrize("on_get_stream", [False, True])
def test_a_ping_during_a_call_reaches_a_direct_client_which_answers_it(upstream, connect, on_get_stream):
    client = connect(upstream)
    stream, call = listen(client, upstream), client.call("manual")
    request = upstream.wait_for_call()
    (upstream.stream if on_get_stream else request).event(PING)

    client.reply((stream if on_get_stream else call).wait_for("ping"), {})
    reply = upstream.wait_for_reply()
    assert (reply.message, reply.headers["mcp-session-id"]) == (PONG, client.session_id)
    request.result(text_result("flashed"))
    assert call.text() == "flashed"


@pytest.mark.parametrize("on_get_stream", [False, True])
@pytest.mark.parametrize("situation", ["held as JSON", "client away"])
def test_a_ping_during_a_call_is_answered(upstream, start_proxy, connect, situation, on_get_stream):
    proxy = start_proxy(upstream, hold="json" if situation == "held as JSON" else "sse")
    client = connect(proxy)
    stream, call = listen(client, upstream), client.call("manual")
    request = upstream.wait_for_call()
    wait_until(lambda: call.response.received, "the response to begin")
    if situation == "client away":
        call.wait_for_event_id()
        stream.cut()
        disconnect(call, proxy)

    (upstream.stream if on_get_stream else request).event(PING)

    reply = upstream.wait_for_reply()
    assert (reply.message, reply.headers["mcp-session-id"]) == (PONG, client.session_id)
    request.result(text_result("flashed"))
    assert call.text() == "flashed"
    assert not call.received("ping") and len(upstream.replies) == 1


def test_probes_leave_no_session_on_a_server_that_opens_one_for_each(cleanup, tmp_path, start_proxy, connect):
    server = Process(tmp_path)
    server.command = [*Runtime(ROOT / "tests/support/legacy_server.py", "mcp-1.16").command(), server.port, "json"]
    cleanup.callback(server.spawn().kill)

    def live_sessions():
        return httpx.get(f"{server.origin}/sessions", trust_env=False, verify=False, timeout=PATIENCE).json()

    direct = {connect(server.wait_until_ready()).session_id for _ in range(2)}
    assert set(live_sessions()) == direct
    proxy = start_proxy(server)
    proxied = {connect(proxy).session_id for _ in range(10)}

    assert set(live_sessions()) == direct | proxied and len(proxied) == 10


def test_the_one_session_of_a_server_that_names_it_in_every_answer_is_not_ended(upstream, proxy, connect):
    def refuse(request):
        request.respond(400, headers={"Mcp-Session-Id": first.session_id})

    first = connect(proxy)
    upstream.intercept("server/discover", *[refuse] * 4)
    connect(proxy)
    connect(proxy)

    assert not upstream.deletes
    assert first.call("echo").text() == "echo"


def test_a_plain_call_that_the_last_release_sent_is_resumed_by_its_string_id(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    call = connect(proxy).call("manual")
    upstream.wait_for_call().write(b"id: 1\ndata:\n\n")
    upstream.calls[0].notify("notifications/message")
    call.wait_for("notifications/message")
    proxy.stop()

    async def store_as_format_2():
        store = store_at(proxy.settings["store_url"])
        try:
            [entry] = await store.read(await store.find(ALL_CALLS))
            record = json.loads(entry.value)
            del record["request_number"]
            await store.write([entry._replace(value=json.dumps(record | {"format": 2}).encode())])
        finally:
            await store.close()
        return record["id"]

    call_id = asyncio.run(store_as_format_2())
    proxy.start()
    call.resume()
    upstream.send({"jsonrpc": "2.0", "id": f"mcp-task-proxy-{call_id}", "result": text_result("flashed")})

    assert (call.text(), upstream.executions) == ("flashed", 1)
