"""What a response does, second by second."""

import pytest

from mcp_task_proxy.core import answers
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.record import Closing
from tests.core.script import COMPLETED, MODERN, OLD, RESUMING, Script, known_as, task, ticket, transcript

PYTHON_1 = known_as("mcp", "python-httpx/0.29.0", RESUMING)
PYTHON_2 = known_as("mcp", "python-httpx2/2.18.2", RESUMING)
PYTHON_2_MODERN = known_as("mcp", "python-httpx2/2.18.2", MODERN)
ADK = known_as("google-adk", "google-adk/2.17.1", RESUMING)
AI_SDK_2 = known_as("ai-sdk-mcp-client", "ai-sdk/2.0.108", MODERN)
JAVA = known_as("app", "Java-http-client/21", RESUMING)

BEGIN = "0 s: hold, commit, begin events"
LARGE = 3_000_000
LIMITED = {"max_stream_seconds": 600}


def test_a_quick_answer_is_plain_and_never_stored():
    assert transcript(Script(), {0.5: COMPLETED}) == ["0.5 s: deliver"]


def test_a_task_is_stored_before_the_first_byte():
    assert transcript(Script(**PYTHON_2), {0.1: on.TaskCreated(task()), 12: COMPLETED}) == [
        "0.1 s: hold, commit, begin events",
        "10.1 s: keep alive",
        "12 s: probe",
        "12.1 s: deliver",
    ]


def test_a_slow_call_with_no_task_begins_after_the_grace():
    lines = transcript(Script(**PYTHON_2), {3: COMPLETED}, **LIMITED)
    assert lines == ["2 s: hold, commit, begin events", "3 s: deliver"]


@pytest.mark.parametrize(
    ("client", "settings"), [({"revision": OLD}, {}), ({}, {}), (PYTHON_2, {}), (PYTHON_2, {"hold": "json"})]
)
def test_the_line_is_checked_before_an_answer(client, settings):
    assert transcript(Script(**client).with_task(), {4: COMPLETED}, **settings)[1:] == ["4 s: probe", "4.1 s: deliver"]


def test_a_resuming_client_inside_a_known_limit_needs_no_check():
    assert transcript(Script(**PYTHON_2).with_task(), {4: COMPLETED}, **LIMITED) == [BEGIN, "4 s: deliver"]


def test_a_young_response_needs_no_check():
    assert transcript(Script(revision=OLD).with_task(), {0.3: COMPLETED}) == [BEGIN, "0.3 s: deliver"]


@pytest.mark.parametrize(
    ("client", "ending"),
    [
        pytest.param({}, "commit, rotate", id="resumes"),
        pytest.param(AI_SDK_2, "round, commit, dismiss", id="continues"),
        pytest.param(AI_SDK_2 | {"round": 10}, "handed off, commit, dismiss", id="has had its rounds"),
        pytest.param(JAVA, "handed off, commit, dismiss", id="does neither"),
        pytest.param({"revision": OLD}, "handed off, commit, dismiss", id="too old"),
    ],
)
def test_a_stream_that_must_end_takes_the_first_way_that_works(client, ending):
    assert transcript(Script(**client).with_task(), max_stream_seconds=8) == [BEGIN, f"7 s: {ending}"]


def test_a_deadline_is_met_with_a_round_where_that_restarts_it():
    assert transcript(Script(**PYTHON_2_MODERN).with_task(), client_deadline_seconds=10)[1:] == [
        "8.5 s: round, commit, dismiss"
    ]


def test_the_operators_deadline_for_a_client_beats_the_general_one():
    script = Script(client=Client(deadline=10)).with_task()
    assert transcript(script, client_deadline_seconds=300)[1:] == ["8.5 s: handed off, commit, dismiss"]


@pytest.mark.parametrize(
    ("client", "may_resend", "ending"),
    [
        (PYTHON_2_MODERN, False, "round, commit, dismiss"),
        (ADK, True, "resend, commit, dismiss"),
        (ADK, False, "handed off, commit, dismiss"),
        (PYTHON_2, True, "handed off, commit, dismiss"),
    ],
)
def test_an_event_that_the_client_would_refuse_is_not_sent(client, may_resend, ending):
    script = Script(**client).with_task()
    lines = transcript(script, {3: COMPLETED}, size=LARGE, has_other_requests=not may_resend, **LIMITED)
    assert lines == [BEGIN, f"3 s: {ending}"]
    assert script.call.awaited

    script.attach("repeat", **client, joined=True)
    assert transcript(script, ticket_id="repeat", size=LARGE) == ["0 s: deliver"]


