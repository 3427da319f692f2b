"""Unmodified clients, each run by a driver in its own environment.

A driver's first argument is a folder. It does all the jobs in jobs.json at once, and writes the `Outcome` of the
Nth to N.json. One process serves many jobs because importing a framework takes seconds.
"""

import json
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .environment import Runtime, child_environment, wait_until
from .protocol import text_of

DRIVERS = Path(__file__).with_name("drivers")
START_SECONDS = 180


@dataclass(frozen=True)
class RealClient:
    title: str
    driver: str
    environment: str | None = None
    arguments: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def replayed(title, name):
    return RealClient(f"{title} (replayed)", "replayed.py", arguments=(name,))


REAL_CLIENTS = {
    "adk-2.7": RealClient("ADK 2.7", "adk.py", "adk-2.7"),
    "adk-2.17-mcp-1": RealClient("ADK 2.17 on `mcp` 1.30", "adk.py", "adk-2.17-mcp-1"),
    "adk-2.17": RealClient("ADK 2.17", "adk.py", "adk-2.17"),
    "adk-2.17-modern": RealClient(
        "ADK 2.17, modern", "adk.py", "adk-2.17", variables={"ADK_ENABLE_MCP_MODERN_PROTOCOL": "1"}
    ),
    "mcp-1.16": RealClient("Python `mcp` 1.16", "python_v1.py", "mcp-1.16"),
    "mcp-1.30": RealClient("Python `mcp` 1.30", "python_v1.py", "adk-2.7"),
    "mcp-2": RealClient("Python `mcp` 2.4", "python_v2.py"),
    "mcp-2-modern": RealClient("Python `mcp` 2.4, modern", "python_v2.py", arguments=("modern",)),
    "openai-agents-mcp-1": RealClient("OpenAI Agents 0.28 on `mcp` 1.30", "openai_agents.py", "openai-agents-mcp-1"),
    "openai-agents": RealClient("OpenAI Agents 0.28 on `mcp` 2.4", "openai_agents.py", "openai-agents"),
    "pydantic-ai": RealClient("Pydantic AI 2.82", "pydantic_toolset.py", "pydantic-ai"),
    "crewai": RealClient("CrewAI 1.15.10", "crew.py", "crewai"),
    "crewai-url": RealClient("CrewAI 1.15.10, from a bare URL", "crew.py", "crewai", ("url",)),
    "typescript-1.23": RealClient("TypeScript 1.23", "typescript_v1.cjs", "typescript-1.23"),
    "typescript": RealClient("TypeScript 1.32", "typescript_v1.cjs", "typescript"),
    "typescript-2.6": RealClient("TypeScript 2.6", "typescript_v2.cjs", "typescript-2.6"),
    "typescript-2.6-modern": RealClient("TypeScript 2.6, modern", "typescript_v2.cjs", "typescript-2.6", ("modern",)),
    "ai-sdk-1": RealClient("AI SDK, `@ai-sdk/mcp` 1.0.47", "ai_sdk.cjs", "ai-sdk-1"),
    "ai-sdk-2": RealClient("AI SDK, `@ai-sdk/mcp` 2.0", "ai_sdk.cjs", "ai-sdk-2"),
    "mcp-remote": RealClient("`mcp-remote` 0.15", "typescript_v1.cjs", "mcp-remote", ("mcp-remote",)),
    "java": replayed("Java SDK 2.0", "java"),
    "go": replayed("Go SDK 1.7", "go"),
    "mcp-go": replayed("mcp-go 1.0", "mcp-go"),
    "codex": replayed("Codex 0.177", "codex"),
}


@dataclass(frozen=True)
class Job:
    """What a caller does over one connection. Times are in seconds."""

    url: str
    tool: str
    arguments: dict = field(default_factory=dict)
    attempts: int = 1  # It calls again after an error or an `isError` result, up to this many calls in all,
    pause: float = 0  # and waits this long before it does.
    at_once: int = 1  # It wants the operation this many times in parallel,
    in_a_row: int = 1  # and all of that this many times over.
    cancel_on: str | None = None  # It cancels a second after this file names the `board` in its arguments.
    resource: str | None = None  # It reads this resource in place of calling `tool`. Only AI SDK and `mcp` 2.x can.
    limit: float = 200  # After this long, the client counts as hung.
    # Only the drivers of ADK and of the Python and TypeScript 1 SDKs know the rest.
    timeout: float | None = None  # The client's own deadline for a call.
    headers: dict = field(default_factory=dict)
    progress: bool = False
    elicitation: dict | None = None  # The answer to any question.
    issuer: str | None = None  # Where it gets tokens: TypeScript by OAuth, and ADK anew for each call,
    subjects: tuple[str, ...] = ("alice",)  # as each of these in turn.


@dataclass(frozen=True)
class Outcome:
    attempts: list[dict]  # For each call made, {"result": a tool result} or {"error": a message}.
    progress: list[dict]
    elicitations: list[str]

    @property
    def result(self):
        assert "result" in self.attempts[-1], self.attempts
        return self.attempts[-1]["result"]

    @property
    def error(self):
        return self.attempts[-1].get("error")

    @property
    def succeeded(self):
        return self.error is None and not self.result.get("isError")

    @property
    def text(self):
        return text_of(self.result)


class Driver:
    """A real client doing its jobs, in the background."""

    def __init__(self, folder, name, jobs):
        client = REAL_CLIENTS[name]
        runtime = Runtime(DRIVERS / client.driver, client.environment)
        self._folder, self._jobs = folder, jobs
        (folder / "jobs.json").write_text(json.dumps([asdict(job) for job in jobs]))
        variables = {"OTEL_SDK_DISABLED": "true", "XDG_DATA_HOME": folder, **runtime.variables, **client.variables}
        with (folder / "output.log").open("w") as log:
            self._process = subprocess.Popen(
                [*runtime.command(), folder, *client.arguments],
                cwd=folder,
                env=child_environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self._folder / "output.log").read_text()

    @property
    def running(self):
        return self._process.poll() is None

    def has_done(self, index):
        return not self.running or (self._folder / f"{index}.json").exists()

    def outcome(self, index=0):
        patience = START_SECONDS + self._jobs[index].limit
        wait_until(lambda: self.has_done(index), "the client", timeout=patience, interval=0.1)
        file = self._folder / f"{index}.json"
        assert file.exists(), f"The driver exited with {self._process.returncode}:\n{self.log}"
        return Outcome(**json.loads(file.read_text()))

    def kill(self):
        self._process.kill()
        self._process.wait()


class ClientRun(Driver):
    """A driver with one job."""

    def __init__(self, folder, name, *job, **options):
        super().__init__(folder, name, [Job(*job, **options)])
