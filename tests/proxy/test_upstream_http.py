"""HTTP to the upstream, on real sockets: framing, redirects, queries, headers, forward proxies and dead peers."""

import asyncio
import ctypes
import gzip
import socket
import ssl
import struct
import sys

import pytest
import trustme

from mcp_task_proxy import Settings, limits
from mcp_task_proxy.budget import Budget
from mcp_task_proxy.upstream import transport
from mcp_task_proxy.upstream.failures import HttpAnswer, NotSent, Oversized, Rejected, Unanswered
from mcp_task_proxy.upstream.http import HttpClient
from tests.support import free_port
from tests.support.forward_proxy import ForwardProxy
from tests.support.threaded_server import ThreadedServer

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def reach():
    connections = []

    def reach(url, **settings):
        (route,) = Settings(upstreams={"lab": {"url": url, **settings}}).routes()
        connections.append(HttpClient(route, Budget(1024)))
        return connections[-1]

    yield reach
    for connection in connections:
        await connection.close()


async def fetch(connection, headers=None, body=b"{}", **options):
    incoming = await connection.open("POST", headers or {}, body, **options)
    try:
        return HttpAnswer(incoming.status, incoming.headers, bytes(await incoming.read()))
    finally:
        await incoming.close()


def echo(request):
    request.respond(200, request.body)


class RawServer(ThreadedServer):
    """Answers each request with the same bytes, or by a function of the socket."""

    def __init__(self, answer, *, closes=True):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.connections = 0
        self._answer, self._closes = answer, closes

    def serve(self, connection):
        self.connections += 1
        while connection.recv(65536):
            self._answer(connection) if callable(self._answer) else connection.sendall(self._answer)
            if self._closes:
                return


