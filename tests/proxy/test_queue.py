"""Waiting for a board, and keeping it, in one process."""

import time

import pytest

from tests.proxy.test_storage import stored
from tests.support import MODERN, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, rejoined_text, repeat_flash, start_flash, verdict
from tests.support.legacy_task_server import LegacyTaskServer
from tests.support.observed import jwt_of
from tests.support.queues import enqueue, finish_in_turn, images, place

REFUSED = ("not_started", "safe")
QUEUE = {"lock": ["board"], "lock_wait_seconds": 60}


def flash(image):
    return {"board": 7, "image": image}


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream, **QUEUE)


def test_calls_go_in_order_of_arrival_and_are_told_their_places(upstream, proxy, connect):
    clients = [connect(proxy), connect(proxy, MODERN), connect(proxy, "2025-06-18"), connect(proxy, token="team")]
    first, task = start_flash(clients[0], upstream, flash("a"))
    waiting = [enqueue(client, flash(image)) for client, image in zip(clients[1:], "bcd", strict=True)]
    assert [place(call) for call in waiting] == [1, 2, 3]

    task.complete("a")
    wait_until(lambda: [place(call) for call in waiting[1:]] == [1, 2], "the places to move up")
    finish_in_turn(upstream, 3, start=1)
    assert [call.text() for call in (first, *waiting)] == images(upstream) == list("abcd")
    progress = [each["progress"] for each in waiting[2].progress]
    assert progress == sorted(set(progress))


def test_a_repeat_joins_its_queued_call_and_keeps_its_place(upstream, proxy, connect):
    start_flash(connect(proxy), upstream, flash("a"))
    second = enqueue(client := connect(proxy), flash("b"))
    enqueue(connect(proxy), flash("c"))
    disconnect(second, proxy)
    repeat = repeat_flash(client, proxy, flash("b"))

    finish_in_turn(upstream, 3)
    assert (rejoined_text(repeat), images(upstream)) == ("b", list("abc"))


def test_a_queued_call_is_resumed_with_a_renewed_token(start_upstream, start_proxy, connect):
    tokens = [jwt_of("ada") + suffix for suffix in ("", "renewed")]
    upstream = start_upstream(tokens=dict.fromkeys([*tokens, "other"], "ada"))
    proxy = start_proxy(upstream, **QUEUE)
    start_flash(connect(proxy, token="other"), upstream, flash("a"))
    call = enqueue(connect(proxy, token=tokens[0]), flash("b"))
    disconnect(call, proxy)
    del upstream.tokens[tokens[0]]
    assert call.resume(headers={"Authorization": f"Bearer {tokens[1]}"}).status == 200

    finish_in_turn(upstream, 2)
    assert call.text() == "b"


@pytest.mark.parametrize("leave", ["cut", "cancel"])
def test_a_call_whose_client_has_left_is_not_sent(upstream, start_proxy, connect, leave):
    proxy = start_proxy(upstream, on_cancel="keep", **QUEUE)
    start_flash(connect(proxy), upstream, flash("a"))
    gone, last = enqueue(connect(proxy), flash("b")), enqueue(connect(proxy), flash("c"))
    disconnect(gone, proxy) if leave == "cut" else gone.cancel()

    finish_in_turn(upstream, 2)
    assert (last.text(), images(upstream)) == ("c", ["a", "c"])


def test_a_wait_that_runs_out_is_not_started(upstream, start_proxy, connect):
    client = connect(start_proxy(upstream, lock=["board"], lock_wait_seconds=0.3))
    start_flash(client, upstream, flash("a"))
    late = client.call("flash", flash("b"))

    assert (outcome_and_repeat(late), upstream.executions) == (REFUSED, 1)
    assert "which is still running. It waited" in late.text()


def test_the_queue_is_turned_away_when_the_board_falls_in_doubt(upstream, client):
    upstream.tool("flash", lambda request: None)
    client.call("flash", flash("a"))
    running, waiting = upstream.wait_for_call(), enqueue(client, flash("b"))
    running.drop()

    assert outcome_and_repeat(waiting) == outcome_and_repeat(client.call("flash", flash("c"))) == REFUSED
    assert "An operator can release the lock" in waiting.text()


