"""Questions about what happened in a world, which both the promises and their edges ask."""

from math import inf

from tests.simulation.news import known_at, stored_at
from tests.simulation.store import TIMEOUT_SECONDS
from tests.simulation.troubles import OF_THE_UPSTREAM, Fault
from tests.simulation.upstream import HANG_SECONDS
from tests.simulation.users import WITH_JWTS

GRACE_SECONDS = 2
"""A call that is answered this soon is stored only if it must be recorded first."""
ABANDON_SECONDS = 30
"""A modern client that stays away this long has cancelled."""
PARKED_SECONDS = 30
"""How long a client waits for a call whose token the upstream refuses."""
SILENCE = (Fault.PAUSED, Fault.CUT_OFF, Fault.STORE_DOWN)
NO_WRITES = (*SILENCE, Fault.STORE_FULL, Fault.STORE_UNSURE, Fault.STORE_EMPTIED)

_DELAYS_SENDING = (Fault.PAUSED, Fault.STORE_SLOW, Fault.HANGS)
_LEASE_SECONDS = 4
_LONGEST_BACKOFF_SECONDS = 10


# Who asked for what


def intents_of(requests):
    return list(dict.fromkeys(each.intent for each in requests))


def alike(request):
    """The same user's requests for the same operation. A repeat may join any of their calls."""
    return [
        each
        for each in request.world.boards[request.board]
        if each.client.user is request.client.user and each.intent.image == request.intent.image
    ]


def runs_of(request):
    """The runs that a request may be waiting for."""
    return [run for each in alike(request) for run in each.executions]


def runs_on(requests):
    return sorted((run for each in requests for run in each.executions), key=lambda run: run.started_at)


def twins_of(intent):
    """This intent, and the same user's identical intents that were pursued at the same time."""
    first, last = intent.requests[0], intent.requests[-1]
    return [
        each
        for each in intents_of(alike(first))
        if each is intent or (each.requests[0].sent_at < last.ended_at and first.sent_at < each.requests[-1].ended_at)
    ]


def streams_of(intent):
    return [stream for each in intent.requests for stream in each.streams]


def posts_of(intent):
    return [post for each in intent.requests for post in each.posts]


def final_answers(run, until):
    """The outcomes that the proxy wrote for a run's intent, whether or not they arrived."""
    answers = [answer for each in run.request.intent.requests for answer in each.written_answers]
    return [each for each in answers if each.is_final and run.started_at <= each.at <= until]


# Tokens


def renewed_token(request, since, until):
    return any(since <= each <= until for each in request.client.user.refreshes)


def has_new_token(run, at):
    """Whether the run's caller had, by that time, replaced the token with which it made the call."""
    return renewed_token(run.request, run.request.sent_at, at)


def is_another_caller(earlier, later):
    """Whether nothing shows that one user sent both requests, because its opaque token and its session changed."""
    same_session = earlier.session and earlier.session == later.session
    has_opaque_token = earlier.client.user.name not in WITH_JWTS
    return has_opaque_token and not same_session and renewed_token(earlier, earlier.sent_at, later.posts[-1].opened_at)


def is_another_program(earlier, later):
    return earlier.client.kind.user_agent != later.client.kind.user_agent


# The store


def records_first(world):
    settings = world.settings
    return bool(settings.record_first == "always" or settings.lock or settings.replay_seconds or world.keys)


def is_in_replay_time(run, request):
    """Whether a request came within `replay_seconds` of a run's delivery, or before that delivery."""
    answers = [answer for each in alike(run.request) for answer in each.written_answers]
    delivered_at = min((each.at for each in answers if each.is_final and each.at > run.started_at), default=inf)
    seconds = request.world.settings.replay_seconds
    return bool(seconds) and request.sent_at < delivered_at + seconds


def store_failed(process, since, until):
    """Whether the store failed this process in a period, or the process was still getting over such a failure."""
    return process.world.troubles.between(since - _LEASE_SECONDS - TIMEOUT_SECONDS, until, NO_WRITES, process)


def was_emptied(world, since, until):
    return world.troubles.between(since, until, [Fault.STORE_EMPTIED])


def started_without_the_store(process):
    return process.world.troubles.between(process.started_at, process.started_at + 0.1, SILENCE, process)


def worth_storing_at(run):
    return min(run.started_at + GRACE_SECONDS, run.reported_at if run.has_task else inf)


def task_stored_at(run):
    first_byte = run.request.posts[-1].began_at
    first_byte_waited = run.has_task and run.reported_at < first_byte < inf
    if first_byte_waited and not store_failed(run.process, run.reported_at, first_byte):
        return first_byte
    return stored_at(run.process, run.reported_at)


def has_known_task(run):
    return run.has_task and task_stored_at(run) < inf


