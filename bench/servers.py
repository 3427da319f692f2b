"""The processes of a run: starting and stopping them, and reading what they cost."""

import asyncio
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import certifi
import psutil
import redis

from bench.client import Client
from bench.connection import Connection
from bench.contract import LOOPBACK, Wrong

ROOT = Path(__file__).parents[1]
# Debian puts nginx in /usr/sbin, which only root has on the PATH.
NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))

STORES = {"sqlite": "SQLite", "redis": "Redis"}

_START_SECONDS = 60
# ADK would probe for a cloud metadata server, and FastMCP would look for updates.
_OFFLINE = {"GOOGLE_API_USE_CLIENT_CERTIFICATE": "false", "NO_GCE_CHECK": "true", "FASTMCP_CHECK_FOR_UPDATES": "off"}
_LOCAL_SETTING = re.compile(r"MCP_TASK_PROXY_.*|SSL_CERT_.*|.*_PROXY", re.IGNORECASE)


class Server:
    """Runs for the length of an `async with`, in a folder of its own that also takes its log."""

    def __init__(self, parent: Path, name: str) -> None:
        self.name = name
        self.folder = Path(mkdtemp(prefix=f"{name}-", dir=parent))
        self.log = self.folder / "log"
        with socket.create_server((LOOPBACK, 0)) as listener, socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()  # This leaves the port in TIME_WAIT, so the kernel gives it to nobody else.
            self.port: int = listener.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}/mcp"
        self.command: list[object] = []
        self.environment = {key: value for key, value in os.environ.items() if not _LOCAL_SETTING.fullmatch(key)}
        self.environment |= _OFFLINE
        self._child: subprocess.Popen | None = None

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()

    async def start(self) -> None:
        with self.log.open("a") as log:
            self._child = subprocess.Popen(
                list(map(str, self.command)), cwd=ROOT, env=self.environment, stdout=log, stderr=log
            )
        self.process = psutil.Process(self._child.pid)
        async with asyncio.timeout(_START_SECONDS):
            while self._child.poll() is None:
                with suppress(ConnectionError, redis.ConnectionError):
                    if await self._serves():
                        return
                await asyncio.sleep(0.05)
        raise Wrong(f"{self.name} did not start:\n{self.log.read_text()}")

    async def _serves(self) -> bool:
        with closing(await Connection.open(self.port)) as connection:
            return (await connection.fetch("GET", "/healthz")).complete  # with any status

    async def terminate(self) -> int:
        """Send SIGTERM, and wait for the exit status."""
        self._child.terminate()
        while self._child.poll() is None:
            await asyncio.sleep(0.01)
        return self._child.returncode

    def cpu_seconds(self) -> float:
        """From the clock that `clock_getcpuclockid` would name: /proc counts only whole ticks of 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def memory(self) -> int:
        return self.process.memory_info().rss

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


class Upstream(Server):
    def __init__(self, parent: Path) -> None:
        super().__init__(parent, "upstream")
        self.command = [sys.executable, "-m", "bench.upstream", self.port]

    async def control(self, action: str, **params: object) -> dict:
        with closing(await Client.connect(self.port, session=False)) as client:
            return await client.request(f"bench/{action}", params)

    async def runs(self) -> dict[str, int]:
        """How often each call has run, by its key, since this was last asked."""
        return (await self.control("ledger"))["runs"]

    async def check_ran_once(self, keys: list[str]) -> None:
        runs = await self.runs()
        if mistaken := {key: runs.get(key, 0) for key in keys if runs.get(key) != 1}:
            raise Wrong(f"{len(mistaken)} calls did not run exactly once: {mistaken!r:.200}")


class Redis(Server):
    def __init__(self, parent: Path) -> None:
        super().__init__(parent, "redis")
        self.command = ["redis-server", "--bind", LOOPBACK, "--port", self.port, "--save", "", "--dir", self.folder]
        self.url = f"redis://{LOOPBACK}:{self.port}/0"

    async def _serves(self) -> bool:
        return bool(self.info())

    def info(self, section: str = "memory") -> dict:
        with redis.Redis(LOOPBACK, self.port, retry=None) as client:
            return client.info(section)

    def commands(self) -> int:
        """How many it has run, apart from those that this question takes."""
        counts = self.info("commandstats").items()
        return sum(each["calls"] for name, each in counts if not re.match("cmdstat_(info|hello|client)", name))


class Proxy(Server):
    """`mcp-task-proxy serve`, with metrics and by default on SQLite. `source` is a folder with another version."""

    def __init__(
        self,
        parent: Path,
        upstream: Upstream,
        redis: Redis | None = None,
        source: Path | None = None,
        **settings: object,
    ) -> None:
        super().__init__(parent, "proxy")
        self.redis = redis
        self.program = [sys.executable, "-m", "mcp_task_proxy"]
        self.command = [*self.program, "serve", "--upstream", upstream.url, "--port", self.port]
        self.environment |= {"XDG_STATE_HOME": str(self.folder), "PYTHONPATH": str((source or ROOT) / "proxy")}
        if redis:
            settings["store_url"] = redis.url
        self.environment |= {f"MCP_TASK_PROXY_{name.upper()}": str(value) for name, value in settings.items()}

    def store_bytes(self) -> int:
        """Redis's memory, or the database and its write-ahead log."""
        if self.redis:
            return self.redis.info()["used_memory"]
        database = self.folder / "mcp-task-proxy/store.db"
        return database.stat().st_size + database.with_suffix(".db-wal").stat().st_size

    def announce(self, stage: str) -> None:
        """Tell a profiler that the warm-up is over, and where to attach."""
        (self.folder.parent / "proxy.pid").write_text(f"{self.process.pid}\n")
        print(f"{stage} (proxy pid {self.process.pid})", file=sys.stderr)


