"""However a call ends, it ran at most once, and its client gets one answer that says what to do next."""

import pytest

from tests.support import both_eras, elicitation, text_result, wait_until
from tests.support.calls import verdict, wait_for_keepalives

ERROR = {"code": -32050, "message": "The programmer is unplugged", "data": {"port": 2, "log": [None, "usb"]}}
RUNS_AGAIN = "would run the operation again"


def ends_at_once(upstream, end, *, whole):
    """A tool whose task is over when it is created. Only a `whole` handle carries the result or error."""

    def tool(request):
        task = upstream.create_task(request)
        end(task)
        return task.describe() | {"resultType": "task"} if whole else task

    return tool


@pytest.mark.parametrize(
    "result",
    [
        text_result("flashed", structuredContent={"crc": 2**70}, _meta={"example.com/slot": None}, vendor=[1]),
        text_result("bad checksum", isError=True),
        {"content": [], "structuredContent": {"crc": 1}},
    ],
    ids=["success", "isError", "no text"],
)
def test_a_completed_task_gives_its_result_unchanged(client, upstream, result):
    call = client.call("flash")
    upstream.wait_for_task().complete(result, resultType="complete")
    assert call.result() == result


@both_eras
@pytest.mark.parametrize(
    ("end", "outcome", "words"),
    [
        (lambda task: task.fail(**ERROR), "failed", ERROR["message"]),
        (lambda task: task.cancel(), "cancelled", "cancelled"),
        (lambda task: task.forget(), "vanished", "outcome is unknown"),
    ],
    ids=["failed", "cancelled", "vanished"],
)
def test_a_task_that_gives_no_result_is_explained(proxy, upstream, connect, revision, end, outcome, words):
    call = connect(proxy, revision).call("flash", progress=True)
    task = upstream.wait_for_task()
    task.status_message = "Writing sector 9"
    task.wait_for_poll(2)
    end(task)

    expected = {"outcome": outcome, "repeat": "runs_again", "taskId": task.id, "statusMessage": "Writing sector 9"}
    assert verdict(call).items() >= expected.items()
    for part in (words, task.id, "Writing sector 9", RUNS_AGAIN):
        assert part in call.text()
    assert call.response.wait_for_end() == "clean"
    assert sum("id" in message for message in call.messages) == 1
    assert upstream.executions == 1


def test_a_failed_tasks_error_is_kept_whole(client, upstream):
    call = client.call("flash")
    upstream.wait_for_task().fail(**ERROR)
    assert verdict(call)["error"] == ERROR


@both_eras
def test_rpc_error_relays_a_failed_tasks_error_as_it_is(start_proxy, upstream, connect, revision):
    call = connect(start_proxy(upstream, task_errors="rpc_error"), revision).call("flash")
    upstream.wait_for_task().fail(**ERROR)
    assert (call.error(), call.response.status) == (ERROR, 200)


@pytest.mark.parametrize("end", ["cancel", "forget"])
def test_rpc_error_leaves_the_other_endings_as_tool_results(start_proxy, upstream, connect, end):
    call = connect(start_proxy(upstream, task_errors="rpc_error")).call("flash")
    getattr(upstream.wait_for_task(), end)()
    assert verdict(call)["repeat"] == "runs_again"


def test_task_errors_can_be_set_for_one_tool(start_proxy, upstream, connect):
    upstream.tool("probe", upstream.create_task)
    lab = {"url": upstream.url, "tools": {"probe": {"task_errors": "rpc_error"}}}
    client = connect(start_proxy(upstreams={"lab": lab}).url_of("lab"))
    probe, flash = client.call("probe"), client.call("flash")
    for index in range(2):
        upstream.wait_for_task(index).fail(**ERROR)
    assert probe.error() == verdict(flash)["error"] == ERROR


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "status only"])
def test_a_task_that_is_complete_when_created_needs_no_wait(start_upstream, start_proxy, connect, whole):
    upstream = start_upstream(poll_interval_ms=600_000)
    upstream.tool("flash", ends_at_once(upstream, lambda task: task.complete("flashed"), whole=whole))
    assert connect(start_proxy(upstream, early_polls=False)).call("flash").text() == "flashed"
    assert len(upstream.polls) == (0 if whole else 1)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "status only"])
def test_a_task_that_has_failed_when_created_gives_its_error(client, upstream, whole):
    upstream.tool("flash", ends_at_once(upstream, lambda task: task.fail(**ERROR), whole=whole))
    assert verdict(client.call("flash"))["error"] == ERROR


