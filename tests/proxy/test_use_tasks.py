"""What a tool loses by becoming a task, and `use_tasks = false`, which keeps its call plain."""

from pathlib import Path

import pytest

from mcp_task_proxy.core import polling
from tests.support import MODERN, text_of, text_result, wait_until
from tests.support.calls import verdict
from tests.support.environment import Runtime
from tests.support.legacy_task_server import LegacyTaskServer, report
from tests.support.processes import Process

SCRIPT = Path(__file__).parents[1] / "support/optional_task_server.py"


def steps(call):
    return [(each["progress"], each["total"]) for each in call.progress if "total" in each]


def log_lines(call):
    return [message["params"]["data"] for message in call.received("notifications/message")]


@pytest.mark.parametrize(
    ("environment", "revision"), [("fastmcp-3.4", "2025-11-25"), (None, MODERN)], ids=["FastMCP 3.4", "FastMCP 4"]
)
def test_a_plain_call_has_the_progress_and_logs_of_a_direct_one(
    cleanup, tmp_path, start_proxy, connect, environment, revision
):
    server = Process(tmp_path)
    server.command = [*Runtime(SCRIPT, environment).command(), server.port]
    cleanup.callback(server.spawn().kill)
    options = {"progress": True, "meta": {"io.modelcontextprotocol/logLevel": "info"}}
    direct = connect(server.wait_until_ready(), revision).call("optional", **options)
    client = connect(start_proxy(server, use_tasks=False), revision)
    proxied = client.call("optional", **options)

    assert proxied.text() == direct.text() == "plainly"
    assert steps(proxied) == steps(direct) == [(1, 3), (2, 3), (3, 3)]
    assert log_lines(proxied) == log_lines(direct) and len(log_lines(direct)) == 3
    assert client.call("required").text() == "as a task"
    assert connect(start_proxy(server), revision).call("optional").text() == "as a task"


def test_a_task_of_fastmcp_3_4_sends_only_its_latest_message_and_that_arrives(cleanup, tmp_path, start_proxy, connect):
    server = Process(tmp_path)
    server.command = [*Runtime(SCRIPT, "fastmcp-3.4").command(), server.port]
    cleanup.callback(server.spawn().kill)
    direct, arguments = connect(server.wait_until_ready()), {"until_file": "done"}
    stream = direct.listen()
    assert stream.response.status == 200
    started = direct.call("optional", arguments, progress=True, params={"task": {}})
    task = {"taskId": started.result()["task"]["taskId"]}
    early_result = direct.request("tasks/result", task)
    wait_until(lambda: direct.request("tasks/get", task).result().get("statusMessage") == "block 3", interval=0.1)

    proxied = connect(start_proxy(server)).call("optional", arguments, progress=True)
    proxied.follow_until(lambda: any("block 3" in each.get("message", "") for each in proxied.progress), "the message")
    (tmp_path / "done").touch()

    assert proxied.text() == "as a task"
    wait_until(lambda: "completed" in str(stream.messages), "the end of the direct task")
    sent = {message.get("method") for each in (started, early_result, stream) for message in each.messages}
    assert sent == {None, "notifications/tasks/status"}


def test_use_tasks_is_set_for_one_tool(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    for name in ("flash", "erase"):
        upstream.tool(name, lambda request: str("task" in request.params), execution={"taskSupport": "optional"})
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url, "tools": {"erase": {"use_tasks": False}}}})
    client = connect(proxy.url_of("lab"))

    assert [client.call(name).text() for name in ("flash", "erase")] == ["True", "False"]


def test_a_demand_for_tasks_that_follows_work_is_not_taken_for_a_refusal(upstream, start_proxy, connect):
    def work_then_refuse(request):
        request.notify("notifications/message", level="info", data="erasing")
        upstream.create_task(request)

    upstream.tool("flash", work_then_refuse)

    assert connect(start_proxy(upstream, use_tasks=False)).call("flash").error()["code"] == -32021
    assert upstream.executions == 1


def test_a_client_that_takes_tasks_still_gets_one(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, use_tasks=False), MODERN, tasks=True)

    assert client.call("flash").result()["resultType"] == "task"
    assert upstream.executions == 1


def test_what_a_legacy_task_sends_on_its_result_stream_arrives_while_it_runs(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    upstream.intercept("tasks/result", lambda request: request.open_stream())
    call = connect(start_proxy(upstream)).call("flash", progress=True)
    token = upstream.wait_for_call().meta["progressToken"]
    stream = wait_until(lambda: [each for each in upstream.received("tasks/result") if each.status])[0]
    for step in (100, 200, 300):
        stream.notify("notifications/progress", progressToken=token, progress=step, total=300)
    stream.notify("notifications/message", level="info", data="verified")

    call.wait_for("notifications/message")
    assert steps(call) == [(100, 300), (200, 300), (300, 300)]
    stream.result(text_result("flashed"))
    upstream.tasks[0].forget()
    assert call.text() == "flashed"


def test_a_tasks_progress_keeps_its_fraction_when_its_age_was_reported_first(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    upstream.intercept("tasks/result", lambda request: request.open_stream())
    call = connect(start_proxy(upstream, keepalive_seconds=0.1)).call("flash", progress=True)
    wait_until(lambda: call.progress and call.progress[-1]["progress"] > 0.1, "the task's age")
    stream = wait_until(lambda: [each for each in upstream.received("tasks/result") if each.status])[0]
    for step in (0.01, 0.02, 0.04):
        stream.notify(
            "notifications/progress", progressToken=call.progress[0]["progressToken"], progress=step, total=0.04
        )

    wait_until(lambda: len(steps(call)) == 3, "the task's own progress")
    assert [progress / total for progress, total in steps(call)] == pytest.approx([0.25, 0.5, 1])


def test_logs_that_a_legacy_task_sends_with_its_result_arrive(running, start_proxy, connect):
    def log_then_answer(request):
        request.notify("notifications/message", level="info", data="verified")
        return "flashed"

    upstream = running(LegacyTaskServer())
    upstream.intercept("tasks/result", log_then_answer)
    call = connect(start_proxy(upstream)).call("flash")
    upstream.wait_for_task().complete()

    assert (call.text(), log_lines(call)) == ("flashed", ["verified"])


@pytest.mark.parametrize(("ttl_ms", "is_named"), [(1, True), (3_600_000, False), (None, False)])
def test_a_vanished_task_names_its_ttl_if_that_ran_out(running, start_proxy, connect, monkeypatch, ttl_ms, is_named):
    def flash(request):
        if "task" not in request.params:
            return "flashed"
        upstream.create_task(request)
        upstream.tasks[-1].forget()
        return {"task": report(upstream.tasks[-1]) | {"ttl": ttl_ms}}

    monkeypatch.setattr(polling, "VANISH_SECONDS", 0)
    upstream = running(LegacyTaskServer())
    upstream.tool("flash", flash, execution={"taskSupport": "optional"})
    call = connect(start_proxy(upstream)).call("flash")

    assert verdict(call)["outcome"] == "vanished"
    assert ("a ttl of only 0.001 s" in text_of(call.result())) is is_named
    assert ("use_tasks = false" in text_of(call.result())) is is_named
    assert connect(upstream).call("flash").text() == "flashed"
    assert connect(start_proxy(upstream, use_tasks=False)).call("flash").text() == "flashed"
