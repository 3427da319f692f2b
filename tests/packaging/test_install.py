"""The product as a new user gets it: installed away from the checkout, or shown by the demo."""

import re
import shlex
import subprocess
import sys
import venv
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import ROOT, child_environment, free_port, require, unavailable
from tests.support.environment import is_listening
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """The last commit, which lacks any change not yet committed."""
    require("git")
    if not (ROOT / ".git").exists():
        unavailable("This copy of the source is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_bridges_a_flash(source, tmp_path, launch, hardware, board, connect):
    venv.create(tmp_path / "env", symlinks=True, with_pip=True)
    programs = tmp_path / "env/bin"
    pins = ["--constraint", ROOT / "constraints.txt"]
    run(
        programs / "pip",
        "install",
        "--no-compile",
        "--disable-pip-version-check",
        *pins,
        source(tmp_path),
        cwd=tmp_path,
    )
    imported = run(programs / "python", "-c", "import mcp_task_proxy as p; print(p.__file__)", cwd=tmp_path).stdout
    assert imported.startswith(str(tmp_path))
    static = "dashboard/static"
    installed = {file.name for file in (Path(imported).parent / static).iterdir()}
    assert installed == {file.name for file in (ROOT / "proxy/mcp_task_proxy" / static).iterdir()}

    port = free_port()
    command = [programs / "mcp-task-proxy", "serve", "--upstream", hardware.url, "--port", port]
    proxy = launch(Process, command, port=port, env={"XDG_STATE_HOME": tmp_path}).wait_until_ready()
    call = connect(proxy).call("flash_firmware", {"board": board, "seconds": 0.5})

    assert call.text() == f"Flashed firmware.bin to {board}"
    assert hardware.operations(board) == ["finished"]
    assert proxy.stop() == 0


def test_the_demo_is_cut_by_a_write_timeout_then_succeeds_through_the_proxy(tmp_path):
    demo = run(sys.executable, ROOT / "deploy/demo.py", cwd=tmp_path)
    _, direct, bridged, journal, adapted = re.split(r"(?m)^\d\. ", demo.stdout)

    assert re.search(r"(?s)The gateway cuts the response.*Failed", direct) and "Result" not in direct
    limit = int(re.search(r"after (\d+) s", demo.stdout)[1])
    assert float(re.search(r"(?s)Powering.* ([\d.]+) s  Result: Rebooted board-2", bridged)[1]) > 2 * limit
    assert re.findall(r"reboot_board on board-2: (\w+)", journal) == ["finished"]
    assert re.search(r"(?s)Writing.*killed.*Result: Flashed board-3 \(flashes so far: 1\)", adapted)
    assert demo.stderr == ""
    assert not any(tmp_path.iterdir())
    for step in (direct, bridged, adapted):
        assert not is_listening(urlsplit(re.search(r"http://\S+", step)[0]).port)

    [hint] = [line for line in adapted.splitlines() if " serve --upstream " in line]
    assert run(shlex.split(hint)[0], "--version", cwd=ROOT).stdout.startswith("mcp-task-proxy ")
