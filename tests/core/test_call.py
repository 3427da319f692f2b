"""What events do to a call, and what a replica then owes it."""

from math import inf

import pytest
from msgspec.structs import replace

from mcp_task_proxy.core import duties
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.call import Effect
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.record import Closing, Outcome, Phase, Reason
from tests.core.script import COMPLETED, FORM, MODERN, START, YES, Script, task

ALONE = duties.Standing("a", frozenset("a"), in_touch_since=0, has_credentials=True, has_client=False)


def test_a_quick_call_asks_for_no_save_and_a_held_one_does():
    assert Script().then(on.Sent(), COMPLETED) == (Effect.REPORT,)
    assert Script().with_task().then(COMPLETED) == (Effect.SAVE, Effect.REPORT)


def test_a_poll_that_shows_nothing_new_has_no_effects():
    assert Script().with_task().then(on.Reported(task())) == ()


def test_a_call_with_a_task_cannot_be_sent_again_and_a_finished_one_cannot_change():
    script = Script().with_task()
    assert script.then(on.Sent()) == ()
    assert script.then(COMPLETED, on.Ended(Outcome.VANISHED)) == ()


def test_a_dead_senders_call_is_unknown_and_a_dead_pollers_goes_on():
    slow, flash = Script(), Script().with_task()
    for script in (slow, flash):
        script.then(on.Adopted("b"))
    assert (slow.call.outcome, flash.call.outcome, flash.call.poller) == (Outcome.UNKNOWN, None, "b")


def test_only_the_newest_ticket_takes_delivery():
    script = Script().with_task()
    script.attach("repeat")
    script.then(COMPLETED, on.Closed("first", Closing.DELIVERED))
    assert script.call.awaited
    script.then(on.Closed("repeat", Closing.DELIVERED))
    assert script.call.settled


@pytest.mark.parametrize(("later", "awaited"), [(Closing.TIMED_OUT, True), (Closing.WITHDRAWN, False)])
def test_a_timeout_that_crossed_the_result_takes_the_delivery_back(later, awaited):
    script = Script().with_task()
    script.then(COMPLETED, on.Closed("first", Closing.DELIVERED), on.Closed("first", later))
    assert script.call.awaited == awaited


@pytest.mark.parametrize(
    ("first_does", "session", "is_cancelled"),
    [
        (lambda _: None, "two", False),
        (Script.rotate, "two", False),
        (Script.cut, "two", True),
        (lambda _: None, "one", True),
    ],
    ids=["attached", "between streams", "gone", "same session"],
)
def test_a_joiners_cancel_counts_only_if_nobody_else_waits(first_does, session, is_cancelled):
    script = Script().with_task()
    first_does(script)
    script.attach("joiner", session=session)
    script.cancel("joiner")
    assert script.call.owes_cancel == is_cancelled


def test_after_a_joiner_has_left_the_first_client_speaks_again():
    script = Script().with_task()
    script.attach("joiner", session="two")
    script.cancel("joiner")
    script.cancel("first")
    assert script.call.owes_cancel


def test_a_call_that_every_client_has_left_still_has_a_newest_ticket():
    script = Script().with_task()
    script.attach("joiner", session="two")
    script.then(on.Closed("joiner", Closing.LEFT), on.Closed("first", Closing.LEFT))
    assert script.call.newest.id == "joiner"


def test_a_task_is_missing_from_the_first_miss_until_it_is_reported():
    script = Script().with_task()
    script.then(on.Missed())
    assert (script.after(3).then(on.Missed()), script.call.missing_since) == ((), START)
    script.then(on.Reported(task()))
    assert not script.call.missing_since


def test_an_operators_cancel_waits_to_be_heard_of_and_a_clients_own_does_not():
    ordered, own = Script().with_task(), Script().with_task()
    ordered.then(on.CancelOrdered(), on.Ended(Outcome.CANCELLED))
    own.cancel()
    assert (ordered.call.awaited, own.call.awaited) == (True, False)


@pytest.mark.parametrize(("survived", "limit"), [(0, 1), (10, 9), (20, 18)])
def test_a_gateways_limit_is_learned_from_the_last_write_that_survived(survived, limit):
    script = Script().with_task()
    script.after(survived + 10).cut(survived=survived)
    script.resume(after_cut=True)
    assert script.call.stream_limit == limit


def test_an_answer_to_an_earlier_round_is_no_consent_to_a_later_one():
    script = Script()
    script.then(on.Sent(), on.InputRequired({"sure": FORM}))
    (earlier,) = script.call.questions
    script.then(on.Answered(earlier.ref, YES), on.Sent(), on.InputRequired({"sure": FORM}))
    assert script.then(on.Answered(earlier.ref, YES)) == ()


