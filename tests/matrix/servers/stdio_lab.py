"""The lab as most hardware servers are written: stdio, `mcp` 1.x, and a tool that blocks. Argument: the journal."""

import json
import sys
import time
from collections import Counter

import anyio
from mcp.server.fastmcp import FastMCP

server = FastMCP("lab", log_level="WARNING")
runs = Counter()


def record(board, run, state):
    with open(sys.argv[1], "a") as file:
        print(json.dumps({"board": board, "run": run, "state": state}), file=file)


@server.tool(structured_output=False)
async def flash(board: str, seconds: float = 1, size: int = 0) -> str:
    """Write firmware to a board."""
    runs[board] += 1
    run = runs[board]
    record(board, run, "started")
    print(f"Erasing {board}...", end="", flush=True)  # Flashers print, and here that lands on the protocol's stream.
    await anyio.to_thread.run_sync(time.sleep, seconds)
    record(board, run, "finished")
    return f"Run {run} on {board}"


server.run()
