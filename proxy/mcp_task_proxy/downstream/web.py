"""The routes."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import product
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router, request_response
from starlette.types import ASGIApp

from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.downstream import oauth
from mcp_task_proxy.downstream.guards import BrowserGuard
from mcp_task_proxy.downstream.intake import NO_OLD_TRANSPORT
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.upstream.server import Upstream

App: TypeAlias = ASGIApp


class Web(Router):
    def __init__(
        self, deadlines: Deadlines, metrics: Metrics, lifespan: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        super().__init__(redirect_slashes=False, default=request_response(_not_found), lifespan=lambda _: lifespan())
        self._deadlines, self._metrics = deadlines, metrics
        self._log_refusal = ThrottledLog()

    def serve(self, settings: Settings, endpoints: Sequence[tuple[Upstream, ASGIApp]]) -> None:
        """Replace every route. A request under way stays with the one that took it."""
        guard = partial(BrowserGuard, settings=settings, log_refusal=self._log_refusal)
        prefix = settings.public_prefix
        apps: dict[str, ASGIApp | Callable[[Request], Awaitable[Response]]] = {}
        for upstream, app in endpoints:
            path = upstream.route.path
            if not upstream.route.headers and not settings.requires_token:
                discovery = oauth.Discovery(upstream, settings.public_url)
                app = discovery.challenging(app)
                suffixes = [each + slash for each in (path, prefix + path) for slash in ("", "/")]
                suffixes += [""] if path == "/mcp" or len(endpoints) == 1 else []
                for document, suffix in product(oauth.DOCUMENTS, suffixes):
                    handler = partial(discovery.serve, document, document + suffix)
                    apps[document + suffix] = guard(request_response(handler))
            apps[path] = apps[path + "/"] = guard(app)
        # Probes and scrapers come by a pod's address, so these have no Host guard. They show no call's content.
        apps |= {"/healthz": _health, "/readyz": self._readiness, "/metrics": self._scrape}
        # A gateway may or may not strip the prefix. Routes are tried in order, so the busy ones go first.
        apps = {prefix + path: app for path, app in apps.items()} | apps
        self.routes = [Route(path, apps[path]) for path in sorted(apps, key=lambda path: "/.well-known/" in path)]

    async def _readiness(self, _: Request) -> Response:
        return PlainTextResponse("draining\n", 503) if self._deadlines.draining else PlainTextResponse("ready\n")

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.render(), media_type=self._metrics.content_type)


async def _health(_: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _not_found(_: Request) -> Response:
    where = "/<name>/mcp for a named upstream, and at /mcp if upstream_url is set"
    return PlainTextResponse(f"Not found. MCP is served at {where}. {NO_OLD_TRANSPORT}\n", 404)
