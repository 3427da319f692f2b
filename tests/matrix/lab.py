"""The servers, proxies and gateways that the cells need. Cells that need the same ones share them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import LOOPBACK, free_port
from tests.support.proxies import ProxyProcess

from .gateways import Caddy, Envoy
from .servers import LabServer
from .servers.adapted import Everything, Peykan, StdioLab
from .servers.meshtastic import Meshtastic

GATEWAYS = {"caddy": Caddy, "envoy": Envoy}
ADAPTED_SERVERS = {"meshtastic": Meshtastic, "stdio": StdioLab, "everything": Everything, "peykan": Peykan}
"""Stdio servers, each behind `adapt`. Each has the methods of `LabServer`."""


@dataclass(frozen=True)
class Site:
    """A gateway, the proxy behind it, and that proxy's upstreams by name."""

    gateway: Caddy | Envoy
    proxy: ProxyProcess
    servers: dict[str, LabServer]


class Lab:
    def __init__(self, folder, cleanup, server_names):
        self._folder, self._cleanup = folder, cleanup
        self._servers = {name: self._start_server(name) for name in server_names}
        self._sites = {}

    def new_folder(self, prefix):
        return Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=self._folder))

    def site_for(self, scenario, client):
        settings = scenario.settings_for(client)
        # A proxy that is to be killed serves one client alone. Modern ADK has no session to tell its cells apart,
        # and is not made to send a large result's call again while another of its calls is in flight.
        apart = (scenario.kill and client, scenario.kill, scenario.size)
        key = repr((scenario.gateway, scenario.write_timeout, settings, scenario.guarded, apart))
        if key not in self._sites:
            self._sites[key] = self._build(scenario, settings)
        return self._sites[key]

    def _build(self, scenario, settings):
        port, servers = free_port(), self._servers
        if scenario.guarded:
            public_base = f"http://{LOOPBACK}:{port}/{route_of(scenario.server)}"
            servers = {scenario.server: self._start(LabServer, scenario.server, public_base)}
        upstreams = {route_of(name): server.upstream_settings for name, server in servers.items()}
        proxy = self._start(ProxyProcess, upstreams=upstreams, **settings)
        return Site(self._start(GATEWAYS[scenario.gateway], proxy, scenario.write_timeout, port), proxy, servers)

    def _start_server(self, name):
        return self._start(ADAPTED_SERVERS[name]) if name in ADAPTED_SERVERS else self._start(LabServer, name)

    def _start(self, kind, *args, **options):
        process = kind(self.new_folder(kind.__name__), *args, **options).spawn()
        self._cleanup.callback(process.kill)
        return process.wait_until_ready()


def route_of(server_name):
    return server_name.replace(".", "-")
