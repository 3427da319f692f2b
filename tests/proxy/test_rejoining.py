"""Which repeated calls join an earlier one, and which run."""

import json

import pytest

from tests.support import MODERN, OLD_REVISION, both_eras, text_result, wait_until
from tests.support.calls import (
    OWN_META,
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    resume,
    start_flash,
    wait_for_ending,
)
from tests.support.raw_client import Call


def test_a_joined_result_is_whole_and_says_that_it_was_not_run_again(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    repeat = repeat_flash(client, proxy, id="again")
    task.complete(text_result("flashed", structuredContent={"blocks": 7}, _meta={"vendor/key": 1}))

    result = repeat.result()
    own, note = result["content"]
    facts = result["_meta"][OWN_META]
    assert (repeat.answer()["id"], own["text"], result["structuredContent"]) == ("again", "flashed", {"blocks": 7})
    assert (result["_meta"]["vendor/key"], facts["rejoined"], facts["taskId"]) == (1, True, task.id)
    assert facts["startedAt"] in note["text"]
    assert "not run again" in note["text"]
    assert not result.get("isError")
    assert upstream.executions == 1


def test_an_undelivered_result_is_given_to_one_repeat_only(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    task.complete("flashed")
    wait_for_ending(proxy)

    assert rejoined_text(client.call("flash")) == "flashed"
    start_flash(client, upstream)
    assert upstream.executions == 2


def test_an_undelivered_failure_is_given_to_the_repeat(upstream, proxy, client):
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    task.fail("The programmer is unplugged")
    wait_for_ending(proxy)
    repeat = client.call("flash")

    assert outcome_and_repeat(repeat) == ("failed", "runs_again")
    assert "The programmer is unplugged" in rejoined_text(repeat)
    assert upstream.executions == 1


@both_eras
def test_parallel_identical_calls_each_run(upstream, proxy, connect, revision):
    client = connect(proxy, revision)
    calls = [client.call("flash") for _ in range(3)]
    for index in range(3):
        upstream.wait_for_task(index).complete(f"run {index}")

    assert sorted(call.text() for call in calls) == ["run 0", "run 1", "run 2"]


def test_a_twin_that_comes_between_two_streams_runs_once_the_first_client_is_back(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, max_stream_seconds=2))
    first, task = start_flash(client, upstream)
    assert first.response.wait_for_end() == "clean"
    twin = client.call("flash")
    resume(first)
    twin.wait_for_event_id()

    assert upstream.executions == 2
    task.complete("first")
    upstream.wait_for_task(1).complete("second")
    assert (first.text(), twin.text()) == ("first", "second")


def test_a_repeat_joins_a_rotated_call_whose_client_stays_away(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, max_stream_seconds=0.3)
    client = connect(proxy)
    first, task = start_flash(client, upstream)
    assert first.response.wait_for_end() == "clean"
    repeat = repeat_flash(client, proxy)
    task.complete("flashed")

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


@both_eras
def test_a_call_made_after_the_first_was_answered_runs(upstream, start_proxy, connect, revision):
    client = connect(start_proxy(upstream, rejoin_after_seconds=0), revision)
    for text in ("first", "second"):
        call, task = start_flash(client, upstream)
        task.complete(text)
        assert call.text() == text


def test_a_repeat_joins_an_attached_call_older_than_rejoin_after_seconds(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, rejoin_after_seconds=0.3)
    client = connect(proxy)
    call, task = start_flash(client, upstream)
    task.wait_for_poll(6)
    repeat = repeat_flash(client, proxy)
    task.complete("flashed")

    assert (call.text(), rejoined_text(repeat), upstream.executions) == ("flashed", "flashed", 1)


def test_two_abandoned_twins_are_joined_by_one_repeat_each(upstream, proxy, client):
    started = [start_flash(client, upstream) for _ in range(2)]
    for call, _ in started:
        disconnect(call, proxy)
    repeats = [repeat_flash(client, proxy) for _ in started]
    for index, (_, task) in enumerate(started):
        task.complete(f"run {index}")

    assert sorted(map(rejoined_text, repeats)) == ["run 0", "run 1"]
    assert upstream.executions == 2


def test_the_spelling_of_arguments_and_the_meta_do_not_matter(upstream, proxy, client):
    call, task = start_flash(client, upstream, {"board": "é", "options": {"a": 1, "b": 2}}, progress=True)
    disconnect(call, proxy)
    params = {"arguments": {"options": {"b": 2, "a": 1}, "board": "é"}, "name": "flash", "_meta": {"try": 2}}
    body = {"jsonrpc": "2.0", "id": 9, "method": "tools/call", "params": params}
    task.complete("flashed")
    repeat = Call(client, 9, client.post(json.dumps(body, indent=2, ensure_ascii=False).encode()))

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [("a", "b"), (1, "1"), (1, True), ([1, 2], [2, 1]), (2**64, 2**64 + 1), ({}, {"a": None})],
    ids=repr,
)
def test_other_arguments_run(upstream, proxy, client, first, second):
    call, _ = start_flash(client, upstream, {"board": first})
    disconnect(call, proxy)
    _, task = start_flash(client, upstream, {"board": second})

    assert task.request.arguments == {"board": second}


