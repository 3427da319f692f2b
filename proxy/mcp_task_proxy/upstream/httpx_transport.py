"""Lets an httpx transport, such as a test's mock, take the place of the proxy's own connections."""

from collections.abc import AsyncIterator
from typing import cast

import httpx

from mcp_task_proxy.wire.headers import Headers, to_pairs


class HttpxResponse:
    """Wraps an httpx response, so that the proxy can read it just as it reads its own `http11.Response`."""

    waited = None

    def __init__(self, response: httpx.Response) -> None:
        self.status, self.headers = response.status_code, response.headers.raw
        self._body = cast(httpx.AsyncByteStream, response.stream)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._body)

    async def aclose(self) -> None:
        await self._body.aclose()


class HttpxTransport:
    """Wraps an httpx transport, so that the proxy can use it in place of its own `ConnectionPool`."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    async def send(
        self, method: str, url: httpx.URL, headers: Headers, body: bytes, read_timeout: float | None
    ) -> HttpxResponse:
        # The body is passed as `stream`, because with `content` httpx would add headers of its own.
        stream, extensions = httpx.ByteStream(body), {"timeout": {"read": read_timeout}}
        request = httpx.Request(method, url, headers=to_pairs(headers), stream=stream, extensions=extensions)
        request.read()
        return HttpxResponse(await self._transport.handle_async_request(request))

    async def aclose(self) -> None:
        await self._transport.aclose()
