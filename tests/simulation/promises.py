"""What must be true of a world's history. Each promise looks at the requests about one board, so all are linear."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

from tests.simulation import edges
from tests.simulation.agents import MOST_REFUSALS
from tests.simulation.troubles import Fault
from tests.simulation.upstream import HANG_SECONDS
from tests.simulation.users import SECRET

_ABANDON_SECONDS = 30
_AFTERMATH_SECONDS = 10
"""Enough for a process to drain, or for a lease to run out and the store to settle."""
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


def check(world):
    """For a scripted history, in which no edge is expected either."""
    world.settle()
    assert [each._replace(requests=()) for each in findings(world)] == []


def nothing_reaches_another_caller(world):
    for exchange in world.exchanges:
        for name in exchange.mentions:
            request = world.upstream.executions[name.decode()].request
            if request.client.user is not exchange.user:
                yield Finding("leak", f"{exchange.user} heard of {name.decode()}", world.boards[request.board])


def never_twice(world, requests):
    excuses = () if world.settings.record_first == "always" or world.settings.lock else edges.DOUBLED
    for request in requests:
        if len(request.executions) > 1:
            yield "doubled", f"{request} was sent twice"
    for intent in _intents(requests):
        twins = _twins(intent, requests)
        runs = sorted((run for each in twins for run in each.executions), key=lambda run: run.started_at)
        cannot_ask = world.settings.hold == "json" or any(each.refuses_questions for each in intent.requests)
        given_up = sum(cannot_ask and run.plan.asks_after < inf and run.status == "cancelled" for run in runs[:-1])
        if len(runs) > len(twins) + given_up:  # one twin may have taken the other's run
            for first, second in pairwise(sorted(intent.executions, key=lambda run: run.started_at)):
                yield "doubled", f"{second} ran after {first}", _edge(excuses, first, second)


def never_stale(world, requests):
    """A call that is made after an outcome arrived does not get that outcome."""
    for earlier, later in pairwise(_intents(requests)):
        last, first = earlier.requests[-1], later.requests[0]
        if last.answers and last.answers[0].is_final and last.ended_at <= first.sent_at:
            for request in later.requests:
                if request.answers and (old := request.answers[0].run_names & last.answers[0].run_names):
                    yield "stale", f"{request} got {min(old)}", _edge(edges.STALE, last.answers[0], later)


def never_lost(world, requests):
    for request in requests:
        for answer in request.answers[:1]:
            is_lost = answer.kind in _NO_OUTCOME or (answer.kind == "failed" and not answer.run_names)
            if is_lost and "forgotten" not in _statuses(world, answer):
                yield "lost", f"{request} was told {answer.kind}", _edge(edges.LOST, request, answer)
            elif not _is_true(world, request, answer):
                yield "untrue", f"{request} was told {answer.kind}"
    for intent in _intents(requests):
        if sum(each.outcome == "not_started" for each in intent.requests) >= MOST_REFUSALS:
            last = intent.requests[-1]
            yield "refused", f"{last} was refused, like those before it", _edge(edges.REFUSED, last)


def never_hung(world, requests):
    for intent in _intents(requests):
        last = intent.requests[-1]
        if last in world.hung:
            yield "hung", f"{last} got no outcome", _edge(edges.HUNG, last)
        elif (
            last.outcome not in _NO_OUTCOME
            and last.answers
            and (runs := [world.upstream.executions[each] for each in last.answers[0].run_names])
        ):
            renewals = [at for at in last.client.user.refreshes if at > runs[0].started_at - 1]
            renewals = [_calm_from(world, at) + _PARKED_SECONDS for at in renewals]
            held_until = runs[0].ended_at + _HOLD_SHARE * (runs[0].ended_at - runs[0].started_at)
            due = max(intent.requests[0].sent_at, held_until, *renewals)
            if last.ended_at > due + _PROMPT_SECONDS and last.ended_at > _calm_from(world, due) + _PROMPT_SECONDS:
                yield "late", f"{last} got {runs[0]} {last.ended_at - due:.0f} s after its end"


def cancels_are_true(world, requests):
    """Only a wanted cancel is sent, and every wanted one is."""
    for intent in _intents(requests):
        last, runs = intent.requests[-1], intent.executions
        for run in runs:
            for at in run.cancels[:1]:
                is_spare = len(runs) > 1 and last.client.kind.is_modern  # it came back for only one of them
                if not (is_spare or _was_given_up(intent, at)):
                    yield "cancelled unasked", f"{run} got tasks/cancel", _edge(edges.CANCELLED_UNASKED, run)
            is_repeated = len(run.cancellers) > len(set(run.cancellers))
            if is_repeated and not world.troubles.between(run.started_at - 5, run.cancels[-1], _HINDRANCES):
                yield "cancelled twice", f"{run} got tasks/cancel twice from one process, with nothing wrong"
        for run in last.executions if last.cancelled_at < inf else ():
            due = max(
                _calm_from(world, last.cancelled_at) + _ABANDON_SECONDS * last.client.kind.is_modern, run.reported_at
            )
            is_due = run.has_task and world.settings.on_cancel == "cancel"
            if is_due and not run.cancels and due + 15 < min(run.ended_at, world.settled_at):
                yield "not cancelled", f"{run} never got tasks/cancel", _edge(edges.NOT_CANCELLED, run, last)


def streams_are_well_formed(world, requests):
    for request in requests:
        for stream in request.streams:
            if stream.status not in (None, 200) and not _is_fair_status(world, request, stream):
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


def locked_runs_never_overlap(world, requests):
    runs = sorted((run for each in requests for run in each.executions), key=lambda run: run.started_at)
    for first, second in pairwise(runs if world.settings.lock else ()):
        if second.started_at < first.ended_at:
            yield "overlap", f"{second} began while {first} was running"


_ABOUT_A_BOARD = (
    never_twice,
    never_stale,
    never_lost,
    never_hung,
    cancels_are_true,
    streams_are_well_formed,
    locked_runs_never_overlap,
)


def _is_true(world, request, answer):
    statuses = _statuses(world, answer)
    match answer.kind:
        case "result":
            return "completed" in statuses
        case "failed" | "error":  # a JSON-RPC error is only ever the upstream's own
            needs_a_task = world.legacy and not request.executions and _was_troubled(world, request, answer.at)
            return "failed" in statuses or needs_a_task
        case "vanished" | "unknown":
            return "forgotten" in statuses
        case "cancelled":
            is_sent = any(run.cancels for each in world.boards[request.board] for run in each.executions)
            return is_sent or "cancelled" in statuses or _was_given_up(request.intent, answer.at)
        case "not_started":
            is_contested = world.settings.lock and len(world.boards[request.board]) > 1
            return not request.executions and (is_contested or _was_troubled(world, request, answer.at))
        case "out_of_contact":
            return _was_troubled(world, request, answer.at)
        case "still_running":
            has_twin = len(_twins(request.intent, world.boards[request.board])) > 1  # which may have taken the result
            return answer.invites_a_repeat or has_twin or _was_troubled(world, request, answer.at)
        case "input_unavailable":
            return world.settings.hold == "json" or (
                request.refuses_questions and _was_troubled(world, request, answer.at)
            )
        case "send_again":
            return request.client.kind.name == "google-adk"
    return False


def _is_fair_status(world, request, stream):
    if stream.status == 401:
        return any(request.intent.requests[0].sent_at <= at <= stream.began_at for at in request.client.user.refreshes)
    if stream.status == 307:
        return world.settings.hold == "redirect" and request.client.kind.redirects
    relayed = (429,) if world.legacy else ()
    return stream.status in (404, 503, *relayed) and world.troubles.between(0, stream.began_at, _HINDRANCES)


def _was_given_up(intent, at):
    """By a cancel or, for a modern client, by staying away."""
    unasked = any(answer.kind == "input_unavailable" for each in intent.requests for answer in each.written_answers)
    if unasked or any(each.cancelled_at <= at for each in intent.requests):
        return True
    served = [stream for each in intent.requests for stream in each.streams if stream.began_at < at]
    returns = [each.began_at for each in served[1:]] + [at]
    absences = [back - stream.left_at for stream, back in zip(served, returns, strict=False)]
    return intent.requests[0].client.kind.is_modern and max(absences, default=0) >= _ABANDON_SECONDS - 1


def _was_troubled(world, request, at):
    since = world.boards[request.board][0].sent_at
    has_new_token = any(since - 1 <= each <= at for each in request.client.user.refreshes)
    return has_new_token or world.troubles.between(since - _AFTERMATH_SECONDS, at, _HINDRANCES)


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


def _statuses(world, answer):
    return {world.upstream.executions[each].status for each in answer.run_names}


def _intents(requests):
    return list(dict.fromkeys(each.intent for each in requests))


def _twins(intent, requests):
    """Itself, and the same user's other intents that were pursued at the same time."""
    first, last = intent.requests[0], intent.requests[-1]
    return [
        each
        for each in _intents(requests)
        if each is intent
        or (
            each.requests[0].client.user is first.client.user
            and each.requests[0].sent_at < last.ended_at
            and first.sent_at < each.requests[-1].ended_at
        )
    ]


def _edge(candidates, *case):
    return next((each.__name__ for each in candidates if each(*case)), "")
