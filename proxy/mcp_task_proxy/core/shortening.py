"""The short answer that stands in for a result which cannot get through to its client."""

from contextlib import suppress
from itertools import islice

from mcp_task_proxy.core.answers import META_KEY, after_delivery
from mcp_task_proxy.core.record import Call, Ticket
from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.translate.results import text_block
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    each_item,
    encode,
    is_array,
    is_object,
    member,
    members,
    size,
    text,
    without,
)

_KEPT_CHARACTERS = 2000
_LONGEST_BYTES = 32 * 1024
_OMISSION = " [the rest is left out]"


def shortened(call: Call, ticket: Ticket, payload: Object) -> Object:
    """Return a small payload that says that the call finished, how its result begins, and where the rest is.

    The payload is an error only if the original was, because an agent that gets an error tends to run the tool again.
    """
    words = (
        f"The operation has finished, but its result ({call.result_bytes / 1e6:.1f} MB) was cut off on its way and "
        "cannot get through. Do not call again to get the rest, since that may run the operation again. "
        f"An operator can fetch all of it with `mcp-task-proxy calls show {call.id}`. "
        f"It begins:\n\n{_beginning(payload)}{_OMISSION}"
    )
    if "result" not in payload:
        return {"error": {"code": member(payload.get("error"), "code"), "message": words}}
    repeat = after_delivery(call, ticket).name.lower()
    meta = {META_KEY: {"outcome": "shortened", "repeat": repeat, "callId": call.id}}
    return {"result": _other_fields(payload["result"]) | {"content": [text_block(words)], "_meta": meta}}


def _beginning(payload: Object) -> str:
    """The start of the result's first text block, or of the payload's JSON if it has no such block."""
    blocks = each_item(member(payload.get("result"), "content"))
    words = next(filter(None, (text(member(block, "text")) for block in blocks)), None)
    return words[:_KEPT_CHARACTERS] if words else encode(payload)[:_KEPT_CHARACTERS].decode(errors="ignore")


def _other_fields(result: Json) -> Object:
    """Return the result's fields other than `content` and `_meta`, with long strings and arrays shortened.

    Clients reject a success that lacks the `structuredContent` of its tool's schema. So if that cannot be made small
    enough, the result is marked as an error.
    """
    with suppress(OverLimit):
        fields = {key: _clipped(each) for key, each in without(members(result), "content", "_meta").items()}
        if size(fields) <= _LONGEST_BYTES:
            return fields
    return {"isError": True}


def _clipped(value: Json) -> Json:
    """A value of the same shape, with each long string cut short and each long array cut to its first item."""
    if size(value) <= _KEPT_CHARACTERS:
        return value
    if is_object(value):
        return {key: _clipped(each) for key, each in members(value).items()}
    if is_array(value):
        return [_clipped(first) for first in islice(each_item(value), 1)]
    words = text(value)
    return words[:_KEPT_CHARACTERS] + _OMISSION if words and len(words) > _KEPT_CHARACTERS else value
