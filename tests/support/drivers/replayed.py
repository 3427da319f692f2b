"""Behaves on the wire as a client that the tests cannot install was seen to. The argument names it."""

import asyncio
import itertools
import json
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx
from job import run

MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"


@dataclass(frozen=True)
class Behaviour:
    name: str
    headers: dict
    revision: str
    redirects: int
    rounds: int = 0
    resumes: bool = False
    deadline: float | None = None
    cancel_reason: str | None = None  # Without one, it sends nothing when it stops waiting.
    refused_fields: set = field(default_factory=set)


H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAA"}
GO = {"User-Agent": "Go-http-client/1.1"}
BEHAVIOUR = {
    "java": Behaviour(
        "Java SDK MCP Client",
        {"User-Agent": "Java-http-client/17.0.15", **H2C},
        "2025-11-25",
        redirects=0,
        deadline=20,
        refused_fields={"retry"},
    ),
    "go": Behaviour("agent", GO, MODERN, redirects=9, rounds=2, resumes=True),
    "mcp-go": Behaviour("agent", GO, MODERN, redirects=9),
    "codex": Behaviour(
        "codex-mcp-client",
        {"User-Agent": "codex-mcp-client/0.177.0"},
        "2025-06-18",
        redirects=10,
        deadline=300,
        cancel_reason="MCP request cancelled by caller",
    ),
}[sys.argv[2]]
CLIENT_INFO = {"name": BEHAVIOUR.name, "version": "1.0"}


class Client:
    def __init__(self, http, url):
        self._http, self._url = http, url
        self._ids = itertools.count(1)
        self._abandoned = []

    async def initialize(self):
        params = {"protocolVersion": BEHAVIOUR.revision, "capabilities": {}, "clientInfo": CLIENT_INFO}
        result = await self._request(next(self._ids), "initialize", params)
        self._http.headers["MCP-Protocol-Version"] = result["protocolVersion"]
        await self._notify("notifications/initialized", {})

    async def call_legacy(self, params):
        request_id = next(self._ids)
        reading = asyncio.create_task(self._request(request_id, "tools/call", params))
        try:
            return await asyncio.wait_for(asyncio.shield(reading), BEHAVIOUR.deadline)
        except (TimeoutError, asyncio.CancelledError):
            self._abandoned.append(reading)
            if reason := BEHAVIOUR.cancel_reason:
                await self._notify("notifications/cancelled", {"requestId": request_id, "reason": reason})
            raise

    async def call_modern(self, params):
        meta = {f"{META}protocolVersion": MODERN, f"{META}clientInfo": CLIENT_INFO, f"{META}clientCapabilities": {}}
        self._http.headers.update({"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call"})
        self._http.headers["Mcp-Name"] = params["name"]
        for _ in range(BEHAVIOUR.rounds + 1):
            result = await self._request(next(self._ids), "tools/call", params | {"_meta": meta})
            if result.get("resultType") != "input_required":
                return result
            if result.get("inputRequests") != {}:
                break
            params = params | {"requestState": result["requestState"]}
        raise RuntimeError("an input_required result that this client does not continue")

    async def _notify(self, method, params):
        await self._http.post(self._url, json={"jsonrpc": "2.0", "method": method, "params": params})

    async def _request(self, request_id, method, params):
        body = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        fields = {}
        answer = await self._read(fields, "POST", json=body)
        while answer is None and BEHAVIOUR.resumes and "id" in fields:
            await asyncio.sleep(int(fields.get("retry", 1000)) / 1000)
            answer = await self._read(fields, "GET", headers={"Last-Event-ID": fields["id"]})
        if answer is None or "error" in answer:
            raise RuntimeError(answer or "the stream ended without an answer")
        return answer["result"]

    async def _read(self, fields, method, **options):
        """The answer in one response, if it has one. `fields` keeps the latest value of each SSE field."""
        async with self._http.stream(method, self._url, **options) as response:
            response.raise_for_status()
            if session := response.headers.get("mcp-session-id"):
                self._http.headers["Mcp-Session-Id"] = session
            if response.headers["content-type"].startswith("application/json"):
                return json.loads(await response.aread())
            with suppress(httpx.TransportError):
                async for line in response.aiter_lines():
                    name, _, value = line.partition(":")
                    if name in BEHAVIOUR.refused_fields:
                        raise RuntimeError(f"Invalid SSE response: {line}")
                    fields[name] = value.strip()
                    if not line and (data := fields.pop("data", "")) and "method" not in (message := json.loads(data)):
                        return message
        return None


@asynccontextmanager
async def connect(job):
    async with httpx.AsyncClient(
        headers={"Accept": "application/json, text/event-stream", **BEHAVIOUR.headers},
        follow_redirects=True,
        max_redirects=BEHAVIOUR.redirects,
        timeout=None,
        trust_env=False,
    ) as http:
        client, params = Client(http, job.url), {"name": job.tool, "arguments": job.arguments}
        if BEHAVIOUR.revision == MODERN:
            yield lambda: client.call_modern(params)
        else:
            await client.initialize()
            yield lambda: client.call_legacy(params)


run(connect)
