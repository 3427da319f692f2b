"""A gateway with a write timeout, as Envoy and cloud load balancers have: it cuts any response at a fixed age."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

LOOPBACK = "127.0.0.1"


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
            await writer.drain()


@asynccontextmanager
async def gateway(backend_port: int, write_timeout: float, on_cut: Callable[[], None]) -> AsyncIterator[int]:
    """Relay to a backend on this machine, and yield the port to connect to."""

    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            head = await from_client.readuntil(b"\r\n\r\n")
            from_backend, to_backend = await asyncio.open_connection(LOOPBACK, backend_port)
            # One request to a connection, so that the connection's age is the response's.
            to_backend.write(re.sub(rb"(?i)\r\nconnection:[^\r]*", b"", head)[:-2] + b"Connection: close\r\n\r\n")
            both_ways = asyncio.gather(copy(from_client, to_backend), copy(from_backend, to_client))
            try:
                await asyncio.wait_for(both_ways, write_timeout)
            except TimeoutError:
                if head.startswith(b"POST"):  # a client's idle listening stream is cut too, and simply reopened
                    on_cut()

    async with await asyncio.start_server(relay, LOOPBACK, 0) as server:
        yield server.sockets[0].getsockname()[1]
