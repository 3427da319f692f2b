"""Elicitation, sampling and roots, asked before a task or during one, of legacy and modern clients."""

import pytest

from mcp_task_proxy import limits
from tests.support import CONFIRMED, MODERN, both_eras, elicitation, text_of, text_result, wait_until
from tests.support.calls import verdict

ELICIT = "elicitation/create"
ABLE = {"elicitation": {}, "sampling": {}, "roots": {}}
HELLO = {"role": "user", "content": {"type": "text", "text": "Hello"}}
SAMPLING = {"method": "sampling/createMessage", "params": {"messages": [HELLO], "maxTokens": 10}}
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "Hi"}, "model": "small"}
ROOTS = {"method": "roots/list"}
ROOTED = {"roots": [{"uri": "file:///firmware"}]}
SIGN_IN = {"method": ELICIT, "params": {"mode": "url", "message": "Sign in", "url": "https://lab.example/login"}}
REFUSAL = {"code": -32603, "message": "Nobody is at the keyboard"}

each_kind = pytest.mark.parametrize(
    ("question", "answer"),
    [(elicitation(), CONFIRMED), (SAMPLING, SAMPLED), (ROOTS, ROOTED)],
    ids=["elicitation", "sampling", "roots"],
)
each_method = pytest.mark.parametrize(
    ("method", "params", "result"),
    [
        ("tools/call", {"name": "flash"}, text_result("done")),
        ("prompts/get", {"name": "review"}, {"messages": [HELLO]}),
        ("resources/read", {"uri": "lab://log"}, {"contents": [{"uri": "lab://log", "text": "ok"}]}),
    ],
    ids=["tool", "prompt", "resource"],
)


@pytest.fixture
def able(connect, proxy):
    return connect(proxy, capabilities=ABLE)


@pytest.fixture
def modern(connect, proxy):
    return connect(proxy, MODERN, capabilities=ABLE)


def needs(state="round-1", **questions):
    return {"resultType": "input_required", "inputRequests": questions, "requestState": state}


def asks_first(question, then):
    """A handler that wants `question` answered before it does `then`."""
    return lambda request: then(request) if "inputResponses" in request.params else needs(key=question)


def carry_on(client, asked, **responses):
    """A modern client's next round."""
    return client.call("flash", params={"requestState": asked["requestState"], "inputResponses": responses})


def answers_to(task):
    return wait_until(lambda: task.answers, "tasks/update")


# During a task, for a legacy client


@each_kind
def test_a_tasks_question_reaches_a_legacy_client_and_its_answer_the_task(able, upstream, question, answer):
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=question)
    request = call.wait_for(question["method"])
    assert request.get("params") == question.get("params")
    assert able.reply(request, answer).status == 202
    assert answers_to(task) == {"key": answer}
    task.complete("flashed")
    assert call.text() == "flashed"
    assert (upstream.executions, len(task.updates), upstream.rejections) == (1, 1, [])


def test_each_key_is_asked_once_however_the_answers_come(able, upstream):
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(first=elicitation("First?"), second=elicitation("Second?"))
    first, second = call.wait_for(ELICIT), call.wait_for(ELICIT, 1)
    task.wait_for_poll(2)
    able.reply(second, {"action": "decline"})
    assert answers_to(task) == {"second": {"action": "decline"}}
    task.wait_for_poll(2)
    able.reply(first, CONFIRMED)
    wait_until(lambda: task.status == "working")
    task.ask(third=elicitation("Third?"))
    able.reply(call.wait_for(ELICIT, 2), {"action": "cancel"})
    wait_until(lambda: task.status == "working")
    task.complete()
    call.result()
    assert [each["params"]["message"] for each in call.received(ELICIT)] == ["First?", "Second?", "Third?"]
    assert task.answers == {"first": CONFIRMED, "second": {"action": "decline"}, "third": {"action": "cancel"}}


def test_an_answered_key_that_the_upstream_still_lists_is_not_asked_again(able, upstream):
    upstream.intercept("tasks/update", lambda request: {})
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    able.reply(call.wait_for(ELICIT), CONFIRMED)
    wait_until(lambda: upstream.received("tasks/update"))
    task.wait_for_poll(3)
    task.complete()
    call.result()
    assert len(call.received(ELICIT)) == len(upstream.received("tasks/update")) == 1


