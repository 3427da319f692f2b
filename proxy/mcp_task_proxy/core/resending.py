"""Decides whether a call's request may be sent upstream, and after which answers it may be sent again.

Apart from the next round of an `input_required` exchange, a request is sent again only on proof that the tool did not
run. An error alone is no proof if the tool itself could have raised it after doing its work. The upstream's current
list of tools must then also show that the upstream could not have accepted the request.
"""

import re

from mcp_task_proxy.core import duties
from mcp_task_proxy.core.record import TOOL_CALL, Call
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.spec import HEADER_MISMATCH, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY
from mcp_task_proxy.translate.tools import TaskSupport, Traits
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.values import Json, Object, boolean, detached, member, size

_NEEDS_TASK = re.compile(rb"task[- ]augment")
"""Matches the `isError` result with which FastMCP and the TypeScript SDK refuse a plain call of a task-only tool."""
_LONGEST_REFUSAL = 4096


def check_sending(call: Call, *, is_first: bool) -> None:
    """Raises `Refused` if the request must not go out now."""
    if call.cancelled_at:
        raise Refused("it was cancelled first")
    if is_first and call.method == TOOL_CALL and not duties.is_wanted(call):
        raise Refused("its client had gone before it could be sent")


def blames_headers(status: int, body: Object) -> bool:
    """Whether a modern upstream says that the `Mcp-Param-*` headers do not match the arguments."""
    return (status, jsonrpc.error_code(body)) == (400, HEADER_MISMATCH)


def confirms_other_headers(listed: Traits, used: Traits, arguments: Json) -> bool:
    """Whether the tool's current definition (`listed`) requires other headers than the one `used` for the request."""
    return listed.headers_for(arguments) != used.headers_for(arguments)


def blames_plain_call(body: Object) -> bool:
    """Whether a legacy upstream's answer says that the tool runs only as a task."""
    result = body.get("result")
    if size(result) <= _LONGEST_REFUSAL and boolean(member(result, "isError")):
        return bool(_NEEDS_TASK.search(bytes(detached(result))))
    return jsonrpc.error_code(body) == METHOD_NOT_FOUND


def confirms_task_required(listed: Traits | None) -> bool:
    return listed is not None and listed.task_support is TaskSupport.REQUIRED


def demands_tasks_extension(status: int, body: Object) -> bool:
    """Whether a modern upstream refused the request because it did not declare the Tasks extension.

    An upstream checks that before it runs the tool, so the request can safely be sent again.
    """
    required = member(member(body.get("error"), "data"), "requiredCapabilities")
    is_refusal = (status, jsonrpc.error_code(body)) == (400, MISSING_REQUIRED_CLIENT_CAPABILITY)
    return is_refusal and tasks.declares_tasks(required)