def could_not_know_session(exchange):
    """Whether the store lacked a request's session. Unlike a call, a session is not copied to every replica."""
    world = exchange.process.world
    opening = world.sessions.get(exchange.session)
    return opening and (
        exchange.opened_at < known_at(exchange.process, opening.process, opening.began_at)
        or was_emptied(world, opening.opened_at, exchange.began_at)
    )


# Processes


def stopped_at(process):
    """When a process died, or its drain ran out."""
    return min(process.gone_at, process.stopping_at + process.world.settings.drain_seconds)


def a_peer_was_silent(process, since, until):
    """Whether another replica was dead, paused or cut off in a period, or had been within a lease before it."""
    faults = (Fault.KILLED, Fault.PAUSED, Fault.CUT_OFF)
    troubles = process.world.troubles.between(since - _LEASE_SECONDS - TIMEOUT_SECONDS, until, faults)
    return any(each.process is not process for each in troubles)


def could_not_decide(request, stream):
    """Whether a process could not tell if a request belongs to an earlier call, or could not record a new one."""
    period, first = (stream.opened_at, stream.handled_at), alike(request)[0]
    follows_another = stream is not next(iter(request.world.boards[request.board][0].streams), None)
    # A process that has just started waits for any peer that is writing back what the store may lack.
    is_new = stream.opened_at < stream.process.started_at + _LEASE_SECONDS
    waits_for_a_peer = is_new and any(store_failed(each, *period) for each in request.world.processes)
    return (
        waits_for_a_peer
        or store_failed(stream.process, *period)
        or (
            follows_another
            and (
                a_peer_was_silent(stream.process, *period)
                or renewed_token(request, first.sent_at, stream.opened_at)
                or upstream_failed(request.world, *period)
            )
        )
    )


def could_not_start_at_once(request, since, until):
    """Whether the process that had a queued request, or its view of its peers, was hindered in a period."""
    process = request.posts[0].process
    return (
        store_failed(process, since, until)
        or a_peer_was_silent(process, since, until)
        or request.world.troubles.between(since - 1, until, [Fault.STORE_SLOW])
        or upstream_failed(request.world, since, until, [Fault.HANGS, Fault.REFUSES, Fault.THROTTLES])
    )


def turn_began_after(run):
    """A moment before which a run's process cannot have made its last check that the board was free."""
    world = run.request.world
    if run.request.tool == "flash_if_confirmed":  # The call keeps its board while the client confirms.
        return run.request.sent_at
    delays = world.troubles.between(run.started_at - HANG_SECONDS, run.started_at, _DELAYS_SENDING, run.process)
    return max(run.request.sent_at, min([run.started_at, *(each.start for each in delays)]) - 0.5)


# The upstream


def upstream_failed(world, since, until, faults=OF_THE_UPSTREAM):
    """Whether the upstream failed in a period. A request that began to hang before the period may last into it."""
    still_hangs = Fault.HANGS in faults and world.troubles.between(since - HANG_SECONDS, until, [Fault.HANGS])
    return still_hangs or world.troubles.between(since, until, faults)


def reaches_upstream_at(process, since):
    """By when a message that a process keeps retrying from `since` gets to the upstream, if the process lives."""
    for trouble in process.world.troubles.between(since - HANG_SECONDS, inf, (*OF_THE_UPSTREAM, *SILENCE), process):
        over_at = trouble.end + HANG_SECONDS * (trouble.fault is Fault.HANGS) + _LONGEST_BACKOFF_SECONDS
        if trouble.start <= since + 0.1:
            since = max(since, over_at)
    return since + 0.1


def could_not_see_withdrawal(run, until):
    """Whether the polls that would have shown that a run no longer asks its question were hindered."""
    pollers = {run.process, *run.pollers}
    return run.withdrawn_at < inf and (
        upstream_failed(run.request.world, run.withdrawn_at, until)
        or has_new_token(run, until)
        or any(each.stopping_at < until or store_failed(each, run.withdrawn_at, until) for each in pollers)
    )


def sightings_of_end(run):
    """Each time at which a process was told that a run had ended, with that process."""
    world = run.request.world
    polls = [(at, poller) for at, poller in run.own_polls if at >= run.ended_at]
    answered = [(at, poller) for at, poller in polls if not world.troubles.between(at, at + 0.1, OF_THE_UPSTREAM)]
    if not run.has_task and run.reported_at < inf:
        answered.append((run.reported_at, run.process))
    return [(at + 0.05, poller) for at, poller in answered if at + 0.05 < poller.gone_at]


def end_known_at(process, run):
    """By when a process can know that a run has ended."""
    return min((known_at(process, witness, at) for at, witness in sightings_of_end(run)), default=inf)
