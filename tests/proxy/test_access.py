"""Who may reach a held call, while tokens are refreshed and expire."""

import pytest

from tests.support import CONFIRMED, MODERN, both_eras, elicitation, wait_until
from tests.support.calls import (
    disconnect,
    outcome_and_repeat,
    rejoined_text,
    repeat_flash,
    resume,
    start_flash,
    wait_for_ending,
)
from tests.support.raw_client import Call

NO_SUCH_CALL = ("unknown", "runs_again")


@pytest.fixture
def upstream(start_upstream):
    return start_upstream(tokens={"alice-1": "alice", "alice-2": "alice", "bob-1": "bob"})


@pytest.fixture
def alice(proxy, connect):
    return connect(proxy, token="alice-1", capabilities={"elicitation": {}})


@pytest.fixture(params=["own session", "alice's session", "modern"])
def bob(request, proxy, connect, alice):
    bob = connect(proxy, MODERN if request.param == "modern" else alice.revision, token="bob-1")
    if request.param == "alice's session":
        bob.session_id = alice.session_id
    return bob


def resume_as(client, call):
    return Call(client, call.id, client.get(call.wait_for_event_id()))


def last_token(task):
    return task.polls[-1].headers["authorization"].removeprefix("Bearer ")


def expire(upstream, token):
    """Expire a token, and wait for a poll to be refused."""
    upstream.expire(token)
    wait_until(lambda: any(poll.status == 401 for poll in upstream.polls), "a refused poll")


def assert_undisturbed(call, task):
    task.wait_for_poll(3)
    assert (task.status, last_token(task)) == ("working", "alice-1")
    task.complete("flashed")
    assert (call.text(), task.cancels) == ("flashed", [])


def test_another_caller_cannot_resume_a_running_call(upstream, alice, bob):
    call, task = start_flash(alice, upstream)
    attempt = resume_as(bob, call)

    assert outcome_and_repeat(attempt) == NO_SUCH_CALL
    assert task.id.encode() not in attempt.response.body
    assert_undisturbed(call, task)
    assert len(call.responses) == 1


def test_another_caller_cannot_replay_a_result(upstream, proxy, alice, bob):
    call, task = start_flash(alice, upstream)
    disconnect(call, proxy)
    task.complete("flashed")
    wait_for_ending(proxy)
    attempt = Call(bob, call.id, bob.get(call.last_event_id))

    assert outcome_and_repeat(attempt) == NO_SUCH_CALL
    assert b"flashed" not in attempt.response.body
    assert call.text() == "flashed"


def test_another_caller_cannot_join_a_call(upstream, proxy, alice, bob):
    call, task = start_flash(alice, upstream)
    disconnect(call, proxy)
    own_call, own_task = start_flash(bob, upstream, id="bob")
    own_task.complete("bob's")

    assert own_call.text() == "bob's"
    assert_undisturbed(call, task)


def test_another_caller_cannot_cancel_a_call(upstream, alice, bob):
    call, task = start_flash(alice, upstream)
    bob.notify("notifications/cancelled", {"requestId": call.id})

    assert_undisturbed(call, task)


def test_another_session_of_the_same_caller_cannot_cancel_by_request_id(upstream, proxy, alice, connect):
    call, task = start_flash(alice, upstream)
    connect(proxy, token="alice-1").notify("notifications/cancelled", {"requestId": call.id})

    assert_undisturbed(call, task)


def test_another_caller_cannot_answer_a_question(upstream, alice, bob):
    call, task = start_flash(alice, upstream)
    task.ask(go=elicitation())
    question = call.wait_for("elicitation/create")
    bob.reply(question, CONFIRMED)
    task.wait_for_poll(3)
    alice.reply(question, {"action": "decline"})

    assert wait_until(lambda: task.answers, "an answer") == {"go": {"action": "decline"}}


@pytest.mark.parametrize("token", [None, "made-up"])
def test_a_resume_without_valid_credentials_is_challenged_and_changes_nothing(upstream, alice, token):
    call, task = start_flash(alice, upstream)
    response = alice.get(call.wait_for_event_id(), headers={"Authorization": token and f"Bearer {token}"})

    assert (response.status, response.headers["www-authenticate"][:6]) == (401, "Bearer")
    assert_undisturbed(call, task)


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        pytest.param({}, {"X-Api-Key": "a"}, {"X-Api-Key": "b"}, id="api-key"),
        pytest.param({}, {"X-Api-Key": "a"}, {}, id="none-is-a-value"),
        pytest.param({"identity_headers": ["X-User"]}, {"X-User": "a"}, {"X-User": "b"}, id="configured"),
    ],
)
def test_identity_headers_part_callers_whom_the_upstream_does_not(
    start_upstream, start_proxy, connect, settings, first, second
):
    upstream = start_upstream()
    proxy = start_proxy(upstream, **settings)
    call, _ = start_flash(connect(proxy, headers=first), upstream)
    disconnect(call, proxy)
    other = connect(proxy, headers=second)

    assert outcome_and_repeat(Call(other, call.id, other.get(call.last_event_id))) == NO_SUCH_CALL
    start_flash(other, upstream)
    assert upstream.executions == 2


