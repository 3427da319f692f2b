"""Finds the names in the settings that match no tool or argument of a server. `serve` does not check them."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from mcp_task_proxy.commands.diagnosis import setting
from mcp_task_proxy.commands.listed_tools import Tool
from mcp_task_proxy.settings import CallerSettings, Route, fold


class ToolNames:
    def __init__(self, tools: list[Tool], route: Route) -> None:
        self._tools, self._route = tools, route

    def unmatched_tools(self, callers: Mapping[str, CallerSettings]) -> Iterator[str]:
        route = self._route
        for name in sorted(route.tool_policies.keys() - {fold(tool.name) for tool in self._tools}):
            yield _misspelt(f"{setting(route, f'tools.{name}')} matches no tool that the server lists")
        for name, caller in callers.items():
            for pattern in caller.tool_patterns(route.name):
                if job := route.job_started_by(pattern) if pattern not in route.jobs else None:
                    yield f"{pattern} in callers.{name}.allow is a job's start tool. Allow the job, {job}, instead."
                elif pattern != "*" and not any(fnmatchcase(tool.name, pattern) for tool in self._tools):
                    yield _misspelt(f"{pattern} in callers.{name}.allow matches no tool that the server lists")

    def unmatched_arguments(self, key: str) -> Iterator[str]:
        """Yield a message for each argument that a setting names, but that the tool does not take.

        `key` is the setting, such as "lock". If it is set for a whole upstream, one tool with the argument is enough.
        """
        shared = getattr(self._route.default_policy, key)
        for name in shared:
            if not any(tool.takes(name) for tool in self._tools):
                yield _misspelt(f"{key} names {name}, which is no argument of any tool that the server lists")
        for tool in self._tools:
            own = getattr(self._route.policy(tool.name), key)
            for name in own if own != shared else ():
                if not tool.takes(name):
                    yield _misspelt(f"{key} names {name}, which is no argument of the tool {tool.name}")


def _misspelt(problem: str) -> str:
    return f"{problem}. Is it misspelt?"
