"""A client without tasks makes one call and gets one answer, kept alive for as long as that takes."""

from itertools import pairwise

import pytest

from tests.support import LEGACY_REVISIONS, MODERN, TASKS, both_eras, text_result, wait_until
from tests.support.calls import verdict
from tests.support.protocol import CLIENT_INFO, PROTOCOL_VERSION

ONLY_JSON = {"Accept": "application/json"}


def rises(progress):
    return all(earlier["progress"] < later["progress"] for earlier, later in pairwise(progress))


def wait_for_status(call, message):
    call.follow_until(lambda: any(each.get("message") == message for each in call.progress), message)


# The bridge


@pytest.mark.parametrize("sse", [False, True], ids=["json upstream", "sse upstream"])
@pytest.mark.parametrize("revision", [*LEGACY_REVISIONS, MODERN])
def test_a_client_without_tasks_gets_the_result_of_one(start_upstream, start_proxy, connect, revision, sse):
    upstream = start_upstream(sse=sse)
    call = connect(start_proxy(upstream), revision).call("flash", {"board": "a"})
    task = upstream.wait_for_task()
    task.wait_for_poll()
    task.complete("flashed")

    assert call.text() == "flashed"
    assert call.answer()["id"] == call.id
    assert call.result().get("resultType") == ("complete" if revision == MODERN else None)
    assert call.response.wait_for_end() == "clean"
    assert [each.arguments for each in upstream.calls] == [{"board": "a"}]
    assert not upstream.rejections


def test_initialize_is_answered_from_discovery(client):
    assert client.initialized == {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {"listChanged": True}},
        "serverInfo": {"name": "scripted", "version": "1.0"},
        "instructions": "A scripted server.",
    }
    assert client.session_id


def test_ping_is_answered_without_the_upstream(client, upstream):
    upstream.stop()
    assert client.request("ping").result() == {}


@pytest.mark.parametrize(
    ("method", "params", "result"),
    [
        ("resources/list", {"cursor": "2"}, {"resources": [{"uri": "lab://a", "name": "a"}]}),
        ("resources/read", {"uri": "lab://a"}, {"contents": [{"uri": "lab://a", "text": "idle"}]}),
        ("prompts/get", {"name": "triage"}, {"messages": []}),
        ("completion/complete", {"argument": {"name": "board", "value": "a"}}, {"completion": {"values": ["a1"]}}),
        ("vendor/calibrate", {"probe": 3}, {"offset": 0.5}),
    ],
)
def test_an_ordinary_request_goes_up_in_the_modern_envelope(client, upstream, method, params, result):
    upstream.methods[method] = lambda request: result

    assert client.request(method, params).result() == result
    [request] = upstream.received(method)
    assert request.params == params | {"_meta": request.meta}
    assert request.meta[PROTOCOL_VERSION] == MODERN
    assert request.meta[CLIENT_INFO]["name"] == "raw-client"
    assert TASKS in request.capabilities["extensions"]


def test_a_method_that_the_upstream_lacks_is_an_error_under_http_200(client):
    call = client.request("vendor/unknown")
    assert (call.error()["code"], call.response.status) == (-32601, 200)


def test_parallel_calls_each_get_their_own_result(client, upstream):
    calls = {board: client.call("flash", {"board": board}) for board in "abcde"}
    upstream.wait_for_task(4)
    for task in reversed(upstream.tasks):
        task.complete(task.request.arguments["board"])

    assert all(call.text() == board for board, call in calls.items())


# Answering


def test_a_quick_result_is_plain_json(client):
    call = client.call("echo", {"volts": 3.3})
    assert call.result() == text_result("echo", structuredContent={"volts": 3.3})
    assert call.response.headers["content-type"] == "application/json"
    assert call.response.body.startswith(b"{")


@pytest.mark.parametrize("status", [401, 403])
def test_a_quick_refusal_keeps_its_status_and_challenge(client, upstream, status):
    challenge = {"WWW-Authenticate": upstream.challenge}
    upstream.intercept("tools/call", lambda request: request.respond(status, headers=challenge))
    response = client.call("flash").response
    assert (response.status, response.headers["www-authenticate"]) == (status, upstream.challenge)


