"""What `check` says of an upstream's locks: which tools they cover, and where they protect less than they seem to."""

from collections.abc import Iterator

from mcp_task_proxy.commands.diagnosis import adapt_command
from mcp_task_proxy.commands.findings import Finding, Verdict
from mcp_task_proxy.commands.job_advice import JobTools
from mcp_task_proxy.commands.listed_tools import Tool, name_list
from mcp_task_proxy.commands.probe import Profile
from mcp_task_proxy.core.locks.boards import scope_of
from mcp_task_proxy.settings import Route


def separate_boards(routes: list[Route]) -> Finding | None:
    """Report upstreams that take locks but do not share them, or return None if there are none.

    If each of them names a `lock_group`, the operator has chosen to keep them apart, and the verdict is `ok`.
    """
    locking = [route for route in routes if route.has_lock]
    if len({scope_of(route.id, route.lock_group) for route in locking}) < 2:
        return None
    names = ", ".join(f"{route.name} ({route.lock_group or 'no lock_group'})" for route in locking)
    fact = f"These upstreams take locks, but are not in one lock_group: {names}."
    if all(route.lock_group for route in locking):
        return Finding(Verdict.OK, [fact])
    risk = "A lock holds only within its upstream or group, so two of them can use the same board at once."
    remedy = 'Give those that reach the same boards the same lock_group, such as "boards", and any other its own.'
    return Finding(Verdict.NOTE, [fact, risk, remedy])


class LockAdvice:
    def __init__(self, tools: list[Tool], route: Route) -> None:
        """`tools` is the list that clients see: a tool that starts a configured job appears under the job's name."""
        self._tools, self._route = tools, route
        self._locking = [tool for tool in tools if self._lock_arguments(tool) or route.policy(tool.name).lock_value]

    def facts(self) -> Iterator[str]:
        if not self._route.has_lock:
            return
        yield f"tools that take a lock: {name_list(self._locking) or 'none'}"
        yield f"tools that take no lock: {name_list(self._unlocked()) or 'none'}"
        if any(self._route.policy(tool.name).lock_after_cancel == "release" for tool in self._locking):
            yield (
                "after a cancel: the lock is freed when the server says that the call stopped. If its tools go on "
                'regardless, as those that FastMCP runs in a thread do, set lock_after_cancel = "hold".'
            )

    def notes(self, profile: Profile, job_tools: JobTools) -> Iterator[str]:
        """Yield warnings about tools that the lock settings protect badly, each with its remedy.

        `job_tools` are tools that only start or poll background work. They are left out of some warnings, since `check`
        advises separately that they be configured as a job.
        """
        route = self._route
        if not route.has_lock:
            return
        follow_ups = {name for job in route.jobs.values() for name in job.follow_up_tools.values()}
        follow_ups |= job_tools.followers
        opted_out = {tool.name for tool in self._tools if not route.policy(tool.name).takes_lock}
        if missed := [t for t in self._unlocked() if not (t.is_read_only or t.name in follow_ups | opted_out)]:
            yield f"These tools have no argument that lock names, so they can run on a busy board: {name_list(missed)}."
            yield "Give each its own lock, or a lock_value. If it touches no board, say so with lock = []."
        if readers := [tool for tool in self._locking if tool.is_read_only]:
            yield f"These tools are read-only but take a lock, so they cannot read a busy board: {name_list(readers)}."
            yield "If one may, set lock = [] for it, under upstreams.<name>.tools.<tool>."
        outside_jobs = [tool for tool in self._locking if tool.name not in job_tools.starts | job_tools.followers]
        if blocking := [tool for tool in outside_jobs if not self._survives_restart(tool, profile)]:
            yield f"These tools take a lock but have no task: {name_list(blocking)}."
            yield "If the proxy restarts during one, its result is lost, and its board waits for an operator."
            if any(not route.policy(tool.name).use_tasks for tool in blocking):
                yield "To prevent that, leave use_tasks on for them."
            else:
                yield f"To prevent that, run `{adapt_command(route)}` and make it the upstream."
            yield "But if a tool only starts the work and returns an id, make it a job (docs/reference/jobs.md)."
        yield from self._locks_that_never_meet()

    def _lock_arguments(self, tool: Tool) -> set[str]:
        return set(filter(tool.takes, self._route.policy(tool.name).lock))

    def _unlocked(self) -> list[Tool]:
        locking = {tool.name for tool in self._locking}
        return [tool for tool in self._tools if tool.name not in locking]

    def _survives_restart(self, tool: Tool, profile: Profile) -> bool:
        """Whether a call of this tool survives a proxy restart, because it is polled by id, as a task or a job is.

        A read-only tool counts too, since it is usually quick and can be called again.
        """
        offers_task = profile.has_tasks and (profile.modern or tool.has_legacy_tasks)
        may_make_task = offers_task and self._route.policy(tool.name).use_tasks
        return may_make_task or tool.is_read_only or tool.name in self._route.jobs

    def _locks_that_never_meet(self) -> Iterator[str]:
        """Warn of each tool whose lock arguments are only some of another tool's.

        A lock is identified by all its values together, so a lock on `rack` does not exclude one on `rack` and `slot`.
        """
        locks = {tool.name: self._lock_arguments(tool) for tool in self._locking}
        for tool, lock in locks.items():
            if other := next((other for other, more in locks.items() if lock and lock < more), None):
                own, more = (" and ".join(sorted(each)) for each in (lock, locks[other]))
                yield f"{tool} locks by {own}, and {other} by {more}, so the two can overlap."
