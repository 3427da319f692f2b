"""The lab on FastMCP 3 or 4.

Arguments: a port, the journal and, to demand JWTs and issue them, the origin at which clients reach the lab.
"""

import asyncio
import base64
import json
import os
import secrets
import sys
import time
from collections import Counter
from datetime import timedelta

os.environ["FASTMCP_DOCKET_CONCURRENCY"] = "1000"

import fastmcp
import jwt
from fastmcp.server.auth import JWTVerifier, RemoteAuthProvider
from fastmcp.utilities.tasks import TaskConfig
from starlette.responses import JSONResponse

TOKEN_SECONDS = 8

port, journal, *public_origin = sys.argv[1:]
runs = Counter()


async def operate(board: str, seconds: float = 1, size: int = 0) -> str:
    runs[board] += 1
    run = runs[board]

    def record(state):
        with open(journal, "a") as file:
            print(json.dumps({"board": board, "run": run, "state": state}), file=file)

    record("started")
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        record("cancelled")
        raise
    record("finished")
    return f"Run {run} on {board}" + "".join(f"\n{line:063}" for line in range(size // 64))


async def flash(board: str, seconds: float = 1, size: int = 0) -> str:
    """Write firmware to a board."""
    return await operate(board, seconds, size)


async def erase(board: str, ctx: fastmcp.Context) -> str:
    """Erase a board, once its user has agreed twice."""
    for question in ("Erase it?", "Really?"):
        await ctx.elicit(question, bool)
    return await operate(board, 0)


def guarded_server(origin):
    """A server with a token endpoint of its own, where any client's name gets it a short-lived JWT."""
    issuer, key = f"http://127.0.0.1:{port}/", secrets.token_hex(32)
    verifier = JWTVerifier(public_key=key, algorithm="HS256", issuer=issuer)
    server = fastmcp.FastMCP("lab", auth=RemoteAuthProvider(verifier, [issuer], base_url=origin))

    @server.custom_route("/.well-known/oauth-authorization-server", ["GET"])
    async def metadata(request):
        endpoints = {"authorization_endpoint": f"{issuer}authorize", "token_endpoint": f"{issuer}token"}
        return JSONResponse({"issuer": issuer, "response_types_supported": ["code"], **endpoints})

    @server.custom_route("/token", ["POST"])
    async def token(request):
        subject = base64.b64decode(request.headers["authorization"].split()[1]).decode().partition(":")[0]
        claims = {"iss": issuer, "sub": subject, "client_id": "agent", "jti": secrets.token_hex(8)}
        signed = jwt.encode(claims | {"exp": int(time.time()) + TOKEN_SECONDS}, key)
        return JSONResponse({"access_token": signed, "token_type": "Bearer", "expires_in": TOKEN_SECONDS})

    return server


server = guarded_server(*public_origin) if public_origin else fastmcp.FastMCP("lab")
if not fastmcp.__version__.startswith("3."):
    from fastmcp_tasks import TasksExtension

    server.add_extension(TasksExtension(concurrency=1000))
server.tool(flash, task=TaskConfig(mode="required"), output_schema=None)
prompt = TaskConfig(mode="required", poll_interval=timedelta(seconds=0.5))
server.tool(flash, name="reflash", task=prompt, output_schema=None)
server.tool(erase, task=prompt, output_schema=None)
server.tool(operate, name="burn_in", description="Run a board under load.", output_schema=None)
server.run("http", host="127.0.0.1", port=int(port), show_banner=False)
