"""Seeded HTTP responses that carry one JSON-RPC result, in the many ways that servers and gateways spell them.

Most are legal or common. Some are broken, so that a test also sees what happens when no client can read one.
"""

import gzip
import itertools
import json
import random
import socket
import struct
import time
import zlib

from .threaded_server import hang_up

TEXTS = {
    "emoji": "Zoë 板 🔌".encode(),
    "line separators": "a\u2028b\x85c".encode(),
    "escapes": rb"\"NaN\" \\ \n \u0000 \ud83d\udd0c",
    "a byte that is not UTF-8": b"caf\xe9 \xff",
    "a cut character": "板".encode()[:2],
    "long": b"0123456789abcdef" * 20_000,
    "a raw tab": b"a\tb",
}
NUMBERS = {"NaN": b"NaN", "infinities": b"[Infinity, -Infinity]", "30 digits": b"1" * 30, "a fraction": b"1.50e3"}
STRAY_MEMBERS = {
    "error: null": b'"error": null,',
    "empty error": b'"error": "",',
    "method: null": b'"method": null,',
    "an unknown member": b'"took": 3,',
    "a repeated member": b'"jsonrpc": "2.0",',
}
EXTRA_HEADERS = {
    "folded": b"X-Note: one\r\n\ttwo",
    "empty": b"X-Note:",
    "no space": b"X-Note:one",
    "Latin-1": b"X-Note: caf\xe9",
    "a control byte": b"X-Note: a\x01b",
    "long": b"X-Note: " + b"x" * 30_000,
    "many": b"\r\n".join(b"X-Note-%d: a" % number for number in range(300)),
    "cookies": b"Set-Cookie: a=1; Path=/\r\nSet-Cookie: broken\r\nSet-Cookie: =",
    "an upgrade on offer": b"Upgrade: h2,h2c\r\nConnection: Upgrade",
    "a keep-alive": b"Connection: Keep-Alive\r\nKeep-Alive: timeout=5",
    "a location": b"Location: /elsewhere",
    "a space before the colon": b"X-Note : one",
    "no colon": b"X-Note",
}
STATUS_LINES = [
    b"HTTP/1.1 200",
    b"HTTP/1.1 200 ",
    b"HTTP/1.1 200 Tr\xe8s bien",
    b"HTTP/1.0 200 OK",
    b"HTTP/1.2 200 OK",
    b"HTTP/2.0 200 OK",
    b"HTTP/1.1 201 Created",
    b"HTTP/1.1 203 Non-Authoritative Information",
    b"HTTP/1.1 299 Fine",
    b"HTTP/1.1 300 Multiple Choices",
]
INTERIM_RESPONSES = [
    b"HTTP/1.1 100 Continue\r\n\r\n",
    b"HTTP/1.1 102 Processing\r\n\r\n" * 3,
    b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nContent-Length: 0\r\n\r\n",
]
CONTENT_TYPES = [
    b"Content-Type: %b; charset=utf-8",
    b'content-type:%b;charset="UTF-8"',
    b"CONTENT-TYPE:   %b  ",
    b"Content-Type: %b;",
    b"Content-Type: %b; charset=utf-8\r\nContent-Type: text/plain",
]


def raw_deflate(data):
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    return compressor.compress(data) + compressor.flush()


