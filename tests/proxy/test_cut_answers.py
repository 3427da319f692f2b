"""A large answer that the proxy has written whole, and that a gateway then reads only in part."""

import json
import socket
import struct
import subprocess
import time
from contextlib import closing

import pytest

from tests.support import PROXY_COMMAND, child_environment, text_of, text_result, wait_until
from tests.support.calls import OWN_META, rejoined_text
from tests.support.environment import LOOPBACK, PATIENCE
from tests.support.observed import audit_lines

LOG = "".join(f"line {number:026}\n" for number in range(10_000))
WRITTEN, CUT = "answer delivered", "large answer did not arrive"


class Hop(closing):
    """A gateway's connection to the proxy, carrying one call of `read_log`. It reads only when it is told to."""

    def __init__(self, proxy, *, buffer=4096, headers="", batch=False):
        self.socket = socket.socket()
        super().__init__(self.socket)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        self.socket.settimeout(PATIENCE)
        self.socket.connect((LOOPBACK, proxy.port))
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read_log", "arguments": {}}}
        body = json.dumps([call] if batch else call)
        head = f"POST /mcp HTTP/1.1\r\nHost: {LOOPBACK}\r\nAccept: application/json\r\nContent-Length: {len(body)}\r\n"
        self.socket.sendall(f"{head}Content-Type: application/json\r\n{headers}\r\n{body}".encode())

    def read_until(self, text):
        received = b""
        while text not in received:
            chunk = self.socket.recv(65536)
            assert chunk, "The proxy hung up"
            received += chunk

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


def as_task(upstream, result):
    def handler(request):
        task = upstream.create_task(request)
        task.complete(result)
        return task

    return handler


@pytest.fixture
def start(upstream, spawn_proxy, connect):
    """A proxy whose upstream has `read_log`, and a function that repeats a hop's call."""

    def start(handler=None, **settings):
        upstream.tool("read_log", handler or as_task(upstream, LOG))
        proxy = spawn_proxy(upstream, log_level="debug", **settings)
        client = connect(proxy, initialize=False)
        return proxy, lambda: client.call("read_log", headers={"Accept": "application/json"})

    return start


def cut_once(proxy, **options):
    before = proxy.log.count(CUT)
    with Hop(proxy, **options):
        wait_until(lambda: proxy.log.count(WRITTEN) > before, "the answer to be written whole")
    wait_until(lambda: proxy.log.count(CUT) > before, "the proxy to notice the cut")


@pytest.mark.parametrize(
    "options",
    [{}, {"headers": "Connection: close\r\n"}, {"batch": True}, {"buffer": 1_000_000}],
    ids=["kept connection", "closing connection", "batch", "all in the gateway's socket"],
)
def test_after_one_cut_the_repeat_gets_the_whole_result(upstream, start, options):
    proxy, repeat = start()
    cut_once(proxy, **options)

    intact = rejoined_text(repeat()) == LOG
    assert intact and upstream.executions == 1


def test_a_quick_call_that_was_never_stored_is_joined_too(upstream, start):
    proxy, repeat = start(lambda request: LOG)
    cut_once(proxy)
    proxy.stop()
    proxy.start()

    intact = rejoined_text(repeat()) == LOG
    assert intact and upstream.executions == 1


def test_after_two_cuts_the_repeat_gets_the_beginning_and_the_next_call_runs(upstream, start):
    structured = {"result": LOG, "samples": list(range(5000)), "board": 7}
    proxy, repeat = start(as_task(upstream, text_result(LOG, structuredContent=structured)))
    cut_once(proxy)
    cut_once(proxy)

    result = repeat().result()
    facts = result["_meta"][OWN_META]
    assert (facts["outcome"], result.get("isError", False), upstream.executions) == ("shortened", False, 1)
    assert LOG[:1000] in text_of(result) and f"mcp-task-proxy calls show {facts['callId']}" in text_of(result)
    assert result["structuredContent"] == {"result": LOG[:2000] + " [the rest is left out]", "samples": [0], "board": 7}
    assert (len(repeat().text()), upstream.executions) == (len(LOG), 2)


def test_a_result_that_never_got_through_is_audited_and_kept_as_undelivered(start, tmp_path):
    proxy, repeat = start(audit_file=tmp_path / "audit.jsonl")
    cut_once(proxy)
    cut_once(proxy)
    call_id = repeat().result()["_meta"][OWN_META]["callId"]
    proxy.stop()

    events = [line["event"] for line in audit_lines(tmp_path / "audit.jsonl", deliveries=True)]
    assert events[3:] == ["delivered", "undelivered", "delivered", "undelivered", "undelivered"]
    command = [PROXY_COMMAND, "calls", "list", "--state", "undelivered", "--json", "--config", proxy.config_file]
    assert [call["callId"] for call in json.loads(subprocess.check_output(command, env=child_environment()))] == [
        call_id
    ]


def test_cuts_in_mid_write_count_too(upstream, start):
    proxy, repeat = start(as_task(upstream, LOG * 40))
    for cuts in (1, 2):
        with (hop := Hop(proxy)):
            hop.read_until(b"line 0")
        wait_until(lambda cuts=cuts: proxy.log.count(CUT) == cuts, "the proxy to notice the cut")

    assert WRITTEN not in proxy.log
    assert (repeat().result()["_meta"][OWN_META]["outcome"], upstream.executions) == ("shortened", 1)


def test_a_result_cut_at_the_limit_of_a_whole_response_is_not_tried_again(upstream, start):
    proxy, repeat = start(max_stream_seconds=2)
    with Hop(proxy):
        wait_until(lambda: WRITTEN in proxy.log, "the answer to be written whole")
        time.sleep(2)
    wait_until(lambda: CUT in proxy.log, "the proxy to notice the cut")

    assert (repeat().result()["_meta"][OWN_META]["outcome"], upstream.executions) == ("shortened", 1)


@pytest.mark.parametrize(
    ("headers", "leave"),
    [
        pytest.param("", lambda hop: None, id="stays"),
        pytest.param("", lambda hop: hop.socket.close(), id="closes"),
        pytest.param("", lambda hop: (time.sleep(4.5), hop.reset()), id="resets when idle"),
        pytest.param("Connection: close\r\n", Hop.reset, id="asked to close, and resets"),
    ],
)
def test_a_repeat_runs_if_the_gateway_read_it_all(upstream, start, headers, leave):
    proxy, repeat = start()
    hop = Hop(proxy, buffer=1_000_000, headers=headers)
    with hop:
        hop.read_until(b"\r\n0\r\n\r\n")
        leave(hop)
        assert (len(repeat().text()), upstream.executions) == (len(LOG), 2)
    assert CUT not in proxy.log
