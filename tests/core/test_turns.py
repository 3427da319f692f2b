"""Whose turn it is, decided from records alone, on a clock that the test moves."""

from math import inf

import pytest
from msgspec import Raw, json

from mcp_task_proxy.core import duties, endings
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.call import apply
from mcp_task_proxy.core.locks import turns
from mcp_task_proxy.core.locks.boards import Scopes, key_of, named_by
from mcp_task_proxy.core.locks.claims import AWAY_SECONDS, RETURN_SECONDS, Hold, claim_of
from mcp_task_proxy.core.locks.table import LockTable
from mcp_task_proxy.core.merge import merge
from mcp_task_proxy.core.record import Board, Call, Closing, Outcome, Phase
from mcp_task_proxy.settings import Settings
from tests.core.script import START, task, ticket

ALIVE = frozenset("ab")


class Lab:
    def __init__(self, **settings):
        settings = {"lock": ["board"], "lock_wait_seconds": 600} | settings
        [self.route] = Settings(upstream_url="http://lab/mcp", **settings).routes()
        self.table, self.now, self.calls = LockTable(), START, {}

    def note(self, record):
        self.table.put(record.id, claim_of(record, Scopes([self.route]), ALIVE))

    def arrive(self, name, board=7, caller=None):
        self.now += 0.001
        route, policy = self.route, self.route.policy("flash")
        boards = named_by(Raw(json.encode({"board": board})), (), policy).for_record()
        terms = turns.terms(boards, policy, "", Caller({}, name=caller or name), self.now)
        fields = {"lock": "lock", "locking": terms, "phase": Phase.QUEUED, "poller": "a"}
        self.calls[name] = Call(name, route.id, route.safe_url, "tools/call", "flash", self.now, **fields)
        self.then(name, on.Attached(ticket("first", self.now), 1, "a"))

    def then(self, name, *events):
        for event in events:
            apply(self.calls[name], event, self.now)
            self.note(self.calls[name])

    def turn(self, name, **replica):
        return turns.next_turn(self.calls[name], turns.Replica(self.table, ALIVE, **replica), self.now)

    def start_those_that_may(self):
        """Asks the latest first, so that only the rules can put the calls in order."""
        started = []
        for name in [name for name, call in reversed(self.calls.items()) if call.phase is Phase.QUEUED]:
            if isinstance(turn := self.turn(name), on.TurnTaken):
                self.then(name, turn)
                for earlier in turns.confirm(self.calls[name], self.table, self.now).stale:
                    self.then(earlier.id, on.Superseded())
                self.then(name, on.Sent(), on.TaskCreated(task()))
                started.append(name)
        return started

    def finish(self, name, outcome=Outcome.COMPLETED):
        self.now += 0.001
        self.then(name, on.Ended(outcome), on.Closed("first", Closing.DELIVERED))
        return self.start_those_that_may()


def busy(*waiting, **settings):
    lab = Lab(**settings)
    for name in ("holder", *waiting):
        lab.arrive(name)
    assert lab.start_those_that_may() == ["holder"]
    return lab


def test_first_come_first_served():
    lab = busy("b", "c", "d")
    assert [lab.table.place(lab.table.claims[name]) for name in "bcd"] == [1, 2, 3]
    assert [lab.finish(name) for name in ("holder", "b", "c", "d")] == [["b"], ["c"], ["d"], []]
    assert list(lab.table.claims) == ["d"], "only the board's latest result can still go out of date"


def test_a_call_takes_all_of_its_boards_or_none_and_is_not_starved_by_smaller_ones():
    lab = busy()
    lab.arrive("both", [8, 7])
    lab.arrive("eight", 8)
    lab.arrive("nine", 9)

    assert lab.start_those_that_may() == ["nine"]
    assert (lab.finish("holder"), lab.finish("both")) == (["both"], ["eight"])


def test_a_wait_runs_out():
    lab = busy("b")
    assert lab.turn("b") == turns.Stay(lab.now + 600)
    lab.now += 600
    assert lab.turn("b").outcome is Outcome.NOT_STARTED
    assert lab.turn("b").detail.endswith("still running. It waited 600 s for its turn")


