"""The promises about locks. Each looks at the requests about one board."""

from itertools import combinations, pairwise
from math import inf

from tests.simulation import history
from tests.simulation.edges import excuse, locks
from tests.simulation.news import known_at, stored_at
from tests.simulation.troubles import Fault

_RETURN_SECONDS = 10
"""How long a queue waits for a client that the proxy sent away."""
_HAND_OVER_SECONDS = 1
_CLOCK_ERROR_SECONDS = 0.1
"""How far two replicas' clocks may differ. Each lets its own stray by 0.05 s from the store's."""
_ROUND_TRIPS = 20
"""To the store, for a call to be admitted and to take its key and its lock."""


def locked_runs_never_overlap(world, requests):
    for first, second in pairwise(history.runs_on(requests) if world.settings.lock else ()):
        if second.started_at < first.ended_at:
            yield "overlap", f"{second} began while {first} was running", excuse(locks.OVERLAP, first, second)


def a_held_board_is_not_used(world, requests):
    hold = world.operator.holds.get(requests[0].board)
    for run in history.runs_on(requests) if hold else ():
        # A call that had taken the board when the hold was stored goes on.
        is_after_the_hold = history.turn_began_after(run) > hold.confirmed_at
        if is_after_the_hold and run.started_at < hold.release_ordered_at:
            yield "used while held", f"{run} began on a board out of service", excuse(locks.USED_WHILE_HELD, run, hold)


def a_reserved_board_stays_with_its_caller(world, requests):
    for first, second in pairwise(history.runs_on(requests) if world.settings.lock_reserve_seconds else ()):
        is_other_caller = not _may_be_one_caller(first, second)
        is_reserved = first.status in ("completed", "failed") and history.sightings_of_end(first)
        clock_error = _CLOCK_ERROR_SECONDS * (first.process is not second.process)
        reserved_until = first.ended_at + world.settings.lock_reserve_seconds - clock_error
        if is_other_caller and is_reserved and second.started_at < reserved_until:
            words = f"{second} began in the reservation after {first}"
            yield "reservation ignored", words, excuse(locks.OVERLAP, first, second)


def a_free_board_is_not_refused(world, requests):
    for request in requests:
        for answer in request.answers[:1]:
            if answer.blames_the_board and not may_be_taken(request, answer):
                yield "kept lock", f"{request} was refused a board that was free"


def first_come_first_served(world, requests):
    """A client that stays attached is passed only by a caller who has a reservation."""
    for earlier, later in combinations(requests if world.settings.lock_wait_seconds else (), 2):
        for run in later.executions:
            arrived_at = history.alike(later)[0].sent_at
            is_known = known_at(run.process, earlier.posts[0].process, _admitted_at(earlier)) if earlier.posts else inf
            turn_taken_by = min(history.turn_began_after(run) + 0.5, run.started_at)
            came_first = is_known < turn_taken_by and _queued_at(earlier) < arrived_at
            if came_first and _waited_until(earlier) > run.started_at + 0.5 and not _may_have_reservation(run):
                yield "queue jumped", f"{run} began while {earlier} waited", excuse(locks.JUMPED, earlier, run)


def no_call_waits_for_a_free_board(world, requests):
    for request in requests if world.settings.lock_wait_seconds else ():
        if (until := _waited_until(request)) > request.sent_at + _HAND_OVER_SECONDS:
            process = request.posts[0].process
            ahead = [each for each in requests if each is not request and _took_its_turn_at(each) < until]
            free_at = max(_queued_at(request), _free_at(request.board, ahead, process, until))
            is_hindered = history.could_not_start_at_once(request, free_at, until)
            due = free_at + _HAND_OVER_SECONDS + _ROUND_TRIPS * 2 * world.database.latency
            if until > due and not is_hindered:
                words = f"{request} waited {until - free_at:.1f} s for a board that was free"
                yield "idle board", words, excuse(locks.IDLE, request, until - due, until)


def a_queue_hurries_the_polls(world, requests):
    """While a call waits, the end of the task before it is seen within a second, whatever the server's hint."""
    is_promised = world.settings.lock_wait_seconds and world.settings.early_polls
    for run in history.runs_on(requests) if is_promised else ():
        due = run.ended_at + _HAND_OVER_SECONDS
        has_queue = any(_queued_at(each) < run.ended_at - 1 and _waited_until(each) > due for each in requests)
        is_calm = not (world.troubles.between(0, due) or history.has_new_token(run, due))
        is_seen = any(at <= due for at, _ in history.sightings_of_end(run))
        if run.has_task and run.reported_at < run.ended_at < run.forgotten_at and has_queue and is_calm and not is_seen:
            yield "idle board", f"the end of {run} was seen late, although a call waited"


def was_surely_queued(request, answer):
    """Whether another call's run had the board all the while that any process had this operation's request."""
    alike = history.alike(request)
    if not request.world.settings.lock_wait_seconds or history.runs_of(request):
        return False
    until = max(min(answer.at, post.process.gone_at) for each in alike for post in each.posts)
    runs = history.runs_on(request.world.boards[request.board])
    return any(run.started_at < alike[0].sent_at and until < run.ended_at for run in runs)


