"""A `tools/list` answer for a caller that may use only some of the tools."""

from collections.abc import Callable
from contextlib import suppress

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    array,
    each_item,
    encode,
    is_array,
    items,
    member,
    members,
    parse_tolerantly,
    text,
)


def only_allowed(data: bytes | bytearray, allows: Callable[[str], bool]) -> bytes | bytearray:
    """The message or batch in `data`, with the tools that the caller may not use removed from any list of tools.

    A `tools/list` result is recognized by its shape, because on a resumed stream the proxy has not seen the request.
    """
    with suppress(Malformed):
        whole = parse_tolerantly(data)
        messages = items(whole) or [whole]
        if any(map(_is_list, messages)):
            shown = [_narrowed(each, allows) if _is_list(each) else each for each in messages]
            return encode(shown if is_array(whole) else shown[0])
    return data


def announcing_changes(initialize_result: Object) -> Object:
    """The `initialize` result with `tools.listChanged` declared, if the server has tools.

    A reload can change which tools a caller may use, and some clients listen for changes only if this is declared.
    """
    capabilities = members(initialize_result.get("capabilities"))
    if "tools" in capabilities:
        capabilities["tools"] = members(capabilities["tools"]) | {"listChanged": True}
    return initialize_result | {"capabilities": capabilities}


def _is_list(message: Json) -> bool:
    result = member(message, "result")
    return is_array(member(result, "tools")) and member(result, "content") is None


def _narrowed(message: Json, allows: Callable[[str], bool]) -> Json:
    result = members(member(message, "result"))
    result["tools"] = array(tool for tool in each_item(result["tools"]) if allows(text(member(tool, "name")) or ""))
    if "cacheScope" in result:
        result["cacheScope"] = "private"
    return members(message) | {"result": result}
