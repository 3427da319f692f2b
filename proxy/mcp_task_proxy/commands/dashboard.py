"""`mcp-task-proxy dashboard`."""

import asyncio
import secrets
import socket
import sys
from ipaddress import ip_address

import uvicorn

from mcp_task_proxy import logs
from mcp_task_proxy.admin.stored_calls import stored_calls
from mcp_task_proxy.admin.stored_locks import StoredLocks
from mcp_task_proxy.dashboard.app import create_app
from mcp_task_proxy.downstream.http_server import listen, server_config
from mcp_task_proxy.settings import Settings


def dashboard(settings: Settings, host: str, port: int) -> int:
    logs.configure(settings.log_level, settings.log_format)
    with listen(host, port) as listener:
        asyncio.run(_run(settings, host, listener))
    return 0


async def _run(settings: Settings, host: str, listener: socket.socket) -> None:
    token = secrets.token_urlsafe(32)
    async with stored_calls(settings, "dashboard") as calls:
        locks = StoredLocks(calls.store, settings, "dashboard")
        config = server_config(create_app(calls, locks, token, (host.lower(), *settings.allowed_hosts)))
        bound, port = listener.getsockname()[:2]
        address = ip_address(bound)
        print(f"Showing the calls in {logs.printable(calls.location)} until Ctrl-C.", file=sys.stderr)
        if not address.is_loopback:
            print("Other machines can connect, and nothing is encrypted. An SSH tunnel is safer.", file=sys.stderr)
        name = "localhost" if address.is_unspecified else f"[{host}]" if ":" in host else host
        # The URL holds the token, so it is not logged. It is alone on standard output, where a script can read it.
        print(f"http://{name}:{port}/#token={token}", flush=True)
        await uvicorn.Server(config).serve([listener])
