"""`mcp-task-proxy calls` answers "what happened to my flash?" from the store alone."""

import asyncio
import base64
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest
from redis import Redis
from rich.text import Text

from mcp_task_proxy.runtime.records import call_key, read_call
from mcp_task_proxy.store import store_at
from mcp_task_proxy.store.sqlite import SqliteStore
from tests.support import MODERN, PROXY_COMMAND, child_environment, elicitation, free_port, wait_until
from tests.support.calls import OWN_META
from tests.support.environment import PATIENCE
from tests.support.processes import Process

from .calls_command import both_stores

NOT_YET = 3


@pytest.fixture
def proxy(start_proxy, upstream, store_url):
    return start_proxy(upstream, store_url=store_url)


@pytest.fixture
def flash(client, upstream, calls):
    """A stored call with its client attached, and its task."""
    call = client.call("flash", {"board": "secret-board"})
    task = upstream.wait_for_task()
    calls.wait_for(taskId=task.id)
    return call, task


@both_stores
def test_a_result_that_its_client_never_got_is_listed_and_shown(calls, flash):
    call, task = flash
    task.status_message = "Writing: 50%"
    call_id = calls.wait_for(statusMessage="Writing: 50%")["callId"]
    heading, row = (line.split() for line in calls("list").text.splitlines())
    assert heading == ["CALL", "TOOL", "TASK", "STATE", "AGE", "CLIENT", "STATUS"]
    assert row[:4] + row[5:] == [call_id[:8], "flash", task.id, "running", "attached", "Writing:", "50%"]
    assert " \n" not in calls("list").text

    call.cut()
    calls.wait_for(attached=False)
    task.complete("Flashed\nVerified", structuredContent={"serial": 10**30})
    calls.wait_for(state="completed", delivered=False)

    shown = calls("show", row[0]).text
    assert "\nFlashed\nVerified\n" in shown and str(10**30) in shown
    assert calls.json("show", call_id)["result"]["structuredContent"] == {"serial": 10**30}
    assert call.text() == "Flashed\nVerified"  # looking is not taking delivery
    calls.wait_for(delivered=True)


def test_a_status_that_only_repeats_the_reason_is_not_shown(calls, flash):
    _, task = flash
    task.status_message = "The outcome is not known: the server was killed."
    calls.wait_for(statusMessage=task.status_message)
    task.fail(task.status_message, data={"mcp-task-proxy/inDoubt": True})
    shown = calls("show", calls.wait_for(state="unknown")["callId"]).text
    assert ("the server was killed" in shown, "Last seen" in shown) == (True, False)


def test_two_flashes_are_told_apart_by_caller_upstream_and_shown_arguments(
    calls, start_proxy, upstream, connect, store_url, monkeypatch
):
    lab = {"url": upstream.url, "show_arguments": ["board"], "lock": ["board"]}
    proxy = start_proxy(store_url=store_url, upstreams={"lab": lab})
    for name, board in {"ci": "b-7", "ada": 10**30}.items():
        claims = base64.urlsafe_b64encode(json.dumps({"iss": "https://id.test", "sub": name}).encode()).decode()
        client = connect(proxy.url_of("lab"), token=f"eyJhbGciOiJIUzI1NiJ9.{claims.rstrip('=')}.secret")
        client.call("flash", {"board": board, "key": "secret-key"})
        call = calls.wait_for(caller=name, upstream="lab", arguments={"board": board}, lock="held", status="working")

    listing, shown = calls("list").text, calls("show", call["callId"]).text
    heading, *rows = (line.split()[6:10] for line in listing.splitlines())
    assert heading == ["UPSTREAM", "CALLER", "ARGUMENTS", "LOCK"]
    assert sorted(rows) == [["lab", "ada", f"board={10**30}", "held"], ["lab", "ci", "board=b-7", "held"]]
    assert f"arguments board={10**30}\ncaller    ada\nupstream  {upstream.url} (lab)\n" in shown
    assert "secret" not in listing + shown + calls("list", "--json").text

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    words = Text.from_ansi(calls("list").text).plain.split()
    assert {"flash", "board=b-7", "ci", "lab", "running", "held"} <= set(words)


