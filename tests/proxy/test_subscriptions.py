"""List changes and resource updates: a legacy client's GET stream, and a modern client's own listening."""

import asyncio
import zlib
from base64 import urlsafe_b64encode

import pytest
from mcp import Client
from mcp.client.subscriptions import ToolsListChanged

from mcp_task_proxy import limits
from tests.support import LEGACY_REVISIONS, MODERN, wait_until
from tests.support.protocol import SUBSCRIPTION_ID

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
TOOLS_CHANGED = "notifications/tools/list_changed"
UPDATED = "notifications/resources/updated"
LIST_CHANGES = {"toolsListChanged": True, "resourcesListChanged": True}


@pytest.fixture
def upstream(upstream):
    upstream.discovery["capabilities"] |= {"resources": {"subscribe": True, "listChanged": True}, "prompts": {}}
    return upstream


def wait_for_filters(upstream, *filters):
    def open_filters():
        return [listener.params["notifications"] for listener in upstream.listeners.copy()]

    wait_until(lambda: open_filters() == list(filters), f"listeners for {filters}")


def watching(*uris):
    return LIST_CHANGES | {"resourceSubscriptions": list(uris)}


@pytest.mark.parametrize("revision", LEGACY_REVISIONS)
def test_the_list_changes_that_the_server_offers_reach_the_get_stream(connect, proxy, upstream, revision):
    stream = connect(proxy, revision).listen()
    wait_for_filters(upstream, LIST_CHANGES)
    upstream.publish(TOOLS_CHANGED)
    stream.wait_for(TOOLS_CHANGED)
    assert stream.messages == [{"jsonrpc": "2.0", "method": TOOLS_CHANGED}]
    assert (stream.events[0].data == "") == (revision == "2025-11-25"), "only 2025-11-25 takes a priming event"
    assert upstream.rejections == []


def test_listening_is_reopened_as_subscriptions_change(client, upstream):
    stream = client.listen()
    wait_for_filters(upstream, LIST_CHANGES)
    assert client.request("resources/subscribe", {"uri": "lab://a"}).result() == {}
    assert upstream.received("subscriptions/listen")[-1].params["notifications"] == watching("lab://a")
    client.request("resources/subscribe", {"uri": "lab://b"}).result()
    assert client.request("resources/unsubscribe", {"uri": "lab://a"}).result() == {}
    wait_for_filters(upstream, watching("lab://b"))
    upstream.publish(UPDATED, uri="lab://b", vendor=None)
    assert stream.wait_for(UPDATED)["params"] == {"uri": "lab://b", "vendor": None}
    assert len(stream.responses) == 1


def test_a_subscription_made_before_the_stream_opens_holds_even_across_a_restart(client, proxy, upstream):
    client.request("resources/subscribe", {"uri": "lab://a"}).result()
    proxy.restart()
    stream = client.listen()
    wait_for_filters(upstream, watching("lab://a"))
    upstream.publish(UPDATED, uri="lab://a")
    assert stream.wait_for(UPDATED)["params"] == {"uri": "lab://a"}


@pytest.mark.parametrize(
    "end",
    [lambda request: request.drop(), lambda request: request.end(), lambda request: request.result({})],
    ids=["dropped", "ended", "closed gracefully"],
)
def test_listening_that_the_upstream_ends_is_reopened_unseen(client, upstream, end):
    stream = client.listen()
    first = wait_until(upstream.listeners.copy)[0]
    end(first)
    wait_until(lambda: upstream.listeners and first not in upstream.listeners)
    upstream.publish(TOOLS_CHANGED)
    stream.wait_for(TOOLS_CHANGED)
    assert len(stream.responses) == len(stream.messages) == 1


def test_a_change_between_two_streams_is_not_lost(start_proxy, connect, upstream):
    stream = connect(start_proxy(upstream, max_stream_seconds=1, keepalive_seconds=0.2)).listen()
    wait_for_filters(upstream, LIST_CHANGES)
    assert stream.response.wait_for_end() == "clean"
    upstream.publish(TOOLS_CHANGED)
    assert stream.wait_for(TOOLS_CHANGED)


def test_a_notification_goes_to_one_stream_of_a_session(client, upstream):
    older = client.listen()
    wait_for_filters(upstream, LIST_CHANGES)
    newer = client.listen()
    assert older.response.wait_for_end() == "clean"
    upstream.publish(TOOLS_CHANGED)
    newer.wait_for(TOOLS_CHANGED)
    assert older.messages == []


def test_each_caller_listens_with_its_own_credentials_and_filter(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"a": "alice", "b": "bob"})
    proxy = start_proxy(upstream)
    for token in "ab":
        client = connect(proxy, token=token)
        client.request("resources/subscribe", {"uri": f"lab://{token}"}).result()
        client.listen()
    wait_until(lambda: len(upstream.listeners) == 2)
    uris = {each.caller: each.params["notifications"]["resourceSubscriptions"] for each in upstream.listeners}
    assert uris == {"alice": ["lab://a"], "bob": ["lab://b"]}


def test_listening_takes_up_a_refreshed_token_from_any_request(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"old": "alice", "new": "alice"})
    client = connect(start_proxy(upstream), token="old")
    stream = client.listen()
    wait_until(upstream.listeners.copy)
    upstream.expire("old")
    client.token = "new"
    client.request("resources/subscribe", {"uri": "lab://a"}).result()
    stream.follow_until(lambda: any(b"lab://a" in each.body for each in upstream.listeners.copy()), "listening")
    assert upstream.listeners[-1].headers["authorization"] == "Bearer new"


