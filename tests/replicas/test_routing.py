"""No sticky routing: any request may land on any replica."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import CONFIRMED, MODERN, OLD_REVISION, both_eras, elicitation, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, rejoined_text, resume, start_flash, wait_for_ending
from tests.support.protocol import LOG_LEVEL

ASKABLE = {"elicitation": {}}


@both_eras
def test_a_resume_lands_on_any_replica(upstream, start_replicas, start_gateway, connect, revision):
    replicas = start_replicas(3, max_stream_seconds=0.3)
    gateway = start_gateway(*replicas)
    call, task = start_flash(connect(gateway, revision), upstream)
    call.follow_until(lambda: len(call.responses) > 6, "six streams")
    task.complete("flashed")

    assert (call.text(), upstream.executions, upstream.cancels) == ("flashed", 1, [])
    assert {passage.backend for passage in gateway.passages if passage.resumes} == set(replicas)


def test_a_result_is_replayed_by_any_replica(upstream, replicas, connect):
    client = connect(replicas[0])
    call, task = start_flash(client, upstream)
    first_id = call.wait_for_event_id()
    task.complete("flashed")
    answer = call.answer()
    task.forget()
    replay = client.get(first_id, url=replicas[1].url)

    assert (replay.wait_for_end(), replay.messages) == ("clean", [answer])


def test_a_slow_tool_without_a_task_is_resumed_on_another_replica(upstream, start_replicas, connect):
    here, there = start_replicas(keepalive_seconds=0.1)
    call = connect(here).call("slow")
    call.wait_for_event_id()
    disconnect(call, here)
    resume(call, url=there.url)
    upstream.release()

    assert (call.text(), upstream.executions) == ("done", 1)


def test_a_cancel_lands_on_any_replica(upstream, replicas, connect):
    here, there = replicas
    call, task = start_flash(connect(here), upstream)
    task.obeys_cancel = False
    call.cancel(url=there.url)

    assert outcome_and_repeat(call) == ("cancelled", "runs_again")
    wait_until(lambda: task.cancels, "tasks/cancel")
    task.wait_for_poll(5)
    assert len(task.cancels) == 1


def test_a_cancel_on_another_replica_waits_for_the_task_id(upstream, replicas, connect):
    here, there = replicas
    upstream.tool("flash", lambda request: None)
    call = connect(here).call("flash")
    request = upstream.wait_for_call()
    call.cancel(url=there.url)
    assert outcome_and_repeat(call) == ("cancelled", "runs_again")
    request.result(upstream.create_task(request).handle())

    assert len(wait_until(lambda: upstream.cancels, "tasks/cancel")) == 1


def test_an_answer_to_an_elicitation_lands_on_any_replica(upstream, replicas, connect):
    here, there = replicas
    client = connect(here, capabilities=ASKABLE)
    call, task = start_flash(client, upstream)
    task.ask(go=elicitation())
    client.reply(call.wait_for("elicitation/create"), CONFIRMED, url=there.url)

    assert wait_until(lambda: task.answers, "the answer") == {"go": CONFIRMED}
    task.complete("flashed")
    assert (call.text(), len(task.updates), len(call.received("elicitation/create"))) == ("flashed", 1, 1)


def test_a_modern_clients_answer_lands_on_any_replica(upstream, replicas, connect):
    here, there = replicas
    client = connect(here, MODERN, capabilities=ASKABLE)
    call, task = start_flash(client, upstream)
    task.ask(go=elicitation())
    answers = {"requestState": call.result()["requestState"], "inputResponses": {"go": CONFIRMED}}
    next_round = client.call("flash", params=answers, url=there.url)

    assert wait_until(lambda: task.answers, "the answer") == {"go": CONFIRMED}
    task.complete("flashed")
    assert (next_round.text(), upstream.executions) == ("flashed", 1)


@pytest.mark.parametrize("revision", [OLD_REVISION, MODERN])
def test_a_repeat_lands_on_any_replica(upstream, start_replicas, connect, revision):
    replicas = start_replicas(3, client_deadline_seconds=1)
    client = connect(replicas[0], revision)
    for replica in replicas:
        assert outcome_and_repeat(client.call("flash", url=replica.url)) == ("still_running", "joins")
    upstream.wait_for_task().complete("flashed")

    assert (rejoined_text(client.call("flash")), upstream.executions) == ("flashed", 1)


def test_twins_and_later_calls_run_whichever_replica_they_land_on(upstream, replicas, connect):
    here, there = replicas
    client = connect(here)
    twins = [start_flash(client, upstream, url=replica.url) for replica in replicas]
    for number, (call, task) in enumerate(twins):
        task.complete(f"twin {number}")
        assert call.text() == f"twin {number}"
    for replica in (here, there, here):
        call, task = start_flash(client, upstream, url=replica.url)
        task.complete("later")
        assert call.text() == "later"


def test_a_call_made_after_a_replica_other_than_the_poller_answered_runs(upstream, replicas, connect):
    here, there = replicas
    client = connect(here)
    call, task = start_flash(client, upstream)
    disconnect(call, here)
    task.complete("first")
    wait_for_ending(here)
    call.resume(url=there.url)
    assert call.text() == "first"
    later = client.call("flash")
    wait_until(lambda: later.answered or upstream.executions == 2)

    assert upstream.executions == 2, later.text()


def test_another_caller_is_refused_by_every_replica(upstream, replicas, connect):
    upstream.tokens = {"alice-1": "alice", "bob-1": "bob"}
    here, there = replicas
    alice = connect(here, token="alice-1")
    call, task = start_flash(alice, upstream)
    as_bob = {"url": there.url, "headers": {"Authorization": "Bearer bob-1"}}
    call.cancel(**as_bob)
    attempt = alice.get(call.wait_for_event_id(), **as_bob)

    assert (attempt.wait_for_end(), attempt.messages) == ("clean", [])
    task.wait_for_poll(8)
    task.complete("flashed")
    assert (call.text(), task.cancels) == ("flashed", [])


def test_a_session_changed_on_one_replica_is_changed_on_all(upstream, replicas, connect):
    here, there = replicas
    client = connect(here)
    client.request("logging/setLevel", {"level": "debug"}, url=there.url).result()
    client.call("echo").result()
    assert upstream.calls[0].meta.get(LOG_LEVEL) == "debug"

    client.delete(url=there.url)
    assert client.request("ping").response.status == 404


def test_a_subscription_made_on_one_replica_reaches_the_stream_on_another(upstream, replicas, connect):
    here, there = replicas
    upstream.discovery["capabilities"]["resources"] = {"subscribe": True}
    client = connect(here)
    listening = client.listen()
    listening.wait_for_event_id()
    client.request("resources/subscribe", {"uri": "board://a"}, url=there.url).result()
    wait_until(lambda: any("resourceSubscriptions" in each.params["notifications"] for each in upstream.listeners))
    upstream.publish("notifications/resources/updated", uri="board://a")

    assert listening.wait_for("notifications/resources/updated")["params"] == {"uri": "board://a"}


def test_subscriptions_made_in_parallel_are_all_kept(upstream, replicas, connect):
    upstream.discovery["capabilities"]["resources"] = {"subscribe": True}
    client = connect(replicas[0])
    uris = [f"board://{number}" for number in range(8)]
    with ThreadPoolExecutor(len(uris)) as pool:
        list(pool.map(lambda uri: client.request("resources/subscribe", {"uri": uri}).result(), uris))
    client.listen()

    (listener,) = wait_until(lambda: upstream.listeners)
    assert listener.params["notifications"]["resourceSubscriptions"] == uris


def test_a_session_busy_on_another_replica_is_not_the_one_dropped(upstream, start_replicas, connect):
    here, there = start_replicas(max_sessions=2)
    busy = connect(there)
    start_flash(busy, upstream, url=here.url)
    idle = connect(there)
    connect(there)
    wait_until(lambda: 404 in (each.request("ping", url=here.url).response.status for each in (busy, idle)))

    assert busy.request("ping").response.status == 200
