"""The dashboard's routes. The static files hold no data, so only the API asks for the token."""

import asyncio
from collections.abc import Sequence
from time import monotonic, time

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from mcp_task_proxy.admin import results
from mcp_task_proxy.admin.stored_calls import StoredCalls
from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.dashboard.guard import BrowserGuard, TokenGuard, problem
from mcp_task_proxy.dashboard.table import Query, Table, row
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.wire.values import Json, encode

_SHORTEST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 5
_REST_PER_READ = 4
"""A large store is read less often: the proxies need it more than this page does."""


def create_app(calls: StoredCalls, token: str, allowed_hosts: Sequence[str]) -> ASGIApp:
    api = _Api(calls)
    routes = [
        Route("/calls", api.page),
        Route("/calls/{id}", api.call),
        Route("/calls/{id}/parts", api.parts),
        Route("/calls/{id}/result", api.result),
        Route("/calls/{id}/cancel", api.cancel, methods=["POST"]),
        Route("/calls/{id}/release", api.release, methods=["POST"]),
    ]
    app = Starlette(
        routes=[
            Mount("/api", routes=routes, middleware=[Middleware(TokenGuard, token)]),
            Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
        ],
        exception_handlers=dict.fromkeys((HTTPException, Refused, StoreUnavailable), _explain),
    )
    return BrowserGuard(app, allowed_hosts)


class _Api:
    def __init__(self, calls: StoredCalls) -> None:
        self._calls = calls
        self._table = Table([])
        self._stale_at = 0.0
        self._reading = asyncio.Lock()

    async def page(self, request: Request) -> Response:
        try:
            query = msgspec.convert(dict(request.query_params), Query, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, str(error)) from error
        table = await self._current_table()
        return _json(table.page(query) | {"store": self._calls.location, "now": time()})

    async def call(self, request: Request) -> Response:
        return _json(row(await self._named(request)))

    async def parts(self, request: Request) -> Response:
        return _json(results.parts(await self._calls.result(await self._named(request))))

    async def result(self, request: Request) -> Response:
        return _json(await self._calls.result(await self._named(request)))

    async def cancel(self, request: Request) -> Response:
        return _json(row(await self._calls.cancel(await self._named(request))))

    async def release(self, request: Request) -> Response:
        return _json(row(await self._calls.release(await self._named(request))))

    async def _named(self, request: Request) -> Summary:
        if call := await self._calls.get(request.path_params["id"]):
            return call
        raise HTTPException(404, "This call is not in the store. A finished one is kept for retention_seconds.")

    async def _current_table(self) -> Table:
        """Tabs and keystrokes share one reading of the store."""
        async with self._reading:
            if (began := monotonic()) >= self._stale_at:
                self._table = Table(await self._calls.all())
                rest = max(_REST_PER_READ * (monotonic() - began), _SHORTEST_REST_SECONDS)
                self._stale_at = monotonic() + min(rest, _LONGEST_REST_SECONDS)
            return self._table


def _json(value: Json) -> Response:
    return Response(encode(value), media_type="application/json")


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail)
    return problem(409 if isinstance(error, Refused) else 503, str(error))
