"""A server that knows no modern revision, on version 1 of the Python SDK. Arguments: a port, and `sse` or `json`."""

import sys
from pathlib import Path

import anyio
from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel
from starlette.responses import JSONResponse

port, framing = sys.argv[1:]
server = FastMCP("legacy-only", host="127.0.0.1", port=int(port), json_response=framing == "json")


class Confirmation(BaseModel):
    confirm: bool


@server.tool()
def greet(name: str) -> str:
    return f"Hello, {name}"


@server.tool()
async def wait_for_file(path: str) -> str:
    while not Path(path).exists():
        await anyio.sleep(0.02)
    return "found"


@server.tool()
async def erase(context: Context) -> str:
    answer = await context.elicit("Erase?", Confirmation)
    return f"The answer was {answer.action}"


@server.custom_route("/sessions", ["GET"])
async def live_sessions(request):
    transports = server.session_manager._server_instances
    return JSONResponse([session_id for session_id, transport in transports.items() if not transport.is_terminated])


server.run("streamable-http")
