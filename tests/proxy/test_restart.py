"""The real command, killed or asked to stop while it holds calls."""

import pytest

from tests.support import CONFIRMED, MODERN, OLD_REVISION, elicitation, wait_until
from tests.support.calls import (
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    start_flash,
    wait_for_ending,
)


@pytest.fixture(params=["SIGKILL", "SIGTERM"])
def stop(request):
    def stop(proxy):
        if request.param == "SIGKILL":
            proxy.kill()
        else:
            assert proxy.stop() == 0

    return stop


def test_sessions_and_held_calls_survive(upstream, spawn_proxy, connect, stop):
    proxy = spawn_proxy(upstream, drain_seconds=0)
    legacy, modern, old = (connect(proxy, revision) for revision in ("2025-11-25", MODERN, OLD_REVISION))
    running, running_task = start_flash(legacy, upstream, {"board": "a"})
    ending, ending_task = start_flash(modern, upstream, {"board": "b"})
    _, repeated_task = start_flash(old, upstream, {"board": "c"})
    stop(proxy)
    ending_task.complete("ended meanwhile")
    proxy.start()

    running_task.wait_for_poll()  # before any client is back
    assert legacy.request("tools/list").result()["tools"]
    repeat = repeat_flash(old, proxy, {"board": "c"})
    running_task.complete("resumed")
    repeated_task.complete("repeated")
    assert (running.text(), ending.text(), rejoined_text(repeat)) == ("resumed", "ended meanwhile", "repeated")
    assert (upstream.executions, upstream.cancels, upstream.rejections) == (3, [], [])


def test_a_call_without_a_task_ends_as_unknown_and_is_not_sent_again(upstream, spawn_proxy, connect, stop):
    proxy = spawn_proxy(upstream, keepalive_seconds=0.1, drain_seconds=0.2)
    client = connect(proxy)
    call = client.call("slow")
    call.wait_for_event_id()
    stop(proxy)
    proxy.start()

    assert (outcome_and_repeat(call), upstream.executions) == (("unknown", "runs_again"), 1)


def test_results_and_questions_survive_a_kill(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream)
    client = connect(proxy, capabilities={"elicitation": {}})
    undelivered, finished_task = start_flash(client, upstream, {"board": "a"})
    disconnect(undelivered, proxy)
    finished_task.complete("kept")
    wait_for_ending(proxy)
    finished_task.forget()
    asking, asking_task = start_flash(client, upstream, {"board": "b"})
    asking_task.ask(go=elicitation())
    question = asking.wait_for("elicitation/create")
    proxy.restart()

    client.reply(question, CONFIRMED)
    assert wait_until(lambda: asking_task.answers, "the answer") == {"go": CONFIRMED}
    asking_task.complete("confirmed")
    assert (undelivered.text(), asking.text(), upstream.executions) == ("kept", "confirmed", 2)
    assert len(asking.received("elicitation/create")) == 1


def test_sigterm_ends_resumable_streams_at_once_and_gives_the_others_a_grace(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream, drain_seconds=3)
    client, old = connect(proxy), connect(proxy, OLD_REVISION)
    listening = client.listen()
    listening.wait_for_event_id()
    resumable, _ = start_flash(client, upstream, {"board": "a"})
    lucky, lucky_task = start_flash(old, upstream, {"board": "b"})
    unlucky, _ = start_flash(old, upstream, {"board": "c"})
    proxy.terminate()

    assert (resumable.response.wait_for_end(), resumable.answered) == ("clean", False)
    assert listening.response.wait_for_end() == "clean"
    assert outcome_and_repeat(client.call("flash", {"board": "d"})) == ("not_started", "safe")
    lucky_task.complete("just in time")
    assert lucky.text() == "just in time"
    assert outcome_and_repeat(unlucky) == ("still_running", "joins")
    assert (proxy.wait(), upstream.executions, upstream.cancels) == (0, 3, [])


def test_a_slow_tool_that_ends_within_the_grace_is_delivered_by_the_next_process(upstream, spawn_proxy, connect):
    proxy = spawn_proxy(upstream, keepalive_seconds=0.1, drain_seconds=20)
    call = connect(proxy).call("slow")
    call.wait_for_event_id()
    call.cut()
    proxy.terminate()
    wait_until(lambda: "draining" in proxy.log, "the drain")
    upstream.release()
    assert proxy.wait() == 0
    proxy.start()

    assert (call.text(), upstream.executions) == ("done", 1)


def test_polling_waits_for_the_client_only_if_it_needs_the_clients_credentials(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"alice-1": "alice", "alice-2": "alice", "service": "proxy"})
    proxy = start_proxy(
        upstream, upstreams={"own": {"url": upstream.url, "headers": {"Authorization": "Bearer service"}}}
    )
    alice = connect(proxy, token="alice-1")
    passed_through, waiting_task = start_flash(alice, upstream)
    configured, polled_task = start_flash(connect(proxy.url_of("own"), token="alice-1"), upstream)
    for call in (passed_through, configured):
        disconnect(call, proxy)
    proxy.stop()
    before = len(upstream.polls)
    proxy.start()
    polled_task.wait_for_poll(5)

    assert {poll.params["taskId"] for poll in upstream.polls[before + 2 :]} == {polled_task.id}
    upstream.expire("alice-1")
    alice.token = "alice-2"
    waiting_task.complete("flashed")
    assert (passed_through.text(), upstream.executions) == ("flashed", 2)


def test_a_cancel_is_not_sent_again_and_a_delivered_call_is_not_joined(upstream, proxy, client):
    delivered, finished_task = start_flash(client, upstream, {"board": "a"})
    finished_task.complete()
    delivered.answer()
    cancelled, stubborn_task = start_flash(client, upstream, {"board": "b"})
    stubborn_task.obeys_cancel = False
    cancelled.cancel()
    wait_until(lambda: stubborn_task.cancels, "tasks/cancel")
    proxy.restart()
    stubborn_task.wait_for_poll(3)
    start_flash(client, upstream, {"board": "a"})

    assert (len(upstream.cancels), upstream.executions) == (1, 3)


def test_a_deleted_session_stays_deleted(proxy, client):
    client.delete()
    proxy.restart()

    assert client.request("ping").response.status == 404
