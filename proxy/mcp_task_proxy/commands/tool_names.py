"""Settings that name tools and arguments, against those that a server lists. `serve` takes any name."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from mcp_task_proxy.commands.diagnosis import setting
from mcp_task_proxy.settings import CallerSettings, Route, fold
from mcp_task_proxy.wire.values import Object, member, members, text


class ToolNames:
    def __init__(self, tools: list[Object], route: Route) -> None:
        self._route = route
        self._arguments = {
            text(tool.get("name")) or "": members(member(tool.get("inputSchema"), "properties")).keys()
            for tool in tools
        }

    def unmatched_tools(self, callers: Mapping[str, CallerSettings]) -> Iterator[str]:
        route = self._route
        for tool in sorted(route.tool_policies.keys() - set(map(fold, self._arguments))):
            yield _misspelt(f"{setting(route, f'tools.{tool}')} matches no tool that the server lists")
        for name, caller in callers.items():
            for pattern in caller.tool_patterns(route.name):
                if pattern != "*" and not any(fnmatchcase(tool, pattern) for tool in self._arguments):
                    yield _misspelt(f"{pattern} in callers.{name}.allow matches no tool that the server lists")

    def unmatched_arguments(self, key: str) -> Iterator[str]:
        shared = getattr(self._route.default_policy, key)
        for name in shared:
            if not any(name in each for each in self._arguments.values()):
                yield _misspelt(f"{key} names {name}, which is no argument of any tool that the server lists")
        for tool, arguments in self._arguments.items():
            own = getattr(self._route.policy(tool), key)
            for name in own if own != shared else ():
                if name not in arguments:
                    yield _misspelt(f"{key} names {name}, which is no argument of the tool {tool}")

    def locks_that_never_meet(self) -> Iterator[str]:
        """A lock is all of a call's values together, so a longer one does not exclude a shorter."""
        locks = {tool: set(self._route.policy(tool).lock) & names for tool, names in self._arguments.items()}
        for tool, lock in locks.items():
            if other := next((other for other, more in locks.items() if lock and lock < more), None):
                own, more = (" and ".join(sorted(each)) for each in (lock, locks[other]))
                yield f"{tool} locks by {own}, and {other} by {more}, so the two can overlap."


def _misspelt(problem: str) -> str:
    return f"{problem}. Is it misspelt?"