def may_be_taken(request, answer):
    """Whether, for all that the refusing process could know, the board was in use, in doubt, reserved or held."""
    requests = request.world.boards[request.board]
    others = [each for each in requests if each is not request and each.sent_at < answer.at]
    return request.sent_at < _free_at(request.board, others, answer.stream.process, answer.at)


def stays_taken(request):
    """Whether another call's run keeps the board until an operator steps in."""
    others = [each for each in request.world.boards[request.board] if each.executions or each.was_unanswered]
    return any(_free_at(request.board, others, each.process, inf) == inf for each in request.posts)


def _free_at(board, requests, observer, until):
    """By when a process can know that these requests, and any hold that was ordered by `until`, have freed a board."""
    world, moments = observer.world, [_frees_board_at(each, observer) for each in requests]
    if (hold := world.operator.holds.get(board)) and hold.ordered_at < until:
        moments.append(known_at(observer, world.operator, hold.release_confirmed_at))
        moments += [inf] if history.was_emptied(world, hold.ordered_at, until) else []
    return max(moments, default=0)


def _frees_board_at(request, observer):
    """By when a process can know that a request's call has ended, or will never be sent."""
    settings = request.world.settings
    if request.was_unanswered:
        return _doubt_ends_at(request, observer)
    if request.executions:
        run = request.executions[0]
        is_unconfirmed = (run.cancels and not run.has_task) or (
            run.status == "cancelled" and settings.lock_after_cancel == "hold"
        )
        is_lost = any(each.outcome in ("unknown", "vanished") for each in history.alike(request))
        if run.status == "forgotten" or run.hung_up_at < inf or is_unconfirmed or is_lost:
            return _doubt_ends_at(request, observer)
        return history.end_known_at(observer, run) + settings.lock_reserve_seconds
    if request.tool == "flash_if_confirmed" and not request.answers:  # The call may still wait for the confirmation.
        return inf
    # A call that is given up unsent keeps the board until its record has been written.
    given_up = [(each.process, stored_at(each.process, each.handled_at)) for each in request.posts]
    awaited_for = _RETURN_SECONDS * bool(settings.lock_wait_seconds)
    return max((known_at(observer, process, at) for process, at in given_up), default=0) + awaited_for


def _doubt_ends_at(request, observer):
    """A lock in doubt stays until it expires, or until an operator releases it after its caller was told."""
    world = request.world
    told = [each.answers[0] for each in history.alike(request) if each.outcome in ("unknown", "vanished")]
    is_plain = len(told) == 1 and len(history.runs_of(request)) <= 1 and not world.troubles.between(0, inf, _DELAYS)
    if not is_plain:
        return inf
    releases = [each.end for each in world.operator.releases.get(request.board, ()) if each.start > told[0].at + 1]
    expires_at = told[0].at + (world.settings.lock_expiry_seconds or inf)
    return min([expires_at, *releases]) + _HAND_OVER_SECONDS


_DELAYS = (*history.NO_WRITES, Fault.STORE_SLOW, Fault.KILLED, Fault.TERMINATED)


def _queued_at(request):
    return request.posts[0].taken_at + _CLOCK_ERROR_SECONDS if request.posts else inf


def _admitted_at(request):
    """By when a request's process has asked the store all that it must before it queues the call."""
    post = request.posts[0]
    return min(post.began_at, post.taken_at + _ROUND_TRIPS * 2 * request.world.database.latency)


def _took_its_turn_at(request):
    """When the request reached the upstream. One that had no run may have been ahead of others from its arrival."""
    return request.world.upstream.reached_at[request] if request.executions else request.sent_at


def _waited_until(request):
    """Until when a first request is known to have waited in the queue with its client attached, or else 0."""
    if request is not history.alike(request)[0] or request.was_unanswered or request.tool != "flash":
        return 0
    if not (request.posts and request.posts[0].status in (200, 307)):
        return 0
    left_at = min(
        (each.left_at for each in request.streams if not (each.is_rotated or each.status == 307)), default=inf
    )
    reached_at = request.world.upstream.reached_at
    # The request may have joined a twin, unless the twin's run was over before the request was sent.
    twins = [each for each in history.alike(request) if all(run.ended_at >= request.sent_at for run in each.executions)]
    twin_sent_on_at = min((reached_at.get(each, inf) for each in twins), default=inf)
    sent_on_at = reached_at.get(request, twin_sent_on_at)
    return min(left_at, sent_on_at, request.ended_at, request.posts[0].process.stopping_at)


def _may_have_reservation(run):
    earlier = [each for each in history.runs_on(run.request.world.boards[run.request.board]) if each is not run]
    return run.request.world.settings.lock_reserve_seconds and any(
        each.started_at < run.started_at and _may_be_one_caller(each, run) for each in earlier
    )


def _may_be_one_caller(*runs):
    """Callers that have neither a token nor a session all count as one."""
    clients = [run.request.client for run in runs]
    are_nameless = all(each.kind.is_modern and "authorization" not in each.user.headers for each in clients)
    return are_nameless or clients[0].user is clients[1].user
