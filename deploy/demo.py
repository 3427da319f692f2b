"""Make a slow call behind a gateway with a write timeout: first directly, then through the proxy."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway import gateway
from mcp import Client
from mcp.shared.exceptions import MCPError

HARDWARE_SERVER = Path(__file__).with_name("hardware_server.py")
PROXY = Path(sys.executable).with_name("mcp-task-proxy")
WRITE_TIMEOUT = 3
REBOOT_SECONDS = 7
START_SECONDS = 60


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def url_at(port: int) -> str:
    return f"http://127.0.0.1:{port}/mcp"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(name: str, command: list[str | Path], folder: Path) -> Iterator[int]:
    """Run a server on a free port, with its state and log in `folder`, and yield that port."""
    port = free_port()
    log = folder / f"{name}.log"
    # The user's own proxy settings would point the demo at their store and servers.
    env = {key: value for key, value in os.environ.items() if not key.startswith("MCP_TASK_PROXY_")}
    env |= {
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "MCP_TASK_PROXY_STORE_URL": f"sqlite:///{folder / 'store.db'}",
    }
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--port", str(port)], env=env, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The {name} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield port
        finally:
            process.terminate()


async def reboot(board: str, port: int) -> bool:
    """Call the tool through a gateway as a client without tasks does, print what happens, and say whether it worked."""
    started = time.monotonic()

    def show(text: str) -> None:
        print(f"   {time.monotonic() - started:4.1f} s  {text}", flush=True)

    async def show_progress(progress: float, total: float | None, message: str | None) -> None:
        show(message or "Working")

    async with (
        gateway(port, WRITE_TIMEOUT, on_cut=lambda: show("The gateway cuts the response")) as gateway_port,
        Client(url_at(gateway_port), mode="legacy") as client,
    ):
        try:
            result = await client.call_tool(
                "reboot_board", {"board": board, "seconds": REBOOT_SECONDS}, progress_callback=show_progress
            )
        except MCPError as error:
            show(f"Failed: {error}")
            return False
    show(f"{'Failed' if result.is_error else 'Result'}: {result.content[0].text}")
    return not result.is_error


async def show_operations(port: int) -> None:
    async with Client(url_at(port), mode="legacy") as client:
        result = await client.call_tool("list_operations")
    for operation in result.structured_content["result"]:
        print("   {tool} on {board}: {state}".format_map(operation))


def main() -> None:
    print(f"A simulated board takes {REBOOT_SECONDS} s to reboot.", end=" ")
    print(f"A gateway cuts every response after {WRITE_TIMEOUT} s.", flush=True)
    hardware_command = [sys.executable, HARDWARE_SERVER, "--poll-seconds", "0.25"]
    proxy_command = [PROXY, "serve", "--max-stream-seconds", str(WRITE_TIMEOUT), "--upstream"]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("hardware server", hardware_command, Path(folder)) as hardware,
        serving("proxy", [*proxy_command, url_at(hardware)], Path(folder)) as proxy,
    ):
        print(f"\n1. Without the proxy: client -> gateway -> server at {url_at(hardware)}")
        asyncio.run(reboot("board-1", hardware))

        print(f"\n2. With it: the same client -> the same gateway -> proxy at {url_at(proxy)} -> server")
        print("   The proxy ends each response ahead of the limit, and the client resumes by itself.")
        if not asyncio.run(reboot("board-2", proxy)):
            sys.exit(f"\nThe proxy's log:\n{Path(folder, 'proxy.log').read_text()}")

        print("\n3. What the hardware server really ran")
        asyncio.run(show_operations(hardware))

    print("\nTo serve your own upstream, behind a gateway whose limit is 30 s:\n")
    print(f"   {shlex.quote(str(PROXY))} serve --upstream http://localhost:8000/mcp --max-stream-seconds 30")
    print("\nThen point the gateway, or your client, at http://127.0.0.1:8080/mcp")


if __name__ == "__main__":
    main()
