"""Drives the MCP toolset of Pydantic AI, with no model."""

from contextlib import asynccontextmanager

from job import run, text_result
from pydantic_ai.mcp import MCPToolset


@asynccontextmanager
async def connect(job):
    async def call():
        shown = await toolset.direct_call_tool(job.tool, job.arguments)
        return text_result(shown if isinstance(shown, str) else "\n".join(shown))

    async with MCPToolset(job.url) as toolset:
        await toolset.list_tools()
        yield call


run(connect)
