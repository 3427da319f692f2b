"""Drives the agent in deploy/ with a scripted model. An attempt is what that model was shown."""

import itertools
import os
import runpy
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams
from google.genai.types import Content, Part
from job import run
from mcp.shared._httpx_utils import create_mcp_http_client

AGENT = Path(__file__).parents[3] / "deploy/agent.py"


class ScriptedModel(BaseLlm):
    model: str = "scripted"
    call: Part

    async def generate_content_async(self, llm_request, stream=False):
        answered = llm_request.contents[-1].parts[0].function_response
        part = Part(text="Finished.") if answered else self.call.model_copy(deep=True)
        yield LlmResponse(content=Content(role="model", parts=[part]))


def tuned_toolset(job, header_provider):
    deadline = {"sse_read_timeout": job.timeout} if job.timeout else {}
    return McpToolset(
        connection_params=StreamableHTTPConnectionParams(url=job.url, headers=job.headers, **deadline),
        progress_callback=job.on_progress,
        elicitation_callback=job.on_elicitation,
        header_provider=header_provider,
    )


@asynccontextmanager
async def connect(job):
    # ADK allows 5 s to connect. A process's first HTTP client imports much, so that is done before the time counts.
    async with create_mcp_http_client():
        await anyio.sleep(0)
    os.environ["MCP_URL"] = job.url
    agent = runpy.run_path(AGENT)["root_agent"]
    agent.model = ScriptedModel(call=Part.from_function_call(name=job.tool, args=job.arguments))
    subjects, bearer = itertools.cycle(job.subjects), {}
    if job.timeout or job.headers or job.progress or job.elicitation or job.issuer:
        agent.tools = [tuned_toolset(job, job.issuer and (lambda context: dict(bearer)))]

    async def call():
        if job.issuer:
            async with httpx.AsyncClient(trust_env=False) as http:
                issued = await http.post(f"{job.issuer}token", auth=(next(subjects), "secret"))
            bearer["Authorization"] = f"Bearer {issued.json()['access_token']}"
        events = await runner.run_debug(f"Please run {job.tool}.", session_id=uuid.uuid4().hex, quiet=True)
        [shown] = [each.response for event in events for each in event.get_function_responses()]
        if "content" not in shown:
            raise RuntimeError(shown.get("error", shown))
        return shown

    async with InMemoryRunner(agent) as runner:
        if not job.issuer:
            await agent.tools[0].get_tools()
        yield call


run(connect)
