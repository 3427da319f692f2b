"""`adapt --url`, in front of servers of each transport and revision."""

import sys
import time
from pathlib import Path

import pytest

from tests.support import free_port, text_of, wait_until
from tests.support.adapters import Adapter
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.processes import Process

from .conftest import CAN_ANSWER, IN_DOUBT

KEY_IN_VARIABLE = {"flags": ["--header-variable", "X-Key=LAB_KEY"], "env": {"LAB_KEY": "s3cret"}}


@pytest.fixture
def start_server(launch):
    def start_server(transport):
        command = [sys.executable, Path(__file__).with_name("sdk_server.py"), transport, port := free_port()]
        return launch(Process, command, port=port).wait_until_ready()

    return start_server


@pytest.mark.parametrize(("transport", "path"), [("http", "/mcp"), ("sse", "/sse")])
def test_calls_questions_and_a_restart_of_the_server(start_server, start_adapter, task_client, transport, path):
    server = start_server(transport)
    adapter = start_adapter(url=server.origin + path, **KEY_IN_VARIABLE)
    client = task_client(adapter, CAN_ANSWER)
    flash = client.start("flash", board="b1")
    client.task_when(flash, lambda task: task.get("statusMessage") == "writing (50%)")

    if transport == "http":  # Only here does a question come on its own call's stream.
        client.accept(asking := client.settled(client.start("erase")))
        assert text_of(client.settled(asking["taskId"])["result"]) == "accept"
    else:
        assert client.text("erase") == "decline"
    (server.folder / "b1.done").touch()
    assert text_of(client.settled(flash)["result"]) == "Flashed b1"

    cut_off = client.start("flash", board="b2")
    client.task_when(cut_off, lambda task: "statusMessage" in task)
    server.restart()
    assert client.settled(cut_off)["error"]["data"] == {IN_DOUBT: True}
    assert client.text("flash", board="b1") == "Flashed b1"
    assert "s3cret" not in adapter.log and "Traceback" not in adapter.log


def test_a_refused_call_is_not_in_doubt_and_a_header_file_is_read_again(
    start_server, start_adapter, task_client, tmp_path
):
    server = start_server("http")
    (key := tmp_path / "key").write_text("s3cret\r\n")
    client = task_client(start_adapter(url=server.url, flags=["--header-file", f"X-Key={key}"]))
    (server.folder / "b1.done").touch()
    (server.folder / "key").write_text("renewed")

    error = client.outcome("flash", board="b1")["error"]
    assert "not started" in error["message"] and "HTTP 401" in error["message"] and IN_DOUBT not in error["data"]
    key.write_text("renewed")
    assert client.text("flash", board="b1") == "Flashed b1"
    server.kill()
    error = client.outcome("flash", board="b1")["error"]
    assert "cannot connect" in error["message"] and IN_DOUBT not in error["data"]


def test_a_4xx_that_may_follow_the_tools_work_is_in_doubt_and_not_sent_again(running, start_adapter, task_client):
    runs = []

    def cut_off(request):
        runs.append(request.arguments["status"])
        time.sleep(request.arguments["seconds"])
        request.respond(request.arguments["status"])

    server = running(LegacyTaskServer())
    server.tool("cut_off", cut_off)
    client = task_client(start_adapter(url=server.url))
    for status, seconds in ((408, 0), (499, 0), (404, 2.5)):
        assert client.outcome("cut_off", status=status, seconds=seconds)["error"].get("data") == {IN_DOUBT: True}
    assert runs == [408, 499, 404]


def test_a_late_400_or_404_is_a_modern_servers_answer_only_with_its_own_error(upstream, start_adapter, task_client):
    def late(request):
        time.sleep(2.5)
        if status := request.arguments["status"]:
            return request.respond(status, b"Blocked by the gateway")
        return request.error(-32602, "No such image", status=400)

    upstream.tool("late", late)
    client = task_client(start_adapter(url=upstream.url, flags=["--modern"]))
    tasks = [client.start("late", status=status) for status in (400, 404, None)]
    *blocked, own = (client.settled(task)["error"] for task in tasks)

    assert [error.get("data") for error in blocked] == [{IN_DOUBT: True}] * 2
    assert (own, upstream.executions) == ({"code": -32602, "message": "No such image"}, 3)


def test_a_url_that_nothing_serves_fails_at_once(launch):
    adapter = launch(Adapter, url=f"http://127.0.0.1:{free_port()}/mcp?key=s3cret")
    assert adapter.wait() == 1
    assert "cannot connect to" in adapter.log and "s3cret" not in adapter.log


def test_a_modern_servers_own_tasks_questions_and_cancels_work(hardware, start_adapter, task_client, board):
    client = task_client(start_adapter(url=hardware.url, flags=["--modern"]), CAN_ANSWER)
    assert client.text("reboot_board", board=board, seconds=0.5) == f"Rebooted {board}"

    client.accept(asking := client.settled(client.start("erase_board", board=board, seconds=0.1)))
    ended = client.task_when(asking["taskId"], lambda task: task["status"] == "completed")
    assert text_of(ended["result"]).startswith("Erased")

    flash = client.start("flash_firmware", board=board, seconds=60)
    hardware.wait_for(board)
    client.cancel(flash)
    assert client.settled(flash)["status"] == "cancelled"
    wait_until(lambda: hardware.operations(board) == ["finished", "finished", "cancelled"], interval=0.2)


def test_a_server_that_refuses_initialize_is_spoken_to_as_a_modern_one(adapter, start_adapter, task_client, board):
    client = task_client(start_adapter(url=adapter.url))
    listening = client.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    listening.wait_for("notifications/subscriptions/acknowledged")
    assert client.text("flash", board=board, seconds=0.5) == f"Flashed {board}"
    client.text("notify", method="notifications/tools/list_changed", params={})
    listening.wait_for("notifications/tools/list_changed")
    assert client.outcome("emit", line='{"jsonrpc":"2.0","id":$ID,"result":')["error"]["data"] == {IN_DOUBT: True}
