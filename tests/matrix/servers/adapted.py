"""Stdio servers behind `mcp-task-proxy adapt`. Each has the methods of `LabServer`."""

import json
from pathlib import Path

from tests.support.adapters import Adapter, everything_server
from tests.support.environment import Runtime

from . import expected_text, read_journal


class StdioLab(Adapter):
    def __init__(self, folder):
        self._runs = folder / "runs.jsonl"
        self._runs.touch()
        super().__init__(folder, [*Runtime(Path(__file__).with_name("stdio_lab.py"), "adk-2.7").command(), self._runs])

    @property
    def upstream_settings(self):
        return {"url": self.url}

    def operations(self, board):
        return read_journal(self._runs, board)

    def arguments(self, board, seconds, size):
        return {"board": board, "seconds": seconds}

    def answer_in(self, text, board):
        return text


class Tapped(Adapter):
    """A published server that keeps no journal, so `tee` records what passes through its pipes.

    Each call carries its cell's `board` as an extra argument, which these servers ignore.
    """

    success: str
    """Words that only a successful result has."""

    def __init__(self, folder, command):
        super().__init__(folder, ["sh", "-c", 'tee requests.jsonl | "$@" | tee answers.jsonl', "sh", *command])

    @property
    def upstream_settings(self):
        return {"url": self.url}

    def operations(self, board):
        answered = {message.get("id") for message in self._read("answers.jsonl") if "result" in message}
        calls = [message for message in self._read("requests.jsonl") if message.get("method") == "tools/call"]
        ids = [call["id"] for call in calls if call["params"]["arguments"]["board"] == board]
        return ["finished" if each in answered else "started" for each in ids]

    def answer_in(self, text, board):
        """These servers' results do not name a run, so only their success is checked."""
        return expected_text(board) if self.success in text else text

    def _read(self, name):
        *lines, _unfinished = (self.folder / name).read_text().split("\n")
        return [json.loads(line) for line in lines]


class Everything(Tapped):
    success = "Long running operation completed"

    def __init__(self, folder):
        super().__init__(folder, everything_server())

    def arguments(self, board, seconds, size):
        return {"board": board, "duration": seconds}


class Peykan(Tapped):
    """A CAN bus server on its simulated vehicle. Its tool sends a request, and listens for as long as it is told."""

    success = "ENGINE_SPEED"

    def __init__(self, folder):
        python, _ = Runtime(Path("peykan"), "peykan").command()
        super().__init__(folder, [python.with_name("peykan"), "demo", "--transport", "stdio"])

    def arguments(self, board, seconds, size):
        return {"board": board, "pgn": "EEC1", "timeout_s": seconds}
