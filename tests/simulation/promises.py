"""What must be true of a world's history. Each promise looks at the requests about one board, so all are linear."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

from tests.simulation import boards, history, truth
from tests.simulation.agents import MOST_REFUSALS
from tests.simulation.edges import cancels, doubled, excuse, outcomes
from tests.simulation.history import ABANDON_SECONDS, intents_of
from tests.simulation.troubles import OF_THE_UPSTREAM, Fault
from tests.simulation.upstream import HANG_SECONDS
from tests.simulation.users import SECRET

_HOLD_SHARE = 0.15
_PARKED_SECONDS = 40
"""The wait for new credentials, which ends with a keepalive."""
_PROMPT_SECONDS = 25
"""Enough for a poll's longest backoff, and a client that stays away."""
_NO_OUTCOME = ("unknown", "vanished")
_HINDRANCES = frozenset(Fault) - {Fault.CLOCK_STEP}


class Finding(NamedTuple):
    promise: str
    words: str
    requests: list = ()
    edge: str = ""
    """The edge that excuses it, if one does."""


def findings(world):
    yield from (Finding("crash", each) for each in world.crashes)
    if world.database.has_seen_a_credential or any(SECRET in line for _, _, line in world.log):
        yield Finding("leak", "a credential was stored or logged")
    yield from nothing_reaches_another_caller(world)
    for requests in world.boards.values():
        for promise in _ABOUT_A_BOARD:
            for name, words, *edge in promise(world, requests):
                yield Finding(name, words, requests, *edge)


def check(world, *expected_edges):
    """Judge a scripted history. Only the edges that the test names may excuse a breach, and each of them must."""
    world.settle()
    found = [each._replace(requests=()) for each in findings(world)]
    assert {each.edge for each in found} == {each.__name__ for each in expected_edges}, found


def nothing_reaches_another_caller(world):
    for exchange in world.exchanges:
        for name in exchange.mentions:
            request = world.upstream.executions[name.decode()].request
            if request.client.user is not exchange.user:
                yield Finding("leak", f"{exchange.user} heard of {name.decode()}", world.boards[request.board])


def never_twice(world, requests):
    for request in requests:
        if len(request.executions) > 1:
            yield "doubled", f"{request} was sent twice"
    keyed = set(_pairs_with_one_key(world, requests))
    for first, second in sorted(keyed, key=lambda pair: pair[1].started_at):
        yield "doubled despite a key", f"{second} ran after {first}", excuse(doubled.DESPITE_A_KEY, first, second)
    for intent in intents_of(requests):
        twins = history.twins_of(intent)
        runs = sorted((run for each in twins for run in each.executions), key=lambda run: run.started_at)
        cannot_ask = world.settings.hold == "json" or any(each.refuses_questions for each in intent.requests)
        asking = [run for run in runs[:-1] if cannot_ask and run.plan.asks_after < inf]
        given_up = sum(run.status == "cancelled" or bool(run.cancels) for run in asking)
        if len(runs) > len(twins) + given_up:  # One twin may have taken the other's run.
            for first, second in pairwise(sorted(intent.executions, key=lambda run: run.started_at)):
                words = f"{second} ran after {first}"
                if (first, second) in keyed:
                    continue
                if doubled.join_promised_to(second.request):
                    yield "doubled after a promised join", words, excuse(doubled.AFTER_A_PROMISED_JOIN, first, second)
                else:
                    yield "doubled", words, excuse(doubled.BY_DEFAULT, first, second)


def _pairs_with_one_key(world, requests):
    """Each two successive runs that an idempotency key, or `replay_seconds`, should have made one."""
    for intent in intents_of(requests) if world.keys else ():
        yield from pairwise(history.runs_on(intent.requests))
    for run in history.runs_on(requests) if world.settings.replay_seconds else ():
        earlier = [each for each in history.runs_on(history.alike(run.request)) if each.started_at < run.started_at]
        same_program = [each for each in earlier if not history.is_another_program(each.request, run.request)]
        for first in (same_program or earlier)[-1:]:
            if history.is_in_replay_time(first, run.request):
                yield first, run


def never_stale(world, requests):
    """A call that is made after an outcome arrived does not get that outcome, except as a marked replay."""
    for earlier, later in pairwise(intents_of(requests)):
        last, first = earlier.requests[-1], later.requests[0]
        if last.answers and last.answers[0].is_final and last.ended_at <= first.sent_at:
            for request in later.requests:
                if request.answers and (old := request.answers[0].run_names & last.answers[0].run_names):
                    # An abandoned request that resumes is a delivery too, and `replay_seconds` counts from the last.
                    written = [each.at for other in earlier.requests for each in other.written_answers]
                    delivered_at = max([last.ended_at, *(at for at in written if at < first.sent_at)])
                    replays = first.sent_at < delivered_at + world.settings.replay_seconds
                    is_marked = request.answers[0].facts.get("rejoined") or request.outcome == "error"
                    if not (replays and is_marked):
                        yield "stale", f"{request} got {min(old)}", excuse(outcomes.STALE, last.answers[0], later)