@pytest.mark.parametrize("missed", [True, False])
def test_a_resumed_stream_repeats_a_question_only_if_it_was_missed(able, upstream, missed):
    call = able.call("flash")
    task = upstream.wait_for_task()
    before_the_question = call.wait_for_event_id()
    task.ask(key=elicitation())
    request = call.wait_for(ELICIT)
    call.cut()
    resumed = able.get(before_the_question if missed else call.last_event_id)
    assert resumed.status == 200
    task.wait_for_poll(2)
    able.reply(request, CONFIRMED)
    assert answers_to(task) == {"key": CONFIRMED}
    task.complete()
    resumed.wait_for_end()
    assert [message for message in resumed.messages if "method" in message] == ([request] if missed else [])


def test_a_question_is_still_answerable_after_a_restart(spawn_proxy, connect, upstream):
    proxy = spawn_proxy(upstream)
    client = connect(proxy, capabilities=ABLE)
    call = client.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    request = call.wait_for(ELICIT)
    proxy.restart()
    client.reply(request, CONFIRMED)
    assert answers_to(task) == {"key": CONFIRMED}
    task.complete("flashed")
    assert call.text() == "flashed"
    assert len(call.received(ELICIT)) == 1


def test_an_answer_outlasts_a_failed_update(able, upstream):
    upstream.intercept("tasks/update", lambda request: request.respond(503))
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    able.reply(call.wait_for(ELICIT), CONFIRMED)
    assert answers_to(task) == {"key": CONFIRMED}


def test_only_the_first_answer_of_the_session_that_was_asked_counts(able, connect, proxy, upstream):
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    request = call.wait_for(ELICIT)
    connect(proxy, token="another-caller").reply(request, CONFIRMED)
    task.wait_for_poll(2)
    able.reply(request, {"action": "decline"})
    able.reply(request, CONFIRMED)
    task.wait_for_poll(2)
    assert [update.params["inputResponses"] for update in task.updates] == [{"key": {"action": "decline"}}]


def test_a_task_that_stops_waiting_for_an_answer_still_delivers(able, upstream):
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    request = call.wait_for(ELICIT)
    task.complete("went ahead with the default")
    assert call.text() == "went ahead with the default"
    assert able.reply(request, CONFIRMED).status == 202
    assert task.updates == []


def test_a_repeat_that_rejoins_is_asked_the_open_question(able, upstream):
    first = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    first.wait_for(ELICIT)
    first.cancel("Request timed out")
    first.answer()
    able.reply(able.call("flash").wait_for(ELICIT), CONFIRMED)
    assert answers_to(task) == {"key": CONFIRMED}
    assert upstream.executions == 1


# When no answer can be had


@pytest.mark.parametrize(
    ("revision", "capabilities", "question", "lacking"),
    [
        ("2025-11-25", {}, elicitation(), "elicitation"),
        ("2025-11-25", {"elicitation": {}}, SAMPLING, "sampling"),
        ("2025-11-25", {"elicitation": {}}, ROOTS, "roots"),
        ("2025-11-25", {"elicitation": {}}, SIGN_IN, "URL elicitation"),
        ("2025-11-25", {"elicitation": {"url": {}}}, elicitation(), "form elicitation"),
        ("2025-11-25", ABLE, {"method": "vendor/ask"}, "vendor/ask"),
        (MODERN, {}, elicitation(), "elicitation"),
    ],
)
def test_a_client_that_cannot_answer_is_told_and_the_task_cancelled(
    connect, proxy, upstream, revision, capabilities, question, lacking
):
    call = connect(proxy, revision, capabilities=capabilities).call("flash")
    task = upstream.wait_for_task()
    task.ask(key=question)
    assert verdict(call)["outcome"] == "input_unavailable"
    assert lacking in call.text() and task.id in call.text()
    wait_until(lambda: task.status == "cancelled")
    assert (call.received(question["method"]), task.updates, len(task.cancels)) == ([], [], 1)


