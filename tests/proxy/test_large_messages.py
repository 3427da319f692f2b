"""Large requests and results take turns at the memory budget. None is lost, and small ones never wait."""

import io
import json
import socket
import tempfile
import threading
from contextlib import closing
from http.client import HTTPResponse

import pytest

from mcp_task_proxy import spool
from mcp_task_proxy.wire.values import MOST_OPENED
from tests.proxy.test_storage import locked
from tests.support import text_result, wait_until
from tests.support.calls import (
    disconnect,
    metric,
    outcome_and_repeat,
    rejoined_text,
    start_flash,
    wait_for_ending,
    wait_for_keepalives,
)
from tests.support.environment import LOOPBACK, PATIENCE

LARGE = "x" * 300_000
BEYOND_SOCKET_BUFFERS = "x" * 12_000_000


@pytest.fixture
def proxy(start_proxy, upstream):
    """It has room for one large message at a time."""
    return start_proxy(upstream, max_buffered_mib=1, keepalive_seconds=0.05)


@pytest.mark.parametrize("sse", [False, True], ids=["of known length", "in streams"])
def test_more_results_than_there_is_room_for_are_all_delivered(upstream, client, sse):
    upstream.sse = sse
    flashes = [start_flash(client, upstream, {"board": number}) for number in range(5)]
    for number, (_, task) in enumerate(flashes):
        task.complete(f"{number}{LARGE}")
    assert [call.text() for call, _ in flashes] == [f"{number}{LARGE}" for number in range(5)]


def test_results_that_nobody_awaits_wait_in_the_store(upstream, proxy, client):
    flashes = [start_flash(client, upstream, {"board": number}) for number in range(3)]
    for call, task in flashes:
        call.wait_for_event_id()
        disconnect(call, proxy)
        task.complete(LARGE)
    wait_for_ending(proxy, 3)
    for _, task in flashes:
        task.forget()
    for call, _ in flashes:
        call.resume()
    assert [call.text() for call, _ in flashes] == [LARGE] * 3


def test_small_results_past_the_budget_are_read_back_from_the_store(upstream, proxy, client):
    released = threading.Event()
    upstream.tool("dump", lambda request: released.wait(PATIENCE) and "x" * 50_000)
    calls = [client.call("dump", {"board": number}) for number in range(3)]
    for call in calls:
        call.wait_for_event_id()
        disconnect(call, proxy)
    released.set()
    wait_for_ending(proxy, 3)
    assert [rejoined_text(client.call("dump", {"board": number})) for number in range(3)] == ["x" * 50_000] * 3


def test_a_store_that_fails_does_not_hold_up_results(upstream, proxy, client):
    flashes = [start_flash(client, upstream, {"board": number}) for number in range(2)]
    with locked(proxy):
        for call, task in flashes:
            task.complete(LARGE)
            assert call.text() == LARGE


def test_large_notifications_do_not_pile_up_for_an_upstream_that_hangs(upstream, client):
    upstream.routes["/mcp"] = lambda request: None
    for number, padding in enumerate((LARGE, LARGE, "")):
        message = {"jsonrpc": "2.0", "method": "notifications/odd", "params": {"n": number, "padding": padding}}
        assert client.post(message).status == 202
    wait_until(lambda: {0, 2} <= {each.params["n"] for each in upstream.received("notifications/odd")})
    assert len(upstream.received("notifications/odd")) == 2


def call_and_never_read(proxy, like, board, last_bytes_withheld=0):
    sent = like.response.request
    body = sent.content.replace(b"first", board)
    head = "".join(f"{name}: {value}\r\n" for name, value in sent.headers.items())
    connection = socket.create_connection((LOOPBACK, proxy.port), timeout=PATIENCE)
    connection.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body[: len(body) - last_bytes_withheld])
    return closing(connection)


