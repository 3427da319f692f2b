"""A proxy that starts on a store which it cannot read, or should not trust."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest
import redis

from tests.support import MODERN, PROXY_COMMAND, child_environment, free_port, wait_until
from tests.support.calls import disconnect, metric, outcome_and_repeat, rejoined_text, start_flash
from tests.support.processes import Redis


@contextmanager
def locked_file(proxy, _):
    with closing(sqlite3.connect(proxy.folder / "store.db", isolation_level=None)) as db:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        yield


@contextmanager
def read_only_redis(_, server):
    server.demote()
    yield
    with redis.Redis.from_url(server.url) as admin:
        admin.replicaof("no", "one")


@contextmanager
def stopped_redis(_, server):
    server.kill()
    yield
    server.start()


def run(command, store_url, upstream):
    return subprocess.run(
        [PROXY_COMMAND, command, "--upstream", upstream.url],
        env=child_environment({"MCP_TASK_PROXY_STORE_URL": store_url, "MCP_TASK_PROXY_PORT": free_port()}),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def leave_a_result(proxy, client, upstream):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    proxy.stop()
    task.complete("flashed")


def assert_is_refused_for_the_store(call):
    assert outcome_and_repeat(call)[0] == "not_started"
    assert "has not been able to read its store" in call.result()["content"][0]["text"]


def first_accepted_flash(client):
    def accepted():
        call = client.call("flash")
        return not call.result().get("isError") and call

    return wait_until(accepted, "the proxy to read its store", interval=0.1)


@pytest.mark.parametrize("trouble", [locked_file, read_only_redis, stopped_redis])
def test_no_tool_call_runs_until_the_store_has_been_read(upstream, start_proxy, start_redis, connect, caplog, trouble):
    server = None if trouble is locked_file else start_redis(persistent=True)
    proxy = start_proxy(upstream, **({"store_url": server.url} if server else {}))
    client = connect(proxy, MODERN)
    leave_a_result(proxy, client, upstream)

    with trouble(proxy, server):
        proxy.start()
        assert_is_refused_for_the_store(client.call("flash"))
        assert client.request("tools/list").result()["tools"]
        assert "tool calls are refused until the store has been read" in caplog.text

    assert (rejoined_text(first_accepted_flash(client)), upstream.executions) == ("flashed", 1)


def test_a_repeat_joins_after_a_restart_on_a_full_redis(upstream, start_proxy, start_redis, connect):
    server = start_redis()
    proxy = start_proxy(upstream, store_url=server.url)
    client = connect(proxy, MODERN)
    leave_a_result(proxy, client, upstream)
    server.limit_memory(1)
    proxy.start()

    assert (rejoined_text(client.call("flash")), upstream.executions) == ("flashed", 1)


def test_no_tool_call_runs_after_a_restart_on_a_full_disk(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream)
    client = connect(proxy, MODERN)
    leave_a_result(proxy, client, upstream)
    proxy.command = ["sh", "-c", 'ulimit -f 0; exec "$@" 2>/dev/null', "sh", *proxy.command]
    proxy.start()

    assert_is_refused_for_the_store(client.call("flash"))
    assert upstream.executions == 1


def test_an_upstream_that_a_reload_adds_waits_for_its_stored_calls(start_upstream, spawn_proxy, start_redis, connect):
    lab, rig, server = start_upstream(), start_upstream(), start_redis(persistent=True)
    both = {"lab": {"url": lab.url}, "rig": {"url": rig.url}}
    proxy = spawn_proxy(upstreams=both, store_url=server.url)
    client = connect(proxy.url_of("rig"), MODERN)
    leave_a_result(proxy, client, rig)
    with_rig = proxy.config_file.read_text()
    proxy.settings["upstreams"] = {"lab": both["lab"]}
    proxy.start()

    with stopped_redis(proxy, server):
        proxy.config_file.write_text(with_rig)
        os.kill(proxy.pid, signal.SIGHUP)
        wait_until(lambda: "settings reloaded" in proxy.log, "the reload")
        assert_is_refused_for_the_store(client.call("flash"))

    assert (rejoined_text(first_accepted_flash(client)), rig.executions) == ("flashed", 1)


def test_calls_run_from_memory_if_the_store_could_never_be_created(upstream, start_proxy, connect, tmp_path):
    (tmp_path / "not-a-folder").touch()
    proxy = start_proxy(upstream, store_url=f"sqlite:///{tmp_path}/not-a-folder/store.db")

    assert connect(proxy, MODERN).call("echo").text() == "echo"
    assert metric(proxy, "store_up") == 0


@pytest.mark.parametrize("has_slots", [True, False])
def test_a_redis_cluster_is_refused(upstream, launch, has_slots):
    server = launch(Redis).wait_until_ready()
    server.command += ["--cluster-enabled", "yes", "--cluster-port", free_port()]
    server.restart()
    if has_slots:
        with redis.Redis.from_url(server.url) as admin:
            admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)

    refused = run("serve", server.url, upstream)
    assert refused.returncode != 0
    assert "Redis Cluster, which is not supported" in refused.stderr


@pytest.mark.parametrize(
    ("policy", "rights", "remedy"),
    [
        ("volatile-lru", "+info", "Set maxmemory-policy to noeviction"),
        ("noeviction", "-info", "give the proxy's user +info"),
        ("noeviction", "+info", None),
    ],
)
def test_check_and_serve_warn_if_redis_may_evict(upstream, start_redis, start_proxy, caplog, policy, rights, remedy):
    server = start_redis()
    with redis.Redis.from_url(server.url) as admin:
        admin.config_set("maxmemory-policy", policy)
        admin.execute_command(
            "ACL", "SETUSER", "proxy", "on", ">pw", "~mcp-task-proxy:*", "+@all", "-@dangerous", rights
        )
    url = server.url.replace("//", "//proxy:pw@")

    checked = run("check", url, upstream)
    start_proxy(upstream, store_url=url)
    warnings = [each.message for each in caplog.records if "may lose calls and locks" in each.message]
    assert checked.returncode == 0
    if remedy:
        assert "note    store" in checked.stdout and remedy in checked.stdout
        assert [remedy in each for each in warnings] == [True]
    else:
        assert "ok      store" in checked.stdout and not warnings
