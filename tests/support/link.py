"""The network between a proxy and Redis, which a test can slow down, cut, or point at another server."""

import asyncio
import threading
from contextlib import contextmanager, suppress

from .environment import LOOPBACK


class Link:
    """A TCP relay. `delay` is added to each reply, and a new `target` gets only the new connections."""

    def __init__(self, target, delay=0):
        self.target = target
        self.delay = delay
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    @property
    def url(self):
        return f"redis://{LOOPBACK}:{self.port}/0"

    def start(self):
        self._thread.start()
        self._started.wait()
        return self

    def stop(self):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    @contextmanager
    def cut(self):
        """Nothing passes and nothing is refused, as when packets are dropped."""
        self._loop.call_soon_threadsafe(self._passing.clear)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._passing.set)

    async def _serve(self):
        self._loop, self._stopping, self._passing = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        self._passing.set()
        server = await asyncio.start_server(self._relay, LOOPBACK, 0)
        self.port = server.sockets[0].getsockname()[1]
        self._started.set()
        await self._stopping.wait()
        server.close()

    async def _relay(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            try:
                from_server, to_server = await asyncio.open_connection(LOOPBACK, self.target.port)
                await asyncio.gather(self._copy(from_client, to_server), self._copy(from_server, to_client, slow=True))
            finally:
                to_client.close()

    async def _copy(self, reader, writer, slow=False):
        try:
            while data := await reader.read(1024 * 1024):
                await asyncio.sleep(self.delay if slow else 0)
                await self._passing.wait()
                writer.write(data)
                await writer.drain()
        finally:
            writer.close()
