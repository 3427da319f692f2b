"""Drives version 1 of the Python SDK."""

from contextlib import asynccontextmanager
from datetime import timedelta

from job import as_json, run
from mcp import ClientSession
from mcp.client.streamable_http import streamablehttp_client


@asynccontextmanager
async def connect(job):
    async def call():
        timeout = job.timeout and timedelta(seconds=job.timeout)
        return as_json(await session.call_tool(job.tool, job.arguments, timeout, job.on_progress))

    async with (
        streamablehttp_client(job.url, headers=job.headers) as (read, write, _),
        ClientSession(read, write, elicitation_callback=job.on_elicitation) as session,
    ):
        await session.initialize()
        yield call


run(connect)
