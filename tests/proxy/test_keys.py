"""A key, or `replay_seconds`, gives the same call to a repeat that no sign could tell from a new operation."""

import pytest

from tests.proxy.test_storage import locked, stored
from tests.support import MODERN, both_eras, wait_until
from tests.support.calls import (
    OWN_META,
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    start_flash,
    wait_for_ending,
)
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.observed import jwt_of

SEVEN = {"board": "7"}
KEY = {"headers": {"Idempotency-Key": "job-41"}}
LONG_KEY = {"headers": {"Idempotency-Key": "7d1f0c52-9b3e-4a86-b0d4-52c6e81f3a97"}}
AS_TASK = {"task": {"ttl": 60000}}


def flash(client, upstream, arguments=SEVEN, **options):
    call, task = start_flash(client, upstream, arguments, **options)
    task.complete(f"run {upstream.executions}")
    return call.text()


@both_eras
@pytest.mark.parametrize(
    "again",
    [KEY, {"headers": {"Idempotency-Key": '"job-41"'}}, {"meta": {"mcp-task-proxy/key": "job-41"}}],
    ids=["header", "quoted header", "_meta"],
)
def test_a_key_gets_a_delivered_result_again_after_a_restart(proxy, upstream, connect, revision, again):
    assert flash(connect(proxy, revision), upstream, **KEY) == "run 1"
    proxy.restart()

    assert rejoined_text(connect(proxy, revision).call("flash", SEVEN, **again)) == "run 1"
    assert upstream.executions == 1


@pytest.mark.parametrize(
    ("token", "arguments", "options"),
    [
        ("alice", SEVEN, {}),
        ("alice", SEVEN, {"headers": {"Idempotency-Key": "job-42"}}),
        ("alice", {"board": "8"}, KEY),
        ("bob", SEVEN, KEY),
    ],
    ids=["no key", "another key", "other arguments", "another caller"],
)
def test_any_difference_is_a_new_call(proxy, upstream, connect, token, arguments, options):
    flash(connect(proxy, token="alice"), upstream, **KEY)
    assert flash(connect(proxy, token=token), upstream, arguments, **options) == "run 2"


@both_eras
@pytest.mark.parametrize(("token", "program"), [("renewed", "agent/1"), ("first", "agent/2")], ids=["token", "program"])
def test_a_long_key_stops_a_repeat_whose_caller_cannot_be_confirmed(proxy, upstream, connect, revision, token, program):
    def call(token, program):
        headers = LONG_KEY["headers"] | {"User-Agent": program}
        return connect(proxy, revision, token=token).call("echo", headers=headers)

    upstream.tool("echo", lambda request: "a private result")
    call("first", "agent/1").result()
    proxy.restart()
    repeat = call(token, program)

    assert repeat.result()["_meta"][OWN_META] == {"outcome": "not_started", "repeat": "refused"}
    assert "may already have run" in repeat.text()
    assert rejoined_text(call("first", "agent/1")) == "a private result"
    assert upstream.executions == 1


def test_users_who_are_known_to_differ_may_share_a_long_key(proxy, upstream, connect):
    for user in ("alice", "bob"):
        assert connect(proxy, token=jwt_of(user)).call("echo", **LONG_KEY).text() == "echo"
        assert connect(proxy).call("echo", headers=LONG_KEY["headers"] | {"X-Forwarded-User": user}).text() == "echo"
    assert upstream.executions == 4


def test_the_header_goes_upstream_only_with_the_call(client, upstream):
    flash(client, upstream, **KEY)
    assert [each.method for each in upstream.requests if "idempotency-key" in each.headers] == ["tools/call"]


def test_a_key_only_adds_joins(client, proxy, upstream):
    first, task = start_flash(client, upstream, SEVEN, **KEY)
    disconnect(first, proxy)
    other_key = {"headers": {"Idempotency-Key": "job-42"}}
    second = repeat_flash(client, proxy, SEVEN, **other_key)
    task.complete("run 1")

    assert rejoined_text(second) == rejoined_text(client.call("flash", SEVEN, **other_key)) == "run 1"


