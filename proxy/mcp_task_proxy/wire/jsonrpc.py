"""JSON-RPC messages, decoded only as far as is needed to route them."""

from typing import TypeGuard

from msgspec import Raw, Struct

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.spec import INVALID_PARAMS
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    detached,
    is_array,
    is_null,
    is_object,
    items,
    members,
    number,
    parse,
    parse_tolerantly,
    size,
    text,
)

PROXY_ERROR = -31000
"""The code of errors that the proxy itself raises. MCP keeps -32768 to -32000 for its own."""

SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


class Request(Struct):
    """A request or, with no id, a notification."""

    id: Raw | None
    method: str
    params: Object
    meta: Object
    """The members of `params._meta`."""
    fields: Object
    """The whole message, with any members that JSON-RPC does not define."""
    size: int = 0
    """The length of the message's JSON, in bytes."""


class Response(Struct):
    id: Raw | None
    body: Object
    """The message without its `id`. Its `result` or `error` is a dict, and any other member is as it came."""


def decode(data: bytes | bytearray) -> Request | Response:
    return read_message(parse(data))


def decode_from_upstream(data: bytes | bytearray) -> list[Request | Response]:
    """The messages in a server's body or event, which may be a batch, read as tolerantly as the official SDKs do."""
    return read_all_from_upstream(parse_tolerantly(data))


def read_all_from_upstream(whole: Json) -> list[Request | Response]:
    return list(map(read_from_upstream, (is_array(whole) and items(whole)) or [whole]))


def read_from_upstream(value: Json) -> Request | Response:
    """Like `read_message`, but ignores a stray `method` or `error`, such as `"method": null`, in a response."""
    fields = members(value)
    has_stray = "method" in fields or "error" in fields
    if has_stray and (is_object(fields.get("result")) or is_object(fields.get("error"))):
        fields.pop("method", None)
        if not is_object(fields.get("error")):
            fields.pop("error", None)
    return read_message(fields)


def read_message(value: Json) -> Request | Response:
    fields = members(value)
    given_id = fields.get("id")
    valid_id = number(given_id) is not None or text(given_id) is not None
    message_id = detached(given_id) if valid_id else None
    if text(fields.get("jsonrpc")) != "2.0":
        raise Malformed('a message must be an object with "jsonrpc": "2.0"', request_id=message_id)
    if "method" not in fields:
        return Response(message_id, _response_body(fields))
    method, params = text(fields["method"]), fields.get("params")
    if not method:
        raise Malformed('"method" must be a non-empty string', request_id=message_id)
    if "id" in fields and not valid_id:
        raise Malformed('"id" must be a string or a number')
    if not (is_object(params) or is_null(params)):
        raise Malformed('"params" must be an object', INVALID_PARAMS, request_id=message_id)
    params = members(params)
    meta = params.get("_meta")
    if not (is_null(meta) or is_object(meta)):
        raise Malformed('"_meta" must be an object', INVALID_PARAMS, request_id=message_id)
    return Request(message_id, method, params, members(meta), fields, size(value))


def wants_answer(message: Request | Response) -> TypeGuard[Request]:
    return isinstance(message, Request) and message.id is not None


def is_ping(message: Request) -> bool:
    return message.method == "ping" and message.id is not None


def id_text(message_id: Raw | None) -> str:
    """A JSON-RPC id as text, so that 7, 7.0 and "7" are equal. The SDKs take any of them as the id of request 7."""
    as_number = number(message_id)
    return (text(message_id) or "") if as_number is None else str(as_number).removesuffix(".0")


def _response_body(fields: Object) -> Object:
    fields.pop("id", None)
    for present, absent in (("result", "error"), ("error", "result")):
        if is_object(fields.get(present)) and is_null(fields.get(absent)):
            fields.pop(absent, None)
            fields[present] = members(fields[present])
            if present == "result" or error_code(fields) is not None:
                return fields
    raise Malformed('a message needs a "method", a "result" object, or an "error" with a code')


def error_code(body: Object) -> float | None:
    return number(members(body["error"]).get("code")) if "error" in body else None


def error_message(body: Object) -> str:
    return text(members(body.get("error")).get("message")) or "no message"


def error(code: int, message: str, data: Json = None) -> Object:
    """The body of an error response."""
    return {"error": {"code": code, "message": message} | ({} if data is None else {"data": data})}


def response(request_id: Raw | None, body: Object) -> Object:
    return {"jsonrpc": "2.0", "id": request_id, **body}


def notification(method: str, params: Object) -> Object:
    return {"jsonrpc": "2.0", "method": method, "params": params}
