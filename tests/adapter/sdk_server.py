"""A server on the official SDK, which demands the header X-Key. Arguments: `sse` or `http`, and a port."""

import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel
from starlette.responses import Response

server = MCPServer("sdk")


class Confirmation(BaseModel):
    confirm: bool


@server.tool()
async def flash(board: str, context: Context) -> str:
    """Runs until the file `<board>.done` exists."""
    await context.report_progress(1, 2, "writing")
    while not Path(f"{board}.done").exists():
        await anyio.sleep(0.02)
    return f"Flashed {board}"


@server.tool()
async def erase(context: Context) -> str:
    return (await context.elicit("Erase?", Confirmation)).action


def serve(app, port):
    async def guarded(scope, receive, send):
        is_let_in = scope["type"] != "http" or (b"x-key", Path("key").read_bytes()) in scope["headers"]
        await (app if is_let_in else Response(status_code=401))(scope, receive, send)

    Path("key").write_text("s3cret")
    uvicorn.run(guarded, host="127.0.0.1", port=int(port), log_level="warning")


serve(server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app(), sys.argv[2])
