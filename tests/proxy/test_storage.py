"""What reaches the proxy's SQLite file, and how the proxy fares when that file is shared, locked or spoilt."""

import sqlite3
import stat
import subprocess
from contextlib import closing, contextmanager

import pytest

from tests.support import (
    CONFIRMED,
    MODERN,
    PROXY_COMMAND,
    both_eras,
    child_environment,
    elicitation,
    free_port,
    wait_until,
)
from tests.support.calls import (
    disconnect,
    metric,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    resume,
    start_flash,
    wait_for_ending,
)


def open_store(proxy):
    return closing(sqlite3.connect(proxy.folder / "store.db", isolation_level=None, timeout=30))


def stored(proxy):
    with open_store(proxy) as db:
        return b"\n".join(value for (value,) in db.execute("SELECT value FROM entries ORDER BY key"))


@contextmanager
def locked(proxy):
    with open_store(proxy) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@both_eras
def test_a_quick_call_writes_nothing(upstream, proxy, connect, revision):
    client = connect(proxy, revision)
    with open_store(proxy) as db:

        def version():
            return db.execute("PRAGMA data_version").fetchone()

        before = version()
        for number in range(10):
            assert client.call("echo", {"number": number}).text() == "echo"
        client.request("tools/list").result()
        proxy.restart()  # writes whatever was waiting
        assert version() == before

        start_flash(client, upstream)
        assert version() != before


def test_a_task_is_stored_before_the_first_byte_of_its_stream(upstream, proxy, client):
    for number in range(10):
        _, task = start_flash(client, upstream, {"number": number})
        assert task.id.encode() in stored(proxy)


@pytest.mark.parametrize("delivered", [True, False])
def test_retention_empties_the_store(upstream, start_proxy, connect, delivered):
    proxy = start_proxy(upstream, retention_seconds=1, keep_undelivered_seconds=0)
    call, task = start_flash(connect(proxy, MODERN), upstream)
    if not delivered:
        disconnect(call, proxy)
    task.complete("flashed")

    wait_until(lambda: b"flashed" in stored(proxy), "the result to be stored")
    wait_until(lambda: not stored(proxy), "the store to empty", interval=0.1)


