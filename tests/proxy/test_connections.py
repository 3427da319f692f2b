"""HTTP as odd, slow and stalled clients speak it, to the real `serve` command."""

import json
import socket
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from mcp_task_proxy import limits
from tests.support import MODERN, wait_until
from tests.support.calls import metric
from tests.support.environment import LOOPBACK, PATIENCE
from tests.support.proxies import ProxyProcess
from tests.support.task_server import TaskServer

WAIT = 1
HASTY = f"limits.REQUEST_SECONDS = limits.STALLED_READER_SECONDS = {WAIT}"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
UPGRADE = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA")


class PreparedProxy(ProxyProcess):
    """`serve`, after a line of Python."""

    def __init__(self, folder, preparation, **settings):
        super().__init__(folder, **settings)
        program = f"import resource; from mcp_task_proxy import cli, limits; {preparation}; exit(cli.main())"
        self.command = [sys.executable, "-c", program, *self.command[1:]]


@pytest.fixture(scope="module")
def upstream():
    server = TaskServer().start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, upstream):
    proxy = PreparedProxy(tmp_path_factory.mktemp("proxy"), HASTY, upstream_url=upstream.url, keepalive_seconds=0.1)
    try:
        yield proxy.start()
        assert "Traceback" not in proxy.log
    finally:
        proxy.kill()


@pytest.fixture
def line(proxy):
    with dial(proxy) as connection:
        yield connection


