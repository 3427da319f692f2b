"""Screens requests, so that no tool call can be disguised to get past `allow`, locks and the audit."""

from collections.abc import Iterable
from contextlib import suppress
from logging import WARNING

from mcp_task_proxy import limits
from mcp_task_proxy.core.operation import Operation, describe
from mcp_task_proxy.core.record import TOOL_CALL
from mcp_task_proxy.downstream.exchange import Exchange
from mcp_task_proxy.downstream.intake import HttpError
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.offload import offload
from mcp_task_proxy.translate.defaults import NO_DEFAULTS
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Json, encode, is_array, is_object, items, members, parse, text

_DECISIVE_KEYS = ("method", "params", "name", "id", "arguments", "task")
_log_refusal = ThrottledLog()


async def screen(exchange: Exchange, body: bytes) -> bytes:
    """Check that the caller may use the upstream, and return the body to go on with. Raises `HttpError`.

    Where permissions, locks or the audit file depend on the body, it is written anew without repeated JSON keys, so
    that the upstream cannot read a different tool call from it than the proxy did.
    """
    context, caller = exchange.context, exchange.caller
    if not caller.allows_upstream:
        reason = f"the caller {caller.name} may not use this upstream (callers.{caller.name}.allow)"
        await _report(exchange, body, reason)
        raise HttpError(403, f"Forbidden: {reason}.")
    if not (caller.allows_tool or context.upstream.route.has_lock or context.service.repository.settings.audit_file):
        return body
    try:
        return await offload(len(body), _unambiguous, body)
    except Malformed as error:
        await _report(exchange, body, str(error))
        raise HttpError(400, f"Bad request: {error}.") from error


async def _report(exchange: Exchange, body: bytes, reason: str) -> None:
    context, caller = exchange.context, exchange.caller
    _log_refusal(WARNING, "request refused", upstream=context.upstream.route.name, reason=reason)
    with suppress(Malformed):
        for request in await offload(len(body), _tool_calls, body):
            asked = await offload(len(body), _describe, context.upstream, request)
            context.service.report_refusal(context.modern, Outgoing(request), caller, reason, asked)


def _tool_calls(body: bytes) -> list[jsonrpc.Request]:
    whole = parse(body)
    messages = map(jsonrpc.read_message, items(whole)[: limits.BATCH_LENGTH] or [whole])
    return [each for each in messages if isinstance(each, jsonrpc.Request) and each.method == TOOL_CALL]


def _describe(upstream: Upstream, request: jsonrpc.Request) -> Operation:
    """Describe a refused call for the log and the audit file.

    The tool's default arguments are ignored. Learning them takes a `tools/list` request, and a refused caller must not
    be able to cause any request to the upstream.
    """
    tool, arguments = text(request.params.get("name")) or "", request.params.get("arguments")
    return describe(upstream.id, tool, "", arguments, NO_DEFAULTS, upstream.route.policy(tool))


def _unambiguous(body: bytes) -> bytes:
    """Write the body anew with no repeated keys, and refuse a key in the wrong letter case.

    A server that parses a relayed body may prefer the other of two equal keys, or ignore their case, and so run a tool
    call that the proxy did not see.
    """
    try:
        whole = parse(body)
    except Malformed:
        # A body that is not JSON is never relayed. The endpoint answers it with a parse error.
        return body
    if not is_array(whole):
        return encode(_message(whole))
    values = items(whole)
    return encode([_message(each) for each in values]) if len(values) <= limits.BATCH_LENGTH else body


def _message(value: Json) -> Json:
    if not is_object(value):
        return value
    fields = members(value)
    _check_spelling(fields)
    if text(fields.get("method")) == TOOL_CALL:
        if "id" not in fields:
            raise Malformed(f"a {TOOL_CALL} needs an id")
        if is_object(fields.get("params")):
            fields["params"] = members(fields["params"])
            _check_spelling(fields["params"])
    return fields


def _check_spelling(keys: Iterable[str]) -> None:
    for key in keys:
        if key not in _DECISIVE_KEYS and key.casefold() in _DECISIVE_KEYS:
            raise Malformed(f'"{key}" must be spelled "{key.casefold()}"')
