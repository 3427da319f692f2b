"""`mcp-task-proxy adapt` as a real process. A test starts it with `launch(Adapter, ...).wait_until_ready()`."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .environment import ENVIRONMENTS, require, unavailable, wait_until
from .processes import Process
from .proxies import PROXY_COMMAND

STDIO_SERVER = [sys.executable, Path(__file__).with_name("stdio_server.py")]


def everything_server():
    """The command of `@modelcontextprotocol/server-everything` over stdio."""
    if not (ENVIRONMENTS / "everything/.ready").exists():
        unavailable("The everything environment is not set up: run `make clients`")
    return [require("node"), ENVIRONMENTS / "everything/node_modules/.bin/mcp-server-everything", "stdio"]


class Adapter(Process):
    """In front of a stdio command, which is by default `stdio_server.py`, or of the server at `url`."""

    def __init__(self, folder, server=STDIO_SERVER, *, url=None, flags=(), env=None):
        super().__init__(folder, env={"XDG_STATE_HOME": folder, **(env or {})})
        target = ["--url", url] if url else ["--", *server]
        self.command = [PROXY_COMMAND, "adapt", "--port", self.port, *flags, *target]

    def is_ready(self):
        # It listens before the server has answered the handshake.
        return " serving url=" in self.log

    def kill(self):
        """Also ends the server, which an adapter that is killed cannot do."""
        children = psutil.Process(self.pid).children(recursive=True) if self._process.poll() is None else []
        super().kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def wait_for_log(self, words):
        wait_until(lambda: words in self.log, f"{words!r} in the adapter's log")

    # The rest is for `stdio_server.py`.

    @property
    def journal(self):
        file = self.folder / "journal.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def received(self, method):
        return [entry["received"] for entry in self.journal if entry.get("received", {}).get("method") == method]

    def steps(self, board):
        """What really happened on a board: "started", and then "finished" or "stopped", for each flash."""
        return [entry["state"] for entry in self.journal if entry.get("board") == board]

    def wait_for(self, board, state="started"):
        wait_until(lambda: state in self.steps(board), f"a flash of {board} to be {state}")

    def finish(self, board):
        """Let the board's flash end."""
        (self.folder / f"{board}.done").touch()
