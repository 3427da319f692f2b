"""A simulated board as most hardware servers offer one: over stdio, with no tasks, and a tool that blocks."""

import asyncio
from collections import Counter

from mcp.server.mcpserver import Context, MCPServer

STEPS = ["Writing the bootloader", "Writing the firmware", "Verifying"]

server = MCPServer("stdio-board", log_level="WARNING")
flashes: Counter[str] = Counter()


@server.tool()
async def flash(board: str, context: Context, seconds: float = 20) -> str:
    """Write firmware to a board, and return when that is done."""
    flashes[board] += 1
    for done, step in enumerate(STEPS):
        await context.report_progress(done, len(STEPS), step)
        await asyncio.sleep(seconds / len(STEPS))
    return f"Flashed {board} (flashes so far: {flashes[board]})"


if __name__ == "__main__":
    server.run()
