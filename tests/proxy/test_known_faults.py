"""Faults that other MCP proxies have shipped, one test for each kind."""

import gzip
import json
import threading

import httpx
import pytest
import respx

from tests.support import CONFIRMED, MODERN, both_eras, elicitation, text_result, wait_until
from tests.support.calls import verdict
from tests.support.exchange import encode

JSON = "application/json"
EVENTS = "text/event-stream"


def answer_to(request, result):
    return {"jsonrpc": "2.0", "id": request.id, "result": {"resultType": "complete", **result}}


@both_eras
def test_a_call_that_is_read_and_then_dropped_runs_once_with_an_unknown_outcome(connect, proxy, upstream, revision):
    upstream.tool("flash", lambda request: request.drop())
    client = connect(proxy, revision)
    client.call("echo").result()  # HTTP libraries retry by themselves on a reused connection
    facts = verdict(client.call("flash"))
    assert (facts["outcome"], facts["repeat"]) == ("unknown", "runs_again")
    assert [request.params["name"] for request in upstream.calls] == ["echo", "flash"]


def test_polls_that_time_out_and_fail_still_lead_to_the_result(start_proxy, connect):
    def answering(**result):
        def answer(request):
            return httpx.Response(
                200, json={"jsonrpc": "2.0", "id": json.loads(request.content)["id"], "result": result}
            )

        return answer

    completed = answering(resultType="complete", taskId="t", status="completed", result=text_result("flashed"))
    faults = iter([httpx.ReadTimeout("no answer"), httpx.Response(503)])
    router = respx.Router()
    calls = router.post(json__method="tools/call")
    calls.side_effect = answering(resultType="task", taskId="t", status="working")

    def poll(request):
        if isinstance(fault := next(faults, None), Exception):
            raise fault
        return fault or completed(request)

    polls = router.post(json__method="tasks/get").mock(side_effect=poll)
    proxy = start_proxy(upstream_url="http://127.0.0.1:9/mcp", transport=httpx.MockTransport(router.async_handler))
    assert connect(proxy, MODERN).call("flash").text() == "flashed"
    assert (calls.call_count, polls.call_count) == (1, 3)


@pytest.mark.parametrize("cancelled", ["1", 1, 0], ids=repr)
def test_ids_that_look_alike_are_echoed_answered_and_cancelled_apart(client, upstream, cancelled):
    calls = {}
    for index, request_id in enumerate(["1", 1, 0]):
        calls[request_id] = (client.call("flash", {"board": index}, id=request_id), upstream.wait_for_task(index))
    call, task = calls.pop(cancelled)
    call.cancel()
    wait_until(lambda: task.cancels)
    assert verdict(call)["outcome"] == "cancelled" and call.answer()["id"] == cancelled
    for request_id, (call, task) in calls.items():
        task.complete(repr(request_id))
        assert (call.text(), repr(call.answer()["id"]), task.cancels) == (repr(request_id), repr(request_id), [])


@pytest.mark.parametrize("sessions", [1, 2])
def test_two_concurrent_calls_with_one_id_are_answered_and_cancelled_apart(connect, proxy, upstream, sessions):
    clients = [connect(proxy) for _ in range(sessions)]
    first, first_task = clients[0].call("flash", id=7), upstream.wait_for_task(0)
    second, second_task = clients[-1].call("flash", id=7), upstream.wait_for_task(1)
    second.cancel()
    assert verdict(second)["taskId"] == second_task.id
    wait_until(lambda: second_task.cancels)
    first_task.complete("flashed")
    assert (first.text(), first.answer()["id"], first_task.cancels) == ("flashed", 7, [])


@both_eras
def test_vendor_meta_unknown_fields_and_nulls_pass_both_ways(connect, proxy, upstream, revision):
    extras = {"unknown": {"nothing": None}, "nothing": None}
    meta = {"com.example/trace": {"span": None}, "com.example/nothing": None}
    call = connect(proxy, revision).call("flash", {"image": None}, meta=meta, params=extras)
    task = upstream.wait_for_task()
    assert task.request.params.items() >= (extras | {"arguments": {"image": None}}).items()
    assert task.request.meta.items() >= meta.items()
    result = {"content": [{"type": "text", "text": "flashed", **extras}], "_meta": meta, **extras}
    task.complete(result)
    assert {key: value for key, value in call.result().items() if key != "resultType"} == result


