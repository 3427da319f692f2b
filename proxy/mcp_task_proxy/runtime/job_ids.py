"""Handles a server that numbers its jobs, and so gives out the same ids again after it restarts."""

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import Outcome
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.repository import Repository


def end_calls_with_reused_id(repository: Repository, live: LiveCall) -> None:
    """When a job starts, end any unfinished call that is still polling an older job with the same id.

    A job is an operation that a server starts with one tool and reports on with another. The older call would otherwise
    take the new job's result for its own, or cancel the new job.
    """
    if not live.call.is_job:
        return
    for other in list(repository.calls.values()):
        if other.call.task_id == live.call.task_id and other is not live and _share_ids(live, other):
            other.apply(on.Ended(Outcome.UNKNOWN, "the upstream has given this job's id to a later job"))


def _share_ids(new: LiveCall, other: LiveCall) -> bool:
    """Whether `other` is a job whose id comes from the same series as `new`'s: same upstream, same status tool."""
    if other.call.upstream != new.call.upstream or not other.call.is_job:
        return False
    jobs = new.upstream.route.jobs
    return len({jobs[name].status for name in (new.call.name, other.call.name) if name in jobs}) <= 1
