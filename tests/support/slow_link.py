"""A slow network between a client and a gateway."""

import select
import socket
import time

from .environment import LOOPBACK
from .threaded_server import ThreadedServer

_BUFFER_BYTES = 64 * 1024


class SlowLink(ThreadedServer):
    """A TCP relay that passes responses on at `bytes_per_second`, and buffers little."""

    def __init__(self, target, bytes_per_second=800_000):
        super().__init__()
        self.target, self.bytes_per_second = target, bytes_per_second
        self.url = f"http://{LOOPBACK}:{self.port}/mcp"

    def serve(self, client):
        with socket.socket() as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            server.connect((LOOPBACK, self.target.port))
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(_BUFFER_BYTES)):
                        return
                    (client if source is server else server).sendall(data)
                    if source is server:
                        time.sleep(len(data) / self.bytes_per_second)