def test_an_absent_client_is_passed_but_keeps_its_place_for_a_while():
    lab = busy("b", "c", "d")
    lab.then("b", on.Detached("first", 1, cut=True))
    assert lab.finish("holder") == ["c"]
    lab.then("b", on.Attached(ticket("repeat", lab.now), 1, "b"))
    assert lab.finish("c") == ["b"]

    lab.then("d", on.Detached("first", 1, cut=True))
    assert (lab.finish("b"), lab.turn("d")) == ([], turns.Stay(lab.now - 0.001 + AWAY_SECONDS))
    lab.now += AWAY_SECONDS
    assert lab.turn("d").outcome is Outcome.NOT_STARTED


def test_a_client_between_two_streams_is_served():
    lab = busy("b", "c")
    lab.then("b", on.Detached("first", 1, cut=False))
    assert lab.finish("holder") == ["b"]


def test_the_queue_waits_briefly_for_a_model_that_was_handed_off_and_does_not_send_its_call():
    lab = busy("b", "c")
    lab.then("b", on.Closed("first", Closing.HANDED_OFF), on.Detached("first", 1, cut=False))
    back_by = lab.now + RETURN_SECONDS

    assert (lab.finish("holder"), lab.turn("c")) == ([], turns.Stay(back_by))
    lab.now = back_by
    assert lab.start_those_that_may() == ["c"]


@pytest.mark.parametrize("event", [on.Closed("first", Closing.WITHDRAWN), on.CancelOrdered()])
def test_a_cancel_in_the_queue_is_never_sent_even_under_keep(event):
    lab = busy("b")
    lab.calls["b"].keep_on_cancel = True
    lab.then("b", event)
    assert lab.turn("b").outcome is Outcome.NOT_STARTED


@pytest.mark.parametrize("event", [on.Ended(Outcome.UNKNOWN), on.Ended(Outcome.VANISHED), on.ContactLost("down")])
def test_a_lock_in_doubt_refuses_at_once_and_never_expires_by_itself(event):
    lab = busy("b")
    lab.then("holder", event)

    assert "An operator can release the lock" in lab.turn("b").detail
    assert duties.expiry(lab.calls["holder"], 900) == lab.table.claims["holder"].until == inf
    lab.now += 5000
    lab.then("holder", on.Released())
    assert duties.expiry(lab.calls["holder"], 900) == lab.now + 900
    assert lab.start_those_that_may() == ["b"]


def test_a_parked_call_or_a_lock_that_will_expire_in_time_is_waited_for():
    parked, expiring = busy("b"), busy("b", lock_expiry_seconds=60)
    parked.then("holder", on.CredentialsRefused())
    expiring.then("holder", on.Ended(Outcome.UNKNOWN))

    assert isinstance(parked.turn("b"), turns.Stay)
    assert expiring.turn("b") == turns.Stay(expiring.now + 60)


@pytest.mark.parametrize(("after_cancel", "started"), [("release", ["b"]), ("hold", [])])
def test_lock_after_cancel(after_cancel, started):
    assert busy("b", lock_after_cancel=after_cancel).finish("holder", Outcome.CANCELLED) == started


def test_boards_are_released_one_by_one():
    lab = Lab()
    lab.arrive("both", [7, 8])
    lab.start_those_that_may()
    lab.then("both", on.Ended(Outcome.UNKNOWN), on.Released(key_of(("07",))))
    lab.arrive("seven", 7)
    lab.arrive("eight", 8)

    assert lab.start_those_that_may() == ["seven"]
    lab.then("both", on.Released(key_of(("8",))))
    assert (lab.start_those_that_may(), lab.calls["both"].holds_lock) == (["eight"], False)


def test_a_hold_turns_the_whole_queue_away_with_its_reason():
    lab = busy("b", "c")
    lab.note(Hold("hold", lab.route.id, "default", "", Board(key_of(("7",))), "bent pins.", "ada", lab.now))

    assert [each.record.id for each in turns.to_wake(lab.table.claims["hold"], lab.table, lab.now)] == ["b", "c"]
    assert lab.turn("c").detail == (
        "what it acts on is out of service until an operator releases it: bent pins. "
        "Calling again is safe, but will be refused until it is released"
    )