def test_the_default_store_is_private_and_holds_no_secret_nor_does_the_log(start_upstream, spawn_proxy, connect):
    upstream = start_upstream(tokens={"SECRET-1": "alice", "SECRET-2": "alice", "SECRET-3": "bob"})
    upstream.routes["/mcp"] = upstream.dispatch  # whatever the query
    own = {"url": f"{upstream.url}?key=SECRET-in-url", "headers": {"Authorization": "Bearer SECRET-3"}}
    proxy = spawn_proxy(upstream, upstreams={"own": own}, store_url=None, log_level="debug")

    def flash(request):
        request.response_headers["Set-Cookie"] = "node=SECRET-sticky"
        return upstream.create_task(request)

    upstream.tool("flash", flash)
    headers = {"X-Api-Key": "SECRET-key", "Cookie": "login=SECRET-cookie"}
    client = connect(proxy, token="SECRET-1", headers=headers, capabilities={"elicitation": {}})
    arguments = {"password": "SECRET-argument"}
    call, task = start_flash(client, upstream, arguments, meta={"vendor/key": "SECRET-meta"})
    start_flash(connect(proxy.url_of("own")), upstream, arguments)
    task.ask(pin=elicitation())
    client.reply(call.wait_for("elicitation/create"), CONFIRMED | {"content": {"pin": "SECRET-answer"}})
    wait_until(lambda: task.answers, "the answer")
    disconnect(call, proxy)
    client.get(call.last_event_id, headers={"Authorization": "Bearer SECRET-wrong"}).wait_for_end()
    upstream.expire("SECRET-1")
    client.token = "SECRET-2"
    repeat = repeat_flash(client, proxy, arguments)
    task.complete("flashed")
    assert rejoined_text(repeat) == "flashed"
    proxy.kill()

    files = [file for file in proxy.folder.rglob("store.db*") if file.is_file()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    for written in (b"".join(file.read_bytes() for file in files), proxy.log.encode()):
        assert task.id.encode() in written
        assert b"SECRET" not in written
        assert client.session_id.encode() not in written


def test_proxies_that_share_a_file_keep_to_their_own_upstreams(start_upstream, start_proxy, connect):
    lab, rig = start_upstream(), start_upstream()
    lab_proxy = start_proxy(lab)
    rig_proxy = start_proxy(rig, store_url=lab_proxy.settings["store_url"])
    client = connect(lab_proxy)
    call, task = start_flash(client, lab)
    disconnect(call, lab_proxy)
    lab_proxy.stop()
    _, rig_task = start_flash(connect(rig_proxy), rig)
    rig_task.wait_for_poll(8)  # time enough to adopt an orphan

    assert client.request("ping", url=rig_proxy.url).response.status == 404
    assert task.id.encode() not in client.get(call.last_event_id, url=rig_proxy.url).body
    assert {poll.params["taskId"] for poll in rig.polls} == {rig_task.id}
    task.complete("flashed")
    lab_proxy.start()
    assert (call.text(), lab.executions) == ("flashed", 1)


def test_a_second_proxy_on_the_file_leaves_a_living_proxys_calls_alone(upstream, start_proxy, connect):
    first = start_proxy(upstream, keepalive_seconds=0.1)
    client = connect(first)
    slow = client.call("slow")
    slow.wait_for_event_id()
    flash, task = start_flash(client, upstream)
    second = start_proxy(upstream, store_url=first.settings["store_url"])
    task.wait_for_poll(8)

    assert metric(second, "polls_total") == 0
    upstream.release()
    assert slow.text() == "done"
    first.stop()
    client.url = second.url
    task.complete("flashed")
    assert (flash.text(), upstream.executions) == ("flashed", 2)


def test_a_changed_upstream_url_never_gets_the_old_servers_calls(start_upstream, start_proxy, connect):
    old, new = start_upstream(), start_upstream()
    proxy = start_proxy(old)
    client = connect(proxy, MODERN)
    call, task = start_flash(client, old)
    disconnect(call, proxy)
    proxy.settings["upstream_url"] = new.url
    proxy.restart()

    assert outcome_and_repeat(call) == ("unknown", "runs_again")
    _, new_task = start_flash(client, new)
    new_task.wait_for_poll(3)
    assert {poll.params["taskId"] for poll in new.polls} == {new_task.id}

    proxy.settings["upstream_url"] = old.url
    proxy.restart()
    task.complete("flashed")
    assert (rejoined_text(client.call("flash")), old.executions) == ("flashed", 1)


def test_a_locked_store_degrades_to_memory_and_catches_up(upstream, proxy, connect, caplog):
    with locked(proxy):
        client = connect(proxy)
        finished, finished_task = start_flash(client, upstream, {"board": "a"})
        running, running_task = start_flash(client, upstream, {"board": "b"})
        disconnect(finished, proxy)
        finished_task.complete("from memory")

        assert (finished.text(), client.call("echo").text()) == ("from memory", "echo")
        assert metric(proxy, "store_up") == 0
        assert any(each.levelname == "ERROR" and "store unavailable" in each.message for each in caplog.records)

    wait_until(lambda: running_task.id.encode() in stored(proxy) and metric(proxy, "store_up"), "the store to catch up")
    proxy.restart()
    running_task.complete("from the store")
    assert (running.text(), client.call("echo").text()) == ("from the store", "echo")


def test_a_proxy_started_on_a_locked_store_takes_up_its_calls_later(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    proxy.stop()
    with locked(proxy):
        proxy.start()
        assert client.call("echo").text() == "echo"
        resume(call)
    task.complete("flashed")
    wait_for_ending(proxy, 2)

    assert call.text() == "flashed"


def overwrite_pages(file):
    content = file.read_bytes()
    file.write_bytes(content[:4096] + b"\xff" * (len(content) - 4096))


def raise_format(file):
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 999")


@pytest.mark.parametrize(("spoil", "complaint"), [(overwrite_pages, "corrupt"), (raise_format, "newer")])
def test_the_command_refuses_a_spoilt_store_and_leaves_it_untouched(upstream, proxy, client, spoil, complaint):
    proxy.stop()
    file = proxy.folder / "store.db"
    spoil(file)
    before = file.read_bytes()
    run = subprocess.run(
        [PROXY_COMMAND, "serve", "--upstream", upstream.url, "--port", str(free_port())],
        env=child_environment({"MCP_TASK_PROXY_STORE_URL": proxy.settings["store_url"]}),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )

    assert run.returncode != 0
    assert complaint in run.stderr
    assert str(file) in run.stderr
    assert "Traceback" not in run.stderr
    assert file.read_bytes() == before
