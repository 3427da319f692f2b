"""Converts a result of MCP 2026-07-28 to a form that an older client's revision allows."""

from contextlib import suppress
from itertools import chain

from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.spec import CACHEABLE_METHODS
from mcp_task_proxy.translate import tools
from mcp_task_proxy.translate.revisions import Revision
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    array,
    each_item,
    encode,
    is_null,
    is_object,
    member,
    members,
    quoted,
    text,
    without,
)


def for_revision(revision: Revision, method: str, result: Object, *, wraps_output: bool = False) -> Object:
    if revision.modern:
        return {"resultType": "complete"} | result
    result = without(result, "resultType", *(("ttlMs", "cacheScope") if method in CACHEABLE_METHODS else ()))
    if method == "tools/call":
        return _tool_result(result, revision, wraps_output)
    if method == "tools/list":
        listed = map(members, each_item(result.get("tools")))
        result["tools"] = array(tools.for_legacy(tool, revision) for tool in listed if not tools.traits(tool).invalid)
    elif method == "prompts/get" and not revision.structured_output:
        messages = map(members, each_item(result.get("messages")))
        result["messages"] = array(
            each | {"content": content_block(each.get("content"), revision)} for each in messages
        )
    return result


def text_block(words: Json) -> Object:
    return {"type": "text", "text": words}


def with_block(content: Json, block: Object) -> Json:
    return array(chain(each_item(content), [block]))


def content_block(block: Json, revision: Revision) -> Json:
    """The block unchanged if the revision has its type, and otherwise a text block that describes it."""
    kind = text(member(block, "type"))
    if kind == "audio" and not revision.audio:
        return text_block(f"[Audio ({text(member(block, 'mimeType'))}), which MCP {revision.name} cannot carry]")
    if kind == "resource_link" and not revision.structured_output:
        return text_block(quoted(block))
    return block


def _tool_result(result: Object, revision: Revision, wraps_output: bool) -> Object:
    result.setdefault("content", [])
    structured = result.get("structuredContent")
    if revision.structured_output:
        if structured is None or (is_null(structured) and not wraps_output):
            return without(result, "structuredContent")
        if wraps_output or not is_object(structured):
            result["structuredContent"] = {"result": structured}
        return result
    blocks = (content_block(block, revision) for block in each_item(result["content"]))
    unsaid = not is_null(structured) and not _spells_out(result["content"], structured)
    content = array(chain(blocks, [text_block(quoted(structured))] if unsaid else []))
    return without(result, "structuredContent") | {"content": content}


def _spells_out(content: Json, structured: Json) -> bool:
    """Whether a text block already repeats the structured output, with or without its `result` wrapper."""
    forms = [structured]
    with suppress(OverLimit):
        if (fields := members(structured)).keys() == {"result"}:
            forms.append(fields["result"])
    as_text, as_json = list(map(text, forms)), [_squeezed(encode(form)) for form in forms]
    said = (text(member(block, "text")) for block in each_item(content))
    return any(words in as_text or _squeezed(words.encode()) in as_json for words in said if words is not None)


def _squeezed(json_text: bytes) -> bytes:
    return json_text.translate(None, b" \t\r\n")
