"""Asking an upstream what it is. No tool is called."""

import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.spec import SERVER_INFO_META_KEY
from mcp_task_proxy.translate import handshake, legacy_tasks
from mcp_task_proxy.translate.revisions import MODERN
from mcp_task_proxy.upstream.catalog import ListTools, pages
from mcp_task_proxy.upstream.failures import Rejected, Unanswered, UpstreamFailure
from mcp_task_proxy.upstream.legacy_session import own_session
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.upstream.server import OWN_INFO, Upstream
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import SESSION, Headers
from mcp_task_proxy.wire.values import Json, Object, items, members, text

_SESSION_TAKEN = re.compile(r"already initiali[sz]ed|session not found", re.IGNORECASE)
"""Matches the errors with which a server that allows only one session refuses a second `initialize`.

The first is given while that session is open, and the second after it has ended.
"""
_CLIENT_INFO = OWN_INFO | {"name": "mcp-task-proxy check"}


class Profile(NamedTuple):
    modern: bool
    server: str
    versions: list[str]
    has_tasks: bool
    tools: list[Object]
    has_one_session: bool = False
    """The server accepts only one session until it is restarted, and the probe has just used that one."""


class Declined(Exception):
    """The upstream speaks JSON-RPC, but did not give what an MCP server gives."""


class SessionTaken(Declined):
    """The upstream allows only one session until it is restarted, and that session has already been used."""


async def probe(upstream: Upstream, headers: Headers) -> Profile:
    """Find out the upstream's MCP versions, task support and tools. Raises `UpstreamFailure` or `Declined`."""
    try:
        return await _probe(upstream, headers)
    except Rejected as rejection:
        if _SESSION_TAKEN.search(rejection.answer.body.decode(errors="replace")):
            raise SessionTaken from rejection
        raise
    except Malformed as error:
        raise Declined(str(error)) from error


async def _probe(upstream: Upstream, headers: Headers) -> Profile:
    envelope = handshake.envelope({}, _CLIENT_INFO)
    try:
        answer = await upstream.discover(envelope, headers)
    except (Rejected, Unanswered) as failure:
        # `server/discover` failed in a way that does not show whether the server is just too old to know it. So try the
        # older handshake, `initialize`, as `serve` would.
        with suppress(UpstreamFailure, Declined, Malformed):
            return await _probe_legacy(upstream, headers)
        raise failure
    # None means that the server does not know `server/discover`. It may predate 2026-07-28, or the URL's path may be
    # wrong. Only `initialize` tells the two apart.
    if answer is None:
        return await _probe_legacy(upstream, headers)

    async def list_tools(params: Object) -> Answer:
        return await upstream.request("tools/list", params | {"_meta": envelope}, headers)

    discovered = _result("server/discover", answer.body)
    capabilities = discovered.get("capabilities")
    return Profile(
        modern=True,
        server=_title(members(discovered.get("_meta")).get(SERVER_INFO_META_KEY)),
        versions=[name for each in items(discovered.get("supportedVersions")) if (name := text(each))],
        has_tasks=tasks.declares_tasks(capabilities),
        tools=await _tools(capabilities, list_tools),
    )


async def _probe_legacy(upstream: Upstream, headers: Headers) -> Profile:
    async with own_session(upstream, headers, read_timeout=None) as (session, answer):
        if "error" in answer.body and _SESSION_TAKEN.search(jsonrpc.error_message(answer.body)):
            raise SessionTaken
        result = _result("initialize", answer.body)
        capabilities = result.get("capabilities")
        tools = await _tools(capabilities, partial(session.request, "tools/list"))
    return Profile(
        modern=False,
        server=_title(result.get("serverInfo")),
        versions=[text(result.get("protocolVersion")) or ""],
        has_tasks=legacy_tasks.offers_tasks(capabilities),
        tools=tools,
        has_one_session=SESSION in answer.headers and await _refuses_another_session(upstream, headers),
    )


async def _refuses_another_session(upstream: Upstream, headers: Headers) -> bool:
    """Whether a second `initialize` fails, as it does on a server that makes one transport for all its requests."""
    try:
        async with own_session(upstream, headers) as (_, answer):
            return "error" in answer.body
    except UpstreamFailure as failure:
        return failure.answer is not None and failure.answer.status in (400, 404, 409)


async def _tools(capabilities: Json, list_tools: ListTools) -> list[Object]:
    """Every tool that the server lists. An error answer raises `Declined`, so that it is not taken for "no tools"."""
    if "tools" not in members(capabilities):
        return []
    return [
        members(tool)
        async for page in pages(list_tools)
        for tool in items(_result("tools/list", page.body).get("tools"))
    ]


def _result(method: str, body: Object) -> Object:
    if "error" not in body:
        return members(body["result"])
    problem = f"it refused {method}: {jsonrpc.error_message(body)}"
    if supported := items(members(members(body["error"]).get("data")).get("supported")):
        names = ", ".join(filter(None, map(text, supported)))
        problem += f" (it speaks {names}; the proxy speaks {MODERN.name} and older)"
    raise Declined(problem)


def _title(info: Json) -> str:
    return " ".join(filter(None, (text(members(info).get(key)) for key in ("name", "version"))))