@pytest.mark.parametrize(("early_polls", "polled"), [(True, True), (False, False)])
def test_a_holder_is_polled_often_while_someone_waits(start_upstream, start_proxy, connect, early_polls, polled):
    upstream = start_upstream(poll_interval_ms=600_000)
    proxy = start_proxy(upstream, early_polls=early_polls, keepalive_seconds=0.5, **QUEUE)
    _, task = start_flash(connect(proxy), upstream, flash("a"))
    waiting = enqueue(connect(proxy), flash("b"))
    # Early polls alone would double their interval, and take 51 s for this many.
    wait_until(lambda: len(task.polls) >= 10 if polled else len(waiting.response.comments) >= 2, "time to pass")
    assert bool(task.polls) == polled


def test_a_model_that_is_handed_off_in_the_queue_is_told_so_and_joins(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, client_deadline_seconds=1, **QUEUE)
    start_flash(connect(proxy), upstream, flash("a"))
    call = (client := connect(proxy, "2025-06-18")).call("flash", flash("b"))
    assert outcome_and_repeat(call) == ("still_running", "joins")
    assert "waiting its turn" in call.text()

    def has_turn_after_a_repeat():
        # A repeat may be handed off again before the proxy has seen that the board is free.
        repeat_flash(client, proxy, flash("b")).answer()
        return len(upstream.tasks) > 1

    upstream.tasks[0].complete()
    wait_until(has_turn_after_a_repeat, "the call's turn")
    finish_in_turn(upstream, 1, start=1)
    assert images(upstream) == ["a", "b"]


@pytest.mark.parametrize("stop", ["kill", "stop"])
def test_places_survive_a_restart_and_nothing_queued_is_unknown(upstream, spawn_proxy, connect, stop):
    proxy = spawn_proxy(upstream, drain_seconds=0, **QUEUE)
    start_flash(connect(proxy), upstream, flash("a"))
    clients = {image: connect(proxy) for image in "bcd"}
    calls = {image: enqueue(client, flash(image)) for image, client in clients.items()}
    getattr(proxy, stop)()
    proxy.start()

    assert outcome_and_repeat(calls["b"]) == REFUSED
    assert "keeps its place" in calls["b"].text()
    newcomer = enqueue(connect(proxy), flash("e"))
    repeats = [enqueue(clients[image], flash(image)) for image in "dcb"]
    assert [place(call) for call in (newcomer, *repeats)] == [4, 3, 2, 1]
    finish_in_turn(upstream, 5)
    assert [call.text() for call in repeats] == list("dcb")
    assert images(upstream) == list("abcde")


def test_the_store_says_that_a_call_is_being_sent_before_it_is(upstream, proxy, client):
    seen = []
    _, task = start_flash(client, upstream, flash("a"))
    enqueue(client, flash("secret-image"))
    before = stored(proxy)
    upstream.tool("flash", lambda request: seen.append(stored(proxy)) or "done")
    task.complete()
    wait_until(lambda: seen, "the queued call")

    assert (b'"phase":"queued"' in before, b'"phase":"queued"' in seen[0]) == (True, False)
    assert b"secret-image" not in before


def test_a_client_that_takes_handles_queues_at_a_legacy_upstream_too(running, start_proxy, connect):
    upstream = running(LegacyTaskServer())
    proxy = start_proxy(upstream, lock_value="bench", lock_wait_seconds=60)
    start_flash(connect(proxy), upstream, {"image": "a"})
    waiting = enqueue(connect(proxy), {"image": "b"}, params={"task": {}})
    upstream.tasks[0].complete()

    assert waiting.result()["task"]["taskId"] == upstream.tasks[1].id


def test_a_reservation_keeps_another_team_from_between_flash_and_test_across_a_restart(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, lock=["board"], lock_reserve_seconds=600)
    ours, theirs = connect(proxy, token="firmware"), connect(proxy, token="qa")
    call, task = start_flash(ours, upstream, flash("ours"))
    task.complete()
    call.answer()
    proxy.restart()

    refused = theirs.call("flash", flash("theirs"))
    assert verdict(refused)["outcome"] == "not_started"
    assert "reserved for another caller until 20" in refused.text()
    assert connect(proxy, token="firmware").call("echo", {"board": 7}).text() == "echo"


def test_a_queued_call_starts_when_the_reservation_runs_out(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, lock_reserve_seconds=0.5, **QUEUE)
    began = []
    upstream.tool("echo", lambda request: began.append(time.monotonic()) or "echo")
    connect(proxy).call("echo", {"board": 7}).answer()

    assert connect(proxy).call("echo", {"board": 7}).text() == "echo"
    assert began[1] - began[0] >= 0.5
