"""The shapes of the Tasks extension and of `input_required`."""

from msgspec import Struct

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire.values import Json, Object, boolean, is_object, member, members, number, text

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_TASK = "io.modelcontextprotocol/related-task"
"""In the `_meta` of a 2025-11-25 message, this key names the task that the message belongs to."""
IN_DOUBT_PREFIX = "The outcome is not known: "
"""The start of the error message that `mcp-task-proxy adapt` gives when a tool may or may not have run."""
IN_DOUBT_META_KEY = "mcp-task-proxy/inDoubt"
"""True in a task's `_meta`, or in an error's `data`, when the server cannot tell whether the operation has stopped."""
NOT_STARTED_KEY = "mcp-task-proxy/notStarted"
"""True in an error's `data` when the server knows that the tool did not run."""
JOB_META_KEY = "mcp-task-proxy/job"
"""The `_meta` key with which the proxy marks a tool call as starting or following a job (a server's background work).

`mcp-task-proxy adapt` reads it, so that it does not shut its server down between two polls of the job.
"""
STARTS_JOB, FOLLOWS_JOB = "starts", "follows"


class Task(Struct):
    """One report on a task, from its creation or from `tasks/get`."""

    id: str
    status: str
    message: str | None = None
    poll_seconds: float | None = None
    ttl_seconds: float | None = None
    """How long after its creation the server may delete the task, if it has set a limit."""
    input_requests: Object = {}
    body: Object = {}
    """`result` or `error`, once the task has one."""
    in_doubt: bool = False
    """The task is over, but the server cannot tell whether its operation has stopped."""


def is_handle(result: Object) -> bool:
    """Whether a result announces a task. Some servers leave `resultType` out, or nest the task as 2025-11-25 did."""
    if "resultType" in result and result_type(result) != "complete":
        return result_type(result) == "task"
    return "content" not in result and "taskId" in task_fields(result)


def task_fields(result: Object) -> Object:
    return result if "taskId" in result else result | members(result.get("task"))


def read_task(result: Object) -> Task:
    fields = task_fields(result)
    return _task(fields, text(fields.get("taskId")), text(fields.get("status")))


def read_report(result: Object, task_id: str) -> Task:
    """Read the result of `tasks/get`. Raises `Malformed` if it has no status, or is about another task."""
    fields = task_fields(result)
    if text(fields.get("taskId", task_id)) != task_id or (status := text(fields.get("status"))) is None:
        raise Malformed("tasks/get did not give this task's status")
    return _task(fields, task_id, status)


def _task(result: Object, task_id: str | None, status: str | None) -> Task:
    if not task_id:
        raise Malformed('a task came without a "taskId"')
    # MCP 2025-11-25 calls this field `pollInterval`.
    hint = number(result.get("pollIntervalMs", result.get("pollInterval")))
    ttl = number(result.get("ttlMs", result.get("ttl")))
    return Task(
        id=task_id,
        status=status or "working",
        message=text(result.get("statusMessage")),
        poll_seconds=None if hint is None else hint / 1000,
        ttl_seconds=None if ttl is None else ttl / 1000,
        input_requests=members(result.get("inputRequests")),
        body={key: result[key] for key in ("result", "error") if key in result and is_object(result[key])},
        in_doubt="_meta" in result and bool(boolean(member(result["_meta"], IN_DOUBT_META_KEY))),
    )


def result_type(result: Object) -> str:
    return text(result.get("resultType")) or "complete"


def declares_tasks(capabilities: Json) -> bool:
    return EXTENSION in members(members(capabilities).get("extensions"))


def with_tasks(capabilities: Json) -> Object:
    declared = members(capabilities)
    return declared | {"extensions": members(declared.get("extensions")) | {EXTENSION: {}}}
