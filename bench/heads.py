"""Connections whose request never gets as far as its body."""

import asyncio
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from time import monotonic

from bench.contract import LOOPBACK
from bench.report import KIB, MIB, Row
from bench.servers import proxied

_HEAD_LIMIT = 128 * KIB
_CLOSE_SECONDS = 30
_HALF_A_HEAD = f"POST /mcp HTTP/1.1\r\nhost: {LOOPBACK}\r\n".encode()


async def measure(folder: Path, patience: float) -> list[Row]:
    async with proxied(folder) as (proxy, _):
        idle = proxy.memory()
        heads = [_HALF_A_HEAD + b"x-long: ".ljust(_HEAD_LIMIT, b"a"), _HALF_A_HEAD + b"a: b\r\n" * (_HEAD_LIMIT // 6)]
        refused = [(await _send(proxy.port, head, patience))[0].startswith(b"HTTP/1.1 431") for head in heads]
        await _send(proxy.port, _HALF_A_HEAD + b"a: b\r\n" * (8 * MIB // 6), patience)
        growth = proxy.peak_memory() - idle
        waits = await asyncio.gather(*(_send(proxy.port, head, patience) for head in (b"", _HALF_A_HEAD)))
    name = f"Heads past {_HEAD_LIMIT // KIB} KiB that get a 431: one long line, and many short ones"
    return [
        Row(name, sum(refused), must=len(heads), at_least=True),
        Row("Time to close a connection that sends nothing", waits[0][1], " s", must=_CLOSE_SECONDS),
        Row("Time to close a connection that sends half a head", waits[1][1], " s", must=_CLOSE_SECONDS),
        Row("Peak memory for a head of 8 MiB", growth / MIB, " MiB"),
    ]


async def _send(port: int, data: bytes, patience: float) -> tuple[bytes, float]:
    """The start of the answer, and the seconds until the proxy closed the connection."""
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    began, answer = monotonic(), b""
    with closing(writer):
        writer.write(data)
        try:
            async with asyncio.timeout(patience):
                with suppress(ConnectionError):
                    answer = await reader.readline()
                    await reader.read()
        except TimeoutError:
            return answer, inf
    return answer, monotonic() - began