def test_a_withdrawn_question_takes_no_answer():
    script = Script().with_task()
    script.then(on.Reported(task(asks=["sure"])))
    (question,) = script.call.questions
    script.then(on.Reported(task()))
    assert script.then(on.Answered(question.ref, YES)) == ()


@pytest.mark.parametrize("move", [on.Adopted, on.Claimed])
def test_a_question_whose_answer_died_with_the_poller_is_asked_anew(move):
    script = Script().with_task()
    script.then(on.Reported(task(asks=["sure"])))
    script.then(on.Answered(script.call.questions[0].ref, YES))
    assert duties.next_event(script.call, ALONE) == (inf, None)
    script.call.answers.clear()
    script.then(move("b"))
    script.then(duties.next_event(script.call, ALONE._replace(replica="b"))[1])
    assert [each.number for each in script.call.open_questions] == [2]


@pytest.mark.parametrize(
    ("ending", "holds"),
    [
        (COMPLETED, False),
        (on.Ended(Outcome.FAILED), False),
        (on.Ended(Outcome.CANCELLED), False),
        (on.Ended(Outcome.NOT_STARTED), False),
        (on.Ended(Outcome.CANCELLED, reason=Reason.HUNG_UP), True),
        (on.Ended(Outcome.UNKNOWN), True),
        (on.Ended(Outcome.VANISHED), True),
        (on.ContactLost("down"), True),
    ],
    ids=repr,
)
def test_a_lock_is_held_until_the_upstream_is_known_to_be_done_or_an_operator_frees_it(ending, holds):
    script = Script(call_fields={"lock": "board"}).with_task()
    script.then(ending)
    assert script.call.holds_lock == holds
    script.then(on.Released())
    assert not script.call.holds_lock


# Duties


@pytest.mark.parametrize(
    ("left_after", "in_touch_since", "due_after"),
    [(10, 0, 40), (10, START + 25, 55), (10, inf, inf), (60, 0, inf)],
    ids=["at will", "across a restart", "while a replica is silent", "at its deadline"],
)
def test_a_modern_clients_disconnect_becomes_a_cancel(left_after, in_touch_since, due_after):
    script = Script(revision=MODERN, client=Client(default_deadlines=(60,))).with_task()
    script.after(left_after).cut()
    assert duties.next_event(script.call, ALONE._replace(in_touch_since=in_touch_since))[0] == START + due_after


def test_a_disconnect_does_not_become_a_cancel_that_cannot_be_sent():
    script = Script(revision=MODERN).with_task()
    script.after(10).cut()
    script.then(on.CredentialsRefused())
    assert duties.next_event(script.call, ALONE._replace(has_credentials=False)) == (inf, None)


@pytest.mark.parametrize(
    "between", [(), (COMPLETED, on.Closed("newer", Closing.DELIVERED), on.Detached("newer", 1, False, -1, 0))]
)
def test_a_repeat_that_is_let_in_late_does_not_replace_a_newer_one(between):
    script = Script().with_task().after(5)
    newer, older = (
        on.Attached(replace(script.call.newest, id=name, asked_at=START + age, stream=0), 1, "a")
        for name, age in (("newer", 4), ("older", 3))
    )
    script.then(newer, *between, older)
    assert script.call.newest.id == "newer"


def test_a_legacy_clients_disconnect_never_does():
    script = Script().with_task()
    script.cut()
    assert duties.next_event(script.call, ALONE) == (inf, None)


def test_a_cancel_with_no_task_waits_for_one_and_then_hangs_up():
    script = Script()
    script.cancel()
    assert duties.next_event(script.call, ALONE) == (START + 5, on.Ended(Outcome.CANCELLED, reason=Reason.HUNG_UP))


@pytest.mark.parametrize(
    ("heard", "has_credentials", "has_client", "polls"),
    [("b", True, True, True), ("ab", True, True, False), ("b", False, True, False), ("b", True, False, False)],
)
def test_a_replica_with_a_client_polls_when_the_poller_is_silent(heard, has_credentials, has_client, polls):
    here = duties.Standing("b", frozenset(heard), 0, has_credentials, has_client)
    assert duties.polls(Script().with_task().call, here) == polls


def test_a_call_that_was_parked_elsewhere_is_claimed_by_whoever_has_credentials():
    script = Script().with_task()
    script.then(on.Adopted("b"), on.CredentialsRefused())
    script.then(duties.next_event(script.call, ALONE)[1])
    assert (script.call.phase, script.call.poller) == (Phase.POLLING, "a")


def test_a_call_whose_client_has_gone_is_not_wanted_but_one_that_was_sent_away_is():
    gone, rotated = Script(), Script()
    gone.cut()
    rotated.rotate()
    assert (duties.is_wanted(gone.call), duties.is_wanted(rotated.call)) == (False, True)
