"""Reads the tasks of revision 2025-11-25, and hides them from a client that did not ask for a task."""

from msgspec.structs import replace

from mcp_task_proxy.translate.defaults import defaults
from mcp_task_proxy.translate.tools import TaskSupport, Traits, number_arguments, required_arguments
from mcp_task_proxy.wire.tasks import RELATED_TASK, Task
from mcp_task_proxy.wire.values import Json, Object, is_object, items, member, members, text, without


def offers_tasks(capabilities: Json) -> bool:
    for key in ("tasks", "requests", "tools", "call"):
        capabilities = member(capabilities, key)
    return is_object(capabilities)


def traits(tool: Object) -> Traits:
    schema = tool.get("inputSchema")
    return Traits(
        defaults=defaults(schema),
        task_support=_task_support(tool),
        number_arguments=number_arguments(schema),
        required_arguments=required_arguments(schema),
    )


def _task_support(tool: Json) -> TaskSupport:
    stated = text(member(member(tool, "execution"), "taskSupport"))
    return next((each for each in TaskSupport if each == stated), TaskSupport.FORBIDDEN)


def without_required(result: Object) -> Object | None:
    """A page of `tools/list` with its required tasks made optional, or None if it has none.

    The TypeScript SDK refuses to make a plain call of a tool that is listed as requiring a task.
    """
    tools, changed = items(result.get("tools")), False
    for index, tool in enumerate(tools):
        if _task_support(tool) is TaskSupport.REQUIRED:
            execution = members(member(tool, "execution")) | {"taskSupport": TaskSupport.OPTIONAL.value}
            tools[index], changed = members(tool) | {"execution": execution}, True
    return result | {"tools": tools} if changed else None


def with_outcome(task: Task, body: Object) -> Task:
    """The task with the result or error in `body`, which is the answer to `tasks/result`.

    2025-11-25 calls a task "failed" if its result has `isError`. Here it is "completed", to pass the result on.
    """
    if "error" in body:
        return replace(task, status="failed", body={"error": body["error"]})
    result = members(body["result"])
    if meta := without(members(result.pop("_meta", None)), RELATED_TASK):
        result["_meta"] = meta
    return replace(task, status="completed", body={"result": result})