@pytest.mark.parametrize(
    "answer",
    [
        HELLO,
        OK + b"\r\nhello",
        b"HTTP/1.0 200 OK\n\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nX-Extra: 1\r\n\r\n" + HELLO,
        OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3;a=b\r\nllo\r\n0\r\nX-Extra: 1\r\n\r\n",
        OK + b"X-Extra: a\x01b\r\nContent-Length: 5\r\n\r\nhello",
        OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"hello", mtime=0),
    ],
)
async def test_each_framing_of_a_response_is_read(reach, running, answer):
    got = await fetch(reach(running(RawServer(answer)).url))
    status, headers, body = got.status, got.headers, got.body
    assert (status, body) == (200, b"hello")
    assert "x-extra" not in headers


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"", "connection closed"),
        (OK + b"Content-Le", "connection closed"),
        (HELLO[:-1], "broke off"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n", "broke off"),
        (OK + b"Content-Encoding: gzip\r\n\r\n\x1fhello", "cannot be decompressed"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP/1.1"),
        (b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n", "not HTTP/1.1"),
    ],
)
async def test_a_broken_response_leaves_the_outcome_unknown(reach, running, answer, reason):
    with pytest.raises(Unanswered, match=reason):
        await fetch(reach(running(RawServer(answer)).url))


@pytest.mark.parametrize(
    ("answer", "connections"),
    [(HELLO, 1), (HELLO.replace(OK, OK + b"Connection: close\r\n"), 3), (HELLO + HELLO.replace(b"hello", b"stale"), 3)],
)
async def test_a_connection_is_reused_only_after_a_clean_exchange(reach, running, answer, connections):
    server = running(RawServer(answer, closes=False))
    connection = reach(server.url)
    assert [(await fetch(connection)).body for _ in range(3)] == [b"hello"] * 3
    assert server.connections == connections


async def test_an_answer_that_comes_after_its_timeout_is_not_given_to_the_next_request(reach, upstream):
    upstream.routes["/mcp"] = lambda request: None if request.body == b"first" else echo(request)
    connection = reach(upstream.url)
    with pytest.raises(Unanswered, match="timed out"):
        await fetch(connection, body=b"first", read_timeout=0.05)
    assert (await fetch(connection, body=b"second")).body == b"second"


async def test_a_body_that_inflates_past_the_limit_is_refused(reach, running, monkeypatch):
    monkeypatch.setattr(limits, "UPSTREAM_MESSAGE_BYTES", limits.MIB)
    packed = OK + b"Content-Encoding: gzip\r\n\r\n"
    whole = await fetch(reach(running(RawServer(packed + gzip.compress(bytes(limits.MIB)))).url))
    assert whole.body == bytes(limits.MIB)
    with pytest.raises(Oversized):
        await fetch(reach(running(RawServer(packed + gzip.compress(bytes(limits.MIB + 1)))).url))


@pytest.mark.parametrize("end", [b"\r\nContent-Length: 5\r\n\r\nhello", b""])
async def test_response_headers_are_read_up_to_the_limit(reach, running, end):
    large = b"x" * (limits.UPSTREAM_HEADER_BYTES - 100)
    server = running(RawServer(HELLO.replace(OK, OK + b"Set-Cookie: " + large + b"\r\n")))
    assert (await fetch(reach(server.url))).headers["set-cookie"] == large.decode()
    server = running(RawServer(OK + b"Set-Cookie: " + large + b"x" * 200 + end, closes=False))
    with pytest.raises(Oversized, match=r"headers are larger than the limit of \d+ KiB"):
        await fetch(reach(server.url))


@pytest.mark.parametrize("value", ["Zoë 板".encode().decode("latin-1"), "Zoë \xff"])
async def test_header_bytes_outside_ascii_pass_unchanged(reach, upstream, value):
    upstream.routes["/mcp"] = lambda request: request.respond(200, headers={"X-User": request.headers["x-user"]})
    assert (await fetch(reach(upstream.url), {"x-user": value})).headers["x-user"] == value
    assert upstream.requests[0].headers["x-user"] == value


async def test_a_header_cannot_carry_a_line_break(reach, upstream):
    with pytest.raises(NotSent, match="line break"):
        await fetch(reach(upstream.url), {"x-user": "a\rx-admin: yes"})
    assert not upstream.requests


def redirect(location, status=307):
    return lambda request: request.respond(status, headers={"Location": location})


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_within_the_origin_is_followed_with_the_body_and_credentials(reach, upstream, status):
    upstream.routes |= {
        "/mcp": redirect(f"{upstream.origin}/v2/", status),
        "/v2/": redirect("mcp?a=1"),
        "/v2/mcp": echo,
    }
    assert (await fetch(reach(upstream.url), {"authorization": "Bearer a"}, b"body")).body == b"body"
    assert (upstream.requests[-1].path, upstream.requests[-1].headers["authorization"]) == ("/v2/mcp?a=1", "Bearer a")


async def test_other_redirects_are_handed_back(reach, upstream, start_upstream):
    elsewhere, connection = start_upstream(), reach(upstream.url)
    unfollowed = [elsewhere.url, f"//127.0.0.1:{elsewhere.port}/mcp", upstream.url.replace("http", "https"), "http://["]
    for location, status in [*((each, 307) for each in unfollowed), ("/v2", 302), ("/v2", 303)]:
        upstream.routes["/mcp"] = redirect(location, status)
        upstream.requests.clear()
        assert (await fetch(connection)).status == status
        assert len(upstream.requests) == 1
    assert not elsewhere.requests
    upstream.routes["/mcp"] = redirect("/mcp")
    assert (await fetch(connection)).status == 307


async def test_a_redirect_that_is_handed_back_does_not_show_the_configured_query(reach, upstream):
    upstream.routes["/mcp"] = redirect("/v2?key=own", 301)
    assert (await fetch(reach(f"{upstream.url}?key=own"))).headers["location"] == "/v2"


async def test_a_failure_after_a_hop_is_named_by_that_hop(reach, upstream):
    def redirect_and_stop(request):
        upstream._stopped.set()
        upstream._acceptor.join()
        request.respond(307, headers={"Location": "/mcp/", "Connection": "close"})

    upstream.routes |= {"/mcp": redirect("/mcp/"), "/mcp/": lambda request: request.drop()}
    with pytest.raises(Unanswered):
        await fetch(reach(upstream.url))
    upstream.routes["/mcp"] = redirect_and_stop
    with pytest.raises(NotSent):
        await fetch(reach(upstream.url))


@pytest.mark.parametrize(
    ("configured", "given", "sent"),
    [
        ("", "rack=7&rack=8&flag&q=a%2Fb+c", "rack=7&rack=8&flag&q=a%2Fb+c"),
        ("?key=own", "rack=7&key=theirs&%6Bey=theirs&KEY", "key=own&rack=7"),
        ("", "a=\xc3\xa9 #\r\n", "a=%C3%A9%20%23%0D%0A"),
    ],
)
async def test_the_clients_query_follows_the_configured_one(reach, upstream, configured, given, sent):
    upstream.routes["/mcp"] = echo
    await fetch(reach(upstream.url + configured), {":query": given})
    assert upstream.requests[0].path == f"/mcp?{sent}"
    assert ":query" not in upstream.requests[0].headers


async def test_a_query_too_long_to_pass_on_is_refused_without_being_quoted(reach, upstream):
    with pytest.raises(Rejected, match=r"^the query string is too long to pass on$"):
        await fetch(reach(upstream.url), {":query": "\xff" * 30_000})


async def test_a_public_document_gets_no_query_and_no_configured_header(reach, upstream):
    connection = reach(f"{upstream.url}?key=own", headers={"x-key": "own"})
    await fetch(connection, {":query": "rack=7"}, path="/.well-known/page")
    assert upstream.requests[0].path == "/.well-known/page"
    assert "x-key" not in upstream.requests[0].headers


async def test_configured_headers_win_and_a_balancers_cookie_survives_them(reach, upstream):
    upstream.routes["/mcp"] = echo
    connection = reach(upstream.url, headers={"x-key": "own", "cookie": "login=own"})
    await fetch(connection, {"x-key": "theirs", "cookie": "login=theirs; worker=2"})
    assert (upstream.requests[0].headers["x-key"], upstream.requests[0].headers["cookie"]) == (
        "own",
        "login=own; worker=2",
    )


async def test_a_header_file_is_read_again_when_it_changes(reach, upstream, tmp_path, caplog):
    async def sent():
        return (await fetch(connection)).body.decode()

    upstream.routes["/mcp"] = lambda request: request.respond(200, request.headers["x-key"].encode())
    (file := tmp_path / "key").write_text("secret-1\n")
    connection = reach(upstream.url, header_files={"x-key": file})
    assert await sent() == "secret-1"
    (tmp_path / "next").write_text("secret-2\n")
    (tmp_path / "next").replace(file)
    assert await sent() == "secret-2"
    file.unlink()
    assert [await sent(), await sent()] == ["secret-2"] * 2
    file.write_text("secret\n3")
    assert await sent() == "secret-2"
    file.write_text("secret-four")
    assert await sent() == "secret-four"
    assert caplog.text.count("header file unusable") == 2
    assert "secret" not in caplog.text


@pytest.fixture
def tls(tmp_path):
    """A server's context, whose authority is in ca.pem."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


@pytest.fixture(params=["http", "https"])
def either(request, start_upstream, tls, tmp_path):
    """An upstream that echoes, and the settings that reach it."""
    upstream = start_upstream(tls=tls if request.param == "https" else None)
    upstream.routes["/mcp"] = echo
    return upstream, {"url": upstream.url, "ca_bundle": tmp_path / "ca.pem"}


async def test_large_bodies_pass_both_ways_on_one_connection(reach, either):
    connection, body = reach(**either[1]), bytes(range(256)) * 40_000
    for _ in range(2):
        assert (await fetch(connection, body=body)).body == body


async def test_not_sent_is_proved_through_a_forward_proxy(reach, running, either):
    upstream, settings = either
    forward = running(ForwardProxy(credentials="me:p@ss"))
    connection = reach(**settings, forward_proxy=forward.url("me:p%40ss"))
    assert [(await fetch(connection)).body for _ in range(2)] == [b"{}"] * 2
    assert forward.requests == [f"CONNECT 127.0.0.1:{upstream.port}"]
    assert "proxy-authorization" not in upstream.requests[0].headers

    upstream.routes["/mcp"] = lambda request: request.drop()
    with pytest.raises(Unanswered):
        await fetch(connection)
    with pytest.raises(NotSent, match="HTTP 407"):
        await fetch(reach(**settings, forward_proxy=forward.url("me:wrong")))
    upstream.stop()
    with pytest.raises(NotSent, match="HTTP 503"):
        await fetch(connection)
    forward.stop()
    with pytest.raises(NotSent, match=r"^the proxy could not connect to its forward proxy \(connection refused\)$"):
        await fetch(connection)


async def test_a_forward_proxy_may_itself_speak_tls(reach, running, either, tls, monkeypatch):
    settings = either[1] | {"forward_proxy": running(ForwardProxy(tls=tls)).url()}
    with pytest.raises(NotSent, match=r"its forward proxy \(TLS"):
        await fetch(reach(**settings))
    monkeypatch.setenv("SSL_CERT_FILE", str(settings["ca_bundle"]))
    assert (await fetch(reach(**settings))).body == b"{}"


async def test_plain_http_passes_a_forward_proxy_that_makes_no_tunnels(reach, running, upstream):
    upstream.routes["/mcp"] = echo
    forward = running(ForwardProxy(credentials="me:pass", tunnels=False))
    connection = reach(upstream.url, forward_proxy=forward.url("me:pass"))
    assert [(await fetch(connection)).body for _ in range(2)] == [b"{}"] * 2
    assert forward.requests[1:] == [f"POST {upstream.url}"] * 2
    with pytest.raises(NotSent, match="HTTP 407"):
        await fetch(reach(upstream.url, forward_proxy=forward.url()))
    with pytest.raises(NotSent, match="HTTP 403"):
        await fetch(reach(f"https://127.0.0.1:{free_port()}/mcp", forward_proxy=forward.url("me:pass")))


async def test_a_forward_proxys_password_never_goes_through_a_tunnel(reach, running, upstream):
    upstream.routes["/mcp"] = echo
    forward = running(ForwardProxy(credentials="me:pass"))
    connection = reach(upstream.url, forward_proxy=forward.url("me:pass"))
    tunnelled = await connection.open("POST", {}, b"{}")
    forward.tunnels = False
    await fetch(connection)
    await tunnelled.read()
    await tunnelled.close()
    await fetch(connection)

    assert len(forward.requests) == 3  # the last request took the tunnel again
    assert ["proxy-authorization" in request.headers for request in upstream.requests] == [False] * 3


@pytest.mark.parametrize(
    ("settings", "no_proxy", "used"),
    [
        ({}, "", False),
        ({"forward_proxy": "env"}, "lab.example, 10.0.0.0/8", True),
        ({"forward_proxy": "env"}, "lab.example,127.0.0.1", False),
        ({"forward_proxy": "env"}, "127.0.0.0/8", False),
        ({"forward_proxy": "env"}, "*", False),
    ],
)
async def test_the_environment_counts_only_when_asked_for(
    reach, running, either, monkeypatch, settings, no_proxy, used
):
    forward = running(ForwardProxy())
    monkeypatch.setenv(f"{either[0].url.partition(':')[0]}_proxy", f"127.0.0.1:{forward.port}")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (await fetch(reach(**either[1], **settings))).status == 200
    assert bool(forward.requests) is used


@pytest.mark.skipif(sys.platform != "linux", reason="needs a socket filter")
async def test_a_connection_that_dies_silently_ends_as_unanswered(reach, running, monkeypatch):
    def fall_silent(connection):
        connection.sendall(OK + b"\r\n")
        drop_every_packet = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
        so_attach_filter = 26
        connection.setsockopt(
            socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(drop_every_packet))
        )

    monkeypatch.setattr(transport, "_KEEPALIVE", dict.fromkeys(transport._KEEPALIVE, 1))
    with pytest.raises(Unanswered, match="timed out"):
        await asyncio.wait_for(fetch(reach(running(RawServer(fall_silent, closes=False)).url)), 20)


def test_a_retry_after_date_is_read_against_the_servers_clock():
    headers = {"date": "Mon, 01 Jan 2001 00:00:00 GMT", "retry-after": "Mon, 01 Jan 2001 00:00:12 GMT"}
    assert Rejected("busy", HttpAnswer(429, headers)).retry_after == 12