def test_parallel_calls_with_one_key_share_one_run(client, upstream):
    calls = [client.call("flash", SEVEN, **KEY) for _ in range(5)]
    upstream.wait_for_task().complete("run 1")

    assert all(call.text().startswith("run 1") for call in calls)
    assert upstream.executions == 1


def test_a_quick_call_with_a_key_is_stored_before_it_is_sent_but_not_the_key(client, proxy, upstream):
    upstream.tool("echo", lambda request: f"{stored(proxy).count(b'tools/call')} stored")

    assert client.call("echo", **KEY).text() == rejoined_text(client.call("echo", **KEY)) == "1 stored"
    assert b"job-41" not in stored(proxy)


def test_a_call_with_a_key_does_not_run_while_the_store_cannot_take_it(client, proxy, upstream):
    with locked(proxy):
        assert outcome_and_repeat(client.call("echo", **KEY)) == ("not_started", "safe")
    assert upstream.executions == 0


@pytest.mark.parametrize(
    "first_answer",
    [
        lambda request: request.respond(429),
        lambda request: request.error(-32602, "No such board yet"),
        lambda request: {"resultType": "input_required", "requestState": "later"},
    ],
    ids=["turned away", "refused", "asked to come back"],
)
def test_a_call_that_did_not_run_keeps_no_key(proxy, upstream, connect, first_answer):
    client = connect(proxy, MODERN)
    upstream.intercept("tools/call", first_answer)
    client.call("echo", **KEY).answer()

    assert client.call("echo", **KEY).text() == "echo"


def test_a_failure_is_replayed_and_says_so(client, upstream):
    call, task = start_flash(client, upstream, SEVEN, **KEY)
    task.fail()

    assert outcome_and_repeat(call) == outcome_and_repeat(client.call("flash", SEVEN, **KEY)) == ("failed", "replays")
    assert upstream.executions == 1


def test_a_call_with_a_key_does_not_run_before_its_defaults_are_known(client, upstream):
    upstream.methods["tools/list"] = lambda request: request.respond(503)
    call = client.call("echo", **KEY)

    assert outcome_and_repeat(call) == ("not_started", "safe")
    assert "has not listed its tools" in call.text()


def test_replay_seconds_needs_no_key(start_proxy, upstream, connect):
    client = connect(start_proxy(upstream, replay_seconds=600))
    assert flash(client, upstream) == rejoined_text(client.call("flash", SEVEN)) == "run 1"


def test_a_pipeline_under_one_key_is_replayed_whole_until_another_caller_uses_the_board(start_proxy, upstream, connect):
    proxy = start_proxy(upstream, lock=["board"])
    ci = connect(proxy, token="ci")
    flash(ci, upstream, **KEY)
    ci.call("echo", SEVEN, **KEY).result()
    assert rejoined_text(ci.call("flash", SEVEN, **KEY)) == "run 1"
    assert rejoined_text(ci.call("echo", SEVEN, **KEY)) == "echo"

    proxy.restart()
    connect(proxy, token="qa").call("echo", SEVEN, **KEY).result()
    assert outcome_and_repeat(ci.call("flash", SEVEN, **KEY)) == ("superseded", "replays")


@pytest.mark.parametrize(
    ("tool", "options"), [("flash", KEY), ("flash", {}), ("flash", LONG_KEY), ("echo", {}), ("echo", LONG_KEY)]
)
def test_the_callers_own_call_outside_the_pipeline_supersedes_a_result(start_proxy, upstream, connect, tool, options):
    ci = connect(start_proxy(upstream, lock=["board"]), token="ci")
    flash(ci, upstream, **KEY)
    if tool == "flash":
        flash(ci, upstream, SEVEN | {"image": "other"}, **options)
    else:
        ci.call(tool, SEVEN, **options).result()
    runs = upstream.executions

    replay = ci.call("flash", SEVEN, **KEY)
    assert (outcome_and_repeat(replay), upstream.executions) == (("superseded", "replays"), runs)
    assert "up to 24 hours" in replay.text() and "a new idempotency key" in replay.text()