def test_another_tool_runs(upstream, proxy, client):
    call, _ = start_flash(client, upstream)
    disconnect(call, proxy)

    assert (client.call("echo").text(), upstream.executions) == ("echo", 2)


def test_the_same_call_to_another_upstream_runs(start_upstream, start_proxy, connect):
    lab, rig = start_upstream(), start_upstream()
    proxy = start_proxy(upstreams={"lab": {"url": lab.url}, "rig": {"url": rig.url}})
    call, _ = start_flash(connect(proxy.url_of("lab")), lab)
    disconnect(call, proxy)
    start_flash(connect(proxy.url_of("rig")), rig)

    assert (lab.executions, rig.executions) == (1, 1)


@pytest.mark.parametrize("revision", [OLD_REVISION, "2025-11-25", MODERN])
@pytest.mark.parametrize("token", [None, "alice-1"])
def test_an_agent_that_restarted_rejoins_its_task(upstream, proxy, connect, revision, token):
    call, task = start_flash(connect(proxy, token=token), upstream)
    disconnect(call, proxy)
    repeat = repeat_flash(connect(proxy, revision, token=token), proxy)
    task.complete("flashed")

    assert (rejoined_text(repeat), upstream.executions) == ("flashed", 1)
    assert ("resultType" in repeat.result()) == (revision == MODERN)


@both_eras
def test_a_call_that_has_no_task_is_rejoined_with_the_same_headers_only(upstream, start_proxy, connect, revision):
    proxy = start_proxy(upstream, keepalive_seconds=0.1)
    call = connect(proxy, revision, headers={"X-Forwarded-User": "ada"}).call("slow")
    call.wait_for_event_id()
    disconnect(call, proxy)
    stranger = connect(proxy, revision, headers={"X-Forwarded-User": "bob"}).call("slow")
    upstream.wait_for_call(1)
    unclear = connect(proxy, revision, headers={"X-Forwarded-User": "ada", "X-Rack": "7"}).call("slow")
    assert outcome_and_repeat(unclear) == ("not_started", "safe")
    repeat = connect(proxy, revision, headers={"X-Forwarded-User": "ada"}).call("slow")
    repeat.wait_for_event_id()
    upstream.release()

    assert (stranger.text(), rejoined_text(repeat), upstream.executions) == ("done", "done", 2)


def test_a_repeat_gets_progress_under_its_own_token(upstream, proxy, client):
    call, task = start_flash(client, upstream, meta={"progressToken": "first"})
    disconnect(call, proxy)
    repeat = repeat_flash(client, proxy, meta={"progressToken": "second"})
    task.status_message = "Verifying"
    wait_until(lambda: any(each.get("message") == "Verifying" for each in repeat.progress), "progress")

    assert {each["progressToken"] for each in repeat.progress} == {"second"}


def test_rejoining_can_be_turned_off_for_one_tool(upstream, start_proxy, connect):
    proxy = start_proxy(upstreams={"lab": {"url": upstream.url, "tools": {"flash": {"rejoin": False}}}})
    client = connect(proxy.url_of("lab"))
    call, _ = start_flash(client, upstream)
    disconnect(call, proxy)
    start_flash(client, upstream)

    assert upstream.executions == 2


def test_a_repeat_after_retention_runs(upstream, start_proxy, connect, caplog):
    caplog.set_level("INFO", "mcp_task_proxy")
    proxy = start_proxy(upstream, retention_seconds=0.3)
    client = connect(proxy)
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    task.complete("flashed")
    wait_until(lambda: "expired undelivered" in caplog.text, "the result to expire")
    start_flash(client, upstream)

    assert upstream.executions == 2
