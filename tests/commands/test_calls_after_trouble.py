"""What `calls` says when things have gone wrong, also days later, and how it finds one call among many."""

import asyncio
import re
import sqlite3
from contextlib import closing

import pytest
from redis import Redis

from mcp_task_proxy.runtime.records import result_key
from mcp_task_proxy.store import store_at
from tests.support import PROXY_COMMAND, wait_until
from tests.support.calls import disconnect, metric, start_flash
from tests.support.dashboard import multiply_call
from tests.support.job_server import JobTools
from tests.support.observed import audit_lines, jwt_of
from tests.support.processes import Process

from .calls_command import both_stores

WEEK = 7 * 24 * 3600


@pytest.fixture
def audit(tmp_path, monkeypatch, calls):
    monkeypatch.setenv("MCP_TASK_PROXY_AUDIT_FILE", str(tmp_path / "audit.jsonl"))
    return tmp_path / "audit.jsonl"


@pytest.fixture
def start_lab(start_proxy, upstream, store_url, audit, monkeypatch):
    def start_lab(retention_seconds=900, **settings):
        monkeypatch.setenv("MCP_TASK_PROXY_RETENTION_SECONDS", str(retention_seconds))
        settings |= {"retention_seconds": retention_seconds, "show_arguments": ["board"], "audit_file": audit}
        return start_proxy(upstream, store_url=store_url, **settings)

    return start_lab


def result_ttl(store_url, call_id):
    async def read():
        store = store_at(store_url)
        entry = await store.get(result_key(call_id))
        await store.close()
        return entry.ttl if entry else 0

    return asyncio.run(read())


def events(audit):
    return [line["event"] for line in audit_lines(audit, deliveries=True)]


@both_stores
def test_an_undelivered_result_stays_visible_but_a_repeat_no_longer_joins(calls, start_lab, upstream, connect, audit):
    proxy = start_lab(retention_seconds=1)
    delivered, task = start_flash(connect(proxy), upstream, {"board": 1})
    task.complete()
    delivered.result()
    call, task = start_flash(connect(proxy), upstream, {"board": 7})
    disconnect(call, proxy)
    task.complete("Flashed")
    wait_until(lambda: "undelivered" in events(audit), "the call to expire")
    proxy.restart()

    (kept,) = calls.json("list")
    assert (kept["expired"], kept["delivered"]) == (True, False)
    assert calls.json("show", kept["callId"])["result"]["content"][0]["text"] == "Flashed"
    assert "a repeat would run the tool again" in calls("show", kept["callId"]).text
    start_flash(connect(proxy), upstream, {"board": 7})
    assert upstream.executions == 3
    endings = [(line["arguments"]["board"], line["event"]) for line in audit_lines(audit, deliveries=True)]
    assert [each for each in endings if "delivered" in each[1]] == [(1, "delivered"), (7, "undelivered")]


def test_nothing_is_kept_when_the_setting_is_zero(calls, start_lab, upstream, connect):
    proxy = start_lab(retention_seconds=1, keep_undelivered_seconds=0)
    call, task = start_flash(connect(proxy), upstream)
    disconnect(call, proxy)
    task.complete()
    wait_until(lambda: metric(proxy, "expired_undelivered_total"), "the call to expire")
    wait_until(lambda: calls.json("list") == [], "the store to drop the call")


@both_stores
def test_a_results_life_and_the_audit_file_follow_its_delivery(calls, start_lab, upstream, connect, audit, store_url):
    proxy = start_lab()
    client = connect(proxy)
    call, task = start_flash(client, upstream, {"board": 7})
    task.complete("Flashed")
    call.result()
    call_id = calls.wait_for(delivered=True)["callId"]
    assert 0 < result_ttl(store_url, call_id) <= 900

    call.cancel("timed out")
    wait_until(lambda: result_ttl(store_url, call_id) > WEEK - 900, "the result to be kept")
    assert client.call("flash", {"board": 7}).result()["content"][0]["text"] == "Flashed"
    wait_until(lambda: result_ttl(store_url, call_id) <= 900, "the result to be let go")
    wait_until(lambda: events(audit)[2:] == ["ended", "delivered", "undelivered", "delivered"], "the audit lines")


