"""Clients that the table knows, replayed on the wire. tests/matrix runs the real ones."""

import base64
import json
from urllib.parse import urljoin

import pytest

from tests.support import MODERN, OLD_REVISION, both_eras, wait_until
from tests.support.calls import (
    OWN_META,
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    start_flash,
    wait_for_ending,
)
from tests.support.protocol import CLIENT_INFO
from tests.support.raw_client import INFO, Call

PYTHON_2 = {"User-Agent": "python-httpx2/2.18.2"}
LARGE = "x" * (2 << 20)


@pytest.fixture
def as_adk(monkeypatch):
    monkeypatch.setitem(INFO, "name", "google-adk")


def test_a_large_result_is_kept_for_the_repeat_and_sent_as_json(upstream, proxy, connect):
    client = connect(proxy, headers=PYTHON_2)
    call, task = start_flash(client, upstream)
    task.complete(LARGE)
    assert outcome_and_repeat(call) == ("still_running", "joins")

    repeat = client.call("flash")
    assert (len(rejoined_text(repeat)), repeat.response.is_stream, upstream.executions) == (len(LARGE), False, 1)


def test_a_modern_client_gets_a_large_result_in_the_next_round(upstream, proxy, connect):
    client = connect(proxy, MODERN, headers=PYTHON_2)
    call, task = start_flash(client, upstream)
    task.complete(LARGE)
    assert call.result().keys() == {"resultType", "requestState"}

    last = client.call("flash", params={"requestState": call.result()["requestState"]})
    assert (len(last.text()), last.response.is_stream, upstream.executions) == (len(LARGE), False, 1)


@pytest.mark.usefixtures("as_adk")
@both_eras
@pytest.mark.parametrize("tool", ["flash", "slow"])
def test_adk_is_made_to_send_the_call_again_on_a_new_session(upstream, start_proxy, connect, revision, tool):
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    upstream.tool("slow", lambda request: None)
    call = connect(proxy, revision).call(tool)
    call.wait_for_event_id()
    if tool == "flash":
        upstream.wait_for_task().complete(LARGE)
    else:
        upstream.wait_for_call().result({"content": [{"type": "text", "text": LARGE}]})

    error = call.error()
    assert (error["code"], error["data"][OWN_META]["repeat"]) == (32600, "joins")
    assert "Call this tool again" in error["message"]
    assert (len(rejoined_text(connect(proxy, revision).call(tool))), upstream.executions) == (len(LARGE), 1)


@pytest.mark.usefixtures("as_adk")
@both_eras
def test_adk_is_not_made_to_drop_a_session_that_has_another_call_in_flight(upstream, proxy, connect, revision):
    client = connect(proxy, revision)
    start_flash(client, upstream, {"board": "other"})
    call, task = start_flash(client, upstream)
    task.complete(LARGE)

    assert outcome_and_repeat(call) == ("still_running", "joins")


@pytest.mark.usefixtures("as_adk")
def test_adk_is_not_made_to_send_again_a_call_that_would_not_join(upstream, start_proxy, connect):
    call, task = start_flash(connect(start_proxy(upstream, rejoin=False)), upstream)
    task.complete(LARGE)

    assert outcome_and_repeat(call) == ("still_running", "runs_again")


def test_each_message_is_a_named_event_and_java_gets_no_retry_line(upstream, proxy, connect):
    client = connect(proxy, headers={"User-Agent": "Java-http-client/21"})
    listening = client.get()
    call, task = start_flash(client, upstream, progress=True)
    task.complete()
    call.answer()

    assert call.response.received.count(b"event: message\n") == len(call.messages) > 1
    assert b"retry:" not in call.response.received + wait_until(lambda: listening.received)


@pytest.mark.parametrize("match", ["RAW-*", "lab-agent/*"])
def test_the_operators_row_beats_the_table(upstream, start_proxy, connect, match):
    proxy = start_proxy(upstream, max_stream_seconds=0.3, clients={"ours": {"match": [match], "resumes": False}})
    call = connect(proxy, headers={"User-Agent": "lab-agent/1"}).call("flash")

    assert (outcome_and_repeat(call), len(call.responses)) == (("still_running", "joins"), 1)


def test_a_modern_client_that_does_not_resume_is_carried_by_rounds(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_stream_seconds=0.2), MODERN)
    meta, params = {CLIENT_INFO: {"name": "ai-sdk-mcp-client", "version": "2"}}, {}
    for _ in range(3):
        params = {"requestState": client.call("slow", meta=meta, params=params).result()["requestState"]}
    upstream.release()

    assert (client.call("slow", meta=meta, params=params).text(), upstream.executions) == ("done", 1)


def test_a_client_that_never_echoes_its_session_is_served(upstream, proxy, connect):
    client = connect(proxy)
    client.session_id = None
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    task.complete("flashed")

    assert (call.text(), client.request("ping").result()) == ("flashed", {})


def test_a_resume_that_lost_its_event_id_with_its_token_gets_the_result(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"old": "alice", "new": "alice"})
    client = connect(start_proxy(upstream), token="old", headers={"User-Agent": "node"})
    call, task = start_flash(client, upstream)
    upstream.expire("old")
    call.response.wait_for_end()
    assert call.resume().status == 401

    client.token = "new"
    task.complete("flashed")
    assert Call(client, call.id, client.get()).text() == "flashed"


# The same call, and the same caller


