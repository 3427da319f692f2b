"""Unmodified clients, real nginx and a real FastMCP task server."""

import pytest

from tests.support import MODERN, both_eras
from tests.support.calls import verdict

CLIENTS = ["adk-2.17", "adk-2.7", "typescript"]
READ_TIMEOUT = 5
FLASH_SECONDS = 12


@pytest.mark.parametrize("name", [*CLIENTS, "adk-2.17-modern", "mcp-1.16"])
def test_a_flash_outlasts_the_idle_timeout_of_nginx(hardware, board, spawn_proxy, start_nginx, start_client, name):
    nginx = start_nginx(spawn_proxy(hardware, keepalive_seconds=0.3), read_timeout=READ_TIMEOUT)
    outcome = start_client(name, nginx, "flash_firmware", {"board": board, "seconds": FLASH_SECONDS}).outcome()

    assert outcome.succeeded, outcome
    assert outcome.text == f"Flashed firmware.bin to {board}"
    assert hardware.operations(board) == ["finished"]
    assert nginx.timeouts == 0


@pytest.mark.parametrize("name", CLIENTS)
def test_without_the_proxy_the_same_flash_fails(hardware, board, start_nginx, start_client, name):
    nginx = start_nginx(hardware, read_timeout=READ_TIMEOUT)
    outcome = start_client(name, nginx, "flash_firmware", {"board": board, "seconds": FLASH_SECONDS}).outcome()

    assert not outcome.succeeded
    # The TypeScript SDK reads in the tool list that it cannot, and does not try.
    reason = "requires task-based execution" if name == "typescript" else "tasks extension"
    assert reason in (outcome.error or outcome.text).lower()
    assert hardware.operations(board) == []


def test_typescript_calls_a_tool_that_the_upstream_lists_as_needing_a_task(proxy, upstream, start_client):
    upstream.tool("flash", lambda request: "flashed", execution={"taskSupport": "required"})
    assert start_client("typescript", proxy, "flash").outcome().text == "flashed"


def test_without_keepalives_that_nginx_cuts_the_flash(hardware, board, start_proxy, start_nginx, connect):
    nginx = start_nginx(start_proxy(hardware, keepalive_seconds=600), read_timeout=READ_TIMEOUT)
    call = connect(nginx).call("flash_firmware", {"board": board, "seconds": FLASH_SECONDS})
    assert call.response.wait_for_end() == "cut"
    assert (call.answered, nginx.timeouts) == (False, 1)


@pytest.mark.parametrize(
    ("task_errors", "runs"),
    [("tool_result", 1), pytest.param("rpc_error", 2, id="control: a JSON-RPC error is repeated")],
)
def test_old_adk_does_not_repeat_a_failed_flash(hardware, board, start_proxy, start_client, task_errors, runs):
    proxy = start_proxy(hardware, task_errors=task_errors)
    arguments = {"board": board, "seconds": 0.3, "fault": "programmer"}
    outcome = start_client("adk-2.7", proxy, "flash_firmware", arguments).outcome()

    assert not outcome.succeeded
    assert "stopped responding" in (outcome.error or outcome.text)
    assert hardware.operations(board) == ["failed"] * runs


@pytest.mark.parametrize("name", CLIENTS)
def test_a_call_that_is_read_and_dropped_is_not_repeated(proxy, upstream, start_client, name):
    upstream.tool("flash", lambda request: request.drop(), outputSchema={"type": "object"})
    outcome = start_client(name, proxy, "flash").outcome()

    assert outcome.result["isError"]
    assert "outcome is unknown" in outcome.text
    assert upstream.executions == 1


@pytest.mark.parametrize("name", ["mcp-2", "mcp-2-modern", "typescript"])
def test_a_client_that_asks_for_progress_sees_the_steps(hardware, board, start_proxy, start_client, name):
    arguments = {"board": board, "seconds": 12}  # Each of the three steps must outlast a late poll.
    outcome = start_client(name, start_proxy(hardware), "run_instrumented", arguments, progress=True).outcome()

    assert len(outcome.result["structuredContent"]["milliamps"]) == 10
    assert "Sampling" in [each.get("message") for each in outcome.progress]


@both_eras
def test_each_kind_of_fastmcp_tool_and_failure_is_bridged(hardware, board, start_proxy, connect, revision):
    client = connect(start_proxy(hardware), revision)
    quick = {"board": board, "seconds": 0.1}

    assert client.call("reboot_board", quick).text() == f"Rebooted {board}"
    mismatch = client.call("flash_firmware", quick | {"fault": "checksum"})
    assert (mismatch.result()["isError"], "does not match" in mismatch.text()) == (True, True)
    assert verdict(client.call("flash_firmware", quick | {"fault": "programmer"}))["outcome"] == "failed"
    ran = client.call("list_operations", {"board": board}).result()["structuredContent"]["result"]
    assert [operation["state"] for operation in ran] == ["finished", "failed", "failed"]


def test_a_client_with_tasks_follows_a_fastmcp_task_itself(hardware, board, start_proxy, connect):
    client = connect(start_proxy(hardware), MODERN, tasks=True)
    handle = client.call("flash_firmware", {"board": board, "seconds": 100}).result()
    task = {"taskId": handle["taskId"]}
    hardware.wait_for(board)

    assert client.request("tasks/get", task).result()["status"] == "working"
    client.request("tasks/cancel", task).result()
    hardware.wait_for(board, "cancelled")