def test_the_upstream_parts_callers_whom_identity_headers_do_not(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, identity_headers=["X-User"])
    call, task = start_flash(connect(proxy, token="alice-1"), upstream)
    disconnect(call, proxy)
    _, own_task = start_flash(connect(proxy, token="bob-1"), upstream)

    assert own_task.request.caller == "bob"
    assert_undisturbed(call, task)


@both_eras
def test_holders_of_the_proxys_own_tokens_are_kept_apart(upstream, start_proxy, connect, revision):
    lab = {"url": upstream.url, "headers": {"Authorization": "Bearer alice-1"}}
    proxy = start_proxy(upstreams={"lab": lab}, auth_tokens=["token-of-team-a", "token-of-team-b"])
    call, task = start_flash(connect(proxy.url_of("lab"), revision, token="token-of-team-a"), upstream)
    disconnect(call, proxy)
    other = connect(proxy.url_of("lab"), revision, token="token-of-team-b")

    assert outcome_and_repeat(Call(other, call.id, other.get(call.last_event_id))) == NO_SUCH_CALL
    start_flash(other, upstream)
    assert_undisturbed(call, task)


@both_eras
def test_a_resume_with_a_refreshed_token_takes_over_the_polling(upstream, proxy, connect, revision):
    client = connect(proxy, revision, token="alice-1")
    call, task = start_flash(client, upstream)
    disconnect(call, proxy)
    client.token = "alice-2"
    resume(call)
    task.wait_for_poll(2)

    assert last_token(task) == "alice-2"
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)


def test_any_request_of_the_session_brings_its_refreshed_token(upstream, alice):
    call, task = start_flash(alice, upstream)
    alice.token = "alice-2"
    alice.request("ping").result()
    wait_until(lambda: [poll.headers["authorization"] for poll in task.polls].count("Bearer alice-2") > 2)
    upstream.expire("alice-1")
    task.complete("flashed")

    assert (call.text(), len(call.responses)) == ("flashed", 1)


def test_a_refreshed_token_can_cancel(upstream, alice):
    call, task = start_flash(alice, upstream)
    expire(upstream, "alice-1")
    alice.token = "alice-2"
    call.cancel()

    assert len(wait_until(lambda: task.cancels, "tasks/cancel")) == 1


@both_eras
def test_an_attached_client_is_asked_back_when_its_token_expires(upstream, proxy, connect, revision):
    client = connect(proxy, revision, token="alice-1")
    call, task = start_flash(client, upstream)
    client.token = "alice-2"
    expire(upstream, "alice-1")
    task.complete("flashed")

    assert (call.text(), upstream.executions, upstream.cancels) == ("flashed", 1, [])


def test_an_expired_token_parks_the_call_until_its_client_returns(upstream, proxy, alice, connect):
    call, task = start_flash(alice, upstream)
    disconnect(call, proxy)
    expire(upstream, "alice-1")
    _, clock = start_flash(connect(proxy, token="bob-1"), upstream)
    clock.wait_for_poll(8)

    assert [poll.status for poll in upstream.polls].count(401) == 1
    alice.token = "alice-2"
    repeat = repeat_flash(alice, proxy)
    task.complete("flashed")
    assert rejoined_text(repeat) == "flashed"


def test_a_client_that_resumes_with_its_expired_token_is_challenged(upstream, proxy, alice):
    call, task = start_flash(alice, upstream)
    disconnect(call, proxy)
    expire(upstream, "alice-1")

    def is_challenged():
        response = call.resume()
        response.wait_for_end()
        return response.status == 401

    wait_until(is_challenged, "a challenge, without which a client never refreshes", timeout=8)
    alice.token = "alice-2"
    resume(call)
    task.complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)


@pytest.mark.parametrize("poll", [lambda request: request.respond(503), lambda request: {}], ids=["503", "no status"])
def test_a_newcomer_is_neither_admitted_nor_run_while_the_upstream_cannot_vouch_for_it(upstream, proxy, alice, poll):
    call, task = start_flash(alice, upstream)
    disconnect(call, proxy)
    serve_polls = upstream.methods["tasks/get"]
    upstream.methods["tasks/get"] = poll
    alice.token = "alice-2"

    assert outcome_and_repeat(alice.call("flash")) == ("not_started", "safe")
    assert (call.resume().wait_for_end(), call.answered) == ("clean", False)
    task.complete("flashed")
    upstream.methods["tasks/get"] = serve_polls
    assert (call.text(), upstream.executions) == ("flashed", 1)


def test_a_parked_modern_call_promises_no_join_since_a_new_token_is_a_new_caller(upstream, start_proxy, connect):
    proxy = start_proxy(upstream, hold="json", client_deadline_seconds=2)
    upstream.intercept("tasks/get", lambda request: request.respond(401))
    call = connect(proxy, MODERN, token="alice-1").call("flash")

    assert outcome_and_repeat(call) == ("still_running", "runs_again")


def test_an_answer_from_an_unconfirmed_caller_promises_no_join(upstream, proxy, connect):
    client = connect(proxy, MODERN, capabilities={"elicitation": {}}, token="alice-1")
    call, task = start_flash(client, upstream)
    task.ask(go=elicitation())
    answers = {"requestState": call.result()["requestState"], "inputResponses": {"go": CONFIRMED}}
    upstream.methods["tasks/get"] = lambda request: request.respond(503)
    client.token = "alice-2"

    assert outcome_and_repeat(client.call("flash", params=answers)) == ("out_of_contact", "runs_again")
