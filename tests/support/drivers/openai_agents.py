"""Drives the MCP client of OpenAI Agents, with no model."""

from contextlib import asynccontextmanager

from agents.mcp import MCPServerStreamableHttp
from job import as_json, run


@asynccontextmanager
async def connect(job):
    async def call():
        return as_json(await server.call_tool(job.tool, job.arguments))

    async with MCPServerStreamableHttp({"url": job.url}) as server:
        await server.list_tools()
        yield call


run(connect)
