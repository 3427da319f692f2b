"""The systemd units. No systemd runs them here: it checks them, and their commands are run as plain processes."""

import re
import shlex
import subprocess

from tests.support import PROXY_COMMAND, ROOT, free_port, require, wait_until
from tests.support.adapters import STDIO_SERVER
from tests.support.processes import Process

SERVE, ADAPT = "mcp-task-proxy.service", "mcp-task-proxy-adapt.service"


def installed(name):
    """A unit's text, with the paths of this machine's programs."""
    unit = (ROOT / "deploy/systemd" / name).read_text()
    unit = unit.replace("/opt/mcp-task-proxy/bin/mcp-task-proxy", str(PROXY_COMMAND))
    return unit.replace("/opt/lab/bin/server", shlex.join(map(str, STDIO_SERVER)))


def command_of(unit):
    return shlex.split(re.search(r"(?m)^ExecStart=(.*)", unit)[1])


def test_systemd_finds_nothing_to_say_about_the_units(tmp_path):
    for name in (SERVE, ADAPT):
        (tmp_path / name).write_text(installed(name))
    command = [require("systemd-analyze"), "verify", tmp_path / SERVE, tmp_path / ADAPT]
    done = subprocess.run(command, capture_output=True, text=True)
    # An unknown key is only a warning, so the output counts too.
    assert (done.returncode, [line for line in done.stderr.splitlines() if "mcp-task-proxy" in line]) == (0, [])


def test_the_units_commands_carry_a_call(launch, connect, tmp_path):
    adapter_port, proxy_port = free_port(), free_port()
    (tmp_path / "config.toml").write_text(f'port = {proxy_port}\nupstream_url = "http://127.0.0.1:{adapter_port}/mcp"')
    adapt = command_of(installed(ADAPT).replace("--port 8000", f"--port {adapter_port}"))
    serve = command_of(installed(SERVE).replace("/etc/mcp-task-proxy", str(tmp_path)))
    adapter = launch(Process, adapt, port=adapter_port).wait_until_ready()
    wait_until(lambda: " serving url=" in adapter.log, "the adapter's server to answer the handshake")
    proxy = launch(Process, serve, port=proxy_port, env={"XDG_STATE_HOME": tmp_path}).wait_until_ready()

    assert connect(proxy).call("flash", {"seconds": 0.5}).text() == "Flashed b1"
    assert (tmp_path / "mcp-task-proxy/store.db").exists()
