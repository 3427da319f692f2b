"""Asking an upstream what it is. No tool is called."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from importlib.metadata import version
from itertools import count
from typing import NamedTuple

from mcp_types import SERVER_INFO_META_KEY

from mcp_task_proxy import limits
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.translate import handshake
from mcp_task_proxy.translate.revisions import LATEST_LEGACY, MODERN
from mcp_task_proxy.upstream.failures import HttpAnswer, UpstreamFailure
from mcp_task_proxy.upstream.http import Incoming
from mcp_task_proxy.upstream.server import READ_TIMEOUT_SECONDS, Upstream
from mcp_task_proxy.wire import jsonrpc, tasks
from mcp_task_proxy.wire.headers import EVENT_STREAM, JSON, SESSION, VERSION, Headers
from mcp_task_proxy.wire.values import Json, Object, encode, items, members, parse, text

_CLIENT_INFO = {"name": "mcp-task-proxy check", "version": version("mcp-task-proxy")}
_MOST_PAGES = 100


class Profile(NamedTuple):
    modern: bool
    server: str
    versions: list[str]
    has_tasks: bool
    tools: list[Object]


class Declined(Exception):
    """The upstream speaks JSON-RPC, but did not give what an MCP server gives."""


async def probe(upstream: Upstream, headers: Headers) -> Profile:
    """Raises `UpstreamFailure` or `Declined`."""
    envelope = handshake.envelope({}, _CLIENT_INFO)
    answer = await upstream.discover(envelope, headers)
    if answer is None:  # so far, a wrong path looks the same as a legacy server
        async with aclosing(_LegacySession(upstream, headers)) as session:
            return await session.profile()

    async def request(method: str, params: Object) -> Object:
        return (await upstream.request(method, params | {"_meta": envelope}, headers)).body

    discovered = _result("server/discover", answer.body)
    capabilities = discovered.get("capabilities")
    return Profile(
        modern=True,
        server=_title(members(discovered.get("_meta")).get(SERVER_INFO_META_KEY)),
        versions=[name for each in items(discovered.get("supportedVersions")) if (name := text(each))],
        has_tasks=tasks.declares_tasks(capabilities),
        tools=await _tools(capabilities, request),
    )


class _LegacySession:
    def __init__(self, upstream: Upstream, headers: Headers) -> None:
        self._upstream = upstream
        self._headers = headers | {"content-type": JSON, "accept": f"{JSON}, {EVENT_STREAM}"}
        self._ids = count(1)

    async def profile(self) -> Profile:
        hello = {"protocolVersion": LATEST_LEGACY.name, "capabilities": {}, "clientInfo": _CLIENT_INFO}
        result = _result("initialize", await self._request("initialize", hello))
        revision = text(result.get("protocolVersion")) or ""
        if not (revision.isascii() and revision.replace("-", "").isalnum()):
            raise Declined("its answer to initialize names no protocol version")
        self._headers[VERSION] = revision
        await (await self._send("POST", encode(jsonrpc.notification("notifications/initialized", {})))).close()
        tools = await _tools(result.get("capabilities"), self._request)
        return Profile(False, _title(result.get("serverInfo")), [revision], False, tools)

    async def aclose(self) -> None:
        if SESSION in self._headers:
            with suppress(UpstreamFailure):
                await (await self._send("DELETE")).close()

    async def _request(self, method: str, params: Object) -> Object:
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        incoming = await self._send("POST", encode(message))
        try:
            if SESSION in incoming.headers:
                self._headers[SESSION] = incoming.headers[SESSION]
            return await self._answer(incoming)
        finally:
            await incoming.close()

    async def _send(self, method: str, body: bytes = b"") -> Incoming:
        return await self._upstream.http.open(method, self._headers, body, read_timeout=READ_TIMEOUT_SECONDS)

    async def _answer(self, incoming: Incoming) -> Object:
        data = b""
        if incoming.is_stream:
            async with aclosing(incoming.events()) as events:
                async for event in events:
                    if body := _response_in(event.data):
                        return body
        else:
            data = bytes(await incoming.read())
            if incoming.status not in (401, 403, 404) and (body := _response_in(data)):
                return body
        answer = HttpAnswer(incoming.status, incoming.headers, data[: limits.MIB])
        raise self._upstream.failure(f"the upstream answered HTTP {incoming.status}", answer)


def _response_in(data: bytes | bytearray) -> Object | None:
    with suppress(Malformed):
        if isinstance(message := jsonrpc.read_message(parse(data)), jsonrpc.Response):
            return message.body
    return None


async def _tools(capabilities: Json, request: Callable[[str, Object], Awaitable[Object]]) -> list[Object]:
    """Unlike the catalog's listing, this serves both eras and does not take an error for an empty list."""
    tools: list[Object] = []
    page: Object = {}
    if "tools" not in members(capabilities):
        return tools
    for _ in range(_MOST_PAGES):
        result = _result("tools/list", await request("tools/list", page))
        tools += map(members, items(result.get("tools")))
        if not (cursor := text(result.get("nextCursor"))):
            return tools
        page = {"cursor": cursor}
    raise Declined(f"its list of tools does not end within {_MOST_PAGES} pages")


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