def test_replay_seconds_make_no_pipeline(start_proxy, upstream, connect):
    client = connect(start_proxy(upstream, lock=["board"], replay_seconds=600))
    flash(client, upstream)
    assert rejoined_text(client.call("flash", SEVEN)) == "run 1"

    client.call("echo", SEVEN).result()
    replay = client.call("flash", SEVEN)
    assert outcome_and_repeat(replay) == ("superseded", "replays")
    assert "up to 600 s" in replay.text() and "key" not in replay.text()


# Clients that take the task's handle


@pytest.fixture(params=["modern", "legacy"])
def handles(request, running, start_upstream, connect):
    """An upstream, and a way to make clients whose `take` calls `flash` for its handle."""
    is_legacy = request.param == "legacy"
    upstream = running(LegacyTaskServer(tasks_outlive_sessions=True)) if is_legacy else start_upstream()

    def taker(proxy, **connection):
        client = connect(proxy, **connection) if is_legacy else connect(proxy, MODERN, tasks=True, **connection)
        params = AS_TASK if is_legacy else None
        client.take = lambda **options: client.call("flash", SEVEN, params=params, **options).result()
        return client

    return upstream, taker


def without_mark(handle):
    assert handle.pop("_meta")[OWN_META]["rejoined"] is True
    return handle


@pytest.mark.parametrize(("settings", "options"), [({}, KEY), ({"replay_seconds": 600}, {})], ids=["key", "replay"])
def test_a_key_gets_the_same_handle_during_the_task_and_after_it(start_proxy, handles, settings, options):
    upstream, taker = handles
    proxy = start_proxy(upstream, **settings)
    handle = taker(proxy).take(**options)
    assert without_mark(taker(proxy).take(**options)) == handle

    upstream.wait_for_task().complete()
    wait_for_ending(proxy)
    proxy.restart()
    assert without_mark(taker(proxy).take(**options)) == handle
    assert upstream.executions == 1


def test_a_locked_task_gives_its_handle_again_only_while_it_runs(start_proxy, handles):
    upstream, taker = handles
    proxy = start_proxy(upstream, lock=["board"])
    handle = taker(proxy).take()
    assert without_mark(taker(proxy).take()) == handle

    upstream.wait_for_task().complete()
    wait_for_ending(proxy)
    taker(proxy).take()
    assert upstream.executions == 2


def test_a_client_that_takes_no_handle_gets_the_result_of_the_call_that_gave_one(proxy, upstream, connect):
    connect(proxy, MODERN, tasks=True).call("flash", SEVEN, **KEY).result()
    call = repeat_flash(connect(proxy), proxy, SEVEN, **KEY)
    upstream.wait_for_task().complete("run 1")

    assert rejoined_text(call) == "run 1"


def test_a_legacy_handles_lock_is_freed_if_its_client_polls_right_after_a_restart(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    proxy = start_proxy(upstream, lock=["board"])
    client = connect(proxy, token="alice")
    handle = client.call("flash", SEVEN, params=AS_TASK).result()
    proxy.restart()
    assert client.request("tasks/get", {"taskId": handle["task"]["taskId"]}).result()["status"] == "working"
    upstream.wait_for_task().complete()

    wait_for_ending(proxy)
    assert "task" in client.call("flash", SEVEN | {"image": "next"}, params=AS_TASK).result()


# Without a key


def test_a_timeout_that_comes_with_a_renewed_jwt_stops_the_repeat_from_running(proxy, upstream, connect):
    client = connect(proxy, token=jwt_of("alice"))
    first = client.call("slow")
    wait_until(lambda: first.response.received, "the call to be held")
    client.token += "-renewed"
    first.cancel("Request timed out")

    assert outcome_and_repeat(client.call("slow"))[0] == "not_started"
    assert upstream.executions == 1
