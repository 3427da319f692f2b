"""SIGHUP: `serve` reads its settings again, and drops no call."""

import os
import signal

import pytest

from tests.support import MODERN, wait_until
from tests.support.calls import disconnect, rejoined_text, repeat_flash, start_flash, verdict
from tests.support.proxies import to_toml

RELOADED, KEPT = "settings reloaded", "reload failed"


def reload(proxy, expect=RELOADED, text=None, **changes):
    """What the proxy logged about it."""
    settings = {name: value for name, value in (proxy.settings | changes).items() if value is not None}
    proxy.config_file.write_text(text or "".join(f"{name} = {to_toml(value)}\n" for name, value in settings.items()))
    before = len(proxy.log)
    os.kill(proxy.pid, signal.SIGHUP)
    wait_until(lambda: expect in proxy.log[before:], f"the log to say {expect!r}")
    return proxy.log[before:]


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text("old-token\n")
    return tmp_path / "tokens"


def test_a_token_that_is_rotated_in_mid_flash_keeps_its_calls_and_sessions(spawn_proxy, upstream, connect, tokens):
    proxy = spawn_proxy(upstream, callers={"firmware": {"token_files": [tokens], "allow": ["*"]}})
    client = connect(proxy, token="old-token")
    (attached, first), (resumed, second), (cut, third) = (start_flash(client, upstream, {"board": n}) for n in range(3))
    resumed.wait_for_event_id()
    disconnect(resumed, proxy)
    disconnect(cut, proxy)

    tokens.write_text("new-token\n")
    reload(proxy)
    assert client.call("echo").response.status == 401
    client.token = "new-token"
    repeat = repeat_flash(connect(proxy, MODERN, token="new-token"), proxy, {"board": 2})
    for number, task in enumerate((first, second, third)):
        task.complete(f"flashed {number}")

    assert [attached.text(), resumed.text(), rejoined_text(repeat)] == ["flashed 0", "flashed 1", "flashed 2"]
    assert (len(attached.responses), len(upstream.tasks)) == (1, 3)
    assert "-token" not in proxy.log


def test_a_bad_file_changes_nothing_and_the_fault_is_named(spawn_proxy, upstream, connect, tokens):
    callers = {"firmware": {"token_files": [tokens], "allow": ["*"]}}
    proxy = spawn_proxy(upstream, callers=callers)
    client = connect(proxy, token="old-token")
    call, task = start_flash(client, upstream)
    tokens.write_text("new-token\n")
    bad_tls = {"lab": {"url": "https://127.0.0.1:1/mcp", "ca_bundle": tokens}}

    assert "not valid TOML" in reload(proxy, KEPT, text="[")
    assert "did you mean keepalive_seconds?" in reload(proxy, KEPT, keepalive=1)
    assert "not a usable PEM file" in reload(proxy, KEPT, upstreams=bad_tls)
    assert "no upstream" in reload(proxy, KEPT, upstream_url=None)
    assert "would let anyone in" in reload(proxy, KEPT, callers=None)
    tokens.write_text("")
    assert "holds no token" in reload(proxy, KEPT)

    task.complete()
    assert (call.text(), client.call("echo").text()) == ("done", "echo")
    assert "Traceback" not in proxy.log


def test_settings_apply_at_once_and_those_that_cannot_are_named(spawn_proxy, start_upstream, connect, tmp_path):
    lab = start_upstream(tokens={"old": "proxy", "new": "proxy"})
    proxy = spawn_proxy(upstreams={"lab": {"url": lab.url, "headers": {"authorization": "Bearer old"}}})
    client = connect(proxy.url_of("lab"))
    call, task = start_flash(client, lab, {"board": 1})
    changed = {"url": lab.url, "headers": {"authorization": "Bearer new"}, "lock": ["board"]}
    elsewhere = f"sqlite:///{tmp_path}/other.db"

    said = reload(
        proxy,
        upstreams={"lab": changed},
        allowed_hosts=["mcp.example"],
        max_stream_seconds=0.5,
        clients={"raw": {"match": ["raw-client"], "resumes": False}},
        log_format="json",
        port=1,
        store_url=elsewhere,
    )
    assert '"settings": "port, store_url"' in said
    lab.expire("old")
    client.headers["Host"] = "mcp.example"
    assert verdict(client.call("flash", {"board": 2}))["outcome"] == "still_running"
    assert verdict(client.call("echo", {"board": 2}))["outcome"] == "not_started"
    task.complete()
    assert call.text() == "done"
    assert not (tmp_path / "other.db").exists()


def test_a_removed_upstream_takes_no_new_call_but_delivers_those_it_has(spawn_proxy, start_upstream, connect):
    old, new = start_upstream(), start_upstream()
    team = {"tokens": ["a"], "allow": ["old"]}
    proxy = spawn_proxy(upstreams={"old": {"url": old.url}}, callers={"team": team})
    client = connect(proxy.url_of("old"), token="a")
    call, task = start_flash(client, old)
    disconnect(call, proxy)

    callers = {"team": team | {"allow": ["new"]}, "late": {"tokens": ["b"], "allow": ["new"]}}
    assert "upstream=old calls=1" in reload(proxy, upstreams={"new": {"url": new.url}}, callers=callers)
    assert connect(proxy.url_of("new"), token="a").call("echo").text() == "echo"
    assert connect(proxy.url_of("old"), MODERN, token="b").request("tools/list").response.status == 403
    assert verdict(client.call("echo"))["outcome"] == "not_started"
    repeat = repeat_flash(client, proxy)
    task.complete()

    assert (rejoined_text(repeat), old.executions) == ("done", 1)
    wait_until(lambda: proxy.get("/old/mcp").status_code == 404, "the route to go")


def test_a_new_url_waits_for_the_calls_on_the_old_one(spawn_proxy, start_upstream, connect):
    old, new = start_upstream(), start_upstream()
    proxy = spawn_proxy(upstreams={"lab": {"url": old.url}})
    client = connect(proxy.url_of("lab"), MODERN)
    call, task = start_flash(connect(proxy.url_of("lab")), old)
    disconnect(call, proxy)

    assert "upstream=lab calls=1" in reload(proxy, upstreams={"lab": {"url": new.url, "headers": {"x-key": "new"}}})
    repeat = repeat_flash(client, proxy)
    task.complete()
    assert rejoined_text(repeat) == "done"
    wait_until(lambda: f"upstream={new.url}" in proxy.log, "the new URL to be served")

    assert (client.call("echo").text(), old.executions, new.executions) == ("echo", 1, 1)
    assert not any("x-key" in request.headers for request in old.requests)
    assert proxy.stop() == 0 and "Traceback" not in proxy.log


def test_an_upstream_that_is_added_knows_its_stored_calls(spawn_proxy, upstream, connect):
    lab = {"lab": {"url": upstream.url}}
    proxy = spawn_proxy(upstream, upstreams=lab)
    call, task = start_flash(connect(proxy.url_of("lab")), upstream)
    disconnect(call, proxy)
    proxy.stop()
    del proxy.settings["upstreams"]
    reload(proxy.start(), upstreams=lab)

    repeat = repeat_flash(connect(proxy.url_of("lab")), proxy)
    task.complete()
    assert (rejoined_text(repeat), upstream.executions) == ("done", 1)