@pytest.mark.parametrize(("findable", "kind"), [(True, "error"), (False, "result")])
def test_a_client_is_made_to_send_again_only_if_that_will_join(findable, kind):
    script = Script(**ADK).with_task()
    script.then(COMPLETED, on.Closed("first", Closing.RESEND))
    assert list(answers.closing(script.call, script.call.newest, findable=findable)) == [kind]


@pytest.mark.parametrize(("ready", "sent"), [(4, 4), (4.9, 5.75), (5.5, 5.75), (6, 6), (30.1, 34.5), (301, 345)])
def test_a_result_just_past_a_silent_deadline_waits_for_the_retry(ready, sent):
    assert transcript(Script(**PYTHON_1).with_task(), {ready: COMPLETED}, **LIMITED)[-1] == f"{sent} s: deliver"


def test_the_wait_ends_when_the_retry_joins():
    retry = on.Attached(ticket("retry", **PYTHON_1), 1, "a")
    assert transcript(Script(**PYTHON_1).with_task(), {30.1: COMPLETED, 31: retry}, **LIMITED)[-1] == "31 s: deliver"


def test_a_stated_deadline_switches_the_wait_off():
    lines = transcript(Script(**PYTHON_1).with_task(), {5.2: COMPLETED}, client_deadline_seconds=300, **LIMITED)
    assert lines[-1] == "5.2 s: deliver"


REDIRECT = {"hold": "redirect", "max_stream_seconds": 30}


def test_a_hop_waits_in_silence():
    assert transcript(Script(revision=OLD), **REDIRECT) == ["2 s: hold", "29 s: commit, redirect"]


def test_a_modern_client_that_may_not_resume_gets_hops():
    go = known_as("app", "Go-http-client/1.1", MODERN)
    assert transcript(Script(**go).with_task(), **REDIRECT) == ["29 s: commit, redirect"]


def test_a_hop_answers_plainly():
    assert transcript(Script(revision=OLD).with_task(), {20: COMPLETED}, **REDIRECT) == ["20 s: deliver"]


@pytest.mark.parametrize(("ready", "step"), [(3, "deliver"), (20, "commit, redirect")])
def test_a_large_answer_gets_a_fresh_hop(ready, step):
    lines = transcript(Script(revision=OLD).with_task(), {ready: COMPLETED}, size=LARGE, **REDIRECT)
    assert lines == [f"{ready} s: {step}"]


def test_a_question_turns_a_hop_into_a_stream():
    happenings = {3: on.Reported(task(asks=["sure"])), 3.5: COMPLETED}
    assert transcript(Script(revision=OLD).with_task(), happenings, **REDIRECT)[0] == (
        "3 s: hold, commit, begin events, commit, ask sure"
    )


def test_the_last_hop_is_a_stream():
    script = Script(revision=OLD, client=Client(redirects=1)).with_task()
    script.rotate()
    script.resume()
    assert transcript(script, **REDIRECT)[::3] == [BEGIN, "29 s: handed off, commit, dismiss"]


@pytest.mark.parametrize("client", [JAVA, {}], ids=["follows none", "resumes"])
def test_other_clients_get_a_stream_in_place_of_hops(client):
    assert transcript(Script(**client).with_task(), **REDIRECT)[0] == BEGIN


@pytest.mark.parametrize(
    ("client", "settings", "closing"),
    [
        ({"revision": MODERN}, {}, "asked"),
        ({"abilities": ()}, {}, "unanswerable"),
        ({}, {"hold": "json"}, "unanswerable"),
    ],
)
def test_a_question_that_cannot_be_pushed_ends_the_request(client, settings, closing):
    lines = transcript(Script(**client).with_task(), {3: on.Reported(task(asks=["sure"]))}, **settings)
    assert lines[1:] == [f"3 s: {closing}, commit, dismiss"]


def test_a_parked_call_asks_its_client_back_and_in_the_end_says_so():
    script = Script().with_task()
    assert transcript(script, {0.5: on.CredentialsRefused()}) == [BEGIN, "1 s: commit, rotate"]
    assert transcript(script.after(30))[0].endswith("out of contact, commit, dismiss")


def test_a_stream_that_the_client_has_replaced_ends():
    script = Script().with_task()
    assert transcript(script, {3: on.Attached(script.call.newest, 2, "b")}) == [BEGIN, "3 s: quit"]
