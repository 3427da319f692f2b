"""SIGTERM: what the drain waits for, and what it does with a balancer's kept connections."""

import subprocess
from http.client import HTTPConnection

import pytest

from tests.support import wait_until
from tests.support.calls import outcome_and_repeat
from tests.support.environment import LOOPBACK, PATIENCE

WAITING = "waiting for calls that a hang-up could abort"
USUAL_DRAIN_SECONDS = 5


def terminate_during_slow_call(upstream, proxy, connect):
    call = connect(proxy).call("slow", {"board": 1})
    upstream.wait_for_call()
    proxy.terminate()
    return call


def test_the_drain_waits_for_a_tool_that_must_not_be_cancelled(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream, on_cancel="keep")
    call = terminate_during_slow_call(upstream, proxy, connect)
    with pytest.raises(subprocess.TimeoutExpired):
        proxy.wait(USUAL_DRAIN_SECONDS + 2)
    assert not upstream.calls[0].disconnected
    upstream.release()

    assert (call.text(), len(call.responses), proxy.wait()) == ("done", 1, 0)


@pytest.mark.parametrize("policy", [{"on_cancel": "keep"}, {"lock": ["board"]}], ids=["keep", "lock"])
def test_a_second_signal_ends_that_wait(upstream, spawn_proxy, connect, policy):
    proxy = spawn_proxy(upstream, **policy)
    call = terminate_during_slow_call(upstream, proxy, connect)
    wait_until(lambda: WAITING in proxy.log, "the drain to say why it waits")
    proxy.terminate()

    assert (outcome_and_repeat(call)[0], proxy.wait()) == ("unknown", 0)


def test_drain_seconds_bounds_that_wait(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream, on_cancel="keep", drain_seconds=0.5)
    call = terminate_during_slow_call(upstream, proxy, connect)

    assert (outcome_and_repeat(call)[0], proxy.wait()) == ("unknown", 0)


def test_draining_closes_kept_connections_and_keeps_no_new_one(upstream, spawn_proxy, connect, cleanup):
    proxy = spawn_proxy(upstream, drain_seconds=60)

    def probe():
        connection = HTTPConnection(LOOPBACK, proxy.port, timeout=PATIENCE)
        cleanup.callback(connection.close)
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        response.read()
        return connection, response.getheader("connection")

    kept = [probe()[0] for _ in range(8)]
    call = terminate_during_slow_call(upstream, proxy, connect)

    assert [connection.sock.recv(1) for connection in kept] == [b""] * 8
    assert probe()[1] == "close"
    upstream.release()
    assert (call.text(), proxy.wait()) == ("done", 0)
