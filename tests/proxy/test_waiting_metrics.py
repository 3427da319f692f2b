"""What waits for a client or an operator, summed over replicas that all have a copy of it."""

import pytest

from mcp_task_proxy.cli import main
from tests.support import wait_until
from tests.support.calls import disconnect, metric, resume, start_flash, verdict


@pytest.fixture
def start_pair(start_proxy, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", url := f"sqlite:///{tmp_path}/store.db")
    return lambda **settings: [start_proxy(upstream, store_url=url, **settings) for _ in range(2)]


def wait_for_counts(replicas, name, *counts):
    wait_until(lambda: [metric(each, name) for each in replicas] == [*counts], f"{name} to be {counts}", interval=0.05)


def leave_a_result(proxy, upstream, connect):
    call, task = start_flash(connect(proxy), upstream)
    call.wait_for_event_id()
    disconnect(call, proxy)
    task.complete()
    return call


def test_an_undelivered_result_is_counted_by_one_replica_until_it_is_taken(start_pair, upstream, connect):
    first, second = pair = start_pair()
    call = leave_a_result(first, upstream, connect)
    wait_for_counts(pair, "undelivered_results", 1, 0)
    wait_until(lambda: metric(first, "oldest_undelivered_seconds") > 0.6, "the other replica to have a copy")
    assert metric(second, "undelivered_results") == 0

    first.stop()
    wait_for_counts([second], "undelivered_results", 1)
    resume(call, url=second.url)
    call.result()
    wait_for_counts([second], "undelivered_results", 0)
    assert metric(second, "oldest_undelivered_seconds") == metric(second, "expired_undelivered_total") == 0


def test_a_result_that_expires_is_counted_once(start_pair, upstream, connect):
    pair = start_pair(retention_seconds=1)
    leave_a_result(pair[1], upstream, connect)
    wait_for_counts(pair, "expired_undelivered_total", 0, 1)
    wait_for_counts(pair, "undelivered_results", 0, 0)
    assert metric(pair[0], "expired_undelivered_total") == 0


def test_a_lock_waits_for_an_operator_only_when_its_calls_fate_is_unknown(start_pair, upstream, connect):
    pair = start_pair(lock=["board"])
    client = connect(pair[0])
    start_flash(client, upstream, {"board": 1})
    upstream.intercept("tools/call", lambda request: request.drop())
    lost = verdict(client.call("flash", {"board": 2}))
    wait_for_counts(pair, "locks_awaiting_operator", 1, 0)
    assert verdict(connect(pair[1]).call("echo", {"board": 2}))["outcome"] == "not_started"
    wait_for_counts(pair, "locks_awaiting_operator", 1, 0)

    assert main(["calls", "release", lost["callId"]]) == 0
    wait_for_counts(pair, "locks_awaiting_operator", 0, 0)