def test_a_timeout_finds_its_delivered_call_among_many_after_a_restart(calls, start_lab, upstream, connect, store_url):
    proxy = start_lab()
    client = connect(proxy)
    call, task = start_flash(client, upstream)
    task.complete()
    call.result()
    call_id = calls.wait_for(delivered=True)["callId"]
    proxy.stop()
    multiply_call(store_url, call_id, 300)
    proxy.start()
    call.cancel("timed out")
    calls.wait_for(callId=call_id, delivered=False)


def test_a_call_that_expires_out_of_contact_stays_as_unknown(calls, start_lab, upstream, connect):
    start_flash(connect(start_lab(retention_seconds=1, upstream_outage_seconds=0.2)), upstream)
    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    call = calls.wait_for(state="unknown", expired=True, inDoubt=True, reason="it expired while unreachable")
    assert "already ended (unknown)" in calls("cancel", call["callId"]).text


def test_a_release_frees_the_quota_that_a_stalled_call_fills(calls, start_lab, upstream, connect):
    token = "a-long-and-secret-token"
    callers = {"ci": {"tokens": [token], "allow": ["default"], "max_held_calls": 1}}
    client = connect(start_lab(callers=callers, upstream_outage_seconds=0.2), token=token)
    _, task = start_flash(client, upstream)
    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    calls.wait_for(state="unreachable")
    assert client.call("echo").result()["isError"]
    output = calls("release", task.id)
    assert output.status == 0 and "no longer counts towards" in output.text
    wait_until(lambda: client.call("echo").text() == "echo", "the quota to be free", interval=0.1)


@both_stores
def test_the_list_is_filtered_among_old_calls_too(calls, start_lab, upstream, connect, store_url):
    proxy = start_lab()
    call, task = start_flash(connect(proxy, token=jwt_of("ada")), upstream, {"board": 0})
    task.complete()
    call.result()
    multiply_call(store_url, calls.wait_for(delivered=True)["callId"], 700)
    call, task = start_flash(connect(proxy, token=jwt_of("bob")), upstream, {"board": [7, 8]})
    disconnect(call, proxy)
    task.complete()
    calls.wait_for(caller="bob", state="completed")

    def tools(*flags):
        return [call["tool"] for call in calls.json("list", *flags)]

    assert tools("--argument", "board=7") == ["flash", "tool-7"]
    assert tools("--argument", "board=7", "--caller", "ada") == ["tool-7"]
    assert tools("--argument", "board=7", "--argument", "board=8") == tools("--state", "undelivered") == ["flash"]
    assert len(tools()) == len(tools("--state", "completed")) == 702
    assert "602 more" in calls("list").text and "601 more" in calls("list", "--caller", "ada").text
    assert calls("list", "--state", "running").text == "No call matches.\n"
    for flag, problem in {"--state": "should be one of queued, running", "--argument": "NAME=VALUE"}.items():
        output = calls("list", flag, "board")
        assert output.status == 1 and problem in output.errors


def test_failing_polls_and_a_waiting_cancel_are_told_and_audited_once(
    calls, start_lab, upstream, connect, audit, monkeypatch
):
    monkeypatch.setenv("SUDO_USER", "ada")
    _, task = start_flash(connect(start_lab()), upstream)
    methods = dict(upstream.methods)
    upstream.methods |= dict.fromkeys(("tasks/get", "tasks/cancel"), lambda request: request.respond(503))
    (call,) = wait_until(lambda: calls.json("list", "--state", "polls_failing"), "polls to fail", interval=0.1)
    assert call["failingSince"] and "503" in call["failure"]
    assert re.search(r"Polls have failed for \d+s: .*503", calls("list").text)

    for _ in range(2):
        assert "gets no usable answer from the upstream" in calls("cancel", task.id, "--wait", "0").text
    assert "Cancel waits" in calls("list").text
    upstream.methods |= methods
    assert calls.wait_for(state="cancelled")["cancelledBy"].startswith("ada@")
    assert "Cancelled by ada@" in calls("list").text
    assert calls("cancel", task.id).status == 0 and events(audit).count("cancel") == 1


def test_a_cancel_of_an_unreachable_call_starts_the_polls_again(calls, start_lab, upstream, connect):
    _, task = start_flash(connect(start_lab(upstream_outage_seconds=0.2)), upstream)
    methods = dict(upstream.methods)
    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    calls.wait_for(state="unreachable")
    upstream.methods |= methods
    assert "The task was cancelled" in calls("cancel", task.id).text


