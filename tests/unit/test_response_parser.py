"""The parser of an upstream's HTTP responses, fed bytes directly."""

import pytest

from mcp_task_proxy import limits
from mcp_task_proxy.upstream.response_parser import HeadTooLarge, NotHttp, ResponseParser

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def parse(data, piece_bytes=None):
    body, step = bytearray(), piece_bytes or len(data)
    parser = ResponseParser(body.extend)
    for start in range(0, len(data), step):
        parser.feed(data[start : start + step])
    return parser, body


@pytest.mark.parametrize(
    ("response", "keeps_connection"),
    [
        (OK + b"Content-Length: 5\r\nContent-Length: 5, 5\r\n\r\nhello\r\n", True),
        (b"\r\nHTTP/1.1 100 Continue\n\nHTTP/1.1 200\nContent-Length:\n 5\n\nhello", True),
        (CHUNKED + b"2; a = b\r\nhe\r\n03\nllo\n0\r\nContent-Length: 9\r\n\r\n", True),
        (OK + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n", False),
        (OK + b"Content-Length: 5\r\n\r\nhelloHTTP/1.1 200 OK\r\n\r\n", False),
        (OK + b"Connection: upgrade, Close\r\nContent-Length: 5\r\n\r\nhello", False),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello", False),
        (b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 5\r\n\r\nhello", True),
    ],
)
def test_a_response_reads_the_same_wherever_it_is_cut(response, keeps_connection):
    for piece_bytes in range(1, len(response) + 1):
        parser, body = parse(response, piece_bytes)
        assert (parser.status, body, parser.is_complete) == (200, b"hello", True)
        assert parser.keeps_connection is keeps_connection


def test_a_204_has_no_body_whatever_its_headers_say():
    assert parse(b"HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n\r\n")[0].is_complete


@pytest.mark.parametrize(
    "response",
    [
        OK + b"Content-Length: 5\r\nContent-Length: 6\r\n\r\n",
        OK + b"Content-Length: -5\r\n\r\n",
        OK + b"Content-Length: %b\r\n\r\n" % (b"9" * 5000),
        CHUNKED + b"-1\r\n",
        CHUNKED + b"0x5\r\nhello\r\n",
        b"HTTP/1.1 2000 OK\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n\r\n\r\n{",
    ],
    ids=range(7),
)
def test_a_response_whose_end_is_in_doubt_is_refused(response):
    with pytest.raises(NotHttp):
        parse(response)


@pytest.mark.parametrize(
    ("beginning", "repeated"),
    [(b"", b"HTTP/1.1 102 Processing\r\n\r\n"), (CHUNKED, b"\r\n"), (CHUNKED + b"0\r\n", b"X-Sum: 1\r\n"), (OK, b"x")],
)
def test_what_is_not_body_cannot_go_on_without_end(beginning, repeated):
    with pytest.raises(HeadTooLarge):
        parse(beginning + repeated * (limits.UPSTREAM_HEADER_BYTES // len(repeated) + 1), 4096)
