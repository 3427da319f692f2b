"""A server's start, status and result tools, served as one tool."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from tests.support import CONFIRMED, MODERN, TASKS, elicitation, text_of, text_result, wait_until
from tests.support.adapters import Adapter
from tests.support.calls import disconnect, outcome_and_repeat, rejoined_text, repeat_flash, wait_for_ending
from tests.support.job_server import FLASH_JOB, JobTools, json_result, takes
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.proxies import to_toml
from tests.support.task_server import TaskServer

SEVEN = {"board": "7"}
both_upstreams = pytest.mark.parametrize("era", [TaskServer, LegacyTaskServer])


@pytest.fixture
def era():
    return TaskServer


@pytest.fixture
def lab(running, era):
    return JobTools(running(era()))


@pytest.fixture
def serve(lab, start_proxy, connect):
    """A client of a new proxy, whose job `flash` is `FLASH_JOB` with these changes."""

    def serve(job=None, **settings):
        proxy = start_proxy(upstreams=lab.upstreams(jobs={"flash": FLASH_JOB | (job or {})}), **settings)
        return connect(proxy.url_of("lab")), proxy

    return serve


def listed(client):
    return {tool["name"]: tool for tool in client.request("tools/list").result()["tools"]}


def answering(lab, tool, *answers, argument="job_id", kind="string"):
    """Have a tool give these answers in turn, and the last for ever. Returns the arguments that it gets."""
    remaining, received = list(answers), []

    def handle(request):
        received.append(request.arguments)
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    lab.server.tool(tool, handle, inputSchema=takes(**{argument: kind}))
    return received


@both_upstreams
def test_one_call_gets_progress_and_then_the_result(lab, serve):
    client, _ = serve()
    call = client.call("flash", SEVEN, progress=True)
    job = lab.wait_for_job()
    job.step = "Writing"
    call.follow_until(lambda: "Writing" in [each.get("message") for each in call.progress])
    job.finish("flashed 7")

    assert (call.text(), call.result()["isError"]) == ("flashed 7", False)
    assert ([each.arguments for each in lab.started], job.result_reads) == ([SEVEN], 1)


@both_upstreams
def test_the_job_is_listed_in_place_of_its_start_tool(lab, serve):
    tools = listed(serve()[0])

    assert "start_flash" not in tools
    assert tools["flash"]["inputSchema"] == takes(board="string", image="string")
    assert tools["flash"].keys() == {"name", "description", "inputSchema"}  # not the server's own tool of that name
    assert tools["flash"]["description"].startswith("Start a flash.\n\nThis call waits until the job has ended")


@both_upstreams
@pytest.mark.parametrize("tool", ["start_flash", "START_FLASH"])
@pytest.mark.parametrize("params", [{}, {"task": {}}])
def test_the_start_tool_cannot_be_called_directly(lab, serve, tool, params):
    call = serve()[0].call(tool, SEVEN, params=params)

    assert (outcome_and_repeat(call), lab.server.executions) == (("not_started", "refused"), 0)
    assert "call flash instead" in call.text()


def test_a_job_may_have_its_start_tools_name(lab, start_proxy, connect):
    proxy = start_proxy(upstreams=lab.upstreams(jobs={"start_flash": FLASH_JOB | {"description": "Flash."}}))
    client = connect(proxy.url_of("lab"))
    call = client.call("start_flash")
    lab.wait_for_job().finish()

    assert (call.text(), listed(client)["start_flash"]["description"]) == ("flashed", "Flash.")


@both_upstreams
def test_allow_goes_by_the_jobs_name(lab, start_proxy, connect):
    callers = {name: {"tokens": [name], "allow": [f"lab/{name}"]} for name in ("flash", "start_flash")}
    url = start_proxy(upstreams=lab.upstreams(), callers=callers).url_of("lab")
    allowed, other = connect(url, token="flash"), connect(url, token="start_flash")

    assert (list(listed(allowed)), list(listed(other))) == (["flash"], [])
    assert [outcome_and_repeat(other.call(tool))[0] for tool in callers] == ["not_started"] * 2
    call = allowed.call("flash")
    lab.wait_for_job().finish()
    assert (call.text(), len(lab.started)) == ("flashed", 1)


@both_upstreams
def test_the_lock_lasts_as_long_as_the_job_and_knows_the_start_tools_defaults(lab, serve):
    lab.server.tools["start_flash"]["inputSchema"]["properties"]["board"]["default"] = "7"
    client, _ = serve(lock=["board"])
    listed(client)
    first = client.call("flash", {"image": "a"})
    lab.wait_for_job().wait_for_poll()

    assert outcome_and_repeat(client.call("flash", SEVEN)) == ("not_started", "safe")
    lab.started[0].finish()
    first.result()
    client.call("flash", SEVEN)
    assert lab.wait_for_job(1).arguments == SEVEN


def test_a_client_that_takes_tasks_gets_the_result_and_the_tools_are_called_plainly(lab, serve, connect):
    _, proxy = serve()
    call = connect(proxy.url_of("lab"), MODERN, tasks=True).call("flash")
    lab.wait_for_job().finish()

    assert call.text() == "flashed"
    assert not any(TASKS in each.capabilities["extensions"] for each in lab.server.calls)


def test_the_start_tool_may_ask_a_question(lab, serve, connect):
    def start(request):
        asking = {"resultType": "input_required", "inputRequests": {"sure": elicitation()}}
        return lab.start(request) if "inputResponses" in request.params else asking

    lab.server.tool("start_flash", start)
    client = connect(serve()[1].url_of("lab"), capabilities={"elicitation": {}})
    call = client.call("flash")
    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    lab.wait_for_job().finish()

    assert call.text() == "flashed"


@both_upstreams
def test_a_repeat_after_a_restart_gets_the_result_that_was_read_once(lab, serve):
    client, proxy = serve()
    call = client.call("flash", SEVEN)
    job = lab.wait_for_job()
    call.wait_for_event_id()
    disconnect(call, proxy)
    job.finish()
    wait_for_ending(proxy)
    proxy.restart()

    assert rejoined_text(client.call("flash", SEVEN)) == "flashed"
    assert (len(lab.started), job.result_reads) == (1, 1)


@both_upstreams
def test_a_running_job_is_followed_after_a_restart(lab, serve):
    client, proxy = serve()
    call = client.call("flash", SEVEN)
    call.wait_for_event_id()
    lab.wait_for_job().wait_for_poll()
    disconnect(call, proxy)
    proxy.restart()
    repeat = repeat_flash(client, proxy, SEVEN)
    lab.started[0].finish()

    assert (rejoined_text(repeat), len(lab.started)) == ("flashed", 1)


@pytest.mark.parametrize("era", [LegacyTaskServer])
def test_a_job_outlives_the_session_that_started_it(lab, serve):
    call = serve()[0].call("flash")
    lab.wait_for_job().wait_for_poll()
    lab.server.sessions.clear()
    lab.started[0].finish()

    assert (call.text(), lab.server.sessions) == ("flashed", set())


@both_upstreams
def test_a_cancel_calls_the_cancel_tool_and_frees_the_board(lab, serve):
    client, proxy = serve(lock=["board"])
    call = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()
    call.cancel()
    wait_for_ending(proxy)
    client.call("flash", SEVEN)

    assert [lab.wait_for_job(1).state, lab.started[0].state] == ["running", "aborted"]


def test_a_job_with_no_cancel_tool_keeps_its_board_after_a_cancel(lab, serve):
    client, _ = serve({"cancel": None}, lock=["board"])
    call = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()
    call.cancel()
    lab.started[0].wait_for_poll(2)

    assert outcome_and_repeat(client.call("flash", SEVEN | {"image": "b"})) == ("not_started", "safe")


def test_the_audit_file_has_one_call_under_the_jobs_name(lab, serve, tmp_path):
    call = serve(audit_file=tmp_path / "audit")[0].call("flash")
    lab.wait_for_job().finish()
    call.result()
    wait_until(lambda: "completed" in (tmp_path / "audit").read_text())

    assert {json.loads(line)["tool"] for line in (tmp_path / "audit").read_text().splitlines()} == {"flash"}


def test_a_failed_job_is_an_error_with_its_status_and_its_log(lab, serve):
    call = serve()[0].call("flash")
    lab.wait_for_job().finish("no answer from the chip", "failed")

    assert call.result()["isError"] is True
    assert call.text() == '{"status": "failed", "step": "Erasing"}\nno answer from the chip'


def test_a_result_tool_that_fails_does_not_make_the_flash_look_failed(lab, serve):
    answering(lab, "flash_result", text_result("the log is gone", isError=True))
    call = serve()[0].call("flash")
    lab.wait_for_job().finish()

    assert call.result()["isError"] is False
    assert call.text().endswith("The job ended as done, but flash_result gave no result: the log is gone")


@both_upstreams
def test_an_error_of_the_start_tool_is_the_result(lab, serve):
    starts = answering(lab, "start_flash", text_result("no such board", isError=True))
    client, _ = serve(lock=["board"])

    assert [client.call("flash", SEVEN).text() for _ in range(2)] == ["no such board"] * 2
    assert starts == [SEVEN] * 2


@pytest.mark.parametrize(
    "answer", ["Flashing now", json_result({"job": {"id": None}}), json_result({"job": {"id": {}}})]
)
def test_an_answer_with_no_id_is_shown_and_keeps_the_board(lab, serve, answer):
    starts = answering(lab, "start_flash", answer)
    client, _ = serve(lock=["board"])
    call = client.call("flash", SEVEN)

    assert outcome_and_repeat(call)[0] == "unknown"
    assert (answer if isinstance(answer, str) else text_of(answer)) in call.text()
    assert (outcome_and_repeat(client.call("flash", SEVEN))[0], len(starts)) == ("not_started", 1)


def test_a_status_that_cannot_be_read_ends_nothing(lab, serve):
    unreadable = [text_result("device not found", isError=True), "<html>", json_result({"status": None})]
    call = serve()[0].call("flash")
    lab.wait_for_job().log = "flashed"
    answering(lab, "flash_status", *unreadable, json_result({"status": "done"}))

    assert call.text() == "flashed"


@both_upstreams
def test_an_id_that_comes_again_is_not_taken_for_the_earlier_job(lab, serve):
    client, _ = serve(lock=["board"])
    earlier = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()
    lab.forget_all()
    later = client.call("flash", {"board": "8"})
    lab.wait_for_job(1).finish("flashed 8")

    assert lab.started[0].id == lab.started[1].id
    assert (later.text(), outcome_and_repeat(earlier)[0]) == ("flashed 8", "unknown")
    assert "to a later job" in earlier.text()
    assert outcome_and_repeat(client.call("flash", SEVEN))[0] == "not_started"


def test_an_id_that_comes_again_is_noticed_although_its_start_is_answered_late(lab, serve):
    client, _ = serve()
    earlier = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()

    def start_late(request):
        lab.forget_all()
        answer = lab.start(request)
        lab.started[1].finish("flashed 8")
        lab.started[1].wait_for_poll()
        return answer

    lab.server.tool("start_flash", start_late)

    assert client.call("flash", {"board": "8"}).text() == "flashed 8"
    assert outcome_and_repeat(earlier)[0] == "unknown"


def test_a_job_that_the_server_denies_has_vanished_and_keeps_the_board(lab, serve):
    client, _ = serve(lock=["board"])
    call = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()
    lab.forget_all()

    assert outcome_and_repeat(call)[0] == "vanished"
    assert outcome_and_repeat(client.call("flash", SEVEN))[0] == "not_started"


@both_upstreams
@pytest.mark.parametrize(("kind", "sent"), [("integer", 17), ("string", "17")])
def test_the_result_tool_may_have_its_own_name_for_the_id(lab, serve, kind, sent):
    answering(lab, "start_flash", '{"job": {"id": 17}}')
    polls = answering(lab, "flash_status", '{"status": "done"}')
    reads = answering(lab, "flash_result", "the log", argument="run_number", kind=kind)
    assert serve()[0].call("flash", SEVEN).text() == "the log"
    assert (polls, reads) == ([{"job_id": "17"}], [{"run_number": sent}])


@both_upstreams
def test_a_result_is_not_lost_because_the_tools_could_not_be_listed_at_first(lab, serve):
    def read(request):
        return "the log" if "run_number" in request.arguments else request.error(-32602, "run_number is required")

    answering(lab, "start_flash", '{"job": {"id": "a"}}')
    answering(lab, "flash_status", '{"status": "done"}')
    lab.server.tool("flash_result", read, inputSchema=takes(run_number="string"))
    client, _ = serve()
    lab.server.intercept("tools/list", lambda request: request.error(-32603, "busy"))
    assert client.call("flash", SEVEN).text() == "the log"


@both_upstreams
def test_an_error_result_is_read_once_though_the_tools_could_not_be_listed_at_first(lab, serve):
    answering(lab, "start_flash", '{"job": {"id": "a"}}')
    answering(lab, "flash_status", '{"status": "failed"}')
    reads = answering(lab, "flash_result", text_result("the log") | {"isError": True}, "drained")
    client, _ = serve()
    lab.server.intercept("tools/list", lambda request: request.error(-32603, "busy"))
    assert "the log" in client.call("flash", SEVEN).text()
    assert reads == [{"job_id": "a"}]


LABGRID = {"id": "job", "id_argument": None, "state": "state", "succeeded": ["completed"]}
MESHTASTIC = {"id": "job_id", "id_argument": None}
ESP = {
    "id": {"pattern": r"(job-\d+)"},
    "state": {"pattern": r"Status: (\S+)"},
    "succeeded": ["EXITED(0)"],
    "failed": ["EXITED(*)"],
}
MISLEADING_OUTPUT = "Status: RUNNING\n--- stdout ---\nStatus: EXITED(1)\nmake: unknown job"
NUMBERED = {"id": "jobs.0", "state": "finished", "succeeded": ["true"]}


@pytest.mark.parametrize(
    ("job", "started", "sent", "statuses", "is_error"),
    [
        (LABGRID, '{"job": "a1"}', {"job": "a1"}, ['{"state": "running"}', '{"state": "completed"}'], False),
        (MESHTASTIC, '{"job_id": "007"}', {"job_id": "007"}, ['{"status": "queued"}', '{"status": "FAILED"}'], True),
        (ESP, "job-0001", {"job_id": "job-0001"}, [MISLEADING_OUTPUT, "Status: EXITED(0)\nok"], False),
        (ESP, "job-0001", {"job_id": "job-0001"}, ["Status: RUNNING", "Status: EXITED(2)\nno port"], True),
        (NUMBERED, '{"jobs": [17]}', {"job_id": 17}, ['{"finished": false}', '{"finished": true}'], False),
        (NUMBERED, '{"jobs": ["17"]}', {"job_id": "17"}, ['{"finished": false}', '{"finished": true}'], False),
    ],
)
@both_upstreams
def test_the_shapes_of_real_servers(lab, serve, job, started, sent, statuses, is_error):
    [(argument, job_id)] = sent.items()
    answering(lab, "start_flash", started)
    kind = "integer" if isinstance(job_id, int) else "string"
    polls = answering(lab, "flash_status", *statuses, argument=argument, kind=kind)
    call = serve(job | {"result": None})[0].call("flash")

    assert (call.text(), call.result()["isError"], polls) == (statuses[-1], is_error, [sent] * 2)


@pytest.mark.parametrize("era", [LegacyTaskServer])
def test_through_adapt_a_job_whose_tools_are_slow_is_no_task(lab, launch, start_proxy, connect):
    def slowly(handler):
        return lambda request: time.sleep(0.5) or handler(request)  # `adapt` makes a task of a call after 0.2 s

    lab.server.tool("start_flash", slowly(lab.start))
    lab.server.tool("flash_status", slowly(lambda request: json_result({"status": lab.started[0].state})))
    adapter = launch(Adapter, url=lab.server.url).wait_until_ready()
    call = connect(start_proxy(upstreams=lab.upstreams(url=adapter.url)).url_of("lab")).call("flash")
    lab.wait_for_job().finish()

    assert (call.text(), len(lab.started)) == ("flashed", 1)


def test_a_status_that_drains_is_kept_when_it_was_read_to_try_a_new_token(running, start_proxy, connect):
    lab = JobTools(running(TaskServer(tokens={"old": "alice", "new": "alice"})))
    proxy = start_proxy(upstreams=lab.upstreams(jobs={"flash": FLASH_JOB | {"result": None}}))
    client = connect(proxy.url_of("lab"), token="old")
    call = client.call("flash")
    call.wait_for_event_id()
    lab.wait_for_job().wait_for_poll()
    disconnect(call, proxy)
    proxy.restart()  # now nobody polls until the client is back
    answering(lab, "flash_status", '{"status": "done", "log": "flashed"}', '{"status": "done", "log": ""}')
    client.token = "new"

    assert json.loads(call.text())["log"] == "flashed"


def test_a_result_that_the_store_has_lost_is_not_read_again(lab, serve):
    client, proxy = serve()
    call = client.call("flash")
    call.wait_for_event_id()
    disconnect(call, proxy)
    lab.wait_for_job().finish()
    wait_for_ending(proxy)
    proxy.stop()
    with closing(sqlite3.connect(proxy.folder / "store.db")) as store, store:
        assert store.execute("DELETE FROM entries WHERE key LIKE 'result:%'").rowcount == 1
    proxy.start()

    assert (outcome_and_repeat(call)[0], lab.started[0].result_reads) == ("unknown", 1)


def test_a_reload_that_drops_a_job_lets_its_call_finish(lab, spawn_proxy, connect):
    proxy = spawn_proxy(upstreams=lab.upstreams())
    client = connect(proxy.url_of("lab"))
    call = client.call("flash")
    lab.wait_for_job().wait_for_poll()
    proxy.config_file.write_text(proxy.config_file.read_text().replace(to_toml({"flash": FLASH_JOB}), "{}"))
    os.kill(proxy.pid, signal.SIGHUP)
    wait_until(lambda: "start_flash" in listed(client), "the reload")
    lab.started[0].finish()

    assert call.text() == "flashed"


def test_an_adapter_that_is_told_to_stop_waits_for_a_job_and_starts_no_other(lab, launch, start_proxy, connect):
    adapter = launch(Adapter, url=lab.server.url).wait_until_ready()
    client = connect(start_proxy(upstreams=lab.upstreams(url=adapter.url)).url_of("lab"))
    call = client.call("flash", SEVEN)
    (job := lab.wait_for_job()).wait_for_poll()
    adapter.terminate()
    adapter.wait_for_log("awaiting_job_polls=True")

    assert "the adapter is stopping" in str(client.call("flash", {"board": "8"}).answer())
    job.wait_for_poll(2)
    job.finish()
    assert (call.text(), len(lab.started)) == ("flashed", 1)
    assert adapter.wait() == 0


@pytest.mark.parametrize("status", [429, 503])
def test_a_result_that_a_gateway_turned_away_is_asked_for_again(lab, serve, status):
    def turn_away_once(request):
        answering(lab, "flash_result", "flashed")
        error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Try later"}}
        request.respond(status, json.dumps(error).encode(), {"Content-Type": "application/json"})

    lab.server.tool("flash_result", turn_away_once, inputSchema=takes(job_id="string"))
    call = serve()[0].call("flash")
    lab.wait_for_job().finish()

    assert call.text() == "flashed"


@both_upstreams
def test_a_job_waits_in_the_queue_and_a_key_replays_its_result(lab, serve):
    client, _ = serve(lock=["board"], lock_wait_seconds=60, use_tasks=False)

    def flash(image):
        meta = {"mcp-task-proxy/key": image, "progressToken": image}
        return client.request("tools/call", {"name": "flash", "arguments": SEVEN | {"image": image}, "_meta": meta})

    first = flash("a.bin")
    job = lab.wait_for_job()
    second = flash("b.bin")
    second.wait_for_event_id()
    job.wait_for_poll(2)
    assert len(lab.started) == 1
    job.finish("flashed a")
    lab.wait_for_job(1).finish("flashed b")

    assert (first.text(), second.text()) == ("flashed a", "flashed b")
    assert "flashed a" in str(flash("a.bin").result())
    assert (len(lab.started), job.result_reads) == (2, 1)
