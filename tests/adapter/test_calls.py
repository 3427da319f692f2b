"""What a client of `adapt` sees of a stdio server."""

import json

import pytest

from tests.support import MODERN, ROOT, TASKS, text_of, wait_until
from tests.support.environment import Runtime

from .conftest import CAN_ANSWER, IN_DOUBT

ANSWER = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"%s"}]}}'


def test_the_server_is_shown_as_a_modern_one_with_tasks(adapter, task_client):
    discovered = task_client(adapter).request("server/discover").result()
    assert discovered["supportedVersions"] == [MODERN]
    assert discovered["capabilities"]["extensions"] == {TASKS: {}}
    assert discovered["instructions"] == "Mind the cable."
    assert discovered["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "bench"


def test_all_clients_share_one_session_for_tools_prompts_and_resources(adapter, task_client):
    assert task_client(adapter).request("tools/list").result()["tools"][0]["x-vendor"] == 1
    assert task_client(adapter).request("prompts/get", {"name": "check"}).result()["messages"]
    assert task_client(adapter).request("resources/read", {"uri": "board://b1"}).result()["contents"]
    assert len(adapter.received("initialize")) == 1


def test_unknown_fields_and_numbers_pass_both_ways(adapter, connect, board):
    client = connect(adapter, MODERN)
    line = '{"jsonrpc":"2.0","id":$ID,"x":1,"error":{"code":7,"message":"m","y":1e400}}'
    call = client.call("emit", {"line": line}, meta={"trace": board}, params={"x-vendor": 10**30})
    assert call.response.body.endswith(b'"x":1,"error":{"code":7,"message":"m","y":1e400}}')
    sent = adapter.received("tools/call")[-1]["params"]
    assert (sent["x-vendor"], sent["_meta"].keys()) == (10**30, {"trace", "progressToken"})


def test_a_request_with_line_breaks_reaches_the_server_as_one_line(adapter, connect):
    client = connect(adapter, MODERN)
    first = client.call("echo", {"board": {"id": 1}})
    request = first.response.request
    headers = {name: value for name, value in request.headers.items() if name.startswith("mcp-")}
    again = client.post(json.dumps(json.loads(request.content), indent=2).encode(), headers=headers)
    assert again.json()["result"] == first.result()


def test_a_slow_call_becomes_a_task_whose_status_is_its_progress(adapter, task_client, board):
    client = task_client(adapter)
    task_id = client.start("flash", board=board)
    task = client.task_when(task_id, lambda task: "statusMessage" in task)
    assert (task["status"], task["statusMessage"]) == ("working", f"writing {board} (40%)")
    assert len(task_id) >= 32
    adapter.finish(board)
    assert text_of(client.settled(task_id)["result"]) == f"Flashed {board}"
    assert client.task(task_id)["status"] == "completed", "a fetched result can be fetched again"


def test_a_call_goes_on_when_its_connection_closes(adapter, connect, board):
    client = connect(adapter, MODERN)
    call = client.call("flash", {"board": board}, progress=True)
    assert call.wait_for("notifications/progress")["params"]["progressToken"].startswith("progress-")
    call.cut()
    client.call("echo").result()
    adapter.finish(board)
    adapter.wait_for(board, "finished")
    assert adapter.steps(board) == ["started", "finished"]


def test_a_confirmed_cancel_is_not_in_doubt(adapter, task_client, board):
    client = task_client(adapter)
    client.cancel(task_id := client.start("flash", board=board))
    task = client.settled(task_id)
    assert (task["status"], task.get("_meta")) == ("cancelled", None)
    assert adapter.steps(board) == ["started", "stopped"]


def test_the_automatic_answer_of_mcp_1_to_a_cancel_confirms_nothing(start_adapter, task_client, tmp_path):
    lab = Runtime(ROOT / "tests/matrix/servers/stdio_lab.py", "adk-2.7")
    client = task_client(start_adapter([*lab.command(), journal := tmp_path / "runs.jsonl"]))
    task_id = client.start("flash", board="b1", seconds=60)
    wait_until(journal.exists, "the flash to start")
    client.cancel(task_id)
    task = client.settled(task_id)
    assert (task["status"], task["_meta"]) == ("cancelled", {IN_DOUBT: True})
    assert "received the cancel" in task["statusMessage"]


def test_a_result_that_crosses_a_cancel_is_kept(adapter, task_client, board):
    client = task_client(adapter)
    client.cancel(task_id := client.start("flash", board=board, on_cancel="ignore"))
    adapter.finish(board)
    assert text_of(client.settled(task_id)["result"]) == f"Flashed {board}"


def test_a_question_reaches_the_only_caller(adapter, task_client, board):
    client = task_client(adapter, CAN_ANSWER)
    task = client.settled(client.start("erase", board=board))
    assert [each["params"]["message"] for each in task["inputRequests"].values()] == [f"Erase {board}?"]
    client.accept(task)
    assert text_of(client.settled(task["taskId"])["result"]) == "accept"


def test_a_client_with_no_tasks_answers_in_a_second_round_of_the_same_run(adapter, connect, board):
    client = connect(adapter, MODERN, capabilities=CAN_ANSWER)
    asked = client.call("erase", {"board": board}).result()
    responses = {key: {"action": "accept"} for key in asked["inputRequests"]}
    params = {"requestState": asked["requestState"], "inputResponses": responses}
    assert client.call("erase", {"board": board}, params=params).text() == "accept"
    assert client.call("erase", {"board": board}, params={"requestState": "stale"}).error()["code"] == -32602
    assert sum(board in str(call) for call in adapter.received("tools/call")) == 1


def test_a_question_that_either_of_two_calls_may_have_asked_is_declined(adapter, task_client, board):
    alice, bob = task_client(adapter, CAN_ANSWER), task_client(adapter, CAN_ANSWER)
    flash = alice.start("flash", board=board)
    assert bob.text("erase") == "decline"
    assert alice.task(flash)["status"] == "working"
    adapter.finish(board)
    alice.settled(flash)


def test_a_question_is_declined_for_a_caller_that_cannot_answer(adapter, task_client):
    assert task_client(adapter).text("erase") == "decline"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Booting\n\n{}\n[1]\n" + ANSWER % "ok" + "\r", "ok"),
        ('Erasing {"sector": 1}... ' + ANSWER % "ok", "ok"),
        ('got {"jsonrpc":"2.0","id":$ID,"method":"tools/call"}\n' + ANSWER % "ok", "ok"),
        (ANSWER % "25 \xb0C", "25 \ufffdC"),
        (ANSWER % "\\ud83d", "\ud83d"),
        (ANSWER.replace('"content"', '"volts":NaN,"content"') % "ok", "ok"),
        (f"[{ANSWER % 'ok'}]", "ok"),
    ],
    ids=["lines", "no line break", "our request", "not UTF-8", "half a pair", "NaN", "batch"],
)
def test_stray_output_does_not_cost_the_answer(adapter, task_client, line, words):
    assert task_client(adapter).text("emit", line=line) == words


