"""OAuth discovery. To a client, the proxy and its upstream are one resource server."""

import re
from logging import WARNING
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcp_task_proxy.downstream.reply import relayable
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.upstream.failures import HttpAnswer, UpstreamFailure
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.values import encode, members, parse, text, without

RESOURCE_DOCUMENT = "/.well-known/oauth-protected-resource"
DOCUMENTS = (RESOURCE_DOCUMENT, "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration")

_QUOTED = r'"(?:\\.|[^"\\])*"'
# Both patterns search a `WWW-Authenticate` header. Each also consumes whole quoted strings, so that text inside quotes
# is never mistaken for `resource_metadata` or `Bearer`.
_LOCATION = re.compile(rf"{_QUOTED}|(?<![\w-])resource_metadata\s*=\s*(?P<value>{_QUOTED}|[^\s,]*)", re.IGNORECASE)
_BEARER = re.compile(rf"{_QUOTED}|(?:^|,)\s*(?P<value>bearer)(?=[\s,]|$)(?!\s*=)", re.IGNORECASE)
_PLAIN_PATH = re.compile(r"(/[\w.~%:@+=,-]+)+/?(\?[!-~]{1,2000})?", re.ASCII)


class Discovery:
    """Serves one upstream's OAuth metadata and `WWW-Authenticate` challenges through the proxy.

    If `public_url` is set, both are rewritten to name the proxy, and not the upstream, as the protected resource.
    """

    def __init__(self, upstream: Upstream, public_url: str | None) -> None:
        self._upstream = upstream
        self._public_url = public_url
        self._resource = f"{public_url}{upstream.route.path}"
        self._advertised_path: str | None = None
        self._own_resource: str | None = None
        self._log_audience = ThrottledLog(lines=1, seconds=600)

    async def serve(self, document: str, path: str, _: Request) -> Response:
        """Fetch one of the upstream's OAuth documents, and serve it.

        Several paths are tried, since the upstream may file the document under its own MCP path instead of the proxy's.
        """
        is_renamed = bool(self._public_url) and document == RESOURCE_DOCUMENT
        own = document + self._upstream.http.path.rstrip("/")
        if is_renamed:
            places = [self._advertised_path or path, path, own, document]
        else:
            places = [path] if path == document else [path, own]
        try:
            answer = await self._first_found(places)
        except UpstreamFailure as failure:
            return PlainTextResponse(f"Bad gateway: {failure}.\n", 502)
        headers = relayable(answer.headers)
        headers.pop("set-cookie", None)
        if not is_renamed or answer.status != 200:
            return Response(answer.body, answer.status, headers)
        headers.pop("etag", None)
        try:
            return Response(self._renamed(answer.body), 200, headers)
        except Malformed as error:
            return PlainTextResponse(f"Bad gateway: in the upstream's OAuth metadata, {error}.\n", 502)

    async def _first_found(self, places: list[str]) -> HttpAnswer:
        for place in dict.fromkeys(places):
            if (answer := await self._upstream.page(place)).status != 404:
                break
        return answer

    def _renamed(self, body: bytes) -> bytes:
        metadata = members(parse(body))
        self._own_resource = text(metadata.get("resource"))
        if self._own_resource is None:
            raise Malformed("no resource is named")
        if self._own_resource == self._resource:
            return body
        # Clients prefer the values in `signed_metadata`, which still name the upstream and cannot be signed anew.
        return encode(without(metadata, "signed_metadata") | {"resource": self._resource})

    def challenging(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that its `WWW-Authenticate` headers lead to the proxy's copy of the metadata."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def rewriting(message: Message) -> None:
                if message.get("status") in (401, 403):
                    message["headers"] = [self._rewritten(*header) for header in message["headers"]]
                    if message["status"] == 401 and b"authorization" in dict(scope["headers"]):
                        self._warn_of_audience()
                await send(message)

            await app(scope, receive, rewriting)

        return wrapped if self._public_url else app

    def _rewritten(self, name: bytes, value: bytes) -> tuple[bytes, bytes]:
        if name != b"www-authenticate":
            return name, value
        challenge = value.decode("latin-1")
        # Keep any path prefix of `public_url` in the metadata's URL, since a gateway may route only that prefix here.
        ours = f'"{self._public_url}{RESOURCE_DOCUMENT}{self._upstream.route.path}"'
        if given := _find(_LOCATION, challenge):
            self._advertised_path = _path_of(given[0]["value"].strip('"'))
            for each in reversed(given):
                challenge = challenge[: each.start("value")] + ours + challenge[each.end() :]
        elif bearer := _find(_BEARER, challenge):
            scheme, rest = challenge[: bearer[0].end()], challenge[bearer[0].end() :].strip()
            challenge = f"{scheme} resource_metadata={ours}{', ' if rest and rest[0] != ',' else ''}{rest}"
        return name, challenge.encode("latin-1")

    def _warn_of_audience(self) -> None:
        if self._own_resource not in (None, self._resource):
            self._log_audience(
                WARNING,
                "the upstream refused a token, and calls itself by another name than clients do",
                upstream=self._upstream.route.name,
                its_resource=self._own_resource,
                remedy=f"if it checks a token's audience, have it accept {self._resource}",
            )


def _find(pattern: re.Pattern[str], challenge: str) -> list[re.Match[str]]:
    return [match for match in pattern.finditer(challenge) if match["value"] is not None]


def _path_of(url: str) -> str | None:
    """The path and query of the upstream's metadata URL, or None if they are malformed or have unusual characters."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    path = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return path if _PLAIN_PATH.fullmatch(path) else None
