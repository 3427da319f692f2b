"""Who did what: the audit file, and what it and the other observers must never show."""

import json
import os
import re
import resource
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from mcp_task_proxy.cli import main
from mcp_task_proxy.observers import audit_file
from tests.support import MODERN, ROOT, both_eras, wait_until
from tests.support.calls import disconnect, metric, repeat_flash, resume, start_flash, verdict
from tests.support.environment import require
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.observed import Collector, audit_lines, audit_story, jwt_of
from tests.support.proxies import ProxyProcess

SENT, ACCEPTED, COMPLETED = ("sent", None), ("accepted", None), ("ended", "completed")


@pytest.fixture
def audit(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def start_audited(start_proxy, upstream, audit):
    return lambda **settings: start_proxy(upstream, audit_file=audit, show_arguments=["board"], **settings)


def who_flashed_board_7(audit):
    """Runs the manual's own line."""
    require("jq")
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    (command,) = set(re.findall(r'(?m)^jq .*"flash".* audit\.jsonl$', manual))
    printed = subprocess.check_output(command, shell=True, cwd=audit.parent)
    return [json.loads(line) for line in printed.splitlines()]


# Lines


def test_who_flashed_board_7_and_how_did_it_end(start_audited, upstream, connect, audit):
    proxy = start_audited()
    endings = [
        ("ada", 7, lambda task: task.complete()),
        ("bob", 8, lambda task: task.complete()),
        ("eve", "7", lambda task: task.complete("bad image", isError=True)),
        ("max", 7, lambda task: task.fail()),
    ]
    for user, board, end in endings:
        client = connect(proxy, token=jwt_of(user))
        call, task = start_flash(client, upstream, {"board": board})
        end(task)
        call.result()
    client.call("echo", {"board": 7}).result()
    proxy.stop()

    assert [
        (row["caller"], row["outcome"], row["isError"]) for row in who_flashed_board_7(audit) if row["outcome"]
    ] == [
        ("ada", "completed", False),
        ("eve", "completed", True),
        ("max", "failed", None),
    ]


@both_eras
def test_a_quick_call_has_two_lines_and_other_requests_none(start_audited, connect, audit, revision):
    proxy = start_audited()
    client = connect(proxy, revision)
    client.request("tools/list").result()
    client.call("echo", {"board": 7, "image": "v2"}).result()
    proxy.stop()

    sent, ended = audit_lines(audit)
    assert audit_story(audit) == [SENT, COMPLETED]
    assert (sent["upstream"], sent["tool"], sent["arguments"]) == ("default", "echo", {"board": 7})
    assert sent["callId"] == ended["callId"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00", sent["time"])
    assert stat.S_IMODE(audit.stat().st_mode) == 0o600


def test_a_repeat_that_joins_is_not_a_second_call(start_audited, upstream, connect, audit):
    proxy = start_audited()
    client = connect(proxy)
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    repeat = repeat_flash(client, proxy)
    task.complete()
    repeat.result()
    assert audit_story(audit, 3) == [SENT, ACCEPTED, COMPLETED]
    assert [line["taskId"] for line in audit_lines(audit)] == [None, task.id, task.id]


def test_rounds_before_the_work_starts_are_not_further_calls(start_audited, upstream, connect, audit):
    upstream.intercept("tools/call", lambda request: {"resultType": "input_required", "requestState": "again"})
    connect(start_audited()).call("echo").result()
    assert audit_story(audit, 2) == [SENT, COMPLETED]


def test_a_subject_is_named_only_once_the_upstream_has_accepted_it(start_audited, upstream, connect, audit):
    upstream.tokens = {jwt_of("ada"): "ada"}
    proxy = start_audited()
    for user in ("not-ada", "ada"):
        connect(proxy, MODERN, token=jwt_of(user)).call("echo").response.wait_for_end()
    proxy.stop()
    assert [(line["caller"], line["outcome"]) for line in audit_lines(audit) if line["outcome"]] == [
        (None, "not_started"),
        ("ada", "completed"),
    ]
    assert "not-ada" not in audit.read_text()


def test_every_refusal_is_a_line_and_a_count_but_few_are_logged(start_audited, upstream, connect, audit, caplog):
    proxy = start_audited(lock=["board"])
    client = connect(proxy)
    start_flash(client, upstream, {"board": 7})
    for _ in range(25):
        assert verdict(client.call("echo", {"board": 7}))["outcome"] == "not_started"

    last = audit_lines(audit, 27)[-1]
    assert audit_story(audit)[2:] == [("refused", "not_started")] * 25
    assert (last["tool"], last["arguments"], "in use by flash" in last["reason"]) == ("echo", {"board": 7}, True)
    assert metric(proxy, "refusals_total") == 25
    assert sum(message.startswith("refused") for message in caplog.messages) == 20


def test_named_callers_are_named_also_when_they_are_refused(start_proxy, upstream, connect, audit):
    allowed = {"firmware": "lab", "tests": "lab/echo", "web": "other"}
    proxy = start_proxy(
        upstreams={name: {"url": upstream.url} for name in ("lab", "other")},
        callers={name: {"tokens": [f"the-token-of-{name}-team"], "allow": [each]} for name, each in allowed.items()},
        audit_file=audit,
        show_arguments=["board"],
    )
    upstream.tool("flash", lambda request: "flashed")
    for name in allowed:
        client = connect(proxy.url_of("lab"), MODERN, token=f"the-token-of-{name}-team")
        client.call("flash", {"board": 7}).response.wait_for_end()
    proxy.stop()
    assert [(row["caller"], row["event"]) for row in who_flashed_board_7(audit)] == [
        ("firmware", "sent"),
        ("firmware", "ended"),
        ("tests", "refused"),
        ("web", "refused"),
    ]
    assert "token" not in audit.read_text()


def test_a_cancel_says_whose_it_was(start_audited, upstream, connect, audit):
    call, _ = start_flash(connect(start_audited()), upstream)
    call.cancel()
    ended = audit_lines(audit, 3)[-1]
    assert (ended["outcome"], ended["cancelledBy"]) == ("cancelled", "client")


def test_a_task_that_the_client_follows_itself_is_not_said_to_have_completed(start_audited, upstream, connect, audit):
    handle = connect(start_audited(), MODERN, tasks=True).call("flash", {"board": 7}).result()
    assert audit_story(audit, 2) == [SENT, ACCEPTED]
    assert audit_lines(audit)[-1]["taskId"] == handle["taskId"]


def test_calls_to_a_legacy_upstream_are_told_like_any_other(running, start_proxy, connect, audit):
    upstream = running(LegacyTaskServer())
    proxy = start_proxy(upstream, audit_file=audit)
    client = connect(proxy)
    client.call("echo").result()
    call, task = start_flash(client, upstream)
    task.complete("bad image", isError=True)
    call.result()
    client.call("flash", params={"task": {}}).result()
    batch = [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo"}}]
    connect(proxy, "2025-03-26").post(batch).wait_for_end()

    assert audit_story(audit, 9) == [SENT, COMPLETED, SENT, ACCEPTED, COMPLETED, SENT, ACCEPTED, SENT, COMPLETED]
    assert (audit_lines(audit)[4]["isError"], audit_lines(audit)[6]["taskId"]) == (True, upstream.tasks[1].id)


def test_a_call_that_expires_out_of_contact_ends_as_unknown(start_audited, upstream, connect, audit):
    start_flash(connect(start_audited(upstream_outage_seconds=0.2, retention_seconds=0.2)), upstream)
    upstream.stop()
    assert audit_story(audit, 3) == [SENT, ACCEPTED, ("ended", "unknown")]


@pytest.mark.parametrize("board", [b"[\r\n7,\n8]", rb'"\ud83d"', '"\x85\u2028\u202e\u00e9"'.encode(), b"1e400"])
def test_a_clients_text_cannot_break_a_line_or_jq(start_audited, connect, audit, board):
    tool = json.dumps("a\n\x1b[2J" + "x" * 10_000).encode()
    request = b'{"jsonrpc":"2.0","id":9,"method":"tools/call","params":{"name":%b,"arguments":{"board":%b}}}'
    connect(start_audited()).post(request % (tool, board)).wait_for_end()
    assert len(audit_lines(audit, 2)) == 2
    assert all(line.isprintable() and len(line) < 1000 for line in audit.read_text().split("\n"))
    assert who_flashed_board_7(audit) == []


# Replicas


def test_a_call_that_ends_on_another_replica_is_told_once(start_audited, upstream, connect, audit, tmp_path):
    first, second = (start_audited(store_url=f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    call, task = start_flash(connect(first, token=jwt_of("ada")), upstream, {"board": 7})
    call.wait_for_event_id()
    resume(call, url=second.url)
    wait_until(lambda: metric(first, "held_calls") == 0, "the polling to move")
    task.complete()
    call.result()
    first.stop()
    second.stop()
    assert [(row["event"], row["caller"]) for row in who_flashed_board_7(audit)] == [
        ("sent", None),
        ("accepted", "ada"),
        ("ended", "ada"),
        ("delivered", "ada"),
    ]


def test_a_call_given_up_as_interrupted_may_still_end(
    start_redis, spawn_proxy, start_audited, upstream, connect, audit
):
    shared = {"store_url": start_redis().url, "record_first": "always"}
    owner = spawn_proxy(upstream, audit_file=audit, show_arguments=["board"], **shared)
    start_audited(**shared)
    call = connect(owner).call("slow", {"board": 7})
    audit_lines(audit, 1)
    with owner.paused():
        assert audit_story(audit, 2) == [SENT, ("interrupted", "unknown")]
    upstream.release()
    assert call.text() == "done"
    assert audit_story(audit, 3)[2:] == [COMPLETED]
    assert len({(line["callId"], line["arguments"]["board"]) for line in audit_lines(audit)}) == 1


def test_writers_that_share_a_file_lose_and_mix_nothing(start_audited, connect, audit):
    proxies = [start_audited() for _ in range(2)]
    clients = [connect(proxy, MODERN) for proxy in proxies]
    for call in [clients[board % 2].call("echo", {"board": board}) for board in range(40)]:
        call.result()
    assert sorted(line["arguments"]["board"] for line in audit_lines(audit, 80)) == sorted([*range(40)] * 2)


# The file


def test_a_path_that_cannot_be_opened_stops_the_start_and_fails_check(launch, upstream, tmp_path, capsys):
    path = tmp_path / "no-such-folder/audit.jsonl"
    problem = f"cannot open audit_file {path}: No such file or directory"
    proxy = launch(ProxyProcess, upstream_url=upstream.url, audit_file=path)
    assert proxy.wait() != 0
    assert problem in proxy.log
    assert "Traceback" not in proxy.log
    assert main(["check", "--config", str(proxy.config_file)]) == 1
    assert problem in capsys.readouterr().out


def test_sighup_reopens_a_rotated_file(spawn_proxy, upstream, connect, audit):
    proxy = spawn_proxy(upstream, audit_file=audit)
    call, task = start_flash(connect(proxy), upstream)
    audit_lines(audit, 2)
    rotated = audit.rename(audit.with_suffix(".1"))
    os.kill(proxy.pid, signal.SIGHUP)
    wait_until(lambda: "reloaded" in proxy.log, "the reload")
    task.complete()
    call.result()
    assert (audit_story(rotated), audit_story(audit, 1)) == ([SENT, ACCEPTED], [COMPLETED])


def test_a_reload_starts_moves_and_stops_the_audit_and_a_bad_path_changes_nothing(
    spawn_proxy, upstream, connect, audit
):
    proxy, moved = spawn_proxy(upstream), audit.with_suffix(".moved")
    config, client = proxy.config_file.read_text(), connect(proxy, MODERN)
    for count, path in enumerate([audit, audit.parent / "no-such-folder/audit", moved, None], 1):
        proxy.config_file.write_text(config + (f'audit_file = "{path}"' if path else ""))
        os.kill(proxy.pid, signal.SIGHUP)
        wait_until(lambda count=count: len(re.findall("reloaded|reload failed", proxy.log)) == count, "the reload")
        client.call("echo").result()
        audit_lines(audit, min(2 * count, 4))
    assert proxy.stop() == 0
    assert (len(audit_lines(audit)), len(audit_lines(moved))) == (4, 2)
    assert "cannot open audit_file" in proxy.log


def test_lines_that_a_full_file_refuses_are_written_whole_later(spawn_proxy, upstream, connect, audit):
    """The limit on a file's size stands in for a full disk. It is above what the store and the log need."""
    size = 8 * 1024 * 1024
    audit.write_bytes(b"{}" + b" " * size + b"\n")
    proxy = spawn_proxy(upstream, audit_file=audit)
    process, client = psutil.Process(proxy.pid), connect(proxy, MODERN)
    _, hard = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (size + 50, hard))
    for _ in range(5):
        assert client.call("echo").text() == "echo"
    wait_until(lambda: metric(proxy, "audit_file_up") == 0, "the failure to show")
    assert len(re.findall("ERROR +cannot write the audit file .*File too large", proxy.log)) == 1

    process.rlimit(resource.RLIMIT_FSIZE, (hard, hard))
    wait_until(lambda: metric(proxy, "audit_file_up") == 1, "the file to be back")
    assert [line["event"] for line in audit_lines(audit)[1:]] == ["sent", "ended"] * 5
    assert metric(proxy, "audit_lines_lost_total") == 0


def test_a_blocked_file_stalls_no_call_and_its_queue_is_bounded(start_audited, connect, audit, monkeypatch, caplog):
    monkeypatch.setattr(audit_file, "QUEUE_BYTES", 2000)
    monkeypatch.setattr(audit_file, "STALL_SECONDS", 0.05)
    os.mkfifo(audit)
    with open(os.open(audit, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        while pipe.write(b" " * 4096):
            pass
        proxy = start_audited()
        client = connect(proxy, MODERN)
        for _ in range(10):
            assert client.call("echo").text() == "echo"
        wait_until(lambda: metric(proxy, "audit_file_up") == 0, "the stall to show")
        lost, received = metric(proxy, "audit_lines_lost_total"), bytearray()
        assert 10 <= lost < 20
        client.call("echo").result()
        lost += 2
        assert (caplog.text.count("cannot write the audit file"), caplog.text.count("losing audit lines")) == (1, 1)

        wait_until(lambda: received.extend(pipe.read() or b"") or received.count(b"\n") == 22 - lost, "the rest")
        wait_until(lambda: metric(proxy, "audit_file_up") == 1, "the file to be back")


# Secrets


def test_no_secret_or_unlisted_argument_is_kept_or_shown(spawn_proxy, upstream, connect, running, audit):
    collector = running(Collector())
    proxy = spawn_proxy(
        env=collector.variables,
        upstreams={
            "open": {"url": upstream.url + "?key=hush-url"},
            "own": {"url": upstream.url, "headers": {"X-Api-Key": "hush-own"}},
        },
        audit_file=audit,
        show_arguments=["board"],
        lock=["serial"],
        log_level="debug",
    )
    upstream.routes["/mcp"] = upstream.dispatch  # whatever the query
    upstream.tool("quote", lambda request: request.error(-32602, f"Bad arguments: {request.arguments}"))
    upstream.tool("crash", lambda request: request.respond(500, request.body))
    token, sessions = jwt_of("ada"), []
    for name in ("open", "own"):
        headers = {"Cookie": "id=hush-cookie", "X-Api-Key": "hush-key", "baggage": "user=hush-baggage"}
        url = proxy.url_of(name) + "?signature=hush-query"
        client = connect(url, token=token, headers=headers, capabilities={"elicitation": {}})
        sessions.append(client.session_id)
        arguments = {"board": "shown-7", "serial": "hush-lock", "password": "hush-value", "hush-name": 1}
        for tool in ("echo", "quote", "crash"):
            client.call(tool, arguments | {"serial": None}, meta={"note": "hush-meta"}).answer()
        call, task = start_flash(client, upstream, arguments, meta={"note": "hush-meta"})
        assert verdict(client.call("echo", arguments))["outcome"] == "not_started"
        task.ask(pin={"method": "elicitation/create", "params": {"message": "PIN?", "requestedSchema": {}}})
        client.reply(call.wait_for("elicitation/create"), {"action": "accept", "content": {"pin": "hush-answer"}})
        wait_until(lambda task=task: task.answers, "the answer")
        disconnect(call, proxy)
        task.complete("a-result")
        call.result()
    metrics = proxy.get("/metrics").content
    assert proxy.stop() == 0

    stored = b"".join(file.read_bytes() for file in Path(proxy.folder).glob("store.db*") if file.is_file())
    told = [proxy.log.encode(), audit.read_bytes(), b"".join(request.body for request in collector.requests)]
    for place in (stored, *told):
        assert b"shown-7" in place
        assert b"ada" in place
    for place in (stored, metrics, *told):
        assert re.findall(rb"hush-\w+", place) == []
        assert not [secret for secret in (token, *sessions) if secret.encode() in place]
    assert not [place for place in told if b"a-result" in place]
