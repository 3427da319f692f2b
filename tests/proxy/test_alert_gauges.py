"""The gauges behind the alerts: whether an upstream is up, how long a call has run, and the unknown outcomes."""

from math import isnan

import pytest

from mcp_task_proxy.observers import gauges
from tests.support import MODERN, wait_until
from tests.support.calls import metric, start_flash, verdict


def wait_for(proxy, name, value):
    wait_until(lambda: metric(proxy, name) == value, f"{name} to be {value}", interval=0.05)


def test_upstream_up_follows_real_requests_and_is_unknown_before_the_first(upstream, proxy, connect):
    assert isnan(metric(proxy, "upstream_up"))
    assert upstream.requests == []
    client = connect(proxy, MODERN)
    client.call("echo").result()
    assert metric(proxy, "upstream_up") == 1
    upstream.stop()
    verdict(client.call("echo"))
    assert metric(proxy, "upstream_up") == 0


@pytest.mark.parametrize(("status", "is_up"), [(502, 0), (401, 1)])
def test_scrapes_find_out_about_an_idle_upstream(upstream, proxy, monkeypatch, status, is_up):
    monkeypatch.setattr(gauges, "PING_SECONDS", 0.1)
    wait_for(proxy, "upstream_up", 1)
    upstream.routes["/mcp"] = lambda request: request.respond(status=status)
    pings = len(upstream.requests)
    wait_until(lambda: metric(proxy, "upstream_up") == is_up and len(upstream.requests) > pings + 1, "two more pings")
    assert {request.method for request in upstream.requests} == {"ping"}


def test_an_upstream_that_is_busy_with_a_blocking_tool_is_not_pinged(upstream, proxy, connect, monkeypatch):
    call = connect(proxy, MODERN).call("slow")
    upstream.wait_for_call()
    monkeypatch.setattr(gauges, "PING_SECONDS", 0)
    wait_until(lambda: metric(proxy, "oldest_running_seconds") > 0.3, "the call to age")
    assert upstream.received("ping") == []
    upstream.release()
    call.result()
    assert metric(proxy, "oldest_running_seconds") == 0


def test_the_oldest_running_call_keeps_its_age_over_a_restart(upstream, proxy, client):
    start_flash(client, upstream, {"board": 1})
    wait_until(lambda: metric(proxy, "oldest_running_seconds") > 0.5, "the call to age")
    start_flash(client, upstream, {"board": 2})
    age = metric(proxy, "oldest_running_seconds")
    assert metric(proxy.restart(), "oldest_running_seconds") > age > 0.5


def test_a_call_that_a_kill_interrupted_is_counted_by_every_later_process(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream, record_first="always")
    client = connect(proxy, MODERN)
    client.call("slow")
    upstream.wait_for_call()
    assert metric(proxy, "unknown_outcomes") == 0

    wait_for(proxy.restart(), "unknown_outcomes", 1)
    assert verdict(client.call("slow"))["outcome"] == "unknown"
    assert metric(proxy.restart(), "unknown_outcomes") == 1