@both_eras
def test_the_clients_version_session_and_event_id_stop_at_the_proxy(connect, proxy, upstream, revision):
    stray = {"Mcp-Session-Id": "stray"} if revision == MODERN else {}
    call = connect(proxy, revision).call("flash", headers={"Last-Event-ID": "stale", **stray})
    task = upstream.wait_for_task()
    call.wait_for_event_id()
    call.cut()
    assert call.resume().status == 200
    task.wait_for_poll()
    task.complete()
    call.result()
    for request in upstream.requests:
        assert request.headers["mcp-protocol-version"] == MODERN
        assert "mcp-session-id" not in request.headers and "last-event-id" not in request.headers


def test_a_cookie_follows_its_own_call_and_no_other(connect, proxy, upstream):
    def stick(request):
        request.response_headers["Set-Cookie"] = "backend=one; Path=/"
        return upstream.create_task(request)

    upstream.tool("sticky", stick)
    connect(proxy, token="alice").call("sticky")
    upstream.wait_for_task().wait_for_poll()
    connect(proxy, token="bob").call("flash")
    upstream.wait_for_task(1).wait_for_poll(2)
    assert {poll.headers.get("cookie") for poll in upstream.tasks[0].polls} == {"backend=one"}
    bobs = [request for request in upstream.requests if request.headers["authorization"] == "Bearer bob"]
    assert {request.headers.get("cookie") for request in bobs} == {None}


def test_a_trailing_slash_is_served_without_a_redirect(connect, proxy):
    call = connect(proxy.url + "/").call("echo")
    assert (call.text(), call.response.status) == ("echo", 200)


@pytest.mark.parametrize(("accept", "served"), [("*/*", JSON), (JSON, JSON), (None, JSON), (EVENTS, EVENTS)])
def test_any_usable_accept_header_is_served_in_a_type_it_accepts(connect, proxy, upstream, accept, served):
    client = connect(proxy, headers={"Accept": accept})
    quick, held = client.call("echo"), client.call("flash")
    assert quick.response.headers["content-type"] == held.response.headers["content-type"] == served
    upstream.wait_for_task().complete("flashed")
    assert (quick.text(), held.text()) == ("echo", "flashed")


@both_eras
@pytest.mark.parametrize(("kind", "layout"), [(JSON, b"%b"), (EVENTS, b"data: %b\n\n")], ids=["json", "sse"])
def test_only_decodable_encodings_are_offered_and_none_goes_stale(connect, proxy, upstream, revision, kind, layout):
    def compress(request):
        body = gzip.compress(layout % encode(answer_to(request, text_result("x" * 10_000))))
        request.respond(200, body, {"Content-Type": kind, "Content-Encoding": "gzip"})

    upstream.tool("dump", compress)
    call = connect(proxy, revision, headers={"Accept-Encoding": "br, zstd, gzip"}).call("dump")
    assert call.text() == "x" * 10_000
    assert upstream.calls[0].headers["accept-encoding"] == "gzip"
    headers, size = call.response.headers, len(call.response.body)
    assert "content-encoding" not in headers and int(headers.get("content-length", size)) == size


def test_unusual_but_legal_sse_gives_one_response(client, upstream):
    def trickle(request):
        for byte in b"id:0\r\ndata:\r\n\r\n:hi\r\ndata:%b\r\n\r\n" % encode(answer_to(request, text_result("é✓"))):
            request.write(bytes([byte]))
        request.end()

    upstream.tool("trickle", trickle)
    call = client.call("trickle")
    call.response.wait_for_end()
    assert call.messages == [{"jsonrpc": "2.0", "id": call.id, "result": text_result("é✓")}]


def test_unicode_line_separators_in_a_result_stay_intact(client, upstream):
    upstream.sse = True
    call = client.call("flash")
    assert call.response.is_stream
    upstream.wait_for_task().complete("a\u2028b\u2029c\u0085d")
    assert call.text() == "a\u2028b\u2029c\u0085d"


@pytest.mark.parametrize("invent", [lambda real: real[:-4] + "0000", lambda real: "made-up"], ids=["alike", "foreign"])
def test_an_unknown_session_with_a_valid_token_is_404_and_not_forwarded(start_proxy, connect, upstream, invent):
    client = connect(start_proxy(upstream, auth_tokens=["valid"]), token="valid")
    client.session_id = invent(client.session_id)
    upstream.requests.clear()
    assert [client.call("echo").response.status, client.get().status, client.delete().status] == [404] * 3
    assert upstream.requests == []


