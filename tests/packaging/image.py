"""Build the real images of the Dockerfile, and carry a flash through a restart of the proxy's container.

The proxy's image is left as `mcp-task-proxy`, and the simulated lab's as `mcp-task-proxy-lab`.
"""

import json
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import ExitStack, closing
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory

import httpx
import psutil

from tests.support import ROOT, free_port, wait_until
from tests.support.environment import LOOPBACK
from tests.support.processes import START_SECONDS, Process
from tests.support.raw_client import RawClient

IMAGES = {"proxy": "mcp-task-proxy", "lab": "mcp-task-proxy-lab"}
USER_AND_FOLDERS = "import os, tempfile; print(os.getuid(), os.stat('/data').st_uid, tempfile.gettempdir())"


def output(*command):
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


class Docker:
    """Docker or Podman. The proxy joins the lab's network namespace, from which its port is published on loopback."""

    def __init__(self, program, cleanup):
        self._program, self._cleanup = program, cleanup
        self.port, self.lab_port = free_port(), free_port()

    def build(self, *options):
        # Podman's default format has no health check.
        image_format = ["--format", "docker"] if self._program == "podman" else []
        subprocess.run([self._program, "build", *image_format, *options], check=True)

    def create_lab(self, *arguments):
        self._lab = self._create("--publish", f"{LOOPBACK}:{self.port}:{self.port}", IMAGES["lab"], *arguments)
        return [self._program, "start", "--attach", self._lab]

    def create_proxy(self, *variables):
        confined = ["--read-only", "--cap-drop", "ALL", "--network", f"container:{self._lab}"]
        self._proxy = self._create(*confined, *(f"--env={each}" for each in variables), IMAGES["proxy"])
        return [self._program, "start", "--attach", self._proxy]

    def in_proxy(self, *command):
        return output(self._program, "exec", self._proxy, *command)

    def health_check(self):
        config = json.loads(output(self._program, "inspect", self._proxy))[0]["Config"]
        return config["Healthcheck"]["Test"][1:]

    def stop_proxy(self, process):
        output(self._program, "stop", self._proxy)
        return process.wait()

    def _create(self, *arguments):
        name = f"mcp-task-proxy-check-{token_hex(4)}"
        output(self._program, "create", "--name", name, *arguments)
        self._cleanup.callback(output, self._program, "rm", "--force", "--volumes", name)
        return name


class Buildah:
    """Needs no engine. Its containers share the machine's network, so the proxy is made to listen on loopback."""

    def __init__(self, cleanup):
        self._cleanup, self._commands = cleanup, {}
        self.port, self.lab_port = free_port(), free_port()

    def build(self, *options):
        subprocess.run(["buildah", "build", "--isolation", "chroot", "--format", "docker", *options], check=True)

    def create_lab(self, *arguments):
        return [*self._create("lab"), *self._config("lab")["Entrypoint"], *arguments]

    def create_proxy(self, *variables):
        config = self._config("proxy")
        run = self._create("proxy", *variables, f"MCP_TASK_PROXY_HOST={LOOPBACK}")
        return [*run, *config["Entrypoint"], *config["Cmd"]]

    def in_proxy(self, *command):
        return output(*self._commands["proxy"], *command)

    def health_check(self):
        return self._config("proxy")["Healthcheck"]["Test"][1:]

    def stop_proxy(self, process):
        """Buildah answers a signal with SIGKILL, so SIGTERM goes straight to the container's first process."""
        inside = psutil.Process(process.pid).children(recursive=True)
        (first,) = (each for each in inside if each.name() == "mcp-task-proxy")
        first.terminate()
        return process.wait()

    def _config(self, target):
        return json.loads(output("buildah", "inspect", "--type", "image", IMAGES[target]))["Docker"]["config"]

    def _create(self, target, *variables):
        container = output("buildah", "from", "--pull-never", IMAGES[target])
        self._cleanup.callback(output, "buildah", "rm", container)
        options = ["--isolation", "chroot", *(f"--env={each}" for each in variables)]
        self._commands[target] = ["buildah", "run", *options, container, "--"]
        return self._commands[target]


def start(command, folder, cleanup):
    folder.mkdir()
    process = Process(folder, command).spawn()
    cleanup.callback(lambda: print(f"--- {folder.name} ---\n{process.log}"))
    cleanup.callback(process.stop)
    return process


def answers(ask):
    try:
        return ask()
    except (httpx.TransportError, subprocess.CalledProcessError):
        return False


def check(engine, folder, cleanup):
    origin = f"http://{LOOPBACK}:{engine.port}"

    def wait_for_proxy():
        def is_ready():
            return httpx.get(f"{origin}/readyz", trust_env=False).is_success

        wait_until(lambda: answers(is_ready), "the proxy", timeout=START_SECONDS, interval=0.2)

    lab = start(engine.create_lab("--host", LOOPBACK, "--port", engine.lab_port), folder / "lab", cleanup)
    wait_until(lambda: "Uvicorn running" in lab.log, "the lab", timeout=START_SECONDS, interval=0.2)
    upstream = f"MCP_TASK_PROXY_UPSTREAM_URL=http://{LOOPBACK}:{engine.lab_port}/mcp"
    proxy = start(engine.create_proxy(upstream, f"MCP_TASK_PROXY_PORT={engine.port}"), folder / "proxy", cleanup)
    wait_for_proxy()

    engine.in_proxy(*engine.health_check())
    print(engine.in_proxy("mcp-task-proxy", "check"))
    assert engine.in_proxy("python", "-c", USER_AND_FOLDERS) == "10001 10001 /data"

    client = cleanup.enter_context(closing(RawClient(f"{origin}/mcp")))
    client.initialize()
    call = client.call("flash_firmware", {"board": "b1", "seconds": 5})
    call.wait_for_event_id()
    assert engine.stop_proxy(proxy) == 0, "The proxy did not exit cleanly on SIGTERM"
    proxy.spawn()
    wait_for_proxy()

    assert call.text() == "Flashed firmware.bin to b1"
    operations = client.call("list_operations", {"board": "b1"}).result()["structuredContent"]["result"]
    assert [each["state"] for each in operations] == ["finished"]
    assert "flash_firmware" in engine.in_proxy("mcp-task-proxy", "calls", "list")


def main():
    programs = ["docker", "podman", "buildah"]
    parser = ArgumentParser("python -m tests.packaging.image", description=__doc__)
    parser.add_argument("--engine", choices=programs, default=next(filter(shutil.which, programs), None))
    parser.add_argument("--base", help="a local image to build on, in place of the Dockerfile's own")
    options = parser.parse_args()
    if not options.engine:
        sys.exit("Install Docker, Podman or Buildah first.")

    base = ["--build-arg", f"BASE={options.base}"] if options.base else []
    if options.base and options.engine != "docker":
        base.append("--pull-never")
    with TemporaryDirectory() as folder, ExitStack() as cleanup:
        engine = Buildah(cleanup) if options.engine == "buildah" else Docker(options.engine, cleanup)
        for target, image in IMAGES.items():
            engine.build(*base, "--target", target, "--tag", image, ROOT)
        check(engine, Path(folder), cleanup)
    print(f"The image {IMAGES['proxy']} carried a flash through a restart, and the flash ran once.")


if __name__ == "__main__":
    main()
