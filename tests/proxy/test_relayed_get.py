"""A legacy server's GET stream, while `max_stream_seconds` makes the proxy end the client's."""

import pytest

from tests.support import wait_until
from tests.support.legacy_task_server import LegacyTaskServer


@pytest.fixture
def server(running):
    server, streams = running(LegacyTaskServer()), []
    server.streams, server.on_get = streams, lambda request: request.open_stream() or streams.append(request)
    return server


@pytest.fixture
def client(server, start_proxy, connect):
    return connect(start_proxy(server, max_stream_seconds=0.5), token="one")


def rotated(server, client):
    """The server's stream, once the client's first one has ended."""
    assert client.get().wait_for_end() == "clean"
    return wait_until(lambda: server.streams, "the server's stream")[0]


def read_on(client, count, last_event_id=None):
    """Open stream after stream, until they have brought `count` events."""
    events = []

    def read():
        response = client.get(events[-1].id if events else last_event_id)
        response.wait_for_end()
        events.extend(response.events)
        return len(events) >= count

    wait_until(read, f"{count} events")
    return events


@pytest.mark.parametrize("has_ids", [False, True])
def test_no_update_is_lost_between_streams_and_the_servers_stays_open(server, client, has_ids):
    stream, last_event_id = rotated(server, client), None
    for batch in (range(15), range(15, 30)):
        for number in batch:
            stream.write(b"id: %d\n" % number if has_ids else b": no id\n")
            stream.notify("notifications/message", level="info", data=number // 2)
        events = read_on(client, len(batch), last_event_id)
        assert [event.message["params"]["data"] for event in events] == [number // 2 for number in batch]
        last_event_id = events[-1].id

    assert server.streams == [stream] and not stream.disconnected


def test_a_server_that_sends_no_head_before_its_first_event_keeps_its_stream(server, client):
    server.on_get = server.streams.append
    rotated(server, client).notify("notifications/message", level="info", data="at last")

    assert (read_on(client, 1)[0].message["params"]["data"], len(server.streams)) == ("at last", 1)


def test_a_ping_between_two_streams_is_answered(server, client):
    rotated(server, client).event({"jsonrpc": "2.0", "id": "are you there", "method": "ping"})

    reply = server.wait_for_reply()
    assert (reply.id, reply.message["result"], reply.headers["authorization"]) == ("are you there", {}, "Bearer one")


def test_other_credentials_get_a_stream_of_their_own_and_nothing_that_was_kept(server, client):
    stream = rotated(server, client)
    stream.notify("notifications/message", level="info", data="for the first token")
    client.token = "two"

    response = client.get()
    assert (response.wait_for_end(), response.events) == ("clean", [])
    wait_until(lambda: server.streams[1:], "the second stream")
    assert [each.headers["authorization"] for each in server.streams] == ["Bearer one", "Bearer two"]
    wait_until(lambda: stream.disconnected, "the first stream to close")


def test_a_client_that_hangs_up_closes_the_servers_stream(server, start_proxy, connect):
    response = connect(start_proxy(server)).get()
    assert response.status == 200
    response.cut()

    wait_until(lambda: server.streams and server.streams[0].disconnected, "the server's stream to close")