def never_lost(world, requests):
    for request in requests:
        for answer in request.answers[:1]:
            is_abandoned = answer.kind == "out_of_contact" and not answer.invites_a_repeat
            is_lost = answer.kind in _NO_OUTCOME or is_abandoned or (answer.kind == "failed" and not answer.run_names)
            if answer.kind in _NO_OUTCOME and boards.was_surely_queued(request, answer):
                words = f"{request} was told {answer.kind}, but had only been queued"
                yield "lost in the queue", words, excuse(outcomes.LOST_IN_THE_QUEUE, request, answer)
            elif is_lost and "forgotten" not in truth.statuses_in(world, answer):
                yield "lost", f"{request} was told {answer.kind}", excuse(outcomes.LOST, request, answer)
            elif not truth.is_true(request, answer):
                yield "untrue", f"{request} was told {answer.kind}"
    for intent in intents_of(requests):
        if sum(each.outcome == "not_started" for each in intent.requests) >= MOST_REFUSALS:
            last = intent.requests[-1]
            yield (
                "refused",
                f"{last} was refused, like those before it",
                excuse((the_board_was_taken, *outcomes.REFUSED), last),
            )


def the_board_was_taken(request):
    return request.answers[0].blames_the_board and boards.may_be_taken(request, request.answers[0])


def it_kept_timing_out_behind_a_taken_board(request):
    """The client's own deadline is shorter than its wait in the queue, so it may never hear the refusal."""
    is_impatient = request.client.kind.deadline < request.world.settings.lock_wait_seconds
    return is_impatient and not request.executions and boards.stays_taken(request)


def never_hung(world, requests):
    for intent in intents_of(requests):
        last = intent.requests[-1]
        if last in world.hung:
            yield (
                "hung",
                f"{last} got no outcome",
                excuse((it_kept_timing_out_behind_a_taken_board, *outcomes.HUNG), last),
            )
        elif (
            last.outcome not in _NO_OUTCOME
            and last.answers
            and (runs := [world.upstream.executions[each] for each in last.answers[0].run_names])
        ):
            renewals = [at for at in last.client.user.refreshes if at > runs[0].started_at - 1]
            renewals = [_calm_from(world, at) + _PARKED_SECONDS for at in renewals]
            held_until = runs[0].ended_at + _HOLD_SHARE * (runs[0].ended_at - runs[0].started_at)
            due = max(intent.requests[0].sent_at, held_until, *renewals)
            due += intent.plan.transfer_seconds * sum(each.was_reset for each in history.streams_of(intent))
            if last.ended_at > due + _PROMPT_SECONDS and last.ended_at > _calm_from(world, due) + _PROMPT_SECONDS:
                words = f"{last} got {runs[0]} {last.ended_at - due:.0f} s after its end"
                yield "late", words, excuse(outcomes.LATE, last)


def cancels_are_true(world, requests):
    """Only a wanted cancel is sent, and every wanted one is."""
    for intent in intents_of(requests):
        last, runs = intent.requests[-1], intent.executions
        for run in runs:
            for at in run.cancels[:1]:
                has_another_call = len(runs) > 1 or any(each.was_unanswered for each in intent.requests)
                is_spare = has_another_call and last.client.kind.is_modern  # The client came back for only one.
                if not (is_spare or truth.was_given_up(intent, at)):
                    yield "cancelled unasked", f"{run} got tasks/cancel", excuse(cancels.CANCELLED_UNASKED, run)
            for (earlier, sender), (_, next_sender) in pairwise(zip(run.cancels, run.cancellers, strict=True)):
                if sender is next_sender and not world.troubles.between(earlier, earlier + 0.1, OF_THE_UPSTREAM):
                    yield "cancelled twice", f"{run} got tasks/cancel again from a process that had its answer"
        for run in last.executions if last.cancelled_at < inf else ():
            due = max(
                _calm_from(world, last.cancelled_at) + ABANDON_SECONDS * last.client.kind.is_modern, run.reported_at
            )
            is_due = run.has_task and world.settings.on_cancel == "cancel"
            if is_due and not run.cancels and due + 15 < min(run.ended_at, world.settled_at):
                yield "not cancelled", f"{run} never got tasks/cancel", excuse(cancels.NOT_CANCELLED, run, last)


def streams_are_well_formed(world, requests):
    for request in requests:
        for stream in request.streams:
            if stream.status not in (None, 200) and not truth.is_fair_status(request, stream):
                yield "bad status", f"{request} got HTTP {stream.status}"
            if stream.status != 200:
                continue
            if [message["id"] for _, message in stream.answers] not in ([], [stream.request_id]):
                yield "bad answer", f"{request} got two answers, or another's"
            if stream.complete and not (stream.answers or stream.has_event_id):
                yield "silent", f"{request} got no answer and no way to resume"
            for (since, _), (until, _) in pairwise(stream.writes):
                is_long = until - since > world.settings.keepalive_seconds + 5
                if is_long and not world.troubles.between(since, until, [Fault.PAUSED], stream.process):
                    yield "silent", f"{request} got no keepalive for {until - since:.0f} s"


_ABOUT_A_BOARD = (
    never_twice,
    never_stale,
    never_lost,
    never_hung,
    cancels_are_true,
    streams_are_well_formed,
    boards.locked_runs_never_overlap,
    boards.a_held_board_is_not_used,
    boards.a_reserved_board_stays_with_its_caller,
    boards.a_free_board_is_not_refused,
    boards.first_come_first_served,
    boards.no_call_waits_for_a_free_board,
    boards.a_queue_hurries_the_polls,
)


def _calm_from(world, since):
    return max(
        [
            since,
            *(
                each.end + HANG_SECONDS * (each.fault is Fault.HANGS)
                for each in world.troubles
                if each.fault in _HINDRANCES
            ),
        ]
    )