def test_ending_the_session_ends_the_listening(client, upstream):
    stream = client.listen()
    wait_for_filters(upstream, LIST_CHANGES)
    client.delete()
    assert stream.response.wait_for_end() == "clean"
    wait_for_filters(upstream)


def test_a_server_with_nothing_to_announce_is_not_listened_to(start_proxy, connect, upstream):
    upstream.discovery["capabilities"] = {"tools": {}}
    stream = connect(start_proxy(upstream, keepalive_seconds=0.1)).listen()
    wait_until(lambda: len(stream.response.comments) >= 2, "keepalives")
    assert upstream.received("subscriptions/listen") == []


def test_a_modern_client_listens_for_itself(connect, proxy, upstream):
    stream = connect(proxy, MODERN).request("subscriptions/listen", {"notifications": LIST_CHANGES}, id="mine")
    acknowledged = stream.wait_for(ACKNOWLEDGED)["params"]
    assert acknowledged == {"_meta": {SUBSCRIPTION_ID: "mine"}, "notifications": LIST_CHANGES}
    wait_for_filters(upstream, LIST_CHANGES)
    upstream.publish(TOOLS_CHANGED)
    assert stream.wait_for(TOOLS_CHANGED)["params"] == {"_meta": {SUBSCRIPTION_ID: "mine"}}
    stream.cut()
    wait_for_filters(upstream)


def listen(client, notifications=LIST_CHANGES):
    stream = client.request("subscriptions/listen", {"notifications": notifications}, id="mine")
    stream.wait_for(ACKNOWLEDGED)
    return stream


def test_a_modern_clients_listening_goes_on_past_max_stream_seconds(connect, start_proxy, upstream):
    stream = listen(connect(start_proxy(upstream, max_stream_seconds=0.3), MODERN))
    assert stream.response.wait_for_end() == "clean"
    upstream.publish(TOOLS_CHANGED)
    assert stream.wait_for(TOOLS_CHANGED)["params"] == {"_meta": {SUBSCRIPTION_ID: "mine"}}
    [listener] = upstream.received("subscriptions/listen")
    listener.result({"_meta": {SUBSCRIPTION_ID: listener.id}})
    assert stream.result() == {"resultType": "complete", "_meta": {SUBSCRIPTION_ID: "mine"}}


def test_the_sdk_listens_across_streams(start_proxy, upstream):
    async def next_change(url):
        async with Client(url) as client, client.listen(tools_list_changed=True) as changes:
            await asyncio.sleep(0.8)
            upstream.publish(TOOLS_CHANGED)
            return await anext(changes)

    assert asyncio.run(next_change(start_proxy(upstream, max_stream_seconds=0.3).url)) == ToolsListChanged()


def test_after_a_gap_a_modern_client_is_told_to_look_at_everything_again(connect, proxy, upstream):
    stream = listen(connect(proxy, MODERN), watching("lab://a"))
    proxy.restart()
    assert stream.wait_for(UPDATED)["params"] == {"uri": "lab://a", "_meta": {SUBSCRIPTION_ID: "mine"}}
    methods = [message["method"] for message in stream.messages]
    assert methods == [ACKNOWLEDGED, TOOLS_CHANGED, "notifications/resources/list_changed", UPDATED]
    wait_for_filters(upstream, watching("lab://a"))


def test_an_event_id_does_not_lead_another_caller_to_a_subscription(start_upstream, start_proxy, connect):
    proxy = start_proxy(start_upstream(tokens={"a": "alice"}), max_stream_seconds=0.3)
    stream = listen(connect(proxy, MODERN, token="a"))
    stream.response.wait_for_end()
    assert connect(proxy, MODERN, token="b").get(stream.last_event_id).status == 401


def test_an_event_id_brings_nothing_but_a_subscription_upstream(connect, proxy, upstream):
    packed = urlsafe_b64encode(zlib.compress(b'{"id":1,"params":{},"method":"","Method":"tools/call"}')).decode()
    connect(proxy, MODERN).get(f"subscription.{'0' * 16}.1.1.{packed}")
    [request] = wait_until(lambda: upstream.received("subscriptions/listen"))
    assert request.message.keys() == {"jsonrpc", "id", "method", "params"}


def test_a_modern_client_that_cannot_resume_is_not_told_that_all_is_well(connect, start_proxy, upstream):
    proxy = start_proxy(upstream, max_stream_seconds=0.3, clients={"raw": {"match": "raw-client", "resumes": False}})
    stream = listen(connect(proxy, MODERN))
    stream.response.wait_for_end()
    assert (stream.answered, stream.last_event_id) == (False, None)
    wait_for_filters(upstream)


def test_unread_notifications_are_bounded_by_their_size(start_proxy, connect, upstream):
    stream = connect(start_proxy(upstream, max_stream_seconds=0.3)).listen()
    stream.response.wait_for_end()
    for number in range(5):
        upstream.publish(UPDATED, uri=str(number), padding="x" * (limits.BACKLOG_BYTES // 3))
    upstream.listeners[0].end()
    wait_until(lambda: len(upstream.received("subscriptions/listen")) > 1, "the proxy to have read them all")
    stream.wait_for(UPDATED, 1)
    assert [message["params"]["uri"] for message in stream.messages] == ["3", "4"]


def test_a_modern_client_whose_listening_fails_is_answered(connect, proxy, upstream):
    upstream.intercept("subscriptions/listen", lambda request: request.drop())
    stream = connect(proxy, MODERN).request("subscriptions/listen", {"notifications": LIST_CHANGES})
    assert stream.error()["code"] == -31000
