"""The Dockerfile and the compose files, acted out with plain processes where no container engine runs.

An image is a folder, with the container's absolute paths moved under it. A container is a process on a loopback
address of its own. Names, addresses, ports and paths are replaced; all else is as the files give it.
"""

import json
import os
import re
import shlex
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from pathlib import Path

from .environment import LOOPBACK, ROOT, child_environment, free_port, require, unavailable
from .processes import Process

DOCKER_DNS = "127.0.0.11"


def compose_services(*files, env=None):
    """What docker-compose makes of these files in deploy/. It must have nothing to complain of."""
    options = [part for file in files for part in ("-f", ROOT / "deploy" / file)]
    command = [require("docker-compose"), *options, "config", "--format", "json"]
    blank = {"UPSTREAM_URL": "", "GATEWAY_PORT": ""}
    done = subprocess.run(command, env=child_environment(blank | (env or {})), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(stage):
    """The Dockerfile's steps for a stage, after those of the stages that it is built on."""
    stages, steps = {}, []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif keyword.isupper():
            steps.append((keyword, rest))
    return stages[stage]


class Image:
    """With `install`, the RUN steps are run. Without, this environment's programs stand in for what they install."""

    def __init__(self, root, stage, *, install=False):
        self.root = self.workdir = root
        self.env = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        self.steps = dict(instructions(stage))
        root.mkdir(parents=True, exist_ok=True)
        for keyword, rest in instructions(stage):
            if keyword == "ENV":
                pairs = (pair.replace("$PATH", self.env["PATH"]) for pair in shlex.split(self.moved(rest)))
                self.env |= dict(pair.split("=", 1) for pair in pairs)
            elif keyword == "WORKDIR":
                self.workdir = Path(self.moved(rest))
                self.workdir.mkdir()
            elif keyword == "COPY" and not rest.startswith("--from="):
                self._copy(*rest.split())
            elif keyword == "COPY" and install:
                self._copy_from_stage(*rest.removeprefix("--from=").split())
            elif keyword == "RUN" and install and not rest.startswith("useradd"):
                env = child_environment(self.env)
                subprocess.run(self.moved(rest), shell=True, cwd=self.workdir, env=env, check=True)

    def moved(self, text):
        return re.sub(r"/(opt|src|data)\b", rf"{self.root}/\1", text)

    def command(self, arguments=None):
        return json.loads(self.steps["ENTRYPOINT"]) + (arguments or json.loads(self.steps.get("CMD", "[]")))

    @property
    def health_check(self):
        return json.loads(self.steps["HEALTHCHECK"].partition(" CMD ")[2])

    def _copy(self, *paths):
        *sources, target = paths
        for source in sources:
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().split(), f"{source} is not in the context"
            copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, self.workdir / target)

    def _copy_from_stage(self, stage, source, target):
        """Build that stage here, since a virtual environment cannot move, and keep only what is copied."""
        assert source == target
        Image(self.root, stage, install=True)
        for leftover in set(self.root.iterdir()) - {self.root / Path(source).parts[1]}:
            shutil.rmtree(leftover)


class Container(Process):
    def __init__(self, folder, command, address, port, env=None, workdir=None):
        super().__init__(folder, command, port=port, env=env)
        self.address = address
        self.folder = workdir or folder

    @property
    def origin(self):
        return f"http://{self.address}:{self.port}"

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, self.port)) == 0


class NameServer(socketserver.UDPServer):
    """Stands in for Docker's DNS: answers every question with the addresses of the service named."""

    def __init__(self, addresses):
        super().__init__((LOOPBACK, 0), None)
        self.addresses = addresses

    def start(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        query, _ = request
        found = self.addresses.get(query[13 : 13 + query[12]].decode(), [])
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0)
        answers = (struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(each) for each in found)
        self.socket.sendto(header + query[12:] + b"".join(answers), client_address)


def loopback_addresses(count):
    addresses = [f"127.0.1.{number}" for number in range(1, count + 1)]
    try:
        socket.create_server((addresses[-1], 0)).close()
    except OSError:
        unavailable(f"{addresses[-1]} is not a loopback address here")
    return addresses


class Stack:
    """Starts compose's services, with the `launch` and `running` fixtures."""

    def __init__(self, services, folder, launch, running):
        self.services = services
        self._folder, self._launch, self._running = folder, launch, running
        self._ports = {name: free_port() for name in services}

    def start_lab(self):
        service, port = self.services["lab"], self._ports["lab"]
        image = Image(self._folder / "lab", service["build"]["target"])
        inside = {"0.0.0.0": LOOPBACK, "8000": port}
        assert inside.keys() <= set(service["command"])
        command = [inside.get(word, word) for word in image.command(service["command"])]
        return self._launch(Container, command, LOOPBACK, port, image.env, image.workdir)

    def start_redis(self):
        program, *options = self.services["redis"]["command"]
        command = [require(program), *options, "--bind", LOOPBACK, "--port", self._ports["redis"]]
        return self._launch(Container, command, LOOPBACK, self._ports["redis"]).wait_until_ready()

    def start_proxies(self):
        service, port = self.services["proxy"], self._ports["proxy"]
        image = Image(self._folder / "proxy", service["build"]["target"])
        env = image.env | {name: self._routed(value) for name, value in service["environment"].items() if value}
        assert (env["MCP_TASK_PROXY_HOST"], env["MCP_TASK_PROXY_PORT"]) == ("0.0.0.0", "8080")
        replicas = []
        for address in loopback_addresses(service.get("deploy", {}).get("replicas", 1)):
            place = {"MCP_TASK_PROXY_HOST": address, "MCP_TASK_PROXY_PORT": port}
            replicas.append(self._launch(Container, image.command(service["command"]), address, port, env | place))
        return replicas

    def start_gateway(self, addresses, port):
        """nginx, with `proxy` resolving to these addresses."""
        service = self.services["gateway"]
        names = self._running(NameServer({"proxy": addresses}))
        site = Path(service["volumes"][0]["source"]).read_text()
        for inside, outside in {
            f"listen {service['ports'][0]['target']};": f"listen {LOOPBACK}:{self._ports['gateway']};",
            f"resolver {DOCKER_DNS} ": f"resolver {LOOPBACK}:{names.server_address[1]} ",
            "proxy:8080": f"proxy:{port}",
        }.items():
            assert inside in site
            site = site.replace(inside, outside)
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        main = self._folder / "nginx.conf"
        main.write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}"
            f"http {{ access_log off; {folders}\n{site} }}"
        )
        command = [require("nginx"), "-p", self._folder, "-c", main, "-e", "stderr"]
        return self._launch(Container, command, LOOPBACK, self._ports["gateway"]).wait_until_ready()

    def _routed(self, value):
        for name, port in {"lab": 8000, "redis": 6379}.items():
            value = value.replace(f"//{name}:{port}/", f"//{LOOPBACK}:{self._ports.get(name)}/")
        assert "://" not in value or f"://{LOOPBACK}:" in value, f"{value} names no service"
        return value
