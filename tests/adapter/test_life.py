"""How `adapt` starts, stops, and outlives its server."""

import os
import pwd
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from mcp_task_proxy.adapter import pid_file
from mcp_task_proxy.spec import CLIENT_CAPABILITIES_META_KEY
from mcp_task_proxy.translate.handshake import envelope
from mcp_task_proxy.wire.values import encode
from tests.support import MODERN, PROXY_COMMAND, child_environment, text_of, wait_until
from tests.support.adapters import STDIO_SERVER, Adapter
from tests.support.environment import LOOPBACK

TAKES_TASKS = envelope({}) | {CLIENT_CAPABILITIES_META_KEY: {"extensions": {"io.modelcontextprotocol/tasks": {}}}}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def child_of(adapter):
    return adapter.journal[-1]["pid"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "no-such-server --stdio"], "No such file or directory; no shell is used"),
        (["--", sys.executable, "-c", "raise SystemExit('no serial port')"], 'line="no serial port"'),
        ([], "give either the server's command"),
        (["--host", "0.0.0.0", "--", *STDIO_SERVER], "set MCP_TASK_PROXY_AUTH_TOKENS"),
        (["--url", "http://127.0.0.1:1/mcp", "--header-variable", "X-Key=s3cret"], "X-Key: no variable has"),
        (["--url", "lab/mcp"], "--url: should be a URL"),
    ],
    ids=["not found", "exits", "no server", "no token", "no variable", "bad URL"],
)
def test_a_start_that_cannot_work_fails_at_once(tmp_path, arguments, words):
    command = [PROXY_COMMAND, "adapt", "--port", "0", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr and "s3cret" not in done.stderr


def test_without_the_sdk_a_url_says_what_to_install():
    program = "import sys; sys.modules['mcp'] = None; from mcp_task_proxy.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "adapt", "--url", "http://127.0.0.1:1/mcp"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert "pip install 'mcp-task-proxy[adapter]'" in done.stderr


def test_a_token_is_demanded_and_kept_from_the_server_and_the_log(start_adapter, task_client):
    adapter = start_adapter(env={"MCP_TASK_PROXY_AUTH_TOKENS": "s3cret", "SERIAL_PORT": "ttyUSB0"})
    assert [task_client(adapter, token=token).call("echo").response.status for token in (None, "other")] == [401, 401]
    client = task_client(adapter, token="s3cret")
    assert client.text("variable", name="MCP_TASK_PROXY_AUTH_TOKENS") == "unset"
    assert client.text("variable", name="SERIAL_PORT") == "ttyUSB0"
    assert "s3cret" not in adapter.log


def test_a_dead_server_is_started_again_with_back_off(start_adapter, task_client):
    adapter = start_adapter()
    client = task_client(adapter)
    listening = client.request("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["board://b1"]}})
    listening.wait_for("notifications/subscriptions/acknowledged")
    helper = int(client.text("start_helper"))
    (adapter.folder / "unplugged").touch()
    assert "killed by signal 9" in client.outcome("crash")["error"]["message"]

    adapter.wait_for_log("next_attempt_seconds=1")
    assert is_gone(helper)
    waiting = client.start("echo")
    (adapter.folder / "unplugged").unlink()
    assert text_of(client.settled(waiting)["result"]) == "{}"
    listening.wait_for("notifications/resources/updated")
    wait_until(lambda: len(adapter.received("resources/subscribe")) == 2, "the subscription to be made again")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_waits_for_a_running_call_and_for_its_result_to_be_fetched(start_adapter, task_client, board, number):
    adapter = start_adapter()
    client = task_client(adapter)
    task_id = client.start("flash", board=board)
    assert os.getsid(child_of(adapter)) != os.getsid(adapter.pid), "the terminal's Ctrl-C would reach the child"
    os.kill(adapter.pid, number)

    adapter.wait_for_log("running_calls=1 unfetched_results=0")
    assert "not started: the adapter is stopping" in client.call("echo").error()["message"]
    adapter.finish(board)
    adapter.wait_for_log("running_calls=0 unfetched_results=1")
    assert text_of(client.task(task_id)["result"]) == f"Flashed {board}"
    assert adapter.wait() == 0
    assert is_gone(child_of(adapter))


def test_a_poll_that_hangs_up_has_not_fetched_the_result(start_adapter, task_client, board):
    adapter = start_adapter()
    client = task_client(adapter)
    task_id = client.start("flash", board=board)
    adapter.finish(board)
    adapter.wait_for_log("call ended")
    body = encode(
        {"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"taskId": task_id, "_meta": TAKES_TASKS}}
    )
    head = (
        f"POST /mcp HTTP/1.1\r\nhost: {LOOPBACK}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
        f"mcp-protocol-version: {MODERN}\r\nmcp-method: tasks/get\r\nmcp-name: {task_id}\r\n\r\n"
    )
    with adapter.paused(), socket.create_connection((LOOPBACK, adapter.port)) as poll:
        poll.sendall(head.encode() + body)
    client.text("echo")
    adapter.terminate()

    adapter.wait_for_log("running_calls=0 unfetched_results=1")
    assert text_of(client.task(task_id)["result"]) == f"Flashed {board}"
    assert adapter.wait() == 0


def test_a_second_signal_does_not_wait_and_leaves_no_process(start_adapter, task_client, board):
    adapter = start_adapter()
    client = task_client(adapter)
    helper = int(client.text("start_helper"))
    client.start("flash", board=board)
    adapter.terminate()
    adapter.wait_for_log("a second signal stops at once")
    assert adapter.stop() == 1
    wait_until(lambda: is_gone(child_of(adapter)) and is_gone(helper), "the server's processes to end")
    assert "Traceback" not in adapter.log


def test_no_second_server_starts_while_that_of_a_killed_adapter_runs(start_adapter, task_client, cleanup, board):
    adapter = start_adapter()
    (lingers := adapter.folder / "lingers").touch()
    cleanup.callback(lingers.unlink, missing_ok=True)
    task_client(adapter).start("flash", board=board)
    orphan = child_of(adapter)
    os.kill(adapter.pid, signal.SIGKILL)
    adapter.wait()

    assert adapter.spawn().wait() == 1
    assert f"still running (process group {orphan})" in adapter.log
    assert (adapter.log.count("server started"), is_gone(orphan)) == (1, False)
    lingers.unlink()
    wait_until(lambda: is_gone(orphan), "the first server to end")
    adapter.spawn()
    wait_until(lambda: adapter.log.count(" serving url=") == 2, "the adapter to serve again")
    assert task_client(adapter).text("echo") == "{}"
    assert adapter.stop() == 0
    assert not list(adapter.folder.rglob("*.pid"))


def test_a_state_folder_that_cannot_be_written_costs_only_a_warning(start_adapter, task_client):
    adapter = start_adapter(env={"XDG_STATE_HOME": os.devnull})
    assert task_client(adapter).text("echo") == "{}"
    assert "cannot keep a pid file" in adapter.log


def test_a_pid_file_that_cannot_be_removed_costs_no_result(start_adapter, task_client, board):
    adapter = start_adapter()
    client = task_client(adapter)
    task_id = client.start("flash", board=board)
    adapter.finish(board)
    client.settled(task_id)
    [path] = adapter.folder.rglob("*.pid")
    path.unlink()
    path.mkdir()  # Even root cannot unlink a folder, as on a file system that has turned read-only.
    client.outcome("crash")
    assert client.text("echo") == "{}"
    assert client.task(task_id)["status"] == "completed"


def test_a_user_with_no_home_folder_gets_no_pid_file(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert pid_file.path_for("127.0.0.1", 8000) is None


def test_machines_that_share_a_home_folder_do_not_share_a_pid_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pid_file.locked(pid_file.path_for("127.0.0.1", 8000)) as first:
        monkeypatch.setattr(socket, "gethostname", lambda: "another-bench")
        with pid_file.locked(pid_file.path_for("127.0.0.1", 8000)) as second:
            assert first and second


def test_a_signal_during_the_handshake_stops_the_server(launch):
    adapter = launch(Adapter, [sys.executable, "-c", "import time; time.sleep(120)"])
    adapter.wait_for_log("server started")
    [child] = psutil.Process(adapter.pid).children()
    assert adapter.stop() == 0
    assert is_gone(child.pid)
