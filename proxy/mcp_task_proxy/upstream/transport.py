"""The connections to one origin. They use httpx's URLs and exceptions, but not its requests and responses.

httpx's own pool takes time quadratic in the requests in flight. aiohttp's client costs three times the CPU of this,
and cannot send a header that is not UTF-8.
"""

import asyncio
import socket
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic
from typing import Any

import httpx
from aiohappyeyeballs import AddrInfoType, start_connection

from mcp_task_proxy.settings import Route
from mcp_task_proxy.upstream.forward_proxy import authorization, forward_proxy
from mcp_task_proxy.upstream.http11 import Channel, Response, read_buffer, request_head
from mcp_task_proxy.upstream.tls import TlsContexts, refuses_certificate
from mcp_task_proxy.wire.headers import Headers

_CONNECT_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25
_ADDRESSES_KEPT_SECONDS = 10
# An idle connection is closed after this long, before the server would close it (Uvicorn and Node after 5 s, Gunicorn
# after 2 s). If a request were sent just as the server closed, nobody could tell whether it had run.
_IDLE_SECONDS = 1.5
# A peer that has vanished is given up after 30 s of silence and three probes. TCP_KEEPALIVE is macOS's TCP_KEEPIDLE.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_NO_TUNNELS = (400, 403, 405, 501)
_CERTIFICATE_VERDICT_SECONDS = 0.5
_CERTIFICATE_TRUSTED_SECONDS = 60


class ProxyUnreachable(httpx.ConnectError):
    """No connection could be made to the forward proxy itself."""


class ProxyRefused(httpx.ConnectError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the forward proxy answered HTTP {status}")
        self.status = status


class CertificateRefused(httpx.ConnectError):
    """The server did not accept the proxy's side of the TLS handshake, so it read no request."""


class ConnectionPool:
    """A pool of HTTP/1.1 connections to one upstream.

    It raises `httpx.ConnectError` or `httpx.LocalProtocolError` only if the server read no byte of the request, so
    those two errors prove that the request did not run.
    """

    def __init__(self, route: Route, tls: TlsContexts) -> None:
        self._origin, self._tls, self._proxy = httpx.URL(route.url), tls.for_upstream(route), forward_proxy(route)
        self._proxy_tls = tls.for_forward_proxy() if self._proxy and self._proxy.scheme == "https" else None
        self._tunnels = self._proxy is not None
        """Whether to go through the forward proxy by a CONNECT tunnel.

        Even plain HTTP is tunnelled where that is allowed. A failed CONNECT proves that the request was not sent, while
        a 502 to a forwarded request does not.
        """
        self._shows_certificate = bool(self._tls and route.client_cert)
        self._certificate_trusted_until = 0.0
        """Until this time, new connections need not wait to see whether the server accepts the client certificate.

        Each response from the server moves it forward.
        """
        self._read_buffer = read_buffer()
        self._open: set[Channel] = set()
        self._idle: OrderedDict[Channel, float] = OrderedDict()
        self._sweep: asyncio.TimerHandle | None = None
        self._lookup: asyncio.Task[Sequence[AddrInfoType]] | None = None
        self._lookup_expires = 0.0

    async def send(
        self, method: str, url: httpx.URL, headers: Headers, body: bytes, read_timeout: float | None
    ) -> Response:
        """Send one request, and return its response once the head has come. The caller must close that."""
        channel = self._reuse() or await self._connect()
        target = url.raw_path
        if forwarded_by := channel.forward_proxy:
            target, headers = b"http://" + self._origin.netloc + target, headers | authorization(forwarded_by)
        try:
            head = request_head(method, target, headers)
        except (httpx.LocalProtocolError, UnicodeError):
            channel.release(reusable=True)
            raise
        try:
            response = await channel.send(head, body, read_timeout).with_head()
        except OSError as error:
            self._certificate_trusted_until = 0
            if refuses_certificate(error):
                raise CertificateRefused("no connection") from error
            raise
        self._certificate_trusted_until = monotonic() + _CERTIFICATE_TRUSTED_SECONDS
        if forwarded_by and response.status == 407:
            response.close()
            raise ProxyRefused(response.status)
        return response

    async def aclose(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for channel in self._open:
            channel.transport.abort()
        await asyncio.sleep(0)  # The sockets close on the next turn of the loop.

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
            raise (CertificateRefused if refuses_certificate(error) else failure)("no connection") from error
        self._open.add(channel)
        if self._shows_certificate and monotonic() > self._certificate_trusted_until:
            await _wait_for_certificate_verdict(channel)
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
        return Channel(self._read_buffer, on_idle=self._keep, on_lost=self._open.discard)

    async def _resolve(self, peer: httpx.URL) -> Sequence[AddrInfoType]:
        """The peer's addresses. A successful DNS look-up is kept briefly, so that a burst of connections shares it."""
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
        authority = f"{f'[{host}]' if ':' in host else host}:{_port(self._origin)}"
        head = request_head("CONNECT", authority.encode(), {"host": authority} | authorization(self._proxy))
        response = await channel.send(head, b"", None).with_head()
        if response.status >= 300:
            response.close()
            if self._tls or response.status not in _NO_TUNNELS:
                raise ProxyRefused(response.status)
            # The forward proxy refuses a tunnel for plain HTTP, as Squid does by default for any port but 443. From now
            # on, send it ordinary proxy requests, which name the whole URL.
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


async def _wait_for_certificate_verdict(channel: Channel) -> None:
    """Wait briefly, before sending a request, to see whether the server refuses the proxy's client certificate.

    Under TLS 1.3 that refusal comes after the handshake has succeeded on this side. Node and uvicorn send no alert, and
    only hang up. Had a request gone out by then, its outcome would be unknown.
    """
    if channel.transport.get_extra_info("ssl_object").version() != "TLSv1.3":
        return
    try:
        await asyncio.wait([channel.lost], timeout=_CERTIFICATE_VERDICT_SECONDS)
    except asyncio.CancelledError:
        channel.transport.abort()
        raise
    if channel.lost.done():
        raise CertificateRefused("no connection") from channel.lost.result() or ConnectionResetError()


class _ReadToEndSocket(socket.socket):
    """A socket whose writes are discarded once the peer has closed, so that the connection ends only by a read.

    A server may answer a large request, say with 413, and close before it has read it all. asyncio drops a connection
    at the first failed write, and with it the answer that is waiting to be read.
    """

    __slots__ = ()

    def send(self, data: Any, flags: int = 0, /) -> int:
        try:
            return super().send(data, flags)
        except (BrokenPipeError, ConnectionResetError):
            return len(data)

    def sendmsg(self, buffers: Any, *options: Any) -> int:
        buffers = list(buffers)
        try:
            return super().sendmsg(buffers, *options)
        except (BrokenPipeError, ConnectionResetError):
            return sum(map(len, buffers))


def _socket(address: AddrInfoType) -> socket.socket:
    sock = _ReadToEndSocket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _host(url: httpx.URL) -> str:
    return url.raw_host.decode()


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)