def test_an_error_for_an_answer_cancels_the_task_and_invents_no_consent(able, upstream):
    call = able.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    able.reply(call.wait_for(ELICIT), error=REFUSAL)
    assert verdict(call)["outcome"] == "input_unavailable"
    assert REFUSAL["message"] in call.text()
    wait_until(lambda: task.status == "cancelled")
    assert task.updates == []


@both_eras
def test_with_on_cancel_keep_an_unanswerable_task_is_left_waiting(start_proxy, connect, upstream, revision):
    call = connect(start_proxy(upstream, on_cancel="keep"), revision).call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    assert verdict(call)["outcome"] == "input_unavailable"
    task.wait_for_poll(2)
    assert (task.cancels, task.updates) == ([], [])


def test_a_call_held_as_json_says_that_it_cannot_carry_a_question(start_proxy, connect, upstream):
    call = connect(start_proxy(upstream, hold="json"), capabilities=ABLE).call("flash")
    task = upstream.wait_for_task()
    assert not call.response.is_stream
    task.ask(key=elicitation())
    assert verdict(call)["outcome"] == "input_unavailable"
    assert "hold" in call.text()


def test_a_task_that_never_stops_asking_is_cancelled(able, upstream, monkeypatch):
    monkeypatch.setattr(limits, "INPUT_ROUNDS", 3)
    call = able.call("flash")
    task = upstream.wait_for_task()
    for number in range(3):
        task.ask(**{f"key-{number}": elicitation()})
        able.reply(call.wait_for(ELICIT, number), CONFIRMED)
        wait_until(lambda: task.status == "working")
    task.ask(one_too_many=elicitation())
    assert verdict(call)["outcome"] == "input_unavailable"
    assert "limit of 3" in call.text() and len(call.received(ELICIT)) == 3
    wait_until(lambda: task.status == "cancelled")


# Before a task


@each_method
@each_kind
def test_a_legacy_client_answers_an_input_required_result(able, upstream, method, params, result, question, answer):
    upstream.methods[method] = asks_first(question, lambda request: result)
    call = able.request(method, params)
    able.reply(call.wait_for(question["method"]), answer)
    assert call.result() == result
    first, second = upstream.received(method)
    assert second.params == first.params | {"inputResponses": {"key": answer}, "requestState": "round-1"}
    assert first.id != second.id


def test_each_round_carries_only_its_own_answers_and_state(able, upstream):
    stateless = {"resultType": "input_required", "inputRequests": {"roots": ROOTS}}
    upstream.intercept(
        "tools/call",
        lambda request: needs("one", confirm=elicitation()),
        lambda request: {"resultType": "input_required", "requestState": "two"},
        lambda request: stateless,
    )
    call = able.call("flash")
    able.reply(call.wait_for(ELICIT), CONFIRMED)
    able.reply(call.wait_for("roots/list"), ROOTED)
    upstream.wait_for_task().complete("flashed")
    assert call.text() == "flashed"
    rounds = [request.params for request in upstream.received("tools/call")]
    assert [(each.get("requestState"), each.get("inputResponses")) for each in rounds] == [
        (None, None),
        ("one", {"confirm": CONFIRMED}),
        ("two", None),
        (None, {"roots": ROOTED}),
    ]


def test_a_key_used_before_the_task_can_be_asked_again_during_it(able, upstream):
    upstream.tool("flash", asks_first(elicitation("Start?"), upstream.create_task))
    call = able.call("flash")
    able.reply(call.wait_for(ELICIT), CONFIRMED)
    task = upstream.wait_for_task()
    task.ask(key=elicitation("Overwrite?"))
    able.reply(call.wait_for(ELICIT, 1), {"action": "decline"})
    assert answers_to(task) == {"key": {"action": "decline"}}


@each_method
@pytest.mark.parametrize("capabilities", [{}, ABLE], ids=["lacks the capability", "answers with an error"])
def test_a_request_whose_question_goes_unanswered_is_not_sent_again(
    connect, proxy, upstream, capabilities, method, params, result
):
    upstream.methods[method] = asks_first(elicitation(), lambda request: result)
    client = connect(proxy, capabilities=capabilities)
    call = client.request(method, params)
    if capabilities:
        client.reply(call.wait_for(ELICIT), error=REFUSAL)
    if method == "tools/call":
        assert verdict(call)["outcome"] == "input_unavailable"
    else:
        assert "asked for input" in call.error()["message"]
    assert len(upstream.received(method)) == 1


