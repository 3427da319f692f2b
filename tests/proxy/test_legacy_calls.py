"""A tool call to a legacy upstream is held like any other, as a task of 2025-11-25 where the server offers one."""

import pytest

from mcp_task_proxy.upstream import legacy_session
from tests.support import CONFIRMED, LEGACY_REVISIONS, OLD_REVISION, elicitation, text_result, wait_until
from tests.support.calls import (
    disconnect,
    metric,
    outcome_and_repeat,
    rejoined_text,
    start_flash,
    wait_for_ending,
    wait_for_keepalives,
)
from tests.support.legacy_task_server import RELATED_TASK, LegacyTaskServer

QUESTION = {"jsonrpc": "2.0", "id": 0, **elicitation("Erase?")}
PRIMING = b"id: 1\nretry: 10\ndata:\n\n"
LOCKED = {"lock": ["board"]}


@pytest.fixture
def start_upstream(running):
    return lambda **options: running(LegacyTaskServer(**options))


def hand_off(client, tool):
    call = client.call(tool)
    assert outcome_and_repeat(call) == ("still_running", "joins")


def join(client, proxy, tool):
    call = client.call(tool)
    wait_until(lambda: metric(proxy, "rejoins_total"), "the call to rejoin")
    return call


# Plain calls


@pytest.mark.parametrize("stateless", [False, True])
def test_a_slow_call_is_rotated_with_the_proxys_event_ids(start_upstream, start_proxy, connect, stateless):
    upstream = start_upstream(stateless=stateless)
    call = connect(start_proxy(upstream, max_stream_seconds=0.3)).call("slow")
    call.follow_until(lambda: len(call.responses) > 2, "two resumes")
    upstream.release()

    assert (call.text(), upstream.executions) == ("done", 1)
    assert {request.http_method for request in upstream.requests} == {"POST"}


@pytest.mark.parametrize("tool", ["slow", "flash"])
def test_a_repeat_on_a_new_session_joins_after_a_hand_off_and_a_delete(upstream, start_proxy, connect, tool):
    proxy = start_proxy(upstream, max_stream_seconds=0.5)
    first = connect(proxy, OLD_REVISION)
    hand_off(first, tool)
    assert first.delete().status == 200
    call = join(connect(proxy), proxy, tool)
    assert not upstream.deletes
    upstream.release() if tool == "slow" else upstream.tasks[0].complete("done")

    assert (rejoined_text(call), upstream.executions) == ("done", 1)
    assert wait_until(lambda: upstream.deletes)[0].headers["mcp-session-id"] == first.session_id


def test_a_deliberate_repeat_runs_again(upstream, client):
    assert [client.call("echo").text() for _ in range(2)] == ["echo"] * 2
    assert upstream.executions == 2


def test_the_client_is_known_by_the_name_that_it_gave_at_initialize(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, max_stream_seconds=0.3, clients={"raw": {"match": "raw-client", "resumes": False}})
    client = connect(proxy)
    proxy.restart()
    hand_off(client, "slow")


def test_a_cancel_reaches_the_server_by_the_id_that_it_knows(upstream, client):
    call = client.call("manual")
    running = upstream.wait_for_call()
    assert call.cancel().status == 202

    [cancel] = wait_until(lambda: upstream.received("notifications/cancelled"), timeout=4)
    assert (cancel.params["requestId"], cancel.headers["mcp-session-id"]) == (running.id, client.session_id)


def test_a_cancel_that_is_a_timeout_leaves_the_call_running(upstream, proxy, client):
    call = client.call("slow")
    upstream.wait_for_call()
    call.cancel("Request timed out")
    repeat = join(client, proxy, "slow")
    upstream.release()

    assert (rejoined_text(repeat), upstream.executions) == ("done", 1)
    assert not upstream.received("notifications/cancelled")


def test_a_cancel_of_a_relayed_request_is_relayed(upstream, client):
    upstream.methods["resources/read"] = lambda request: None
    call = client.request("resources/read", {"uri": "lab://a"})
    call.cancel()

    assert upstream.received("notifications/cancelled")[0].params["requestId"] == call.id


def test_a_session_that_the_server_has_lost_gets_its_404(upstream, client):
    upstream.sessions.clear()
    response = client.call("echo").response

    assert (response.status, response.json()["error"]["message"]) == (404, "Session not found")


