"""A server's requests for input (elicitation, sampling, roots): which clients can answer one, and in what form."""

from mcp_task_proxy.translate.results import content_block
from mcp_task_proxy.translate.revisions import Revision
from mcp_task_proxy.wire.values import Json, Object, is_null, is_object, items, members, text, without

_FORM = "form elicitation"
_MULTI_SELECT = "multi-select elicitation"
_URL = "URL elicitation"
_SAMPLING = "sampling"
_SAMPLING_TOOLS = "sampling with tools"
_ROOTS = "roots"


def abilities(capabilities: Json, revision: Revision) -> tuple[str, ...]:
    """The kinds of question that a client can answer, named as an error message would name them."""
    declared = members(capabilities)
    modes = members(declared.get("elicitation"))
    form = is_object(declared.get("elicitation")) and ("form" in modes or "url" not in modes)
    able = {
        _FORM: form,
        _MULTI_SELECT: form and revision.rich_input,
        _URL: "url" in modes,
        _SAMPLING: is_object(declared.get("sampling")),
        _SAMPLING_TOOLS: "tools" in members(declared.get("sampling")),
        _ROOTS: is_object(declared.get("roots")),
    }
    return tuple(kind for kind, can in able.items() if can)


def ability_needed(question: Json) -> str:
    request = members(question)
    params = members(request.get("params"))
    match method := text(request.get("method")):
        case "elicitation/create" if text(params.get("mode")) == "url":
            return _URL
        case "elicitation/create":
            fields = members(members(params.get("requestedSchema")).get("properties")).values()
            return _MULTI_SELECT if any(text(members(each).get("type")) == "array" for each in fields) else _FORM
        case "sampling/createMessage":
            kinds = {text(members(block).get("type")) for _, block in _blocks(params.get("messages"))}
            plain = is_null(params.get("tools")) and kinds.isdisjoint({"tool_use", "tool_result"})
            return _SAMPLING if plain else _SAMPLING_TOOLS
        case "roots/list":
            return _ROOTS
    return f"the method {method!r}"


def legacy_request(question: Json, request_id: str, revision: Revision) -> Object:
    request = members(question) | {"jsonrpc": "2.0", "id": request_id}
    params = members(request.get("params"))
    kind = ability_needed(question)
    if kind == _URL:
        request["params"] = {"elicitationId": request_id} | params
    elif kind == _FORM and not revision.rich_input:
        schema = members(params.get("requestedSchema"))
        schema["properties"] = {name: _plain_enum(each) for name, each in members(schema.get("properties")).items()}
        request["params"] = without(params, "mode") | {"requestedSchema": schema}
    elif kind == _SAMPLING and not revision.rich_input:
        blocks = _blocks(params.get("messages"))
        params["messages"] = [message | {"content": content_block(block, revision)} for message, block in blocks]
        request["params"] = params
    return request


def _plain_enum(field: Json) -> Json:
    schema = members(field)
    options = [members(option) for option in items(schema.pop("oneOf", None))]
    if not options:
        return field
    return schema | {
        "enum": [option.get("const") for option in options],
        "enumNames": [option.get("title", option.get("const")) for option in options],
    }


def _blocks(messages: Json) -> list[tuple[Object, Json]]:
    """Each content block, with its message. A message has one block, or a list of them."""
    return [
        (message, block)
        for message in map(members, items(messages))
        for block in items(message.get("content")) or [message.get("content")]
    ]