def test_a_task_that_is_cancelled_when_created_is_not_polled(client, upstream):
    upstream.tool("flash", ends_at_once(upstream, lambda task: task.cancel(), whole=False))
    assert verdict(client.call("flash"))["outcome"] == "cancelled"
    assert not upstream.polls


@pytest.mark.parametrize(("status", "outcome"), [("completed", "unknown"), ("failed", "failed")])
def test_an_ending_without_its_details_is_still_an_ending(client, upstream, status, outcome):
    upstream.intercept("tasks/get", lambda request: upstream.tasks[0].describe() | {"status": status})
    assert verdict(client.call("flash")).items() >= {"outcome": outcome, "repeat": "runs_again"}.items()


def test_a_task_that_needs_input_the_client_cannot_give_is_cancelled(client, upstream):
    call = client.call("flash")
    task = upstream.wait_for_task()
    task.ask(confirm=elicitation())

    assert verdict(call)["outcome"] == "input_unavailable"
    assert "elicitation" in call.text()
    wait_until(lambda: task.status == "cancelled", "the cancel")


def cut_stream(request):
    request.open_stream()
    request.write(b'data: {"jsonrpc": "2.0", "id"')
    request.drop()


def empty_stream(request):
    request.open_stream()
    request.end()


LOST_ANSWERS = {
    "socket dropped": lambda request: request.drop(),
    "stream cut": cut_stream,
    "stream ended": empty_stream,
    "html 502": lambda request: request.respond(502, b"<h1>Bad Gateway</h1>", {"Content-Type": "text/html"}),
    "not json": lambda request: request.respond(200, b"{", {"Content-Type": "application/json"}),
    "task without id": lambda request: {"resultType": "task", "status": "working"},
}


@both_eras
@pytest.mark.parametrize("fault", LOST_ANSWERS)
def test_a_call_whose_answer_is_lost_ran_once_and_its_outcome_is_unknown(proxy, upstream, connect, revision, fault):
    client = connect(proxy, revision)
    client.call("echo").result()  # a reused connection is where HTTP libraries retry by themselves
    upstream.tool("flash", LOST_ANSWERS[fault])
    call = client.call("flash")

    assert verdict(call).items() >= {"outcome": "unknown", "repeat": "runs_again"}.items()
    assert RUNS_AGAIN in call.text()
    assert [each.params["name"] for each in upstream.calls] == ["echo", "flash"]


@both_eras
def test_a_call_that_never_reached_the_upstream_is_safe_to_repeat(proxy, upstream, connect, revision):
    client = connect(proxy, revision)
    upstream.stop()
    call = client.call("echo")
    assert verdict(call).items() >= {"outcome": "not_started", "repeat": "safe"}.items()
    assert "could not connect" in call.text()

    upstream.start()
    assert client.call("echo").text() == "echo"
    assert upstream.executions == 1


def test_losing_the_tool_list_before_a_call_does_not_stop_the_call(client, upstream):
    upstream.methods["tools/list"] = lambda request: request.drop()
    assert (client.call("echo").text(), upstream.executions) == ("echo", 1)
    assert upstream.received("tools/list")


@pytest.mark.parametrize("status", [200, 400, 404, 500])
def test_the_upstreams_immediate_error_is_relayed_under_http_200(client, upstream, status):
    upstream.tool("flash", lambda request: request.error(**ERROR, status=status))
    call = client.call("flash")
    assert (call.error(), call.response.status) == (ERROR, 200)
    assert upstream.executions == 1


def test_an_error_after_a_tool_has_worked_for_a_while_is_a_failed_operation(start_proxy, upstream, connect):
    upstream.tool("flash", lambda request: None)
    call = connect(start_proxy(upstream, keepalive_seconds=0.5)).call("flash")
    request = upstream.wait_for_call()
    wait_for_keepalives(call, 6)  # past the two seconds in which an error counts as immediate
    request.error(**ERROR)
    assert verdict(call).items() >= {"outcome": "failed", "error": ERROR}.items()


@pytest.mark.parametrize("end", ["complete", "fail", "cancel", "forget"])
def test_a_repeat_after_the_answer_is_a_new_operation(client, upstream, end):
    first = client.call("flash")
    getattr(upstream.wait_for_task(), end)()
    first.result()
    second = client.call("flash")
    upstream.wait_for_task(1).complete("again")
    assert second.result() == text_result("again")
