"""Checks the version and capabilities in a 2026-07-28 request's `_meta`, and the headers that copy its fields."""

from mcp_task_proxy.spec import (
    CLIENT_CAPABILITIES_META_KEY,
    HEADER_MISMATCH,
    INVALID_PARAMS,
    PROTOCOL_VERSION_META_KEY,
    UNSUPPORTED_PROTOCOL_VERSION,
)
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.wire import headers, jsonrpc
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import Object, is_object, text


def envelope_fault(request: jsonrpc.Request, protocol: Headers) -> Object | None:
    """The JSON-RPC error for a modern request whose `_meta` or MCP headers are wrong, or None if they are right.

    The headers must match the body, because a gateway may have routed the request by them.
    """
    version = text(request.meta.get(PROTOCOL_VERSION_META_KEY))
    if version is None or not is_object(request.meta.get(CLIENT_CAPABILITIES_META_KEY)):
        needed = f"{PROTOCOL_VERSION_META_KEY} and {CLIENT_CAPABILITIES_META_KEY}"
        return jsonrpc.error(INVALID_PARAMS, f"params._meta must carry {needed}")
    name = headers.name_of(request.method, request.params)
    for header, value in ((headers.VERSION, version), (headers.METHOD, request.method), (headers.NAME, name)):
        if value is not None and (header not in protocol or headers.decode_value(protocol[header]) != value):
            return jsonrpc.error(HEADER_MISMATCH, f"the {header} header is missing or does not match the body")
    if version != MODERN.name:
        versions = {"supported": [MODERN.name], "requested": version}
        return jsonrpc.error(UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", versions)
    return None
