"""A forward proxy that reaches only loopback."""

import re
import select
import socket
from base64 import b64encode

from .environment import LOOPBACK
from .threaded_server import ThreadedServer


class ForwardProxy(ThreadedServer):
    """Without `tunnels`, it refuses CONNECT as Squid does for most ports. `requests` has each request line."""

    def __init__(self, *, credentials=None, tunnels=True, tls=None):
        super().__init__()
        self.requests = []
        self._authorization = credentials and b"Basic " + b64encode(credentials.encode())
        self.tunnels, self._tls = tunnels, tls

    def url(self, credentials=None):
        return f"{'https' if self._tls else 'http'}://{credentials + '@' if credentials else ''}{LOOPBACK}:{self.port}"

    def serve(self, connection):
        with self._tls.wrap_socket(connection.dup(), server_side=True) if self._tls else connection as client:
            self._forward(client)

    def _forward(self, client):
        received = b""
        while b"\r\n\r\n" not in received:
            if not (chunk := client.recv(65536)):
                return None
            received += chunk
        method, target = received.decode("latin-1").split()[:2]
        self.requests.append(f"{method} {target}")
        if method == "CONNECT" and not self.tunnels:
            return self._refuse(client, 403)
        if self._authorization and self._authorization not in received:
            return self._refuse(client, 407)
        try:
            server = socket.create_connection((LOOPBACK, int(re.search(r":(\d+)", target)[1])))
        except ConnectionRefusedError:
            return self._refuse(client, 503)
        with server:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                received = re.sub(rb"proxy-authorization:.*\n", b"", re.sub(rb"http://[^/]*", b"", received, count=1))
                server.sendall(received.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            return self._splice(client, server)

    def _refuse(self, client, status):
        client.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)

    def _splice(self, client, server):
        other = {client: server, server: client}
        while True:
            for source in select.select(list(other), [], [])[0]:
                if not (chunk := source.recv(65536)):
                    return
                other[source].sendall(chunk)
