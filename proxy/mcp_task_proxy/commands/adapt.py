"""`mcp-task-proxy adapt`."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from pydantic import ValidationError

from mcp_task_proxy import logs
from mcp_task_proxy.adapter import pid_file, program, stdio
from mcp_task_proxy.adapter.session import Transport
from mcp_task_proxy.adapter.supervisor import Supervisor
from mcp_task_proxy.config import PREFIX, load_settings
from mcp_task_proxy.downstream.http_server import listen
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings import Route, Settings, UpstreamSettings
from mcp_task_proxy.settings.values import is_loopback


def adapt(options: Namespace) -> int:
    settings = load_settings(host=options.host, port=options.port)
    if not settings.auth_tokens and not is_loopback(settings.host):
        raise StartupError(
            f"anyone who can reach {settings.host} could use the server: set {PREFIX}AUTH_TOKENS, "
            "and give the proxy that token in the upstream's headers"
        )
    transports = _transports(options, settings)
    logs.configure(settings.log_level, settings.log_format)
    with listen(settings.host, settings.port) as listener:
        return asyncio.run(program.run(Supervisor(transports, modern_only=options.modern), settings, listener))


def _transports(options: Namespace, settings: Settings) -> list[Transport]:
    command = options.server[1:] if options.server[:1] == ["--"] else options.server
    if bool(command) == bool(options.url):
        raise StartupError("give either the server's command, after --, or its --url")
    if command:
        if options.header_variable or options.header_file:
            raise StartupError("headers go with --url; a command inherits the adapter's environment")
        return [partial(stdio.run_command, command, pid_file.path_for(settings.host, settings.port))]
    route = _route(options)
    if not find_spec("mcp"):
        raise StartupError("--url needs the MCP SDK: pip install 'mcp-task-proxy[adapter]'")
    from mcp_task_proxy.adapter import remote

    return remote.transports(route)


def _route(options: Namespace) -> Route:
    """The URL and its headers, checked by the same rules as an upstream of the proxy."""
    headers = {}
    for name, variable in _pairs("--header-variable", "VARIABLE", options.header_variable):
        # The error leaves the variable's name out, since the user may have typed the secret itself in its place.
        if variable not in os.environ:
            raise StartupError(f"--header-variable {name}: no variable has the given name")
        headers[name] = os.environ[variable]
    files = dict(_pairs("--header-file", "FILE", options.header_file))
    try:
        upstream = UpstreamSettings.model_validate({"url": options.url, "headers": headers, "header_files": files})
    except ValidationError as errors:
        error = errors.errors()[0]
        flag = {"url": "--url", "headers": "--header-variable"}.get(str((*error["loc"], "")[0]), "--header-file")
        raise StartupError(f"{flag}: {error['msg'].removeprefix('Value error, ')}") from None
    return Settings(upstreams={"server": upstream}).routes()[0]


def _pairs(flag: str, source: str, given: list[str]) -> Iterator[tuple[str, str]]:
    for pair in given:
        name, _, value = pair.partition("=")
        if not value or ":" in name:
            raise StartupError(f"{flag} should be NAME={source}")
        yield name, value