def test_a_call_past_max_held_calls_is_refused(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_held_calls=1))
    client.call("slow")
    upstream.wait_for_call()

    assert outcome_and_repeat(client.call("echo")) == ("not_started", "safe")
    assert client.request("ping").result()


def test_a_renewed_token_reaches_its_call_and_a_refused_one_does_not(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"old": "alice", "new": "alice"})
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    client = connect(proxy, token="old")
    call = client.call("slow")
    call.wait_for_event_id()
    disconnect(call, proxy)
    upstream.release()
    wait_for_ending(proxy)

    client.token = "forged"
    assert client.get(call.last_event_id).status == 401
    client.token = "new"
    assert call.text() == "done"


def test_the_session_id_is_neither_stored_nor_logged(upstream, start_proxy, connect, caplog):
    caplog.set_level("DEBUG", "mcp_task_proxy")
    proxy = start_proxy(upstream)
    _, task = start_flash(connect(proxy), upstream)
    proxy.stop()
    stored = b"".join(path.read_bytes() for path in proxy.folder.glob("store.db*") if path.is_file())

    assert task.id.encode() in stored
    assert b"secret-session" not in stored + caplog.text.encode()


# What the server sends meanwhile


def test_notifications_and_requests_pass_as_they_are_and_so_do_replies(upstream, client):
    call = client.call("manual", progress=True)
    running = upstream.wait_for_call()
    running.progress(1, total=2)
    running.event(QUESTION)

    assert call.wait_for("elicitation/create") == QUESTION
    assert call.progress[0]["total"] == 2
    assert client.reply(QUESTION, CONFIRMED).status == 202
    assert upstream.wait_for_reply().message == {"jsonrpc": "2.0", "id": 0, "result": CONFIRMED}
    running.result(text_result("erased"))
    assert call.text() == "erased"


def test_a_repeat_is_asked_only_what_is_open_and_its_reply_goes_to_the_first_session(upstream, proxy, client, connect):
    call = client.call("manual")
    running = upstream.wait_for_call()
    for id in (0, 1, 2):
        running.event(QUESTION | {"id": id})
    running.notify("notifications/cancelled", requestId=1)
    call.wait_for("notifications/cancelled")
    client.reply(QUESTION, CONFIRMED)
    disconnect(call, proxy)

    second = connect(proxy)
    repeat = join(second, proxy, "manual")
    accepted = second.reply(repeat.wait_for("elicitation/create"), CONFIRMED)
    assert "mcp-session-id" not in accepted.headers  # the TypeScript SDK would move to that session
    assert [(each.id, each.headers["mcp-session-id"]) for each in upstream.replies] == [
        (0, client.session_id),
        (2, client.session_id),
    ]


@pytest.mark.parametrize("end", ["drop", "end"])
def test_a_stream_with_event_ids_is_resumed(upstream, client, end):
    def go_on(request):
        request.write(b"id: 2\ndata:\n\n")
        getattr(request, end)()

    def finish(request):
        request.event({"jsonrpc": "2.0", "id": running.id, "result": text_result("replayed")})
        request.end()

    steps = iter([lambda request: request.respond(502), lambda request: request.respond(409), go_on, finish])
    upstream.on_get = lambda request: next(steps)(request)
    call = client.call("manual")
    running = upstream.wait_for_call()
    running.write(PRIMING)
    getattr(running, end)()

    assert (call.text(), upstream.executions) == ("replayed", 1)
    assert [each.headers["last-event-id"] for each in upstream.requests if each.http_method == "GET"] == list("1112")


@pytest.mark.parametrize("status", [404, 405, None])
def test_a_stream_that_cannot_be_resumed_leaves_the_outcome_unknown(upstream, start_proxy, connect, status):
    upstream.on_get = lambda request: request.respond(status)
    call = connect(start_proxy(upstream, upstream_outage_seconds=0.2)).call("manual")
    running = upstream.wait_for_call()
    running.write(PRIMING)
    running.end() if status else upstream.stop()

    assert outcome_and_repeat(call) == ("unknown", "runs_again")


