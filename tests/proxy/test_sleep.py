"""The machine sleeps: its wall clock moves on, while the monotonic clock and the proxy stand still."""

import time

import pytest

from mcp_task_proxy.runtime import clock
from tests.support import wait_until
from tests.support.calls import disconnect, metric, outcome_and_repeat, rejoined_text, start_flash, verdict

HOUR = 3600


@pytest.fixture
def sleep_for_an_hour(monkeypatch):
    def sleep(proxy):
        real_time = time.time
        for module in (time, clock):
            monkeypatch.setattr(module, "time", lambda: real_time() + HOUR)
        wait_until(lambda: metric(proxy, "oldest_running_seconds") > HOUR, "the proxy to notice", interval=0.05)

    return sleep


def leave_a_result(client, proxy, upstream, board):
    waiting = metric(proxy, "undelivered_results")
    call, task = start_flash(client, upstream, {"board": board})
    disconnect(call, proxy)
    task.complete(f"flashed {board}")
    wait_until(lambda: metric(proxy, "undelivered_results") > waiting, "the call to end")
    return task


def test_results_and_locks_from_either_side_of_a_sleep_outlast_a_restart(
    upstream, start_proxy, connect, sleep_for_an_hour
):
    proxy = start_proxy(upstream, lock=["board"])
    client = connect(proxy)
    open_call, open_task = start_flash(client, upstream, {"board": "open"})
    leave_a_result(client, proxy, upstream, "before").forget()

    sleep_for_an_hour(proxy)
    leave_a_result(client, proxy, upstream, "after").forget()
    upstream.intercept("tools/call", lambda request: request.drop())
    assert verdict(client.call("flash", {"board": "in doubt"}))["outcome"] == "unknown"
    proxy.restart()

    runs = upstream.executions
    for board in ("before", "after"):
        assert rejoined_text(client.call("flash", {"board": board})) == f"flashed {board}"
    assert outcome_and_repeat(client.call("echo", {"board": "in doubt"}))[0] == "not_started"
    open_task.complete("flashed")
    assert (open_call.text(), upstream.executions) == ("flashed", runs)