@both_eras
def test_a_repeat_that_spells_out_a_default_joins(upstream, proxy, connect, revision):
    schema = {"type": "object", "properties": {"verify": {"type": "boolean", "default": True}}}
    upstream.tool("flash", upstream.create_task, inputSchema=schema)
    client = connect(proxy, revision)
    call, _ = start_flash(client, upstream, {"board": "a"})
    disconnect(call, proxy)
    repeat_flash(client, proxy, {"board": "a", "verify": True})

    assert upstream.executions == 1


def jwt(signature, **claims):
    payload = json.dumps({"iss": "https://id.example", "sub": "alice", "client_id": "agent"} | claims).encode()
    return f"e30.{base64.urlsafe_b64encode(payload).decode().rstrip('=')}.{signature}"


@both_eras
@pytest.mark.parametrize(
    ("token", "executions"),
    [(jwt("new"), 1), (jwt("new", sub="bob"), 2), (jwt("new", client_id="other"), 2), (jwt("new", iss="other"), 2)],
    ids=["refreshed", "subject", "client", "issuer"],
)
def test_a_refreshed_jwt_is_the_same_caller(start_upstream, start_proxy, connect, revision, token, executions):
    upstream = start_upstream(tokens={jwt("old"): "anyone", token: "anyone"})
    proxy = start_proxy(upstream)
    call, _ = start_flash(connect(proxy, revision, token=jwt("old")), upstream)
    disconnect(call, proxy)
    connect(proxy, revision, token=token).call("flash").wait_for_event_id()

    assert upstream.executions == executions


def test_a_forged_jwt_gets_nothing(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={jwt("real"): "alice"})
    proxy = start_proxy(upstream)
    call, task = start_flash(connect(proxy, MODERN, token=jwt("real")), upstream)
    disconnect(call, proxy)
    response = connect(proxy, MODERN, token=jwt("forged")).call("flash").response

    assert (response.status, task.id.encode() in response.body, upstream.executions) == (401, False, 1)


def test_a_caller_that_only_a_forwarded_user_tells_apart_has_its_own_call(upstream, proxy, connect):
    def dispatch(request):
        request.caller = request.headers["x-forwarded-user"]
        return upstream.dispatch(request)

    upstream.routes["/mcp"] = dispatch
    first, task = start_flash(connect(proxy, headers={"X-Forwarded-User": "ada"}), upstream)
    disconnect(first, proxy)
    second, own_task = start_flash(connect(proxy, headers={"X-Forwarded-User": "bob"}), upstream)
    task.complete("ada's")
    own_task.complete("bob's")

    assert (first.text(), second.text()) == ("ada's", "bob's")


@pytest.mark.parametrize("header", ["X-Request-Start", "X-Unheard-Of"])
def test_a_header_that_varies_does_not_rerun_a_task_that_the_upstream_forgot(upstream, proxy, connect, header):
    call, task = start_flash(connect(proxy, headers={header: "1"}), upstream)
    disconnect(call, proxy)
    task.complete("flashed")
    wait_for_ending(proxy)
    task.forget()
    repeat = connect(proxy, headers={header: "2"}).call("flash")

    if header == "X-Request-Start":
        assert rejoined_text(repeat) == "flashed"
    else:
        assert outcome_and_repeat(repeat) == ("not_started", "safe")
    assert upstream.executions == 1


def test_the_query_goes_with_every_request_and_counts_in_rejoining(upstream, proxy, connect):
    upstream.routes["/mcp"] = upstream.dispatch
    call, task = start_flash(connect(f"{proxy.url}?rack=7"), upstream)
    disconnect(call, proxy)
    _, other = start_flash(connect(f"{proxy.url}?rack=8"), upstream)
    repeat_flash(connect(f"{proxy.url}?rack=7"), proxy)
    task.wait_for_poll()

    assert {each.path for each in (task.request, *task.polls)} == {"/mcp?rack=7"}
    assert (other.request.path, upstream.executions) == ("/mcp?rack=8", 2)


# Redirects


@pytest.fixture
def redirecting(start_proxy, upstream):
    return start_proxy(upstream, hold="redirect", max_stream_seconds=0.3)


def next_hop(call):
    assert call.response.status == 307
    return urljoin(str(call.response.request.url), call.response.headers["location"])


@pytest.mark.parametrize("tool", ["flash", "slow"])
def test_hops_carry_a_client_that_cannot_resume(upstream, redirecting, connect, tool):
    upstream.routes["/mcp"] = upstream.dispatch
    client = connect(f"{redirecting.url}?rack=7", OLD_REVISION)
    call = client.call(tool, id=1)
    for _ in range(2):
        call = client.call(tool, id=1, url=next_hop(call))
    url = next_hop(call)
    upstream.release()
    for task in upstream.tasks:
        task.complete()
    wait_for_ending(redirecting)

    assert (client.call(tool, id=1, url=url).result()["content"], upstream.executions) == (
        [{"type": "text", "text": "done"}],
        1,
    )
    assert {request.path for request in upstream.requests} == {"/mcp?rack=7"}


@pytest.mark.parametrize("change", ["session", "token", "arguments", "call"])
def test_a_hop_is_no_credential_and_never_starts_a_call(upstream, redirecting, connect, change):
    upstream.tokens = {"own": "alice", "other": "bob"}
    client = connect(redirecting, OLD_REVISION, token="own")
    url = next_hop(client.call("flash", id=1))
    if change == "session":
        client = connect(redirecting, OLD_REVISION, token="own")
    client.token = "other" if change == "token" else "own"
    arguments = {"board": "b"} if change == "arguments" else {}
    hop = client.call("flash", arguments, id=1, url=url.replace("=", "=0") if change == "call" else url)

    assert (outcome_and_repeat(hop)[0], upstream.executions) == ("unknown", 1)
    assert upstream.tasks[0].id not in hop.text()
