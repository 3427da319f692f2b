"""Real programs, each on a free loopback port with its files and log in a folder of its own."""

import json
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import redis

from .environment import LOOPBACK, ROOT, child_environment, free_port, is_listening, require, wait_until
from .protocol import MODERN
from .raw_client import RawClient

START_SECONDS = 60


class Process:
    """A server that can be stopped in either way, and started again on the same port."""

    def __init__(self, folder, command=(), *, port=None, env=None):
        self.folder = folder
        self.command = command
        self.port = port or free_port()
        self.env = env or {}
        self._log_file = folder / "output.log"
        self._process = None

    @property
    def origin(self):
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def url(self):
        return f"{self.origin}/mcp"

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        """Everything written to stdout and stderr, across restarts."""
        return self._log_file.read_text()

    def is_ready(self):
        return is_listening(self.port)

    def start(self):
        return self.spawn().wait_until_ready()

    def spawn(self):
        with self._log_file.open("a") as log:
            self._process = subprocess.Popen(
                [str(part) for part in self.command],
                cwd=self.folder,
                env=child_environment(self.env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def wait_until_ready(self):
        def ready():
            assert self._process.poll() is None, f"{self.command[0]} exited:\n{self.log}"
            return self.is_ready()

        wait_until(ready, f"{self.command[0]} to start", timeout=START_SECONDS, interval=0.05)
        return self

    def kill(self):
        self._process.kill()
        self.wait()

    def terminate(self):
        """Send SIGTERM, without waiting."""
        self._process.terminate()

    @contextmanager
    def paused(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def wait(self, timeout=30):
        return self._process.wait(timeout)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.terminate()
        try:
            return self.wait()
        finally:
            self.kill()

    def restart(self):
        """Start again, after `kill -9` if it is still running."""
        self.kill()
        return self.start()


class HardwareServer(Process):
    """The FastMCP server in deploy/."""

    def __init__(self, folder, poll_seconds=0.2):
        super().__init__(folder)
        script = ROOT / "deploy/hardware_server.py"
        self.command = [sys.executable, script, "--port", self.port, "--poll-seconds", poll_seconds]

    def operations(self, board):
        """The state of each operation that really ran on a board."""
        with closing(RawClient(self.url, MODERN)) as client:
            result = client.call("list_operations", {"board": board}).result()
        return [operation["state"] for operation in result["structuredContent"]["result"]]

    def wait_for(self, board, state="started", timeout=START_SECONDS):
        what = f"an operation on {board} to be {state}"
        wait_until(lambda: state in self.operations(board), what, timeout=timeout, interval=0.1)


class Nginx(Process):
    """nginx with its defaults, but for a short idle timeout."""

    def __init__(self, folder, backend, read_timeout=1):
        super().__init__(folder, [require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        (folder / "nginx.conf").write_text(f"""
            daemon off;
            master_process off;
            pid nginx.pid;
            error_log stderr;
            events {{}}
            http {{
                access_log off;
                client_body_temp_path body;
                proxy_temp_path proxy;
                fastcgi_temp_path fastcgi;
                uwsgi_temp_path uwsgi;
                scgi_temp_path scgi;
                server {{
                    listen {LOOPBACK}:{self.port};
                    location / {{
                        proxy_pass http://{LOOPBACK}:{backend.port};
                        proxy_http_version 1.1;
                        proxy_read_timeout {round(read_timeout * 1000)}ms;
                    }}
                }}
            }}
        """)

    @property
    def timeouts(self):
        return self.log.count("upstream timed out")


class Redis(Process):
    """redis-server. Only a persistent one keeps its data over a restart."""

    def __init__(self, folder, persistent=False):
        super().__init__(folder)
        self.command = [require("redis-server"), "--bind", LOOPBACK, "--port", self.port, "--save", ""]
        if persistent:
            self.command += ["--appendonly", "yes", "--appendfsync", "always"]

    @property
    def url(self):
        return f"redis://{LOOPBACK}:{self.port}/0"

    def is_ready(self):
        # It listens before it has loaded its data.
        return "Ready to accept" in self.log.rpartition("is starting")[2] and super().is_ready()

    def limit_memory(self, size):
        with redis.Redis(LOOPBACK, self.port) as admin:
            admin.config_set("maxmemory", size or 0)

    def demote(self):
        """Become read-only, as after a failover, with a primary that is not there."""
        with redis.Redis(LOOPBACK, self.port) as admin:
            admin.replicaof(LOOPBACK, free_port())

    def leases(self):
        """The replicas' leases. A live replica removes those that have run out."""
        with redis.Redis(LOOPBACK, self.port) as admin:
            return [json.loads(lease) for lease in admin.hvals("mcp-task-proxy:leases")]
