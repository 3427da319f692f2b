"""Make a slow call behind a gateway with a write timeout: directly, through the proxy, and to a stdio server."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from gateway import gateway
from mcp import Client
from mcp.shared.exceptions import MCPError

HARDWARE_SERVER = Path(__file__).with_name("hardware_server.py")
STDIO_SERVER = Path(__file__).with_name("stdio_server.py")
PROXY = Path(sys.executable).with_name("mcp-task-proxy")
WRITE_TIMEOUT = 3
OPERATION_SECONDS = 7
START_SECONDS = 60

Show = Callable[[str], None]


def free_port() -> int:
    """A port that stays free while its server starts: the kernel gives nobody else one that is in TIME_WAIT."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def url_at(port: int) -> str:
    return f"http://127.0.0.1:{port}/mcp"


def is_serving(port: int) -> bool:
    """Whether a request gets any answer. An open port is not enough, since `adapt` opens it before its server is up."""
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=START_SECONDS)) as probe:
            probe.request("GET", "/healthz")
            probe.getresponse()
    except OSError:
        return False
    return True


@contextmanager
def serving(name: str, command: list[str | Path], port: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server that is to listen on `port`, with its state and log in `folder`."""
    log = folder / f"{name}.log"
    # The user's own proxy settings would point the demo at their store and servers.
    env = {key: value for key, value in os.environ.items() if not key.startswith("MCP_TASK_PROXY_")}
    env |= {
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "MCP_TASK_PROXY_PORT": str(port),
        "MCP_TASK_PROXY_STORE_URL": f"sqlite:///{folder / 'store.db'}",
    }
    with (
        log.open("a") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_serving(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The {name} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()


async def call(tool: str, board: str, port: int, meanwhile: Callable[[Show], None] = lambda show: None) -> bool:
    """Call the tool through a gateway as a client without tasks does, print what happens, and say whether it worked.

    `meanwhile` runs in a thread once `adapt` has made the call a task.
    """
    started, is_a_task = time.monotonic(), asyncio.Event()

    def show(text: str) -> None:
        print(f"   {time.monotonic() - started:4.1f} s  {text}", flush=True)

    async def show_progress(progress: float, total: float | None, message: str | None) -> None:
        show(message or "Working")
        # A percentage appears only in the status of a task that `adapt` has made.
        if message and "%" in message:
            is_a_task.set()

    async def interrupt() -> None:
        await is_a_task.wait()
        await asyncio.to_thread(meanwhile, show)

    async with (
        gateway(port, WRITE_TIMEOUT, on_cut=lambda: show("The gateway cuts the response")) as gateway_port,
        Client(url_at(gateway_port), mode="legacy") as client,
    ):
        interruption = asyncio.create_task(interrupt())
        try:
            arguments = {"board": board, "seconds": OPERATION_SECONDS}
            result = await client.call_tool(tool, arguments, progress_callback=show_progress)
        except MCPError as error:
            show(f"Failed: {error}")
            return False
        if is_a_task.is_set():
            await interruption
    show(f"{'Failed' if result.is_error else 'Result'}: {result.content[0].text}")
    return not result.is_error


async def show_operations(port: int) -> None:
    async with Client(url_at(port), mode="legacy") as client:
        result = await client.call_tool("list_operations")
    for operation in result.structured_content["result"]:
        print("   {tool} on {board}: {state}".format_map(operation))


def proxy_command(upstream_port: int) -> list[str | Path]:
    return [PROXY, "serve", "--max-stream-seconds", str(WRITE_TIMEOUT), "--upstream", url_at(upstream_port)]


def show_server_with_tasks(folder: Path) -> None:
    hardware, proxy = free_port(), free_port()
    hardware_command = [sys.executable, HARDWARE_SERVER, "--poll-seconds", "0.25", "--port", str(hardware)]
    with (
        serving("hardware server", hardware_command, hardware, folder),
        serving("proxy", proxy_command(hardware), proxy, folder),
    ):
        print(f"\n1. Without the proxy: client -> gateway -> server at {url_at(hardware)}")
        asyncio.run(call("reboot_board", "board-1", hardware))

        print(f"\n2. With it: the same client -> the same gateway -> proxy at {url_at(proxy)} -> server")
        print("   The proxy ends each response ahead of the limit, and the client resumes by itself.")
        if not asyncio.run(call("reboot_board", "board-2", proxy)):
            sys.exit(f"\nThe proxy's log:\n{(folder / 'proxy.log').read_text()}")

        print("\n3. What the hardware server really ran")
        asyncio.run(show_operations(hardware))


def show_stdio_server(folder: Path) -> None:
    adapter, proxy = free_port(), free_port()
    adapt_command = [PROXY, "adapt", "--port", str(adapter), "--", sys.executable, STDIO_SERVER]
    # The client tries to resume only twice, so its pause must leave a busy machine time to start the new proxy.
    (config := folder / "config.toml").write_text("reconnect_seconds = 8")
    serve_command = [*proxy_command(adapter), "--config", config]
    with ExitStack() as running:
        running.enter_context(serving("adapter", adapt_command, adapter, folder))
        first_proxy = running.enter_context(serving("proxy", serve_command, proxy, folder))

        def kill_and_restart_proxy(show: Show) -> None:
            time.sleep(1)  # The pause lets the proxy store the task's id, which the next proxy needs.
            first_proxy.kill()
            first_proxy.wait()
            show("The proxy is killed with SIGKILL")
            running.enter_context(serving("proxy", serve_command, proxy, folder))
            show("A new proxy has started")

        print(f"\n4. A stdio server with no tasks: ... -> proxy -> adapt at {url_at(adapter)} -> server")
        print("   Its tool blocks. `adapt` holds the pipe, so the flash outlives the proxy.")
        if not asyncio.run(call("flash", "board-3", proxy, meanwhile=kill_and_restart_proxy)):
            sys.exit(f"\nThe adapter's log:\n{(folder / 'adapter.log').read_text()}")


def main() -> None:
    print(f"A simulated board takes {OPERATION_SECONDS} s to reboot or to flash.", end=" ")
    print(f"A gateway cuts every response after {WRITE_TIMEOUT} s.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        show_server_with_tasks(Path(folder))
        show_stdio_server(Path(folder))

    program = shlex.quote(str(PROXY))
    print("\nTo serve your own upstream, behind a gateway whose limit is 30 s:\n")
    print(f"   {program} adapt -- python server.py    # only for a server that speaks stdio")
    print(f"   {program} serve --upstream http://localhost:8000/mcp --max-stream-seconds 30")
    print("\nThen point the gateway, or your client, at http://127.0.0.1:8080/mcp")


if __name__ == "__main__":
    main()
