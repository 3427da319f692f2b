"""The URL paths that the proxy serves: MCP, OAuth discovery, health and metrics."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import product
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router, request_response
from starlette.types import ASGIApp, Receive, Scope, Send

from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.downstream import oauth
from mcp_task_proxy.downstream.guards import BrowserGuard
from mcp_task_proxy.downstream.intake import NO_OLD_TRANSPORT
from mcp_task_proxy.logs import ThrottledLog
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.upstream.server import Upstream

App: TypeAlias = ASGIApp

_ANY_PATH = "/{path:path}"


class Web(Router):
    """Routes each HTTP request by looking up its exact path. Starlette's router handles only start-up and shutdown.

    Starlette compiles a pattern for each of its routes, so reloading the settings could compile thousands of them.
    """

    def __init__(
        self, deadlines: Deadlines, metrics: Metrics, lifespan: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        super().__init__(redirect_slashes=False, lifespan=lambda _: lifespan())
        self._apps: dict[str, ASGIApp] = {}
        self._deadlines, self._metrics = deadlines, metrics
        self._log_refusal = ThrottledLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        path = scope["path"]
        # An application that embeds the proxy under a prefix gives that prefix as `root_path`.
        if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root}/"):
            path = path.removeprefix(root)
        app = self._apps.get(path) or request_response(_not_found)
        return await app(scope, receive, send)

    def serve(self, settings: Settings, endpoints: Sequence[tuple[Upstream, ASGIApp]]) -> None:
        """Replace every route. A request that is under way keeps the handler that it began with."""
        guard = partial(BrowserGuard, settings=settings, log_refusal=self._log_refusal)
        prefix = settings.public_prefix
        apps: dict[str, ASGIApp] = {}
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
        # Health probes and metrics scrapers connect by a pod's IP address, so these pages skip the check of the `Host`
        # header. That is safe because they show nothing of any call's content.
        pages = {"/healthz": _health, "/readyz": self._readiness, "/metrics": self._scrape}
        apps |= {path: Route(_ANY_PATH, page) for path, page in pages.items()}
        # Serve each path both with and without the path prefix of `public_url`, since a gateway may or may not strip
        # it.
        self._apps = {prefix + path: app for path, app in apps.items()} | apps

    async def _readiness(self, _: Request) -> Response:
        return PlainTextResponse("draining\n", 503) if self._deadlines.draining else PlainTextResponse("ready\n")

    async def _scrape(self, _: Request) -> Response:
        return Response(await self._metrics.render(), media_type=self._metrics.content_type)


async def _health(_: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _not_found(_: Request) -> Response:
    where = "/<name>/mcp for a named upstream, and at /mcp if upstream_url is set"
    return PlainTextResponse(f"Not found. MCP is served at {where}. {NO_OLD_TRANSPORT}\n", 404)