def test_a_refusal_after_the_stream_began_is_still_an_answer(start_proxy, upstream, connect):
    upstream.tool("flash", lambda request: None)
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call("flash")
    assert call.response.is_stream
    upstream.wait_for_call().respond(401)
    assert verdict(call)["outcome"] == "not_started"


@pytest.mark.parametrize("tool", ["flash", "slow"])
def test_a_held_call_is_an_unbuffered_stream_with_keepalives(start_proxy, upstream, connect, tool):
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call(tool)
    assert call.response.is_stream
    assert call.response.headers["x-accel-buffering"] == "no"
    wait_until(lambda: len(call.response.comments) >= 3, "keepalives")
    upstream.release()
    if tool == "flash":
        upstream.wait_for_task().complete()

    assert call.text() == "done"
    assert len(call.responses) == upstream.executions == 1


def test_a_slow_tool_outlasts_the_patience_that_polls_get(start_proxy, upstream, connect):
    call = connect(start_proxy(upstream, keepalive_seconds=1, upstream_outage_seconds=0.1)).call("slow")
    wait_until(lambda: len(call.response.comments) >= 17, "more than 15 s of silence", timeout=60)
    upstream.release()
    assert call.text() == "done"


@pytest.mark.parametrize("tool", ["flash", "slow"])
@pytest.mark.parametrize(("hold", "headers"), [("json", {}), ("sse", ONLY_JSON)], ids=["setting", "accept"])
def test_a_json_response_is_kept_alive_by_whitespace(start_proxy, upstream, connect, hold, headers, tool):
    client = connect(start_proxy(upstream, keepalive_seconds=0.1, hold=hold))
    call = client.call(tool, progress=True, headers=headers)
    wait_until(lambda: len(call.response.received) >= 3, "keepalives")
    assert call.response.received.isspace()
    upstream.release()
    if tool == "flash":
        upstream.wait_for_task().complete()

    assert call.response.headers["content-type"] == "application/json"
    assert call.response.headers["x-accel-buffering"] == "no"
    assert call.response.json() == {"jsonrpc": "2.0", "id": call.id, "result": text_result("done")}


@both_eras
def test_the_upstreams_progress_and_logs_are_relayed_as_they_come(proxy, upstream, connect, revision):
    upstream.tool("measure", lambda request: None)
    call = connect(proxy, revision).call("measure", meta={"progressToken": 7})
    request = upstream.wait_for_call()
    for step in range(3):
        request.progress(step + 1, total=3, message="sampling")
        expected = {"progressToken": 7, "progress": step + 1, "total": 3, "message": "sampling"}
        assert call.wait_for("notifications/progress", step)["params"] == expected
    request.notify("notifications/message", level="info", data={"volts": 3.3})
    assert call.wait_for("notifications/message")["params"] == {"level": "info", "data": {"volts": 3.3}}
    request.result(text_result("measured"))
    assert call.text() == "measured"


# Progress


@pytest.mark.parametrize("token", ["token", 0])
def test_each_status_message_is_sent_as_progress(start_proxy, upstream, connect, token):
    call = connect(start_proxy(upstream, keepalive_seconds=600)).call("flash", meta={"progressToken": token})
    task = upstream.wait_for_task()
    for message in ("Erasing", "Writing\n\ndata: 50\u2028%", "Verifying"):
        task.status_message = message
        wait_for_status(call, message)
        task.wait_for_poll(2)
    task.complete()
    call.result()

    told = [each["message"] for each in call.progress if "message" in each]
    assert told == ["Erasing", "Writing\n\ndata: 50\u2028%", "Verifying"]
    assert {each["progressToken"] for each in call.progress} == {token}
    assert rises(call.progress)


def test_progress_rises_with_each_keepalive_though_nothing_changes(start_proxy, upstream, connect):
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call("flash", progress=True)
    upstream.wait_for_task().status_message = "Writing"
    wait_until(lambda: sum(each.get("message") == "Writing" for each in call.progress) >= 4, "repeated progress")
    assert rises(call.progress)


def test_a_slow_tool_with_no_task_gets_rising_progress_too(start_proxy, upstream, connect):
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call("slow", progress=True)
    call.wait_for("notifications/progress", 3)
    upstream.wait_for_call().progress(0, message="the upstream's own")
    wait_for_status(call, "the upstream's own")
    assert rises(call.progress)