def read_response(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return response.read().decode()


@pytest.mark.parametrize("has_task", [True, False])
def test_a_reader_that_has_paused_holds_up_nobody_and_then_gets_its_result(upstream, proxy, client, has_task):
    other, other_task = start_flash(client, upstream, {"board": "first"})
    if not has_task:
        upstream.tool("flash", lambda request: BEYOND_SOCKET_BUFFERS)
    with call_and_never_read(proxy, other, b"other") as paused:
        if has_task:
            upstream.wait_for_task(1).complete(BEYOND_SOCKET_BUFFERS)
        wait_for_ending(proxy)
        other_task.complete(LARGE)
        assert other.text() == LARGE
        assert f'"{BEYOND_SOCKET_BUFFERS}"' in read_response(paused)


def test_a_sender_that_has_paused_holds_up_nobody_and_its_request_arrives_whole(upstream, proxy, client):
    image = "".join(map(str, range(1_500_000)))
    first = client.call("echo", {"board": "first", "image": image})
    first.result()
    with call_and_never_read(proxy, first, b"other", last_bytes_withheld=1) as paused:
        assert client.call("echo", {"image": LARGE}).text() == "echo"
        paused.sendall(b"}")
        assert '"echo"' in read_response(paused)
    assert upstream.calls[-1].arguments == {"board": "other", "image": image}


@pytest.fixture(params=["no folder", "it fills up"])
def failing_temporary_files(request, monkeypatch, tmp_path):
    class SmallDisk(io.FileIO):
        def write(self, data):
            return super().write(data[: max(1_000_000 - self.tell(), 0)])

    if request.param == "no folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(spool, "TemporaryFile", lambda **_: SmallDisk(tmp_path / "spool", "w+"))


def test_a_large_request_arrives_whole_without_temporary_files(upstream, client, failing_temporary_files):
    image = "".join(map(str, range(500_000)))
    assert client.call("echo", {"image": image}).text() == "echo"
    assert upstream.calls[-1].arguments == {"image": image}


def test_without_temporary_files_a_stopped_reader_holds_up_only_large_results(
    upstream, proxy, client, failing_temporary_files
):
    other, other_task = start_flash(client, upstream, {"board": "first"})
    with call_and_never_read(proxy, other, b"other"):
        upstream.wait_for_task(1).complete(BEYOND_SOCKET_BUFFERS)
        wait_for_ending(proxy)
        other_task.complete(LARGE)
        small, small_task = start_flash(client, upstream, {"board": 3})
        small_task.complete("flashed")
        assert small.text() == "flashed"
        wait_for_keepalives(other, 3)
        assert not other.answered
    assert other.text() == LARGE
    wait_until(lambda: metric(proxy, "cuts_total"), "the proxy to notice the cut")
    assert rejoined_text(client.call("flash", {"board": "other"})) == BEYOND_SOCKET_BUFFERS
    assert len(upstream.tasks) == 3


def test_the_results_in_one_json_batch_do_not_wait_for_each_other(upstream, proxy, connect):
    upstream.tool("dump", lambda request: LARGE)
    calls = [{"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": {"name": "dump"}} for n in (101, 102, 103)]
    response = connect(proxy, "2025-03-26").post(json.dumps(calls).encode(), headers={"accept": "application/json"})
    response.wait_for_end()
    assert [answer["result"]["content"][0]["text"] for answer in json.loads(response.body)] == [LARGE] * 3


def test_a_large_request_is_not_started_while_another_has_the_room(upstream, client):
    first = client.call("slow", {"image": LARGE})
    upstream.wait_for_call()
    assert outcome_and_repeat(client.call("echo", {"image": LARGE})) == ("not_started", "safe")
    assert client.call("echo").text() == "echo"
    assert len(upstream.calls) == 2
    upstream.release()
    first.result()
    assert client.call("echo", {"image": LARGE}).text() == "echo"


def test_a_task_gives_back_the_room_of_its_request(upstream, client):
    for number in range(3):
        start_flash(client, upstream, {"image": LARGE, "board": number})
    assert [task.request.arguments["image"] for task in upstream.tasks] == [LARGE] * 3


def test_what_users_fill_has_no_limit_on_its_count(upstream, proxy, connect):
    client, many = connect(proxy, "2025-03-26"), {f"k{number}": 0 for number in range(MOST_OPENED + 1)}
    blocks = text_result("ok")["content"] * len(many)
    call, task = start_flash(client, upstream, many)
    disconnect(call, proxy)
    task.complete({"content": blocks, "structuredContent": many})
    wait_for_ending(proxy)
    *same, structured, note = client.call("flash", many).result()["content"]
    assert task.request.arguments == json.loads(structured["text"]) == many
    assert same == blocks and "not run again" in note["text"]


def test_a_tasks_result_with_too_many_members_to_translate_is_delivered_as_it_came(upstream, client):
    result = text_result("ok") | {f"k{number}": 0 for number in range(MOST_OPENED)}
    call, task = start_flash(client, upstream)
    task.complete(result)
    assert call.result() == result