@pytest.mark.parametrize("ending", ["answered", "cancelled", "forgotten"])
def test_a_plain_call_with_event_ids_survives_a_restart(upstream, start_proxy, connect, ending):
    def replay(request):
        assert (request.headers["last-event-id"], request.headers["mcp-session-id"]) == ("1", client.session_id)
        if ending == "forgotten":
            return request.respond(404)
        request.event({"jsonrpc": "2.0", "id": "another", "error": {"code": 1, "message": "Of another request"}})
        return request.event(QUESTION)

    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    client = connect(proxy)
    call = client.call("manual")
    running = upstream.wait_for_call()
    running.write(PRIMING)
    running.notify("notifications/message")
    call.wait_for("notifications/message")
    upstream.on_get = replay
    proxy.restart()

    if ending == "forgotten":
        assert outcome_and_repeat(call) == ("vanished", "runs_again")
        return
    call.wait_for("elicitation/create")
    [resumed] = [request for request in upstream.requests if request.http_method == "GET"]
    if ending == "answered":
        resumed.event({"jsonrpc": "2.0", "id": running.id, "result": text_result("replayed")})
        assert (call.text(), upstream.executions) == ("replayed", 1)
    else:
        call.cancel()
        assert wait_until(lambda: upstream.received("notifications/cancelled"))[0].params["requestId"] == running.id
        wait_until(lambda: resumed.disconnected)


def test_a_resumed_stream_that_delivers_nothing_is_opened_again(upstream, client, monkeypatch):
    monkeypatch.setattr(legacy_session, "_FIRST_STREAM_SECONDS", 0.1)
    call = client.call("manual")
    running = upstream.wait_for_call()
    replays = iter([{"method": "notifications/message"}, {"id": running.id, "result": text_result("replayed")}])
    upstream.on_get = lambda request: request.event({"jsonrpc": "2.0", **next(replays)})
    running.write(PRIMING)
    running.end()

    assert call.text() == "replayed"


@pytest.mark.parametrize("accept", ["application/json", "application/json, text/event-stream"])
def test_the_calls_in_a_batch_are_held_and_the_rest_is_relayed(upstream, start_proxy, connect, accept):
    proxy = start_proxy(upstream, max_stream_seconds=0.5)
    client = connect(proxy, "2025-03-26")
    batch = [
        {"id": 1, "method": "tools/call", "params": {"name": "slow"}},
        {"id": 2, "method": "tools/list"},
        {"method": "notifications/roots/list_changed"},
    ]
    response = client.post([{"jsonrpc": "2.0", **each} for each in batch], headers={"Accept": accept})
    assert response.wait_for_end() == "clean"
    results = {each["id"]: each["result"] for each in response.messages}

    assert "still running" in results[1]["content"][0]["text"]
    assert results[2]["tools"][0]["execution"] == {"taskSupport": "optional"}
    assert upstream.received("notifications/roots/list_changed")
    upstream.release()
    assert (rejoined_text(client.call("slow")), upstream.executions) == ("done", 1)


# Tasks


@pytest.mark.parametrize("sse", [False, True])
@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_a_required_task_is_shown_as_optional_and_followed(start_upstream, start_proxy, connect, revision, sse):
    upstream = start_upstream(sse=sse)
    client = connect(start_proxy(upstream), revision)
    assert client.request("tools/list").result()["tools"][0]["execution"] == {"taskSupport": "optional"}
    call, task = start_flash(client, upstream, {"n": 1})
    task.wait_for_poll()
    task.complete("flashed")

    assert call.text() == "flashed"
    assert RELATED_TASK not in call.result().get("_meta", {})
    assert (task.request.arguments, len(upstream.received("tools/list"))) == ({"n": 1}, 1)


@pytest.mark.parametrize(("capabilities", "as_task"), [(None, True), ({"tools": {}}, False)])
def test_an_optional_task_is_made_only_if_the_server_has_tasks(upstream, proxy, connect, capabilities, as_task):
    upstream.capabilities = capabilities or upstream.capabilities
    upstream.tool("either", lambda request: "done", execution={"taskSupport": "optional"})
    client = connect(proxy)

    assert (client.call("either").text(), client.call("echo").text()) == ("done", "echo")
    assert ["task" in each.params for each in upstream.calls] == [as_task, False]