def test_a_named_caller_is_shown_by_its_name(calls, start_proxy, upstream, connect, store_url):
    token = "a-long-and-secret-token"
    proxy = start_proxy(upstream, store_url=store_url, callers={"ci": {"tokens": [token], "allow": ["default"]}})
    connect(proxy, token=token).call("flash")
    assert token not in str(calls.wait_for(caller="ci", upstream="default"))


def test_the_store_is_named_beside_the_output(calls, proxy, store_url):
    assert calls("list").errors == f"Store: {store_url.removeprefix('sqlite:///')}\n"
    assert calls("list", "--json") == (0, "[]\n", "")


def test_base64_is_left_out_except_from_json(calls, flash):
    _, task = flash
    data = bytes(range(256)) * 4096
    plain, wrapped = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    log = "a long log is not base64\n" * 2000
    content = [
        {"type": "image", "mimeType": "image/png", "data": plain},
        {"type": "resource", "resource": {"uri": "lab://dump", "blob": plain}},
        {"type": "text", "text": f"before {wrapped} after"},
        {"type": "text", "text": log},
    ]
    task.complete({"content": content}, structuredContent={"plain": plain, "wrapped": wrapped})
    calls.wait_for(state="completed")

    shown = calls("show", task.id).text
    assert log in shown and len(shown) < len(log) + 2000
    assert "image/png, 1.0 MiB" in shown and "lab://dump" in shown and " after" in shown
    assert shown.count("MiB of base64 left out") == 3
    assert calls.json("show", task.id)["result"]["content"] == content


@pytest.fixture(params=["the proxy polls", "the client polls"])
def locked_task(request, start_proxy, upstream, connect, calls):
    proxy = start_proxy(upstream, store_url=calls.store_url, lock=["board"])
    connect(proxy, MODERN, tasks=request.param == "the client polls").call("flash", {"board": 7})
    task = upstream.wait_for_task()
    calls.wait_for(taskId=task.id)
    return task


def test_a_task_that_failed_without_an_error_is_shown_with_none(calls, locked_task, upstream):
    upstream.intercept("tasks/get", lambda request: locked_task.describe() | {"status": "failed"})
    calls.wait_for(state="failed")
    shown = calls("show", locked_task.id, "--json")
    assert not shown.errors and not json.loads(shown.text).keys() & {"result", "error"}


def test_a_large_result_that_is_stored_late_is_waited_for_or_said_to_be_missing(calls, locked_task, monkeypatch):
    task = locked_task
    log, looked = "a long log\n" * 50_000, threading.Event()
    write, read = SqliteStore.write, SqliteStore.read

    async def write_large_values_late(store, entries):
        if any(len(entry.value) > len(log) for entry in entries):
            await asyncio.to_thread(looked.wait, PATIENCE)
        return await write(store, entries)

    async def read_and_then_let_it_be_written(store, keys):
        found = await read(store, keys)
        if any(key.startswith("result:") for key in keys):
            looked.set()
        return found

    monkeypatch.setattr(SqliteStore, "write", write_large_values_late)
    task.complete(log)
    calls.wait_for(state="completed")
    shown = calls("show", task.id)
    assert "completed" in shown.text and "The result is not in the store" in shown.errors

    monkeypatch.setattr(SqliteStore, "read", read_and_then_let_it_be_written)
    assert calls.json("show", task.id, "--watch")["result"]["content"][0]["text"] == log


def test_a_tools_own_error_does_not_pass_for_success(calls, flash):
    _, task = flash
    task.complete("Bad checksum", isError=True)
    calls.wait_for(state="completed", isError=True)
    assert "tool_error" in calls("list").text


def test_a_failed_tasks_error_is_shown_whole(calls, flash):
    _, task = flash
    task.fail("No programmer", data={"port": 3})
    calls.wait_for(state="failed")
    assert calls.json("show", task.id)["error"] == {"code": -32603, "message": "No programmer", "data": {"port": 3}}
    assert "No programmer" in calls("show", task.id).text


def test_a_call_that_waits_for_an_answer_is_asking(calls, proxy, upstream, connect):
    connect(proxy, capabilities={"elicitation": {}}).call("flash")
    upstream.wait_for_task().ask(sure=elicitation())
    assert calls.wait_for(state="asking")["attached"]


