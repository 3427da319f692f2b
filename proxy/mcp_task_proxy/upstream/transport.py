"""The connections to one origin, as an httpx transport.

httpx's own pool takes time quadratic in the requests in flight. aiohttp's client costs three times the CPU of this,
and cannot send a header that is not UTF-8.
"""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic

import httpx
from aiohappyeyeballs import AddrInfoType, start_connection

from mcp_task_proxy.upstream.forward_proxy import authorization
from mcp_task_proxy.upstream.http11 import Channel, Response, request_head

_CONNECT_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25
_ADDRESSES_KEPT_SECONDS = 10
# A request that meets the server closing an idle connection has an unknown outcome, so let go first.
# Uvicorn and Node close after 5 s, Gunicorn after 2 s.
_IDLE_SECONDS = 1.5
# A peer that has vanished is given up after 30 s of silence and three probes. macOS calls the first TCP_KEEPALIVE.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_NO_TUNNELS = (400, 403, 405, 501)


class ProxyUnreachable(httpx.ConnectError):
    """No connection to the forward proxy itself."""


class ProxyRefused(httpx.ConnectError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the forward proxy answered HTTP {status}")
        self.status = status


class Pool(httpx.AsyncBaseTransport):
    """Raises `httpx.ConnectError` or `httpx.LocalProtocolError` only if no byte of the request went to the server."""

    def __init__(self, origin: httpx.URL, tls: ssl.SSLContext | None, proxy: httpx.URL | None) -> None:
        self._origin, self._tls, self._proxy = origin, tls, proxy
        self._proxy_tls = ssl.create_default_context() if proxy and proxy.scheme == "https" else None
        self._tunnels = proxy is not None
        """Plain HTTP is tunnelled too, where the forward proxy allows it: a 502 proves nothing, and a failed
        CONNECT proves that nothing was sent."""
        self._open: set[Channel] = set()
        self._idle: OrderedDict[Channel, float] = OrderedDict()
        self._sweep: asyncio.TimerHandle | None = None
        self._lookup: asyncio.Task[Sequence[AddrInfoType]] | None = None
        self._lookup_expires = 0.0

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        channel = self._reuse() or await self._connect()
        target, headers = request.url.raw_path, request.headers.raw
        if forwarded_by := channel.forward_proxy:
            target, headers = b"http://" + self._origin.netloc + target, headers + authorization(forwarded_by)
        try:
            head = request_head(request.method, target, headers)
        except httpx.LocalProtocolError:
            channel.release(reusable=True)
            raise
        response = await _head_of(channel.send(head, request.content, request.extensions["timeout"]["read"]))
        if forwarded_by and response.status == 407:
            response.close()
            raise ProxyRefused(response.status)
        return httpx.Response(response.status, headers=response.headers, stream=response)

    async def aclose(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for channel in self._open:
            channel.transport.abort()
        await asyncio.sleep(0)  # the sockets close on the next turn of the loop

    def _reuse(self) -> Channel | None:
        while self._idle:
            channel, expires = self._idle.popitem()
            if monotonic() < expires and not channel.transport.is_closing():
                return channel
            channel.transport.abort()
        return None

    def _keep(self, channel: Channel) -> None:
        self._idle[channel] = monotonic() + _IDLE_SECONDS
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_expired)

    def _close_expired(self) -> None:
        while self._idle and next(iter(self._idle.values())) <= monotonic():
            self._idle.popitem(last=False)[0].transport.abort()
        self._sweep = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close_expired) if self._idle else None

    async def _connect(self) -> Channel:
        failure = ProxyUnreachable if self._proxy else httpx.ConnectError
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                channel = await self._dial()
                failure = httpx.ConnectError
                if self._tunnels:
                    channel = await self._tunnel(channel)
            if channel.transport.is_closing():
                raise ConnectionResetError
        except (OSError, UnicodeError, httpx.RemoteProtocolError) as error:
            raise failure("no connection") from error
        self._open.add(channel)
        return channel

    async def _dial(self) -> Channel:
        peer, tls = (self._proxy, self._proxy_tls) if self._proxy else (self._origin, self._tls)
        addresses = await self._resolve(peer)
        sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, socket_factory=_socket)
        _, channel = await asyncio.get_running_loop().create_connection(
            self._new_channel, sock=sock, ssl=tls, server_hostname=_host(peer) if tls else None
        )
        channel.forward_proxy = self._proxy
        return channel

    def _new_channel(self) -> Channel:
        return Channel(on_idle=self._keep, on_lost=self._open.discard)

    async def _resolve(self, peer: httpx.URL) -> Sequence[AddrInfoType]:
        """One look-up serves a burst of connections. One that failed is not kept."""
        lookup = self._lookup
        if not lookup or (lookup.done() and (monotonic() > self._lookup_expires or lookup.exception())):
            loop = asyncio.get_running_loop()
            lookup = self._lookup = loop.create_task(
                loop.getaddrinfo(_host(peer), _port(peer), type=socket.SOCK_STREAM)
            )
            self._lookup_expires = monotonic() + _ADDRESSES_KEPT_SECONDS
        return await asyncio.shield(lookup)

    async def _tunnel(self, channel: Channel) -> Channel:
        assert self._proxy
        host = _host(self._origin)
        authority = f"{f'[{host}]' if ':' in host else host}:{_port(self._origin)}".encode()
        head = request_head("CONNECT", authority, [(b"host", authority), *authorization(self._proxy)])
        response = await _head_of(channel.send(head, b"", None))
        if response.status >= 300:
            response.close()
            if self._tls or response.status not in _NO_TUNNELS:
                raise ProxyRefused(response.status)
            # Squid, as shipped, tunnels only to port 443. It takes plain HTTP as requests for whole URLs.
            self._tunnels = False
            return await self._dial()
        tunnel, transport = self._new_channel(), channel.transport
        if transport.is_closing():
            raise ConnectionResetError
        if self._tls:
            secured = await asyncio.get_running_loop().start_tls(transport, tunnel, self._tls, server_hostname=host)
            assert secured
            transport = secured
        else:
            transport.set_protocol(tunnel)
        tunnel.connection_made(transport)
        return tunnel


async def _head_of(response: Response) -> Response:
    try:
        await response.head()
    except BaseException:
        response.close()
        raise
    return response


def _socket(address: AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _host(url: httpx.URL) -> str:
    return url.raw_host.decode()


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)
