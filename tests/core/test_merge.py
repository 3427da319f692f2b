"""What two replicas' copies of a call add up to."""

import random

import pytest

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.merge import merge
from mcp_task_proxy.core.record import Closing, Outcome, Phase
from tests.core.script import COMPLETED, YES, Script, task


def merged(ours, stored):
    return merge(ours.call, stored.call, ours.replica)


@pytest.fixture
def a():
    return Script().with_task()


@pytest.fixture
def b(a):
    return a.copy_at("b")


def test_a_cancel_at_one_replica_and_a_status_at_the_other_are_both_kept(a, b):
    a.then(on.Reported(task("input_required")))
    b.cancel()
    for call in (merged(a, b), merged(b, a)):
        assert (call.status, call.owes_cancel) == ("input_required", True)


def test_a_delivery_survives_a_stale_copy_that_is_written_back(a, b):
    a.then(COMPLETED, on.Closed("first", Closing.DELIVERED))
    b.then(on.Adopted("b"), on.CredentialsRefused())
    assert merged(a, b).settled
    assert merged(b, a).settled


def test_a_resume_takes_a_delivery_back_at_every_replica(a):
    a.then(COMPLETED, on.Closed("first", Closing.DELIVERED))
    b = a.copy_at("b")
    b.then(on.Attached(b.call.newest, 2, "b"), on.Detached("first", 2, True, -1, 0))
    assert merged(a, b).awaited and merged(b, a).awaited

    b.then(on.Attached(b.call.newest, 3, "b"), on.Closed("first", Closing.DELIVERED))
    assert merged(a, b).settled and merged(b, a).settled


def test_a_result_beats_an_ending_without_one(a, b):
    a.then(COMPLETED)
    b.then(on.Reported(task("input_required")), on.Ended(Outcome.VANISHED))
    assert merged(b, a).outcome is merged(a, b).outcome is Outcome.COMPLETED


def test_a_sender_that_was_taken_for_dead_takes_its_call_back():
    sender = Script()
    sender.then(on.Held())
    other = sender.copy_at("b")
    other.then(on.Adopted("b"))
    sender.call = merged(sender, other)
    assert sender.call.phase is merged(other, sender).phase is Phase.SENDING


def test_a_pushed_request_survives_a_take_over():
    sender = Script()
    sender.then(on.Held(), on.Resumable("event-1"))
    other = sender.copy_at("b")
    other.then(on.Adopted("b"))
    sender.then(on.Pushed("7", YES))
    assert [each.key for each in merged(sender, other).open_questions] == ["7"]


def test_two_pollers_that_saw_different_questions_mix_up_no_answer(a, b):
    a.then(on.Reported(task(asks=["erase"])))
    b.then(on.Reported(task(asks=["reboot"])), on.Reported(task("input_required", asks=["reboot"])))
    a.then(on.Answered(a.call.questions[0].ref, YES))
    call = merged(a, b)
    assert ([(each.key, each.number) for each in call.open_questions], call.answers) == ([("reboot", 2)], {})


def test_a_question_that_a_merge_drops_comes_back_under_a_new_number(a, b):
    a.then(on.Reported(task(asks=["erase"])))
    b.then(on.Adopted("b"), on.CredentialsRefused())
    a.call = merged(a, b)
    a.then(on.Claimed("a"), on.Reported(task(asks=["erase"])))
    assert [each.number for each in a.call.open_questions] == [2]


def any_step(script, chance):
    call = script.call
    own = chance.choice(call.tickets)
    script.after(chance.random())
    chance.choice(
        [
            lambda: script.attach(f"{script.replica}{len(call.tickets)}", session=chance.choice(["one", "two"])),
            lambda: script.cut(own.id),
            lambda: script.resume(own.id, after_cut=True),
            lambda: script.then(on.Closed(own.id, chance.choice(list(Closing)))),
            lambda: script.then(on.Reported(task(asks=chance.sample("xyz", chance.randrange(3))))),
            lambda: call.questions and script.then(on.Answered(chance.choice(call.questions).ref, YES)),
            lambda: script.then(on.AnswersSent(frozenset("x"), accepted=chance.random() < 0.5)),
            lambda: script.then(chance.choice([on.Claimed, on.Adopted])(script.replica)),
            lambda: script.then(chance.choice([on.CredentialsRefused(), on.CancelOrdered(), on.CancelSent()])),
            lambda: chance.random() < 0.2 and script.then(on.Ended(chance.choice(list(Outcome)))),
        ]
    )()


def test_copies_that_meet_in_the_store_agree_and_stop_writing():
    for seed in range(500):
        chance, stored = random.Random(seed), Script().with_task()
        replicas = [stored.copy_at(name) for name in "abc"]

        def meet(replica, stored=stored):
            """Returns whether it had to write."""
            before, replica.call = stored.call, merged(replica, stored)
            stored.call = replica.copy_at("").call
            return stored.call != before

        for _ in range(30):
            replica = chance.choice(replicas)
            meet(replica) if chance.random() < 0.25 else any_step(replica, chance)
        writes = [sum(map(meet, replicas)) for _ in range(4)]
        assert writes[-1] == 0, seed
        assert replicas[0].call == replicas[1].call == replicas[2].call, seed