def test_an_id_is_a_calls_or_a_tasks_or_a_unique_start_of_either(calls, client, upstream):
    upstream.tool("flash", lambda request: upstream.create_task(request, request.arguments["id"]))
    ids = {}
    for task_id in ("job-1", "job-10", "job-2a"):
        client.call("flash", {"id": task_id})
        ids[task_id] = calls.wait_for(taskId=task_id)["callId"]

    for given, task_id in {"job-1": "job-1", "job-2": "job-2a", ids["job-10"][:10]: "job-10"}.items():
        assert calls.json("show", given)["callId"] == ids[task_id]
    for given, problem in {"job-": "matches 3 calls", "job-3": "no call or task", "": "the id is empty"}.items():
        output = calls("cancel", given)
        assert output.status == 1 and problem in output.errors
    assert not upstream.cancels

    upstream.tasks[2].complete()
    calls.wait_for(state="completed")
    assert "1 more" in calls("list", "--limit", "2").text
    assert {call["state"] for call in calls.json("list", "--limit", "2")} == {"running"}


def test_others_words_stay_text(calls, flash):
    _, task = flash
    words = "[bold]x[/nope] :smile: \x1b[2J\x9b2J\u202e"
    task.status_message = words
    calls.wait_for(statusMessage=words)
    listing = calls("list")
    task.complete(words, structuredContent={words: 1})
    calls.wait_for(state="completed")

    for output in (listing, calls("show", task.id)):
        assert r"[bold]x[/nope] :smile: \x1b[2J\x9b2J\u202e" in output.text
        assert output.text.replace("\n", "").isprintable()
    document = calls("show", task.id, "--json").text
    assert document.removesuffix("\n").isprintable()
    assert json.loads(document)["result"]["structuredContent"] == {words: 1}


def test_no_ticket_id_is_ever_printed(calls, flash):
    _, task = flash

    async def stored_ticket():
        store = store_at(calls.store_url)
        (entry,) = await store.read([call_key(call_id)])
        await store.close()
        return read_call(entry).newest.id

    call_id = calls.wait_for(attached=True)["callId"]
    ticket = asyncio.run(stored_ticket())
    for arguments in (["list"], ["show", task.id], ["cancel", task.id]):
        for output in (calls(*arguments), calls(*arguments, "--json")):
            assert output.text and ticket not in output.text + output.errors


@both_stores
def test_a_cancel_reaches_the_upstream_once_and_the_client_is_told(calls, flash, caplog):
    call, task = flash
    caplog.set_level("INFO", "mcp_task_proxy")
    output = calls("cancel", task.id, "--wait", "30")
    assert output.status == 0 and "The task was cancelled" in output.text
    assert call.result()["_meta"][OWN_META]["outcome"] == "cancelled"
    assert "already ended (cancelled)" in calls("cancel", task.id).text
    assert len(task.cancels) == 1
    assert "operator cancelled" in caplog.text


def test_cancelling_a_call_with_no_task_does_not_claim_that_the_operation_stopped(calls, client, upstream):
    client.call("slow")
    output = calls("cancel", calls.wait_for(tool="slow")["callId"], "--wait", "30")
    assert output.status == 0 and "nothing confirms that the operation stopped" in output.text
    wait_until(lambda: upstream.calls[0].disconnected, "the proxy to hang up")


def test_a_cancel_that_the_upstream_ignores_is_not_reported_as_done(calls, flash):
    call, task = flash
    task.obeys_cancel = False
    calls("cancel", task.id, "--wait", "0")
    calls.wait_for(state="cancelling")
    output = calls("cancel", task.id, "--wait", "0")
    assert output.status == NOT_YET and "the upstream has not ended the operation" in output.text

    task.complete("flashed")
    assert call.text() == "flashed"
    calls.wait_for(state="completed")
    output = calls("cancel", task.id)
    assert output.status == 1 and "already ended (completed)" in output.text


def test_a_cancel_that_loses_the_race_says_so(calls, flash, upstream):
    _, task = flash
    upstream.intercept("tasks/cancel", lambda request: task.complete() or {})
    output = calls("cancel", task.id, "--wait", "30")
    assert output.status == 1 and "ended (completed) before the cancel took effect" in output.text


