"""Drives version 2 of the Python SDK. With the argument `modern`, it speaks 2026-07-28 to a server that can."""

import sys
from contextlib import asynccontextmanager

import httpx2
from job import as_json, run
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

MODE = "auto" if "modern" in sys.argv else "legacy"


@asynccontextmanager
async def connect(job):
    async def call():
        if job.resource:
            return as_json(await client.read_resource(job.resource))
        options = {"read_timeout_seconds": job.timeout, "progress_callback": job.on_progress}
        return as_json(await client.call_tool(job.tool, job.arguments, **options))

    async with httpx2.AsyncClient(headers=job.headers, timeout=httpx2.Timeout(30, read=300)) as http:
        server = streamable_http_client(job.url, http_client=http) if job.headers else job.url
        async with Client(server, mode=MODE, elicitation_callback=job.on_elicitation) as client:
            yield call


run(connect)
