"""A simulated board whose flash takes three tools: one starts it, one reports on it, and one returns its log."""

import time
from dataclasses import dataclass

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


@dataclass
class Flash:
    board: str
    ends_at: float


server = MCPServer("job-board", log_level="WARNING")
flashes: dict[str, Flash] = {}


def find(job_id: str) -> Flash:
    if job_id not in flashes:
        raise ToolError(f"Unknown job {job_id}")
    return flashes[job_id]


@server.tool()
def start_flash(board: str, seconds: float = 20) -> dict[str, str]:
    """Start to write firmware to a board, and return a job id."""
    job_id = f"job-{len(flashes) + 1}"
    flashes[job_id] = Flash(board, time.monotonic() + seconds)
    return {"job_id": job_id}


@server.tool()
def flash_status(job_id: str) -> dict[str, str]:
    """Say whether a flash is running or done."""
    return {"status": "running" if time.monotonic() < find(job_id).ends_at else "done"}


@server.tool()
def flash_result(job_id: str) -> str:
    """Return the log of a flash that is done."""
    board = find(job_id).board
    return f"Flashed {board} (flashes so far: {sum(flash.board == board for flash in flashes.values())})"


if __name__ == "__main__":
    server.run()
