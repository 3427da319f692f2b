"""ADK 2.17 refuses an SSE event over 1 MiB, and takes the same result as JSON."""

import logging

import pytest

from tests.support import MODERN, wait_until
from tests.support.real_clients import START_SECONDS

MIB = 1024 * 1024
ADKS = ("adk-2.7", "adk-2.17", "adk-2.17-modern")


def capture(size):
    """Text in which a slice that is lost, repeated or out of order shows."""
    return "".join(f"{line:063}\n" for line in range(size // 64))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("hold", ["sse", "json"])
@pytest.mark.parametrize("adk", ADKS)
def test_a_10_mib_task_result_reaches_adk(upstream, start_proxy, start_client, adk, hold):
    run = start_client(adk, start_proxy(upstream, hold=hold), "flash")
    task, samples = upstream.wait_for_task(timeout=START_SECONDS), capture(10 * MIB)
    task.wait_for_poll()
    task.complete(samples)

    intact = run.outcome().text.startswith(samples)  # apart from the assertion, or pytest would diff 10 MiB
    assert intact and upstream.executions == 1


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-11-25", MODERN])
def test_a_large_event_arrives_and_the_log_gives_the_task_and_the_remedy(upstream, proxy, connect, caplog, revision):
    call = connect(proxy, revision).call("flash")
    task, samples = upstream.wait_for_task(), capture(2 * MIB)
    task.complete(samples)

    intact = call.text() == samples
    assert intact and call.response.is_stream
    [line] = wait_until(lambda: warnings_in(caplog), "a warning")
    assert task.id in line and "hold" in line and "json" in line


@pytest.mark.parametrize(("hold", "size"), [("sse", MIB // 2), ("json", 2 * MIB)])
def test_a_result_that_every_client_takes_logs_no_warning(upstream, start_proxy, connect, caplog, hold, size):
    proxy = start_proxy(upstream, hold=hold)
    call = connect(proxy).call("flash")
    upstream.wait_for_task().complete(capture(size))

    assert len(call.text()) == size
    proxy.stop()
    assert warnings_in(caplog) == []


def test_hold_json_applies_to_its_tool_alone_and_keeps_alive_with_whitespace(upstream, start_proxy, connect):
    upstream.tool("capture", upstream.create_task)
    lab = {"url": upstream.url, "tools": {"capture": {"hold": "json"}}}
    client = connect(start_proxy(upstreams={"lab": lab}, keepalive_seconds=0.05).url_of("lab"))
    call = client.call("capture", progress=True)
    wait_until(lambda: call.response.received.startswith(b"   "), "whitespace")
    upstream.wait_for_task().complete("captured")

    assert call.text() == "captured"
    assert call.response.headers["content-type"] == "application/json"
    assert client.call("flash").response.is_stream


def test_a_large_result_is_replayed_from_the_store_after_a_restart(upstream, proxy, client):
    call = client.call("flash")
    first_event = call.wait_for_event_id()
    samples = capture(2 * MIB)
    upstream.wait_for_task().complete(samples)
    answer = call.answer()
    upstream.stop()
    proxy.restart()

    replay = client.get(first_event)
    replay.wait_for_end()
    intact = replay.messages == [answer]
    assert intact