def test_abandoned_sessions_are_dropped_but_not_one_with_a_running_call(start_proxy, connect, upstream):
    limit = 3
    proxy = start_proxy(upstream, max_sessions=limit)
    busy = connect(proxy)
    call = busy.call("flash")
    task = upstream.wait_for_task()
    abandoned = [connect(proxy) for _ in range(100)]

    def more_than_the_limit_are_gone():
        # A ping renews a session, so each is tried only once.
        sample = [abandoned.pop(0) for _ in range(limit + 1)]
        return all(client.request("ping").response.status == 404 for client in sample)

    wait_until(more_than_the_limit_are_gone, "sessions to be dropped", interval=1)
    assert sum(client.request("ping").response.status == 200 for client in abandoned) <= limit
    assert busy.request("ping").result() == {}
    task.complete("flashed")
    assert call.text() == "flashed"


def test_a_cancel_before_the_task_id_is_sent_once_it_is_known(client, upstream):
    cancelled = threading.Event()
    upstream.tool("flash", lambda request: cancelled.wait(30) and upstream.create_task(request))
    call = client.call("flash")
    upstream.wait_for_call()
    call.cancel()
    assert verdict(call)["outcome"] == "cancelled"
    cancelled.set()
    task = upstream.wait_for_task()
    wait_until(lambda: task.cancels and task.polls and task.polls[-1].at > task.cancels[0].at)
    assert (task.status, len(upstream.cancels)) == ("cancelled", 1)


@both_eras
@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.respond(502, b"<html><h1>Bad Gateway</h1></html>", {"Content-Type": "text/html"}),
        lambda request: request.notify("notifications/message", level="info", data="starting") or request.end(),
    ],
    ids=["html 502", "stream with no response"],
)
def test_an_upstream_that_gives_no_response_leads_to_one_final_answer(connect, proxy, upstream, revision, fault):
    upstream.tool("flash", fault)
    call = connect(proxy, revision).call("flash")
    assert verdict(call)["outcome"] == "unknown"
    assert call.response.wait_for_end() == "clean"
    assert sum("id" in message for message in call.messages) == upstream.executions == 1


def test_a_client_with_no_get_stream_is_asked_once_on_the_calls_stream(connect, proxy, upstream):
    client = connect(proxy, capabilities={"elicitation": {}})
    call = client.call("flash")
    task = upstream.wait_for_task()
    task.ask(confirm=elicitation())
    question = call.wait_for("elicitation/create")
    task.wait_for_poll(3)
    client.reply(question, CONFIRMED)
    wait_until(lambda: task.answers)
    task.complete()
    call.result()
    assert call.responses[0].messages == [question, call.answer()]


@pytest.mark.parametrize(
    "result",
    [
        {"structuredContent": {"volts": 3.3}},
        text_result("No probe", isError=True),
        {"structuredContent": {"volts": "?"}},
    ],
    ids=["only structured", "an error", "against the schema"],
)
def test_results_are_passed_on_and_never_validated_away(client, upstream, result):
    schema = {"type": "object", "properties": {"volts": {"type": "number"}}, "required": ["volts"]}
    upstream.tool("measure", upstream.create_task, outputSchema=schema)
    client.request("tools/list").result()
    call = client.call("measure")
    upstream.wait_for_task().complete(result)
    assert call.result() == {"content": []} | result


def test_a_public_host_is_accepted_once_configured(start_proxy, connect, proxy, upstream):
    public = {"Host": "mcp.lab.example"}
    refused = connect(proxy, MODERN, headers=public).call("echo").response
    assert refused.status == 403 and b"allowed_hosts" in refused.body
    configured = start_proxy(upstream, allowed_hosts=["mcp.lab.example"])
    assert connect(configured, headers=public).call("echo").text() == "echo"


@both_eras
def test_each_progress_event_arrives_before_the_next_is_sent(connect, proxy, upstream, revision):
    upstream.tool("measure", lambda request: None)
    call = connect(proxy, revision).call("measure", progress=True)
    request = upstream.wait_for_call()
    for step in range(1, 5):
        request.progress(step, total=4)
        # Sooner than the next keepalive, which would flush a buffer.
        call.follow_until(lambda step=step: len(call.progress) == step, "progress", timeout=5)
    request.result(text_result("done"))
    assert call.text() == "done"
    assert [(each["progress"], each["total"]) for each in call.progress] == [(1, 4), (2, 4), (3, 4), (4, 4)]