def test_a_server_that_never_stops_asking_for_another_round_is_given_up_on(able, upstream, monkeypatch):
    monkeypatch.setattr(limits, "INPUT_ROUNDS", 3)
    upstream.tool("flash", lambda request: {"resultType": "input_required", "requestState": "again"})
    result = able.call("flash").result()
    assert result["isError"] and "limit of 3" in text_of(result)
    assert upstream.executions == 4


@each_method
def test_a_modern_client_runs_the_servers_own_rounds_itself(modern, upstream, method, params, result):
    upstream.methods[method] = asks_first(elicitation(), lambda request: result)
    assert modern.request(method, params).result() == needs(key=elicitation())
    next_round = {"requestState": "round-1", "inputResponses": {"key": CONFIRMED}}
    assert modern.request(method, params | next_round).result() == {"resultType": "complete", **result}
    assert upstream.received(method)[1].params.items() >= next_round.items()


# During a task, for a modern client


@each_kind
def test_a_modern_clients_request_state_leads_back_to_the_same_task(modern, upstream, question, answer):
    call = modern.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=question)
    asked = call.result()
    assert (asked["resultType"], asked["inputRequests"]) == ("input_required", {"key": question})
    call = carry_on(modern, asked, key=answer)
    assert answers_to(task) == {"key": answer}
    task.complete("flashed")
    assert call.result() == text_result("flashed", resultType="complete")
    assert upstream.executions == 1


def test_a_modern_client_is_asked_again_for_what_it_left_out(modern, upstream):
    call = modern.call("flash")
    task = upstream.wait_for_task()
    task.ask(confirm=elicitation(), roots=ROOTS)
    asked = carry_on(modern, call.result(), confirm=CONFIRMED, unasked=CONFIRMED).result()
    assert asked["inputRequests"] == {"roots": ROOTS}
    carry_on(modern, asked, roots=ROOTED)
    wait_until(lambda: task.status == "working")
    assert task.answers == {"confirm": CONFIRMED, "roots": ROOTED}


def test_a_request_state_is_useless_to_another_caller(start_upstream, start_proxy, connect):
    upstream = start_upstream(tokens={"a": "alice", "a-refreshed": "alice", "b": "bob"})
    proxy = start_proxy(upstream)
    alice, bob = (connect(proxy, MODERN, capabilities=ABLE, token=token) for token in "ab")
    call = alice.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    refused = carry_on(bob, call.result(), key=CONFIRMED)
    assert refused.result()["isError"] and task.id.encode() not in refused.response.body
    alice.token = "a-refreshed"
    carry_on(alice, call.result(), key={"action": "decline"})
    assert answers_to(task) == {"key": {"action": "decline"}}
    assert upstream.executions == 1


@pytest.mark.parametrize("spoil", [lambda state: state[:-1], lambda state: state.partition(".")[0]])
def test_a_damaged_request_state_answers_nothing_and_starts_nothing(modern, upstream, spoil):
    call = modern.call("flash")
    task = upstream.wait_for_task()
    task.ask(key=elicitation())
    damaged = {"requestState": spoil(call.result()["requestState"])}
    assert carry_on(modern, damaged, key=CONFIRMED).result()["isError"]
    assert (upstream.executions, task.updates) == (1, [])


# Real clients


@pytest.mark.parametrize("name", ["mcp-1.16", "mcp-2", "mcp-2-modern", "typescript"])
def test_a_real_client_confirms_in_the_middle_of_a_real_task(hardware, board, start_proxy, start_client, name):
    arguments = {"board": board, "seconds": 0.2}
    outcome = start_client(name, start_proxy(hardware), "erase_board", arguments, elicitation=CONFIRMED).outcome()
    assert outcome.succeeded and outcome.text == f"Erased {board}"
    assert len(outcome.elicitations) == 1
    assert hardware.operations(board) == ["finished"]
