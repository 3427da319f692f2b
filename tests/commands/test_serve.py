"""The real `serve` command: what it starts from, and what it says when it cannot."""

import os
import re
import signal
import socket
import subprocess
from importlib.metadata import version

import psutil
import pytest

from mcp_task_proxy.cli import main
from mcp_task_proxy.config import load_settings
from tests.support import PROXY_COMMAND, child_environment, free_port
from tests.support.calls import verdict
from tests.support.processes import Process


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **variables):
        env = child_environment({"XDG_STATE_HOME": tmp_path} | variables)
        command = [PROXY_COMMAND, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)

    return run


def the_one_line(status, output, errors):
    assert (status, output) == (1, "")
    assert len(errors.splitlines()) == 1, errors
    assert errors.startswith("mcp-task-proxy: ")
    return errors


@pytest.fixture
def refusal(run, upstream):
    """The one line that `serve` exits with."""

    def refusal(*arguments, **variables):
        sound = {"MCP_TASK_PROXY_UPSTREAM_URL": upstream.url, "MCP_TASK_PROXY_PORT": free_port()}
        done = run("serve", *arguments, **sound | variables)
        return the_one_line(done.returncode, done.stdout, done.stderr)

    return refusal


@pytest.fixture
def refusal_of_settings(upstream, tmp_path, monkeypatch, capsys):
    """The same, without the cost of a process, since nothing has been set up by then."""

    def refusal(*arguments, **variables):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(os, "environ", child_environment({"MCP_TASK_PROXY_UPSTREAM_URL": upstream.url} | variables))
        return the_one_line(main(["serve", *arguments]), *capsys.readouterr())

    return refusal


@pytest.fixture
def serve(launch, tmp_path):
    def serve(port, *arguments, **variables):
        env = {"XDG_STATE_HOME": tmp_path} | variables
        return launch(Process, [PROXY_COMMAND, "serve", *arguments], port=port, env=env).wait_until_ready()

    return serve


def test_version(run):
    assert run("--version").stdout == f"mcp-task-proxy {version('mcp-task-proxy')}\n"


def test_the_help_explains_variables_by_examples_that_work(run, monkeypatch):
    for name, value in re.findall(r"(MCP_TASK_PROXY_\w+)=(\S+)", run("serve", "--help").stdout):
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert (len(settings.auth_tokens), list(settings.upstreams)) == (2, ["lab"])


def test_flags_set_the_gateways_limit_and_the_clients_deadline(serve, upstream, connect):
    port, limits = free_port(), ["--max-stream-seconds", 0.5, "--client-deadline-seconds", 2]
    call = connect(serve(port, "--port", port, "--upstream", upstream.url, *limits)).call("flash")

    assert call.response.wait_for_end() == "clean"
    assert verdict(call)["outcome"] == "still_running"


def test_no_command_gets_the_usage(run):
    done = run()
    assert (done.returncode, done.stderr.startswith("usage: mcp-task-proxy")) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--port", "eighty"], {}, "port (from --port)"),
        (["--port", "70000"], {}, "port (from --port)"),
        (["--max-stream-seconds", "30s"], {}, "max_stream_seconds (from --max-stream-seconds)"),
        (["--upstream", "lab"], {}, "upstream_url (from --upstream)"),
        (["--config", "absent.toml"], {}, "absent.toml cannot be read"),
        (["--config", "two\nlines.toml"], {}, "two\\nlines.toml"),
        ([], {"MCP_TASK_PROXY_KEEPALIVE_SECONDS": "-1"}, "MCP_TASK_PROXY_KEEPALIVE_SECONDS"),
        ([], {"MCP_TASK_PROXY_KEEPALIVE_SECOND": "1"}, "did you mean keepalive_seconds?"),
        ([], {"MCP_TASK_PROXY_UPSTREAM_URL": ""}, "upstream"),
    ],
)
def test_a_wrong_flag_or_variable_gets_one_line(refusal_of_settings, arguments, variables, words):
    assert words in refusal_of_settings(*arguments, **variables)


@pytest.mark.parametrize(
    ("toml", "words"),
    [("keep_alive = 1", "keep_alive (from proxy.toml)"), ('hold = "xml"', "hold (from proxy.toml)"), ("[", "TOML")],
)
def test_a_wrong_file_gets_one_line(refusal_of_settings, tmp_path, toml, words):
    (tmp_path / "proxy.toml").write_text(toml)
    assert words in refusal_of_settings("--config", "proxy.toml")


def test_a_taken_port_gets_one_line(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("--port", port)


def test_a_store_that_is_not_a_database_gets_one_line(refusal, tmp_path):
    (tmp_path / "notes.txt").write_text("Remember to plug the programmer in.\n" * 20)
    assert "notes.txt" in refusal(MCP_TASK_PROXY_STORE_URL=f"sqlite:///{tmp_path / 'notes.txt'}")


def test_a_store_that_cannot_be_opened_is_named_and_calls_still_work(spawn_proxy, upstream, connect, tmp_path):
    (tmp_path / "notes.txt").touch()
    proxy = spawn_proxy(upstream, store_url=f"sqlite:///{tmp_path / 'notes.txt/store.db'}")
    call = connect(proxy).call("flash")
    upstream.wait_for_task().complete()

    assert call.text() == "done"
    assert re.search(r"(WARNING|ERROR).*notes\.txt", proxy.log)


def test_the_environment_alone_is_enough(serve, start_upstream, connect):
    port, lab = free_port(), start_upstream(tokens={"lab-token": "proxy"})
    proxy = serve(
        port,
        MCP_TASK_PROXY_PORT=port,
        MCP_TASK_PROXY_UPSTREAMS__LAB__URL=lab.url,
        MCP_TASK_PROXY_UPSTREAMS__LAB__HEADERS__AUTHORIZATION="Bearer lab-token",
    )
    call = connect(f"{proxy.origin}/lab/mcp").call("flash")
    lab.wait_for_task().complete("flashed")

    assert call.text() == "flashed"
    assert f"{proxy.origin}/lab/mcp" in proxy.log
    assert "lab-token" not in proxy.log


def test_variables_from_a_kubernetes_service_of_the_same_name_do_not_stop_a_start(spawn_proxy, upstream, connect):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    links = {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT": port,
        "SERVICE_PORT_HTTP": port,
        "PORT": address,
        f"PORT_{port}_TCP": address,
        f"PORT_{port}_TCP_ADDR": "127.0.0.1",
        f"PORT_{port}_TCP_PORT": port,
        f"PORT_{port}_TCP_PROTO": "tcp",
    }
    proxy = spawn_proxy(upstream, env={f"MCP_TASK_PROXY_{name}": value for name, value in links.items()})
    assert connect(proxy).call("echo").text() == "echo"


def test_it_starts_while_its_upstream_is_down_and_recovers(spawn_proxy, upstream, connect):
    upstream.stop()
    proxy = spawn_proxy(upstream)
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "early", "version": "1"}}
    early = connect(proxy, initialize=False).request("initialize", params)
    assert "could not connect to the upstream" in early.error()["message"]

    upstream.start()
    call = connect(proxy).call("flash")
    upstream.wait_for_task().fail()
    assert verdict(call)["outcome"] == "failed"
    assert "Traceback" not in proxy.log


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_stops_it_cleanly_with_a_call_held(spawn_proxy, upstream, connect, stop):
    proxy = spawn_proxy(upstream)
    call = connect(proxy).call("flash")
    call.wait_for_event_id()
    psutil.Process(proxy.pid).send_signal(stop)

    assert call.response.wait_for_end() == "clean"
    assert proxy.wait() == 0
    assert "Traceback" not in proxy.log