@pytest.mark.parametrize("revival", ["repeat", "cancel"])
@pytest.mark.parametrize("failing", [("tasks/get", "tasks/cancel"), ("tasks/get",)], ids=["unsent", "sent"])
def test_a_cancel_that_the_proxy_has_given_up_on_waits_for_a_repeat_or_another_cancel(
    calls, start_lab, upstream, connect, failing, revival
):
    client = connect(start_lab(upstream_outage_seconds=0.2))
    _, task = start_flash(client, upstream, {"board": 7})
    methods = dict(upstream.methods)
    upstream.methods |= dict.fromkeys(failing, lambda request: request.respond(503))
    calls.wait_for(state="unreachable")
    calls("cancel", task.id, "--wait", "0")
    wait_until(lambda: "until the call is repeated" in calls("list").text, "the proxy to give up", interval=0.1)

    upstream.methods |= methods
    client.call("flash", {"board": 7}) if revival == "repeat" else calls("cancel", task.id, "--wait", "0")
    calls.wait_for(taskId=task.id, state="cancelled")


def test_the_start_of_a_jobs_id_names_no_call(calls, start_proxy, upstream, connect, store_url):
    lab = JobTools(upstream)
    connect(start_proxy(upstreams=lab.upstreams(), store_url=store_url).url_of("lab")).call("flash")
    calls.wait_for(taskId="job-0001")
    assert "no call or task" in calls("cancel", "job-000").errors
    assert calls.json("show", "job-0001")["cancelOrdered"] is False


def test_a_cancel_of_a_parked_call_says_what_it_waits_for(calls, start_lab, upstream, connect):
    upstream.tokens = {"token": "ada"}
    _, task = start_flash(connect(start_lab(), token="token"), upstream)
    upstream.expire("token")
    calls.wait_for(state="parked")
    assert "until the client returns with credentials" in calls("cancel", task.id, "--wait", "0").text
    assert "Cancel waits: the proxy cannot reach the task" in calls("list").text


def test_a_completed_call_shows_no_progress_and_its_hex_dump_whole(calls, start_lab, upstream, connect):
    _, task = start_flash(connect(start_lab()), upstream)
    task.status_message, dump = "Writing: 0%", (bytes(range(32)).hex() + "\n") * 1000
    calls.wait_for(statusMessage="Writing: 0%")
    task.complete(dump)
    calls.wait_for(state="completed", statusMessage="")
    shown = calls("show", task.id).text
    assert dump in shown and "Writing" not in shown + calls("list").text


def test_watching_tells_when_no_proxy_runs_and_when_one_is_back(start_lab, upstream, connect, launch, store_url):
    proxy = start_lab()
    start_flash(connect(proxy), upstream)
    command = [PROXY_COMMAND, "calls", "list", "--watch", "--json"]
    watcher = launch(Process, command, env={"MCP_TASK_PROXY_STORE_URL": store_url})
    wait_until(lambda: "running" in watcher.log, "the first frame")
    proxy.stop()
    wait_until(lambda: re.search("No proxy is running.*last good reading was at", watcher.log), "the notice")
    proxy.start()
    wait_until(lambda: "Up to date again" in watcher.log, "the notice to be taken back")


def test_a_proxy_that_cannot_write_to_sqlite_is_noticed(calls, start_lab, upstream, connect, store_url):
    _, task = start_flash(connect(start_lab()), upstream)
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as writer:
        writer.execute("BEGIN IMMEDIATE")
        task.complete()
        wait_until(lambda: "failing to write to the store" in calls("list").errors, "the notice", interval=0.2)
    calls.wait_for(state="completed")
    wait_until(lambda: not calls("list", "--json").errors, "the notice to go", interval=0.2)


def test_an_answer_that_the_proxy_could_not_read_is_shown(calls, start_lab, upstream, connect):
    upstream.tool(
        "odd", lambda request: request.respond(200, b"Flashed, but not in JSON", {"Content-Type": "application/json"})
    )
    connect(start_lab()).call("odd").result()
    assert "Flashed, but not in JSON" in calls("show", calls.wait_for(state="unknown")["callId"]).text


@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
def test_a_new_command_learns_that_redis_was_emptied(calls, start_lab, store_url):
    start_lab()
    assert not calls("list", "--json").errors
    with Redis.from_url(store_url) as redis:
        redis.flushdb()
    wait_until(lambda: "was found emptied at" in calls("list").errors, "the notice", interval=0.1)
