"""A FastMCP 3 or 4 server whose tools report progress and log, or block. The argument is a port."""

import asyncio
import sys
import time
from pathlib import Path

import fastmcp
from fastmcp.utilities.tasks import TaskConfig

server = fastmcp.FastMCP("lab")
if not fastmcp.__version__.startswith("3."):
    from fastmcp_tasks import TasksExtension

    server.add_extension(TasksExtension())


async def flash(context: fastmcp.Context, until_file: str = ".") -> str:
    for step in (1, 2, 3):
        await context.report_progress(step, 3, f"block {step}")
        await context.info(f"wrote block {step}")
    while not Path(until_file).exists():
        await asyncio.sleep(0.02)
    return "as a task" if context.is_background_task else "plainly"


def write_image(board):
    (busy := Path(f"{board}.busy")).touch()
    time.sleep(600)
    busy.unlink()


@server.tool(task=True)
async def in_thread(board: str) -> str:
    """Works for ten minutes in a thread, which a cancel cannot stop."""
    await asyncio.to_thread(write_image, board)
    return "flashed"


@server.tool
def look(board: str) -> str:
    return "busy" if Path(f"{board}.busy").exists() else "idle"


server.tool(flash, name="optional", task=TaskConfig(mode="optional"))
server.tool(flash, name="required", task=TaskConfig(mode="required"))
server.run("http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False)
