"""Decompression of a response's body, in pieces of a bounded size.

httpx's decoders expand each chunk whole, so a small body could fill the memory before any limit applied.
"""

import zlib
from collections.abc import AsyncIterable, AsyncIterator

from mcp_task_proxy.wire.headers import Headers

_COMPRESSIONS = ("gzip", "x-gzip", "deflate")
_MOST_LAYERS = 5
_PIECE_BYTES = 256 * 1024
_GZIP_OR_ZLIB_HEADER = zlib.MAX_WBITS | 32
_GZIP_OR_ZLIB_FIRST_BYTES = b"\x1f\x78"
_NO_HEADER = -zlib.MAX_WBITS


def decompressed(body: AsyncIterable[bytes], headers: Headers) -> AsyncIterable[bytes]:
    """Undo the compressions that `headers` name. As in the SDKs, any other coding, such as `none`, is ignored."""
    if "content-encoding" not in headers and "," not in headers.get("transfer-encoding", ""):
        return body
    named = f"{headers.get('content-encoding', '')},{headers.get('transfer-encoding', '')}".lower().split(",")
    layers = [coding for coding in map(str.strip, named) if coding in _COMPRESSIONS]
    if len(layers) > _MOST_LAYERS:
        raise zlib.error("too many layers of compression")
    for coding in reversed(layers):
        body = _inflated(body, coding)
    return body


async def _inflated(body: AsyncIterable[bytes], coding: str) -> AsyncIterator[bytes]:
    inflater, is_plain = None, False
    async for chunk in body:
        # Some gateways decompress a body but leave its `Content-Encoding` in place. So a "gzip" body whose first byte
        # is not that of gzip or zlib data is passed on as it is.
        is_plain |= not inflater and coding != "deflate" and chunk[:1] not in _GZIP_OR_ZLIB_FIRST_BYTES
        if is_plain:
            yield chunk
            continue
        # A gzip body may be several members in a row, with zeros between them. Each needs a new inflater.
        while chunk := chunk.lstrip(b"\0") if inflater and inflater.eof else chunk:
            if not inflater or inflater.eof:
                # Many servers send `deflate` data without the zlib header that it should have.
                lacks_header = coding == "deflate" and chunk[0] & 0x0F != zlib.DEFLATED
                inflater = zlib.decompressobj(_NO_HEADER if lacks_header else _GZIP_OR_ZLIB_HEADER)
            while not inflater.eof and (piece := inflater.decompress(chunk, _PIECE_BYTES)):
                yield piece
                chunk = inflater.unconsumed_tail
            chunk = inflater.unused_data