def dial(proxy):
    connection = socket.create_connection((LOOPBACK, proxy.port), PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def post(client, tool, *lines, arguments=None):
    """The head and the body of a tool call in `client`'s session."""
    params = {"name": tool, "arguments": arguments or {}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    own = [
        "Host: localhost",
        "Content-Type: application/json",
        "Accept: application/json, text/event-stream",
        f"Mcp-Session-Id: {client.session_id}",
        f"MCP-Protocol-Version: {client.revision}",
        *([] if "Transfer-Encoding: chunked" in lines else [f"Content-Length: {len(body)}"]),
    ]
    return "\r\n".join(["POST /mcp HTTP/1.1", *own, *lines, "\r\n"]).encode(), body


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def is_echo(status, body):
    return status == 200 and b'"text":"echo"' in body.replace(b" ", b"")


def is_closed(connection):
    """Waits for the peer's next move."""
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def trickle(connection, data, pause):
    for byte in data:
        connection.sendall(bytes([byte]))
        time.sleep(pause)


# Forms of a request


@pytest.mark.parametrize("form", ["together", "apart", "chunked", "large"])
def test_a_post_that_offers_an_upgrade_is_served_once_and_the_connection_goes_on(client, line, upstream, form):
    before = len(upstream.calls)
    chunked = ["Transfer-Encoding: chunked"] * (form == "chunked")
    arguments = {"image": "a" * (1_000_000 if form == "large" else 1)}
    head, body = post(client, "echo", *UPGRADE, *chunked, arguments=arguments)
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    for _ in range(2):
        for piece in [head, body] if form == "apart" else [head + body]:
            line.sendall(piece)
            time.sleep(0.02)
        assert is_echo(*answer(line))

    assert [call.arguments for call in upstream.calls[before:]] == [arguments] * 2
    assert not {"upgrade", "http2-settings"} & upstream.calls[-1].headers.keys()


@pytest.mark.parametrize("request_line", [b"CONNECT localhost:1", b"CONNECT /mcp", b"\x16\x03\x01"])
def test_what_is_no_plain_request_gets_400(line, request_line):
    line.sendall(request_line + b" HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n")
    assert answer(line)[0] == 400


def test_a_header_said_twice_is_said_once(client, line):
    same = {"Mcp-Session-Id": client.session_id, "MCP-Protocol-Version": client.revision}
    lines = [f"{name}: {value}" for name, value in same.items()]
    line.sendall(b"".join(post(client, "echo", *lines, "Content-Type: Application/JSON; charset=utf-8")))
    assert is_echo(*answer(line))

    for comma in (",", ", "):
        joined = {name: value + comma + value for name, value in (same | {"Content-Type": "application/json"}).items()}
        assert client.call("echo", headers=joined).text() == "echo"


def test_a_modern_client_may_repeat_its_headers_too(proxy, connect):
    joined = {"MCP-Protocol-Version": f"{MODERN}, {MODERN}", "Mcp-Method": "tools/call, tools/call"}
    assert connect(proxy, MODERN).call("echo", headers=joined).text() == "echo"


@pytest.mark.parametrize("other", ["Mcp-Session-Id: a", "MCP-Protocol-Version: 2025-06-18", "Content-Type: text/plain"])
def test_headers_that_conflict_are_refused(client, line, upstream, other):
    before = len(upstream.calls)
    line.sendall(b"".join(post(client, "echo", other)))

    status, body = answer(line)
    assert (status, other.lower().split(":")[0].encode() in body) == (400, True)
    assert len(upstream.calls) == before


# Size


def head_of(size):
    return (HEALTH + b"X: ").ljust(size - 4, b"a") + b"\r\n\r\n"


def test_each_head_may_reach_the_limit_but_not_pass_it(line):
    for _ in range(2):
        line.sendall(head_of(limits.REQUEST_HEAD_BYTES))
        assert answer(line)[0] == 200
    line.sendall(head_of(limits.REQUEST_HEAD_BYTES + 1))

    status, body = answer(line)
    assert (status, b"128 KiB" in body, is_closed(line)) == (431, True, True)


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b"GET /", b"a"), (HEALTH + b"X: ", b"a"), (HEALTH, b"a:b\r\n"), (b"", b"\r\n")],
    ids=["url", "value", "headers", "blank lines"],
)
def test_a_head_that_never_ends_gets_431_even_if_its_sender_reads_last(line, start, filler):
    line.sendall(start + filler * (8 * limits.MIB // len(filler)))
    assert answer(line)[0] == 431


def test_trailers_are_bounded_too(client, line):
    head, _ = post(client, "echo", "Transfer-Encoding: chunked")
    line.sendall(head + b"1\r\n{\r\n0\r\n" + b"a:b\r\n" * (limits.REQUEST_HEADERS + 1))
    assert answer(line)[0] == 431


# Time


def test_silence_half_a_head_and_half_a_body_are_closed_but_an_idle_connection_is_not(proxy, client, line, upstream):
    line.sendall(HEALTH + b"\r\n")
    answer(line)
    before = len(upstream.calls)
    head, body = post(client, "echo")
    with ExitStack() as stack:
        stalled = [stack.enter_context(dial(proxy)) for _ in range(5)]
        for connection, start in zip(stalled[3:], [b"", HEALTH], strict=True):
            connection.sendall(HEALTH + b"\r\n" + start)
            answer(connection)
        for connection, data in zip(stalled, [b"", HEALTH, head + body[:-1], b"\r\n", b""], strict=True):
            connection.sendall(data)
        assert all(map(is_closed, stalled))

    assert len(upstream.calls) == before
    line.sendall(HEALTH + b"\r\n")
    assert answer(line)[0] == 200


@pytest.mark.parametrize("late_body", [b"", b"{}"], ids=["plain", "after a body that outlasted its response"])
def test_an_idle_connection_is_closed_in_the_end_but_never_while_it_has_a_request(tmp_path, upstream, late_body):
    hasty = f"from mcp_task_proxy.commands import serve; serve._IDLE_CONNECTION_SECONDS = {WAIT}"
    proxy = PreparedProxy(tmp_path, hasty, upstream_url=upstream.url)
    head, body = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n", b"{}"
    try:
        with dial(proxy.start()) as busy, dial(proxy) as idle:
            busy.sendall(HEALTH + b"Content-Length: %d\r\n\r\n" % len(late_body))
            answer(busy)
            busy.sendall(late_body + head)
            for _ in range(2):
                idle.sendall(HEALTH + b"\r\n")
                answer(idle)
            assert is_closed(idle)

            busy.sendall(body)
            assert answer(busy)[0] == 400
            assert is_closed(busy)
    finally:
        proxy.kill()


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_trickle_does_not_hold_a_connection(client, line, part):
    head, body = post(client, "echo")
    line.sendall(head if part == "body" else b"")
    with pytest.raises(ConnectionError):
        trickle(line, body if part == "body" else head, WAIT / 10)


def test_a_slow_upload_is_served(client, line):
    head, body = post(client, "echo", arguments={"image": "a" * 15_000})
    line.sendall(head)
    for start in range(0, len(body), 1000):
        line.sendall(body[start : start + 1000])
        time.sleep(WAIT / 10)
    assert is_echo(*answer(line))


def test_a_held_call_outlasts_every_wait_even_after_a_stray_blank_line(client, line, upstream):
    count = len(upstream.tasks)
    line.sendall(b"".join(post(client, "flash")))
    task = upstream.wait_for_task(count)
    line.sendall(b"\r\n")
    time.sleep(1.5 * WAIT)
    task.complete("flashed")

    assert b"flashed" in answer(line)[1]


def test_a_reader_that_has_stopped_loses_its_stream_but_not_its_result(proxy, client, line, upstream):
    count, cuts, result = len(upstream.tasks), metric(proxy, "cuts_total"), "a" * 12 * limits.MIB
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    line.sendall(b"".join(post(client, "flash", arguments={"board": "large"})))
    task = upstream.wait_for_task(count)
    line.recv(1)
    task.complete(result)
    wait_until(lambda: metric(proxy, "cuts_total") > cuts, "the proxy to give up on the reader")

    assert "stopped reading" in proxy.log
    assert client.call("flash", {"board": "large"}).result()["content"][0]["text"] == result
    assert len(upstream.tasks) == count + 1


# Descriptors


def test_out_of_descriptors_it_says_so_once_and_recovers(launch, upstream, connect):
    few = "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    proxy = launch(PreparedProxy, few, upstream_url=upstream.url).wait_until_ready()
    with ExitStack() as crowd:
        for _ in range(80):
            crowd.enter_context(dial(proxy))
        wait_until(lambda: "Too many open files" in proxy.log, "the warning")
        with dial(proxy) as latecomer:
            latecomer.sendall(HEALTH + b"\r\n")
            time.sleep(1.2)  # past asyncio's next try
            crowd.close()
            assert answer(latecomer)[0] == 200

    assert connect(proxy).call("echo").text() == "echo"
    assert (proxy.log.count("Too many open files"), proxy.stop(), "Traceback" in proxy.log) == (1, 0, False)


def test_an_empty_session_header_is_no_session(proxy, connect):
    response = connect(proxy, MODERN).post(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, headers={"Mcp-Session-Id": ""}
    )
    response.wait_for_end()

    assert (response.status, response.messages[0]["error"]["code"]) == (400, -32602)