@both_stores
def test_a_killed_proxy_leaves_an_orphan_whose_cancel_waits_for_the_next(
    calls, spawn_proxy, upstream, connect, store_url
):
    proxy = spawn_proxy(upstream, store_url=store_url)
    connect(proxy).call("flash")
    task = upstream.wait_for_task()
    calls.wait_for(state="running", attached=True)

    proxy.kill()
    calls.wait_for(state="orphaned", attached=False)
    output = calls("cancel", task.id, "--wait", "1")
    assert output.status == NOT_YET and "no proxy is running for it" in output.text
    assert not task.cancels

    proxy.start()
    calls.wait_for(state="cancelled")


@both_stores
def test_a_release_frees_the_lock_of_an_unknown_call(calls, start_proxy, upstream, connect, store_url):
    client = connect(start_proxy(upstream, store_url=store_url, lock=["board"]))
    upstream.tool("broken", lambda request: request.drop())
    client.call("broken", {"board": 7}).result()
    call_id = calls.wait_for(state="unknown", lock="held")["callId"]
    assert client.call("echo", {"board": 7}).result()["_meta"][OWN_META]["outcome"] == "not_started"
    assert f"`locks release` for its board, or `calls release {call_id}`" in calls("show", call_id).text
    refused = client.call("echo", {"board": 7})
    assert refused.text().endswith("release the lock. Calling again is safe, but will be refused until it is released.")
    assert refused.result()["_meta"][OWN_META]["repeat"] == "safe"

    released = calls.json("release", call_id)
    assert (released["state"], released["lock"]) == ("unknown", "released")
    assert client.call("echo", {"board": 7}).text() == "echo"
    assert calls("release", call_id)[:2] == (0, "The lock had already been released.\n")


def test_a_running_calls_lock_is_released_only_once_contact_is_lost(calls, start_proxy, upstream, connect, store_url):
    proxy = start_proxy(upstream, store_url=store_url, lock=["board"], upstream_outage_seconds=0.2)
    connect(proxy).call("flash", {"board": 7})
    call_id = calls.wait_for(status="working")["callId"]
    output = calls("release", call_id)
    assert output.status == 1 and "still running" in output.text
    assert calls.json("show", call_id)["lock"] == "held"

    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    calls.wait_for(state="unreachable")
    assert calls("release", call_id).status == 0
    assert connect(proxy).call("echo", {"board": 7}).text() == "echo"
    assert not upstream.cancels


def test_each_action_that_is_taken_is_audited_with_its_operator(
    calls, start_proxy, upstream, connect, store_url, tmp_path, monkeypatch
):
    audit_file = tmp_path / "audit.jsonl"
    monkeypatch.setenv("MCP_TASK_PROXY_AUDIT_FILE", str(audit_file))
    monkeypatch.setenv("SUDO_USER", "ada")
    settings = {"lock": ["board"], "show_arguments": ["board"], "upstream_outage_seconds": 1}
    proxy = start_proxy(upstream, store_url=store_url, audit_file=audit_file, **settings)
    connect(proxy).call("flash", {"board": 7})
    task = upstream.wait_for_task()
    task.obeys_cancel = False
    call_id = calls.wait_for(taskId=task.id)["callId"]

    assert calls("release", call_id).status == 1
    assert calls("cancel", call_id, "--wait", "0").status == NOT_YET
    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    calls.wait_for(state="unreachable")
    assert [calls(action, call_id).status for action in ("release", "release")] == [0, 0]

    lines = [line for line in map(json.loads, audit_file.read_text().splitlines()) if "operator" in line]
    assert [line["event"] for line in lines] == ["cancel", "release"]
    facts = {"operator": f"ada@{socket.gethostname()}", "via": "calls", "callId": call_id, "arguments": {"board": 7}}
    assert all(facts.items() <= line.items() for line in lines)


def test_a_cancel_goes_ahead_and_complains_when_it_cannot_be_audited(flash, store_url, tmp_path):
    (tmp_path / "audit.jsonl").symlink_to(tmp_path / "gone/audit.jsonl")
    settings = {"MCP_TASK_PROXY_STORE_URL": store_url, "MCP_TASK_PROXY_AUDIT_FILE": tmp_path / "audit.jsonl"}
    command = [PROXY_COMMAND, "calls", "cancel", flash[1].id, "--wait", "30"]
    done = subprocess.run(command, env=child_environment(settings), capture_output=True, text=True)
    assert done.returncode == 0 and "cannot write the audit file" in done.stderr


