"""The routes."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router, request_response
from starlette.types import ASGIApp

from mcp_task_proxy.downstream.endpoint import Endpoint
from mcp_task_proxy.downstream.guards import BrowserGuard
from mcp_task_proxy.downstream.intake import NO_OLD_TRANSPORT
from mcp_task_proxy.downstream.pace import Pace
from mcp_task_proxy.downstream.reply import relayable
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.upstream.failures import UpstreamFailure
from mcp_task_proxy.upstream.server import Upstream

App: TypeAlias = ASGIApp

_OAUTH_DOCUMENTS = ("oauth-protected-resource", "oauth-authorization-server", "openid-configuration")


def build(
    settings: Settings,
    endpoints: Sequence[tuple[Upstream, Endpoint]],
    pace: Pace,
    metrics: Metrics,
    lifespan: Callable[[], AbstractAsyncContextManager[None]],
) -> App:
    async def health(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readiness(_: Request) -> Response:
        return PlainTextResponse("draining\n", 503) if pace.draining else PlainTextResponse("ready\n")

    async def scrape(_: Request) -> Response:
        return Response(metrics.render(), media_type=metrics.content_type)

    async def not_found(_: Request) -> Response:
        return PlainTextResponse(f"Not found. MCP is served at /mcp or /<upstream>/mcp. {NO_OLD_TRANSPORT}\n", 404)

    def guarded(handler: Callable[[Request], Awaitable[Response]]) -> ASGIApp:
        return BrowserGuard(request_response(handler), settings)

    routes = []
    for upstream, endpoint in endpoints:
        path = upstream.route.path
        routes += [Route(path + slash, BrowserGuard(endpoint, settings)) for slash in ("", "/")]
    for upstream, _ in endpoints:
        if not upstream.route.headers and not settings.requires_token:
            path = upstream.route.path
            suffixes = (path, path + "/", "") if path == "/mcp" or len(endpoints) == 1 else (path, path + "/")
            for document in _OAUTH_DOCUMENTS:
                handler = guarded(partial(_oauth_metadata, upstream, f"/.well-known/{document}"))
                routes += [Route(f"/.well-known/{document}{suffix}", handler) for suffix in suffixes]
    # Probes and scrapers come by a pod's address, so these have no Host guard. They show no call's content.
    routes += [Route("/healthz", health), Route("/readyz", readiness), Route("/metrics", scrape)]
    return Router(routes, redirect_slashes=False, default=request_response(not_found), lifespan=lambda _: lifespan())


async def _oauth_metadata(upstream: Upstream, document: str, request: Request) -> Response:
    """An upstream files the document under its public path, or else under its own."""
    try:
        answer = await upstream.page(request.scope["path"])
        if answer.status == 404 and request.scope["path"] != document:
            answer = await upstream.page(document + upstream.http.path.rstrip("/"))
    except UpstreamFailure as failure:
        return PlainTextResponse(f"Bad gateway: {failure}.\n", 502)
    headers = relayable(answer.headers)
    headers.pop("set-cookie", None)
    return Response(answer.body, answer.status, headers)
