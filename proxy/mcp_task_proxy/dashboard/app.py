"""The dashboard's routes. The static files hold no data, so only the API asks for the token."""

from collections.abc import Sequence
from time import time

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
from mcp_task_proxy.admin.stored_locks import StoredLocks
from mcp_task_proxy.admin.summary import Summary
from mcp_task_proxy.admin.wording import WHAT_IS_KEPT
from mcp_task_proxy.dashboard.guard import BrowserGuard, TokenGuard, problem
from mcp_task_proxy.dashboard.parts import shown
from mcp_task_proxy.dashboard.table import Query, Table, details
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.wire.values import Json, encode


class _Hold(msgspec.Struct):
    values: list[str]
    reason: str
    upstream: str = ""


class _Release(msgspec.Struct, rename="camel"):
    id: str
    upstream: str
    force: bool
    state: str
    call_id: str
    """`state` and `call_id` are what the page showed. The release is refused if the lock has changed since."""


def create_app(calls: StoredCalls, locks: StoredLocks, token: str, allowed_hosts: Sequence[str]) -> ASGIApp:
    api = _Api(calls, locks)
    routes = [
        Route("/calls", api.page),
        Route("/calls/{id}", api.call),
        Route("/calls/{id}/parts", api.parts),
        Route("/calls/{id}/parts/{index:int}", api.text),
        Route("/calls/{id}/result", api.result),
        Route("/calls/{id}/cancel", api.cancel, methods=["POST"]),
        Route("/calls/{id}/release", api.release, methods=["POST"]),
        Route("/locks/hold", api.hold_lock, methods=["POST"]),
        Route("/locks/release", api.release_lock, methods=["POST"]),
    ]
    app = Starlette(
        routes=[
            Mount("/api", routes=routes, middleware=[Middleware(TokenGuard, token)]),
            Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
        ],
        exception_handlers=dict.fromkeys((HTTPException, msgspec.DecodeError, Refused, StoreUnavailable), _explain),
    )
    return BrowserGuard(app, allowed_hosts)


class _Api:
    def __init__(self, calls: StoredCalls, locks: StoredLocks) -> None:
        self._calls, self._locks, self._table = calls, locks, Table(calls, locks)

    async def page(self, request: Request) -> Response:
        query = msgspec.convert(dict(request.query_params), Query, strict=False)
        return _json(await self._table.page(query) | {"store": self._calls.location, "now": time()})

    async def call(self, request: Request) -> Response:
        return _json(details(await self._named(request)))

    async def parts(self, request: Request) -> Response:
        return _json([shown(part) for part in await self._parts(request)])

    async def text(self, request: Request) -> Response:
        index = request.path_params["index"]
        match (await self._parts(request))[index : index + 1]:
            case [results.Prose(text=text)]:
                return Response(text, media_type="text/plain")
        raise HTTPException(404, "The result has no such text.")

    async def result(self, request: Request) -> Response:
        return _json(await self._calls.result(await self._named(request)))

    async def cancel(self, request: Request) -> Response:
        return self._changed(details(await self._calls.cancel(await self._named(request))))

    async def release(self, request: Request) -> Response:
        return self._changed(details(await self._calls.release(await self._named(request))))

    async def hold_lock(self, request: Request) -> Response:
        order = msgspec.json.decode(await request.body(), type=_Hold)
        changes = await self._locks.hold(order.values, order.reason, order.upstream or None)
        return self._changed([change.lock for change in changes])

    async def release_lock(self, request: Request) -> Response:
        order = msgspec.json.decode(await request.body(), type=_Release)
        current = {(lock.upstream, lock.id, lock.state, lock.call_id) for lock in await self._locks.all()}
        if (order.upstream, order.id, order.state, order.call_id) not in current:
            raise Refused("The lock has changed since you chose it, so nothing was released. Look at it again.")
        (change,) = await self._locks.release([order.id], order.upstream, force=order.force)
        if not change.done:
            raise Refused(change.message)
        return self._changed(change.lock)

    def _changed(self, answer: Json) -> Response:
        self._table.invalidate()
        return _json(answer)

    async def _parts(self, request: Request) -> list[results.Prose | results.Binary]:
        return results.parts(await self._calls.result(await self._named(request)))

    async def _named(self, request: Request) -> Summary:
        if call := await self._calls.get(request.path_params["id"]):
            return call
        raise HTTPException(404, f"This call is not in the store. {WHAT_IS_KEPT}")


def _json(value: Json) -> Response:
    return Response(encode(value), media_type="application/json")


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail)
    if isinstance(error, msgspec.DecodeError):
        return problem(400, str(error))
    return problem(409 if isinstance(error, Refused) else 503, str(error))