def test_a_tool_that_has_come_to_need_a_task_is_called_again_as_one(upstream, client):
    client.call("echo").result()
    upstream.tool("echo", upstream.create_task, execution={"taskSupport": "required"})
    call = client.call("echo")
    upstream.wait_for_task().complete("as a task")

    assert (call.text(), upstream.executions) == ("as a task", 2)


def test_a_tools_own_error_about_tasks_does_not_run_it_again(upstream, client):
    upstream.tool("odd", lambda request: text_result("A helper requires task augmentation", isError=True))

    assert client.call("odd").result()["isError"]
    assert upstream.executions == 1


def test_each_ending_of_a_task_is_told(upstream, client):
    call, task = start_flash(client, upstream)
    task.complete("No such board", isError=True)
    assert (call.text(), call.result()["isError"]) == ("No such board", True)

    call, task = start_flash(client, upstream)
    task.fail("The probe broke")
    assert outcome_and_repeat(call) == ("failed", "runs_again")
    assert "The probe broke" in call.text()

    call, task = start_flash(client, upstream)
    call.cancel()
    wait_until(lambda: task.status == "cancelled")
    assert not upstream.received("notifications/cancelled")


def test_a_tasks_request_comes_by_tasks_result(upstream, client):
    call, task = start_flash(client, upstream)
    task.ask(erase=elicitation("Erase?"))
    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    assert upstream.wait_for_reply().id == "erase"
    task.wait_for_poll(2)
    assert len(upstream.received("tasks/result")) == 1
    task.complete("erased")

    assert call.text() == "erased"


def test_the_wait_for_a_tasks_requests_ends_with_its_call(upstream, client):
    call, task = start_flash(client, upstream)
    task.ask(erase=elicitation("Erase?"))
    call.wait_for("elicitation/create")
    upstream.intercept("tasks/get", lambda request: {"taskId": task.id, "status": "cancelled"})

    assert outcome_and_repeat(call)[0] == "cancelled"
    wait_until(lambda: upstream.received("tasks/result")[0].disconnected)


def test_a_task_survives_a_kill_once_its_client_brings_the_session_back(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream)
    client = connect(proxy)
    call, task = start_flash(client, upstream)
    call.wait_for_event_id()
    proxy.kill()
    task.complete("flashed")
    proxy.spawn().wait_until_ready()

    assert (call.text(), upstream.executions) == ("flashed", 1)
    assert {each.headers["mcp-session-id"] for each in upstream.polls} == {client.session_id}


def test_after_a_restart_a_new_session_waits_for_a_task_that_only_the_old_one_can_see(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, keepalive_seconds=0.05)
    first = connect(proxy)
    _, task = start_flash(first, upstream)
    proxy.restart()
    repeat = join(connect(proxy), proxy, "flash")
    task.complete("flashed")
    wait_for_keepalives(repeat, 3)
    assert not repeat.answered
    first.request("ping").result()

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


def test_a_task_that_outlives_its_session_is_followed_in_another(start_upstream, start_proxy, connect):
    upstream = start_upstream(tasks_outlive_sessions=True)
    call, task = start_flash(connect(start_proxy(upstream)), upstream)
    upstream.sessions.clear()
    task.complete("flashed")

    assert call.text() == "flashed"
    assert not upstream.sessions


def test_a_client_that_asks_for_a_task_is_relayed_untouched(upstream, proxy, client):
    call = client.call("flash", params={"task": {"ttl": 5}})

    assert call.result()["task"]["taskId"] == "task-0"
    assert upstream.calls[0].body == call.response.request.content
    assert client.request("tasks/get", {"taskId": "task-0"}).result()["status"] == "working"
    assert (metric(proxy, "polls_total"), metric(proxy, "held_calls")) == (0, 0)


def test_a_clients_own_task_is_followed_for_its_lock(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, **LOCKED)
    client = connect(proxy)
    assert client.call("flash", {"board": 1}, params={"task": {"ttl": 5}}).result()["task"]["taskId"] == "task-0"
    assert upstream.calls[0].params["task"] == {"ttl": 5}
    assert outcome_and_repeat(client.call("echo", {"board": 1})) == ("not_started", "safe")
    upstream.tasks[0].complete()
    wait_until(lambda: metric(proxy, "calls_total", outcome="completed"))

    assert client.call("echo", {"board": 1}).text() == "echo"