def test_releasing_a_call_with_no_lock_fails(calls, flash):
    output = calls("release", flash[1].id)
    assert output.status == 1 and "holds no lock" in output.text


@both_stores
@pytest.mark.parametrize("arguments", [["list"], ["cancel", "abc"]])
def test_no_store_is_created_where_there_is_none(calls, store_url, tmp_path, arguments):
    output = calls(*arguments)
    assert output.status == 1 and "there is no store at" in output.errors
    assert not list(tmp_path.iterdir())
    if store_url.startswith("redis"):
        with Redis.from_url(store_url) as redis:
            assert redis.keys() == []


def test_an_empty_store_and_an_unreachable_one_are_told_apart(calls, proxy, monkeypatch):
    assert calls.json("list") == [] and "No calls" in calls("list").text
    monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", f"redis://127.0.0.1:{free_port()}")
    output = calls("list")
    assert output.status == 1 and "is unavailable" in output.errors


def test_watching_a_call_prints_each_change_and_ends_with_it(flash, launch, store_url):
    _, task = flash
    command = [PROXY_COMMAND, "calls", "show", task.id, "--watch", "--json"]
    watcher = launch(Process, command, env={"MCP_TASK_PROXY_STORE_URL": store_url})
    wait_until(lambda: "running" in watcher.log, "the first frame")
    task.complete("flashed")

    assert watcher.wait() == 0
    first, last = map(json.loads, watcher.log.splitlines())
    assert (first["state"], last["result"]["content"][0]["text"]) == ("running", "flashed")


def test_watching_the_list_redraws_a_terminal_until_interrupted(flash, store_url, cleanup):
    _, task = flash
    screen, terminal = pty.openpty()
    cleanup.callback(os.close, screen)
    env = child_environment({"MCP_TASK_PROXY_STORE_URL": store_url, "TERM": "xterm", "COLUMNS": 80})
    watcher = subprocess.Popen(
        [PROXY_COMMAND, "calls", "list", "--watch"],
        stdout=terminal,
        env=env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    cleanup.callback(watcher.kill)
    os.close(terminal)

    def read_until(word):
        seen = b""
        while word not in seen:
            seen += os.read(screen, 4096)
        return seen

    read_until(b"running")
    task.complete()
    assert b"\x1b[2K" in read_until(b"completed")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 130


def test_serving_does_not_load_the_other_commands():
    program = "import sys, mcp_task_proxy.cli, mcp_task_proxy.commands.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    commands = {name.rpartition(".")[2] for name in loaded if name.startswith("mcp_task_proxy.commands.")}
    assert commands == {"serve", "reloading"}


def test_a_result_of_too_many_blocks_to_take_apart_is_shown_as_json(calls, flash):
    _, task = flash
    task.complete({"content": [{"type": "text", "text": f"line {number}"} for number in range(33_000)]})
    calls.wait_for(state="completed")

    assert '"line 32999"' in calls("show", task.id).text


@pytest.mark.parametrize("action", ["cancel", "release"])
def test_a_short_id_that_is_also_a_board_is_refused(calls, start_proxy, upstream, connect, store_url, action):
    client = connect(start_proxy(upstream, store_url=store_url, lock=["board"], show_arguments=["board"]))
    client.call("flash", {"board": "first"})
    task = upstream.wait_for_task()
    call_id = calls.wait_for(taskId=task.id)["callId"]
    client.call("flash", {"board": [call_id[:6]]})
    other = calls.wait_for(arguments={"board": [call_id[:6]]})["callId"]

    refused = calls(action, "--", call_id[:6])
    assert refused.status == 1
    assert all(words in refused.errors for words in ("ambiguous", call_id[:8], f"board of the call {other[:8]}"))
    assert not any(call["cancelOrdered"] for call in calls.json("list"))
    assert calls("show", "--", call_id[:6]).status == 0
    assert json.loads(calls(action, "--json", "--", call_id[:5]).text)["callId"] == call_id
