"""What the tests need from the machine: programs, ports, and patience."""

import os
import shutil
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = ROOT / ".clients"
LOOPBACK = "127.0.0.1"
PATIENCE = 30

# By default these frameworks probe for a cloud metadata server, look for updates, or send telemetry.
OFFLINE = {
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "NO_GCE_CHECK": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
}


def child_environment(extra=None):
    """The environment for a subprocess, without the developer's own proxy settings."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MCP_TASK_PROXY_")}
    return inherited | OFFLINE | {key: str(value) for key, value in (extra or {}).items()}


def unavailable(reason):
    """Skip the test, or fail it in CI, where everything is meant to be installed."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require(program):
    """The path of a program that the test cannot do without."""
    # Debian puts nginx in /usr/sbin, which only root has on the PATH.
    folders = [*os.get_exec_path(), "/usr/sbin", ENVIRONMENTS / "programs/bin", ENVIRONMENTS / "envoy/bin"]
    search_path = os.pathsep.join(map(str, folders))
    return shutil.which(program, path=search_path) or unavailable(f"{program} is not installed")


@dataclass(frozen=True)
class Runtime:
    """A Python or Node script, and the environment of `make clients` that it runs in, if not in this one."""

    script: Path
    environment: str | None = None

    def command(self):
        if self.environment is None:
            return [sys.executable, self.script]
        folder = ENVIRONMENTS / self.environment
        if not (folder / ".ready").exists():
            unavailable(f"The {self.environment} environment is not set up: run `make clients`")
        return [require("node") if self.script.suffix == ".cjs" else folder / "bin/python", self.script]

    @property
    def variables(self):
        # The Node scripts are CommonJS, because only require() looks in NODE_PATH.
        return {"NODE_PATH": ENVIRONMENTS / self.environment / "node_modules"} if self.script.suffix == ".cjs" else {}


def free_port():
    """A port that nothing listens on, and that parallel tests will not be given.

    Closing a connection from the listening side leaves the port in TIME_WAIT: the kernel does not hand it
    out, but a server that sets SO_REUSEADDR can bind it.
    """
    with socket.create_server((LOOPBACK, 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_until(condition, what="the condition", *, timeout=PATIENCE, interval=0.01):
    """Call `condition` until it gives something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}")
        time.sleep(interval)
    return value