def test_progress_still_rises_when_a_task_follows_the_upstreams_own(client, upstream):
    def report_then_defer(request):
        request.progress(500)
        task = upstream.create_task(request)
        task.status_message = "Queued"
        return task

    upstream.tool("flash", report_then_defer)
    call = client.call("flash", progress=True)
    wait_for_status(call, "Queued")
    assert call.progress[0]["progress"] == 500
    assert rises(call.progress)


def test_a_client_that_sent_no_token_gets_no_progress(start_proxy, upstream, connect):
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call("flash")
    task = upstream.wait_for_task()
    task.status_message = "Writing"
    task.wait_for_poll(3)
    task.complete()
    assert [call.answer()] == call.messages


# Modern clients with the extension


def test_a_client_with_tasks_gets_its_handle_and_does_its_own_polling(proxy, upstream, connect):
    client = connect(proxy, MODERN, tasks=True)
    handle = client.call("flash").result()
    task = upstream.wait_for_task()
    assert handle == task.handle() | {"lastUpdatedAt": handle["lastUpdatedAt"]}

    assert client.request("tasks/get", {"taskId": task.id}).result()["status"] == "working"
    task.complete("flashed")
    assert client.request("tasks/get", {"taskId": task.id}).result()["result"] == text_result("flashed")
    assert len(upstream.polls) == 2


def test_a_client_with_tasks_updates_and_cancels_them_itself(proxy, upstream, connect):
    client = connect(proxy, MODERN, tasks=True)
    task = {"taskId": client.call("flash").result()["taskId"]}
    client.request("tasks/update", task | {"inputResponses": {"go": {"action": "accept"}}}).result()
    client.request("tasks/cancel", task).result()

    assert upstream.tasks[0].answers == {"go": {"action": "accept"}}
    assert upstream.tasks[0].status == "cancelled"
    assert client.request("tasks/get", {"taskId": "other"}).error() == {"code": -32602, "message": "Task not found"}


def test_the_extension_is_added_to_a_modern_clients_own_capabilities(proxy, upstream, connect):
    capabilities = {"elicitation": {"form": {}}, "extensions": {"example.com/other": {"level": 2}}}
    connect(proxy, MODERN, capabilities=capabilities).call("echo").result()
    assert upstream.calls[0].capabilities == capabilities | {"extensions": capabilities["extensions"] | {TASKS: {}}}


# Several upstreams, and policies


def test_each_upstream_is_served_at_its_own_path(start_upstream, start_proxy, connect):
    main, lab, farm = start_upstream(), start_upstream(), start_upstream()
    proxy = start_proxy(main, upstreams={"lab": {"url": lab.url}, "farm": {"url": farm.url}})
    servers = {proxy.url: main, proxy.url_of("lab"): lab, proxy.url_of("farm"): farm}
    calls = {url: connect(url).call("flash", {"board": "a"}) for url in servers}
    for url, server in servers.items():
        server.wait_for_task().complete(url)

    assert all(call.text() == url for url, call in calls.items())
    assert [server.executions for server in servers.values()] == [1, 1, 1]
    assert proxy.get("/other/mcp").status_code == 404


def test_one_upstream_being_down_leaves_the_others_alone(start_upstream, start_proxy, connect):
    lab, farm = start_upstream(), start_upstream()
    proxy = start_proxy(upstreams={"lab": {"url": lab.url}, "farm": {"url": farm.url}})
    at_lab, at_farm = connect(proxy.url_of("lab")), connect(proxy.url_of("farm"))
    lab.stop()
    assert verdict(at_lab.call("echo"))["outcome"] == "not_started"
    assert at_farm.call("echo").text() == "echo"


def test_a_tools_policy_beats_its_upstreams_which_beats_the_global_one(start_proxy, upstream, connect):
    upstream.tool("dump", upstream.create_task)
    lab = {"url": upstream.url, "hold": "sse", "tools": {"dump": {"hold": "json"}}}
    proxy = start_proxy(upstream, hold="json", upstreams={"lab": lab})
    at_lab = connect(proxy.url_of("lab"))

    assert not connect(proxy).call("flash").response.is_stream
    assert at_lab.call("flash").response.is_stream
    assert not at_lab.call("dump").response.is_stream