CODINGS = {
    "none": (b"none", bytes),
    "identity": (b"identity", bytes),
    "empty": (b"", bytes),
    "a charset": (b"UTF-8", bytes),
    "gzip": (b"gzip", gzip.compress),
    "GZIP": (b"GZIP", gzip.compress),
    "x-gzip": (b"x-gzip", gzip.compress),
    "gzip in two members": (b"gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]) + b"\0\0"),
    "gzip with no trailer": (b"gzip", lambda data: gzip.compress(data)[:-8]),
    "gzip and identity": (b"identity, gzip", gzip.compress),
    "gzip twice": (b"gzip\r\nContent-Encoding: gzip", lambda data: gzip.compress(gzip.compress(data))),
    "deflate": (b"deflate", zlib.compress),
    "raw deflate": (b"deflate", raw_deflate),
    "deflate, then gzip": (b"deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
    "gzip in name only": (b"gzip", bytes),
}
LENGTHS = {
    "length": b"Content-Length: %d",
    "repeated length": b"Content-Length: %d\r\nContent-Length: %d",
    "listed length": b"Content-Length: %d, %d",
    "padded length": b"Content-Length:  000%d ",
    "length and identity": b"Transfer-Encoding: identity\r\nContent-Length: %d",
}
CHUNKINGS = {
    "chunks": b"Transfer-Encoding: chunked",
    "Chunks": b"transfer-encoding:Chunked ",
    "chunks and a wrong length": b"Content-Length: 7\r\nTransfer-Encoding: chunked",
    "chunks named twice": b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
}


class OddAnswer:
    """The same seed gives the same answer, but for the request's id. `oddities` lists what is unusual in it."""

    def __init__(self, seed, request_id, result):
        """`result` is JSON with the placeholders TEXT, inside a string, and NUMBER."""
        self._random = random.Random(seed)
        self.oddities = []
        self._is_stream = self._random.random() < 0.5
        self._closes = False
        message = self._message(seed, request_id, result)
        self._bytes = self._response(self._events(message) if self._is_stream else message)
        self._ending = self._pick("ending", ["close", "reset", "cut anywhere", "cut near the end", "an extra line"])
        self._pieces = self._pick("timing", [2, 5, 40], 0.4) or 1

    def _pick(self, what, choices, chance=0.25):
        """One of `choices`, or None for the usual way."""
        if self._random.random() >= chance:
            return None
        choice = self._random.choice(list(choices))
        self.oddities.append(f"{what}: {choice}")
        return choice

    def _message(self, seed, request_id, result):
        text = b"answer %d " % seed + TEXTS.get(self._pick("text", TEXTS), b"")
        result = result.replace(b"NUMBER", NUMBERS.get(self._pick("number", NUMBERS), b"1")).replace(b"TEXT", text)
        if self._pick("id", ["as a string"], 0.1):
            request_id = str(request_id)
        stray = STRAY_MEMBERS.get(self._pick("member", STRAY_MEMBERS, 0.15), b"")
        spacing = self._pick("spacing", [b"\n  ", b"\r\n\t"], 0.15) or b" "
        members = [b'"jsonrpc": "2.0",', stray, b'"id": %b,' % json.dumps(request_id).encode(), b'"result": ' + result]
        wrapping = self._pick("wrapping", [b"\n %b\r\n", b"[%b]", b"\xef\xbb\xbf%b"], 0.1) or b"%b"
        return wrapping % (b"{" + spacing.join(members) + b"}")

    def _events(self, message):
        log = b'{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"\xff"}}'
        openings = [b": hello\n\n", b"retry: 10\n\n", b"data:\n\n", b"event: tick\ndata: 1\n\n", b"data: %b\n\n" % log]
        opening = self._pick("opening", [*openings, b"\xef\xbb\xbf\n", b"\n\n\n", b"foo\n\n"], 0.4) or b""
        name = self._pick("event name", [b"event: message\n", b"event:message\n", b"event:\n", b"x: y\n"], 0.5) or b""
        prefix = self._pick("data prefix", [b"data:", b"data:   "]) or b"data: "
        data = b"".join(prefix + line + b"\n" for line in message.splitlines())
        closing = self._pick("closing", [b"\n: bye\n\n", b"\ndata: [DONE]\n\n", b"\ndata: {", b": no blank line"])
        return (opening + name + data + (closing or b"\n")).replace(
            b"\n", self._pick("lines", [b"\r\n", b"\r"]) or b"\n"
        )

    def _response(self, body):
        media_type = b"text/event-stream" if self._is_stream else b"application/json"
        media_type = media_type.upper() if self._pick("media type", ["in capitals"], 0.1) else media_type
        lines = [(self._pick("content type", CONTENT_TYPES) or b"Content-Type: %b") % media_type]
        if coding := self._pick("coding", CODINGS, 0.5):
            name, encode = CODINGS[coding]
            lines, body = [*lines, b"Content-Encoding: " + name], encode(body)
        framing, body = self._framed(body)
        lines += filter(None, [framing, EXTRA_HEADERS.get(self._pick("header", EXTRA_HEADERS, 0.4))])
        self._random.shuffle(lines)
        head = b"\r\n".join([self._pick("status", STATUS_LINES) or b"HTTP/1.1 200 OK", *lines, b"\r\n"])
        head = head.replace(b"\r\n", b"\n") if self._pick("head", ["bare LF"], 0.1) else head
        return (self._pick("interim", INTERIM_RESPONSES, 0.15) or b"") + head + body

    def _framed(self, body):
        framing = self._pick("framing", [*LENGTHS, *CHUNKINGS, "chunks", "chunks", "the end of the connection"], 1)
        if framing in LENGTHS:
            return LENGTHS[framing].replace(b"%d", b"%d" % len(body)), body
        if framing not in CHUNKINGS:
            self._closes = True
            return b"", body
        size = (
            self._pick("chunk size", [b"%X", b"%08x", b"%x;a=b", b'%x;a="b c";d', b"%x ", b"%x;\xff ="], 0.4) or b"%x"
        )
        chunks = b"".join(size % len(piece) + b"\r\n" + piece + b"\r\n" for piece in self._cut_up(body, 4))
        trailer = self._pick("trailer", [b"X-Sum: 1\r\n", b"Content-Length: 5\r\n", b"X-Sum: 1\r\n 2\r\n"]) or b""
        return CHUNKINGS[framing], chunks + b"0\r\n" + trailer + b"\r\n"

    def _cut_up(self, data, count):
        # Fractions are drawn, so that an id of another length does not change the rest of the draws.
        cuts = sorted({0, len(data), *(int(self._random.random() * len(data)) for _ in range(count - 1))})
        return [data[start:end] for start, end in itertools.pairwise(cuts)]

    def send(self, connection):
        data = self._bytes
        match self._ending:
            case "cut anywhere":
                data = data[: int(self._random.random() * len(data))]
            case "cut near the end":
                data = data[: -self._random.randint(1, 8)]
            case "an extra line":
                data += b"\r\n"
        for piece in self._cut_up(data, self._pieces):
            connection.sendall(piece)
            time.sleep(0.001)  # The pause makes the pieces likely to be read one by one.
        if self._ending == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(connection.detach())
        elif self._closes or self._ending not in (None, "an extra line"):
            hang_up(connection)
