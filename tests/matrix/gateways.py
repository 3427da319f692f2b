"""Real gateways, each with a limit on a response's whole age, or with none."""

import json

from tests.support.environment import LOOPBACK, require
from tests.support.processes import Process


class Caddy(Process):
    def __init__(self, folder, backend, write_timeout=None, port=None):
        super().__init__(folder, port=port, env={"XDG_CONFIG_HOME": folder, "XDG_DATA_HOME": folder})
        self.command = [require("caddy"), "run", "--config", "caddy.json"]
        proxy = {"handler": "reverse_proxy", "upstreams": [{"dial": f"{LOOPBACK}:{backend.port}"}]}
        server = {
            "listen": [f"{LOOPBACK}:{self.port}"],
            "automatic_https": {"disable": True},
            "write_timeout": f"{write_timeout or 0}s",
            "enable_full_duplex": True,  # or under load it aborts some streams that begin at once
            "routes": [{"handle": [proxy]}],
            "logs": {},
        }
        config = {"admin": {"disabled": True}, "apps": {"http": {"servers": {"gateway": server}}}}
        (folder / "caddy.json").write_text(json.dumps(config))


class Envoy(Process):
    def __init__(self, folder, backend, write_timeout=None, port=None):
        super().__init__(folder, port=port)
        self.command = [require("envoy"), "-c", "envoy.json", "--concurrency", 1, "--disable-hot-restart", "-l", "warn"]
        route = {"match": {"prefix": "/"}, "route": {"cluster": "proxy", "timeout": f"{write_timeout or 0}s"}}
        manager = envoy_filter(
            "network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="gateway",
            http_filters=[envoy_filter("http.router.v3.Router")],
            route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        )
        listener = envoy_address(self.port) | {"filter_chains": [{"filters": [manager]}]}
        endpoints = [{"lb_endpoints": [{"endpoint": envoy_address(backend.port)}]}]
        cluster = {"name": "proxy", "load_assignment": {"cluster_name": "proxy", "endpoints": endpoints}}
        config = {"static_resources": {"listeners": [listener], "clusters": [cluster]}}
        (folder / "envoy.json").write_text(json.dumps(config))


def envoy_address(port):
    return {"address": {"socket_address": {"address": LOOPBACK, "port_value": port}}}


def envoy_filter(kind, **config):
    return {"name": kind, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.filters.{kind}", **config}}
