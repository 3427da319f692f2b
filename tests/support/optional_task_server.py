"""A FastMCP 3 or 4 server whose tools report progress and log. The argument is a port."""

import sys

import fastmcp
from fastmcp.utilities.tasks import TaskConfig

server = fastmcp.FastMCP("lab")
if not fastmcp.__version__.startswith("3."):
    from fastmcp_tasks import TasksExtension

    server.add_extension(TasksExtension())


async def flash(context: fastmcp.Context) -> str:
    for step in (1, 2, 3):
        await context.report_progress(step, 3, f"block {step}")
        await context.info(f"wrote block {step}")
    return "as a task" if context.is_background_task else "plainly"


server.tool(flash, name="optional", task=TaskConfig(mode="optional"))
server.tool(flash, name="required", task=TaskConfig(mode="required"))
server.run("http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False)
