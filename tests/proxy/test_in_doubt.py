"""An answer that does not show that the tool stopped leaves the outcome unknown, and the board locked."""

import pytest

from tests.support import wait_until
from tests.support.calls import outcome_and_repeat, start_flash

SEVEN = {"board": "7"}


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, lock=["board"], keepalive_seconds=0.5)


def assert_in_doubt(call, client, upstream):
    assert outcome_and_repeat(call) == ("unknown", "runs_again")
    assert outcome_and_repeat(client.call("flash", SEVEN))[0] == "not_started"
    assert upstream.executions == 1


@pytest.mark.parametrize("status", [403, 413])
def test_a_gateways_refusal_after_the_tool_has_worked(client, upstream, status):
    upstream.tool("flash", lambda request: None)
    call = client.call("flash", SEVEN)
    wait_until(lambda: len(call.response.comments) > 5, "the tool to have worked for a while")
    upstream.calls[0].respond(status)

    assert_in_doubt(call, client, upstream)
    assert f"HTTP {status}" in call.text()


def test_a_refusal_that_comes_at_once_frees_the_board(client, upstream):
    upstream.intercept("tools/call", lambda request: request.respond(413))
    assert outcome_and_repeat(client.call("flash", SEVEN)) == ("not_started", "safe")
    start_flash(client, upstream, SEVEN)


def test_a_bridges_own_timeout(client, upstream):
    upstream.tool("flash", lambda request: request.error(-32001, "MCP error -32001: Request timed out"))
    call = client.call("flash", SEVEN)

    assert_in_doubt(call, client, upstream)
    assert "Request timed out" in call.text()


def test_a_task_that_failed_with_a_bridges_timeout(client, upstream):
    call, task = start_flash(client, upstream, SEVEN)
    task.fail("Request timed out", code=-32001)

    assert_in_doubt(call, client, upstream)