@asynccontextmanager
async def proxied(folder: Path, store: str = "sqlite", **options: object) -> AsyncIterator[tuple[Proxy, Upstream]]:
    """A new proxy, with an upstream and a store of its own."""
    async with (
        Upstream(folder) as upstream,
        Redis(folder) if store == "redis" else nullcontext() as redis,
        Proxy(folder, upstream, redis, **options) as proxy,
    ):
        yield proxy, upstream


def unpack(parent: Path, commit: str) -> Path:
    """The proxy's source and docs at an earlier commit."""
    folder = Path(mkdtemp(prefix="source-", dir=parent))
    archive = subprocess.run(["git", "archive", commit, "proxy", "docs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Wrong(f"this clone lacks {commit}, the version to compare with: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def echo(parent: Path, upstream: Upstream) -> Server:
    return _peer(parent, "echo", upstream)


def fastmcp(parent: Path, upstream: Upstream) -> Server:
    return _peer(parent, "fastmcp", upstream)


def fastmcp_with_one_certificate(parent: Path, upstream: Upstream) -> Server:
    server = fastmcp(parent, upstream)
    authority = ssl.create_default_context(cafile=certifi.where()).get_ca_certs(binary_form=True)[0]
    bundle = server.folder / "authority.pem"
    bundle.write_text(ssl.DER_cert_to_PEM_cert(authority))
    server.environment["SSL_CERT_FILE"] = str(bundle)
    return server


def nginx(parent: Path, upstream: Upstream) -> Server:
    server = Server(parent, "nginx")
    server.command = [NGINX, "-p", server.folder, "-c", "nginx.conf", "-e", "stderr"]
    (server.folder / "nginx.conf").write_text(f"""
        daemon off;
        master_process off;
        pid nginx.pid;
        events {{ worker_connections 1024; }}
        http {{
            access_log off;
            client_body_temp_path body;
            proxy_temp_path proxy;
            fastcgi_temp_path fastcgi;
            uwsgi_temp_path uwsgi;
            scgi_temp_path scgi;
            keepalive_timeout 1h;
            keepalive_requests 1000000000;
            upstream tasks {{
                server {LOOPBACK}:{upstream.port};
                keepalive 512;
            }}
            server {{
                listen {LOOPBACK}:{server.port};
                location / {{
                    proxy_pass http://tasks;
                    proxy_http_version 1.1;
                    proxy_set_header Connection "";
                }}
            }}
        }}
    """)
    return server


def _peer(parent: Path, name: str, upstream: Upstream) -> Server:
    server = Server(parent, name)
    server.command = [sys.executable, "-m", "bench.peers", name, server.port, upstream.url]
    return server
