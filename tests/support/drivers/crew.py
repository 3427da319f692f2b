"""Drives the tool that CrewAI makes of an MCP server's, with no model.

With the argument `url`, that is the other kind of tool, which it makes of a bare https:// URL in `mcps`.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from crewai.mcp import MCPServerHTTP
from crewai.mcp.tool_resolver import MCPToolResolver
from crewai.tools.mcp_tool_wrapper import MCPToolWrapper
from crewai.utilities.logger import Logger
from job import run, text_result

# CrewAI's tools block, and every job's must be able to at once.
threads = ThreadPoolExecutor(64)


def in_thread(function):
    return asyncio.wrap_future(threads.submit(function))


def make_tool(job):
    if "url" in sys.argv:
        return MCPToolWrapper({"url": job.url}, job.tool, {"description": job.tool}, "lab")
    tools = MCPToolResolver(None, Logger()).resolve([MCPServerHTTP(url=job.url)])
    return next(tool for tool in tools if tool.original_tool_name == job.tool)


@asynccontextmanager
async def connect(job):
    async def call():
        shown = await in_thread(lambda: tool.run(**job.arguments))
        if not isinstance(shown, str):
            raise RuntimeError(shown.message)
        return text_result(shown)

    tool = await in_thread(lambda: make_tool(job))
    yield call


run(connect)