def test_a_change_wakes_only_the_head_of_a_long_queue():
    lab = busy(*map(str, range(100)))
    assert [each.record.id for each in turns.to_wake(lab.table.claims["holder"], lab.table, lab.now)] == ["0"]


def test_a_reservation_lets_its_owner_pass_and_then_runs_out():
    lab = busy("other", lock_reserve_seconds=30)
    assert lab.finish("holder") == []
    lab.arrive("reboot", caller="holder")
    assert (lab.start_those_that_may(), lab.finish("reboot")) == (["reboot"], [])
    assert lab.turn("other") == turns.Stay(lab.now + 30)
    lab.now += 30
    assert lab.start_those_that_may() == ["other"]


@pytest.mark.parametrize(("waiting", "passes"), [(["other"], turns.LONGEST_STREAK), ([], 30)])
def test_an_owner_passes_a_waiting_caller_only_so_many_times(waiting, passes):
    lab, running = busy(*waiting, lock_reserve_seconds=30), "holder"
    for number in range(30):
        lab.arrive(str(number), caller="holder")
        [running] = lab.finish(running)
        if running == "other":
            break
    assert number + (running != "other") == passes


def test_of_two_calls_that_race_the_later_steps_back():
    lab = Lab()
    for name in ("early", "late"):
        lab.arrive(name)
        lab.then(name, on.TurnTaken())

    assert turns.confirm(lab.calls["early"], lab.table, lab.now) == turns.Stay(lab.now - 0.001 + turns.RACE_SECONDS)
    assert turns.confirm(lab.calls["late"], lab.table, lab.now) == on.Queued()
    assert turns.confirm(lab.calls["early"], lab.table, lab.now + turns.RACE_SECONDS) == on.Queued()
    lab.then("late", on.Queued())
    assert turns.confirm(lab.calls["early"], lab.table, lab.now) == turns.Send([])


def test_a_sender_that_was_taken_for_dead_in_the_queue_does_not_send():
    lab = Lab()
    lab.arrive("call")
    at_peer = json.decode(json.encode(lab.calls["call"]), type=Call)
    apply(at_peer, on.Adopted("b"), lab.now)
    lab.then("call", on.TurnTaken())
    sending = lab.calls["call"]

    # If the sender's write comes first, the peer learns that the call may have gone, and does not say otherwise.
    assert (merge(at_peer, sending, "b").phase, at_peer.outcome) == (Phase.SENDING, None)
    lab.calls["call"] = merge(sending, at_peer, "a")
    lab.then("call", turns.confirm(lab.calls["call"], lab.table, lab.now))
    lab.then("call", lab.turn("call"))
    assert (lab.calls["call"].outcome, lab.calls["call"].keeps_place) == (Outcome.NOT_STARTED, True)


def test_a_queued_call_never_ends_as_unknown():
    lab = busy("b")
    lab.then("b", endings.CRASHED)
    assert (lab.calls["b"].outcome, lab.calls["b"].holds_lock) == (Outcome.NOT_STARTED, False)


def test_without_the_store_a_call_waits_its_time_and_is_then_refused():
    lab = Lab()
    lab.arrive("call")
    assert isinstance(lab.turn("call", has_store=False), turns.Stay)
    lab.now += 600
    assert "store is unavailable" in lab.turn("call", has_store=False).detail


@pytest.mark.parametrize(
    ("closing", "seconds", "stale"),
    [(None, 1, True), (Closing.HANDED_OFF, 1, False), (Closing.HANDED_OFF, AWAY_SECONDS, True)],
)
def test_a_repeat_is_stale_once_the_board_has_gone_to_another_unless_it_was_just_asked_for(closing, seconds, stale):
    lab = busy("other")
    lab.then("holder", *([on.Closed("first", closing)] if closing else []), on.Detached("first", 1, cut=not closing))
    lab.then("holder", on.Ended(Outcome.COMPLETED))
    lab.then("other", lab.turn("other"))
    assert turns.confirm(lab.calls["other"], lab.table, lab.now) == turns.Send([lab.calls["holder"]])
    lab.now += seconds
    lab.then("holder", on.Superseded(), on.Attached(ticket("repeat", lab.now), 1, "a"))

    assert [each.stale for each in lab.calls["holder"].tickets] == [False, stale]
