"""meshtastic-mcp, a real stdio server whose flash is a job, behind `adapt`. Only its flashing program is replaced."""

import json
import sys
from pathlib import Path

from tests.support.adapters import Adapter
from tests.support.environment import Runtime

from . import read_journal

FLASH_JOB = {
    "start": "flash_start",
    "status": "flash_poll",
    "id": "job_id",
    "state": "status",
    "succeeded": ["done"],
    "failed": ["failed"],
}


class Meshtastic(Adapter):
    def __init__(self, folder):
        self._flashes = folder / "journal.jsonl"
        self._flashes.touch()
        (folder / "platformio.ini").touch()  # its flash tools are listed only in a firmware folder
        pio = folder / "pio"
        pio.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('pio.py').read_text()}")
        pio.chmod(0o755)
        variables = {
            "HOME": folder,
            "MESHTASTIC_FIRMWARE_ROOT": folder,
            "MESHTASTIC_MCP_DATA_DIR": folder,
            "MESHTASTIC_PIO_BIN": pio,
            "MESHTASTIC_MCP_OLLAMA_HOST": "off:",  # no URL, or at start-up it would look for a model server
        }
        python, _ = Runtime(Path("meshtastic_mcp"), "meshtastic").command()
        super().__init__(folder, [python, "-m", "meshtastic_mcp"], env=variables)

    @property
    def upstream_settings(self):
        return {"url": self.url, "lock": ["port"], "jobs": {"flash": FLASH_JOB}}

    def operations(self, board):
        return read_journal(self._flashes, board)

    def arguments(self, board, seconds, size):
        return {"port": board, "env": f"seconds-{seconds}", "confirm": True}

    def answer_in(self, text, board):
        """The last status is the result, and has the flashing program's output."""
        status, _ = json.JSONDecoder().raw_decode(text)
        return "\n".join(status["log_tail"])
