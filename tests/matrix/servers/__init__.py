"""One lab, on four real server libraries.

Each has the tools `flash`, which must run as a task, and `burn_in`, which never does. Both take `board`, `seconds`
and `size`, and answer "Run N on BOARD" and then `size` bytes of text. Each appends what really ran to a journal.
FastMCP also has `reflash`, which is `flash` with a polling hint of half a second in place of the default 5 s,
and `erase`, a task that asks two questions.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import Runtime
from tests.support.processes import Process

SCRIPTS = Path(__file__).parent


@dataclass(frozen=True)
class Library:
    title: str
    script: str
    environment: str | None = None


SERVERS = {
    "fastmcp-4": Library("FastMCP 4", "fastmcp_lab.py"),
    "typescript-2.6": Library("TypeScript 2.6", "typescript_v2.cjs", "typescript-2.6"),
    "fastmcp-3.4": Library("FastMCP 3.4", "fastmcp_lab.py", "fastmcp-3.4"),
    "typescript-1.32": Library("TypeScript 1.32", "typescript_v1.cjs", "typescript"),
}


def expected_text(board, run=1, size=0):
    """The answer, in which a slice that is lost, repeated or out of order shows."""
    return f"Run {run} on {board}" + "".join(f"\n{line:063}" for line in range(size // 64))


class LabServer(Process):
    """`options` go to the script, whose first lines list them."""

    def __init__(self, folder, name, *options, port=None):
        library = SERVERS[name]
        runtime = Runtime(SCRIPTS / library.script, library.environment)
        super().__init__(folder, port=port, env=runtime.variables)
        self.journal = folder / "journal.jsonl"
        self.journal.touch()
        self.command = [*runtime.command(), self.port, self.journal, *options]

    @property
    def upstream_settings(self):
        return {"url": self.url}

    def operations(self, board):
        return read_journal(self.journal, board)

    def arguments(self, board, seconds, size):
        return {"board": board, "seconds": seconds, "size": size}

    def answer_in(self, text, board):
        """The part of a result's text that must be `expected_text`."""
        return text


def read_journal(journal, board):
    """The state of each operation that really ran on a board: started, finished or cancelled."""
    *lines, _unfinished = journal.read_text().split("\n")
    entries = [json.loads(line) for line in lines]
    return list({entry["run"]: entry["state"] for entry in entries if entry["board"] == board}.values())
