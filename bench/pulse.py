"""The longest that a proxy keeps `/healthz` waiting, which is no less than its event loop's longest pause.

It is timed by a process of its own, since the load has pauses too. `python -m bench.pulse PORT`
"""

import asyncio
import sys
from http.client import HTTPConnection
from select import select
from time import monotonic
from typing import Self

from bench.contract import LOOPBACK, Wrong
from bench.servers import ROOT

_GAP_SECONDS = 0.005


class Pulse:
    """Is taken for the length of an `async with`."""

    def __init__(self, port: int) -> None:
        self._port = port
        self.longest = 0.0

    async def __aenter__(self) -> Self:
        pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-m", "bench.pulse", str(self._port)]
        self._child = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=pipe, stdout=pipe)
        await self._child.stdout.readline()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._child.stdin.close()
        figure = await self._child.stdout.read()
        if await self._child.wait():
            raise Wrong("/healthz stopped answering")
        self.longest = float(figure)


def main(port: int) -> None:
    connection, longest = HTTPConnection(LOOPBACK, port, timeout=60), 0.0
    connection.connect()
    print("ready", flush=True)
    while not select([sys.stdin], [], [], _GAP_SECONDS)[0]:
        began = monotonic()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        longest = max(longest, monotonic() - began)
    print(longest)


if __name__ == "__main__":
    main(int(sys.argv[1]))