@pytest.mark.parametrize(
    ("line", "padding", "problem"),
    [('{"jsonrpc":"2.0","id":$ID,"result":{"cut', 0, "not valid"), (ANSWER % "$PADDING", 65 << 20, "64 MiB")],
    ids=["broken", "too large"],
)
def test_an_unreadable_answer_ends_its_call_in_doubt(adapter, task_client, line, padding, problem):
    client = task_client(adapter)
    error = client.outcome("emit", line=line, padding=padding)["error"]
    assert problem in error["message"]
    assert error["data"] == {IN_DOUBT: True}
    assert client.text("echo") == "{}"


def test_standard_error_goes_to_the_log_as_text(adapter, task_client):
    task_client(adapter).text("complain", words="low \x1b[31mvoltage")
    adapter.wait_for_log("low \\u001b[31mvoltage")


def test_changes_reach_each_listener_that_asked_for_them(adapter, task_client, board):
    client, uri = task_client(adapter), f"board://{board}"
    wanted = [{"toolsListChanged": True}, {"resourceSubscriptions": [uri]}, {"resourceSubscriptions": [uri]}]
    tools, leaving, staying = (client.request("subscriptions/listen", {"notifications": each}) for each in wanted)
    for listening in (tools, leaving, staying):
        listening.wait_for("notifications/subscriptions/acknowledged")
    leaving.cut()
    client.text("notify", method="notifications/resources/updated", params={"uri": uri})
    client.text("notify", method="notifications/tools/list_changed", params={})

    assert staying.wait_for("notifications/resources/updated")["params"]["uri"] == uri
    tools.wait_for("notifications/tools/list_changed")
    assert not tools.received("notifications/resources/updated")
    assert (len(adapter.received("resources/subscribe")), adapter.received("resources/unsubscribe")) == (1, [])
    staying.cut()
    wait_until(lambda: adapter.received("resources/unsubscribe"), "the last listener's subscription to end")


@pytest.mark.parametrize("method", ["initialize", "logging/setLevel", "resources/unsubscribe", "tasks/list"])
def test_one_client_cannot_act_on_the_shared_session(adapter, task_client, method):
    before = adapter.received(method)
    assert task_client(adapter).request(method).error()["code"] == -32601
    assert adapter.received(method) == before


def test_a_legacy_client_is_told_to_come_through_the_proxy(adapter, connect):
    call = connect(adapter, initialize=False).request("initialize", {"protocolVersion": "2025-11-25"})
    assert "mcp-task-proxy serve" in call.error()["message"]


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({"Host": "lab.example"}, b"{}", 403),
        ({"Origin": "https://lab.example"}, b"{}", 403),
        ({"Content-Type": "text/plain"}, b"{}", 415),
        ({}, b"{", 400),
        ({}, b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}', 400),
        ({}, b" " * (33 << 20), 413),
        ({"X-Filler": "a" * (128 << 10)}, b"{}", 431),
    ],
    ids=["host", "origin", "type", "not JSON", "no envelope", "too large", "long head"],
)
def test_a_bad_request_is_refused(adapter, task_client, headers, body, status):
    assert task_client(adapter).post(body, headers=headers).status == status
