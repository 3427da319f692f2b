"""Why a call was sent to a board that was busy, held or due to another call, or was late for one that was free."""

from math import inf

from tests.simulation import history
from tests.simulation.news import known_at
from tests.simulation.upstream import HANG_SECONDS

_LISTING_SECONDS = 1
"""How long any call waits for the list of tools. One that cannot do without it then waits for a keepalive's time."""
_PROBE_SECONDS = 2
_ADMISSION_SECONDS = 2
_ROLL_CALL_ROUND_TRIPS = 10


def the_lock_was_in_doubt_and_expired(first, second):
    expiry = first.request.world.settings.lock_expiry_seconds or inf
    return second.started_at > first.request.sent_at + expiry and _may_be_in_doubt(first, second.started_at)


def an_operator_released_a_lock_that_was_in_doubt(first, second):
    releases = first.request.world.operator.releases.get(first.request.board, ())
    return any(
        first.request.sent_at < each.end and each.start < second.started_at and _may_be_in_doubt(first, each.end)
        for each in releases
    )


def an_operator_released_a_reservation(first, second):
    releases = first.request.world.operator.releases.get(first.request.board, ())
    return any(first.ended_at < each.end and each.start < second.started_at for each in releases)


def the_store_was_emptied_and_nobody_wrote_the_lock_back(first, second):
    emptyings = history.was_emptied(first.request.world, first.request.sent_at, second.started_at)
    return emptyings and known_at(second.process, first.process, first.started_at) > second.started_at


OVERLAP = (
    the_lock_was_in_doubt_and_expired,
    an_operator_released_a_lock_that_was_in_doubt,
    an_operator_released_a_reservation,
    the_store_was_emptied_and_nobody_wrote_the_lock_back,
)


def the_store_was_emptied_and_nobody_wrote_the_hold_back(run, hold):
    world = run.request.world
    emptyings = history.was_emptied(world, hold.ordered_at, run.started_at)
    return any(known_at(run.process, world.operator, hold.confirmed_at) > each.start for each in emptyings)


USED_WHILE_HELD = (the_store_was_emptied_and_nobody_wrote_the_hold_back,)


def the_waiting_calls_replica_was_silent(waiting, run):
    """The other replicas took it for dead, or could not hear that its client had come back."""
    processes = {each.process for each in waiting.streams if each.opened_at < run.started_at}
    return any(history.store_failed(each, waiting.sent_at, run.started_at) for each in processes)


def the_waiting_call_was_held_up_by_the_list_of_tools(waiting, run):
    """A call enters the queue only once its replica has the tool's defaults, or has stopped waiting for them."""
    longest = _LISTING_SECONDS + waiting.world.settings.keepalive_seconds
    return _came_while_it_waited_for("tools/list", waiting, run, longest, shared_for=HANG_SECONDS)


def the_waiting_call_was_held_up_by_the_probe_of_the_era(waiting, run):
    """A process that has just started must first learn whether the upstream is legacy."""
    return _came_while_it_waited_for("server/discover", waiting, run, _PROBE_SECONDS, shared_for=0)


JUMPED = (
    the_waiting_calls_replica_was_silent,
    the_waiting_call_was_held_up_by_the_list_of_tools,
    the_waiting_call_was_held_up_by_the_probe_of_the_era,
)


def it_first_had_to_be_told_from_a_retry_of_another_users_call(request, late_by, until):
    """That call was the same operation, and its client had left it unsent. The check takes round trips to the store."""
    is_in_admission = until < request.sent_at + _ADMISSION_SECONDS
    is_slightly_late = late_by < _ROLL_CALL_ROUND_TRIPS * 2 * request.world.database.latency
    has_lookalike = any(
        each.client.user is not request.client.user
        and each.intent.image == request.intent.image
        and not any("authorization" in one.client.user.headers for one in (each, request))
        and each.ended_at < request.sent_at
        and not each.answers
        and all(run.started_at > until for run in each.executions)
        for each in request.world.boards[request.board]
    )
    return is_in_admission and is_slightly_late and has_lookalike


IDLE = (it_first_had_to_be_told_from_a_retry_of_another_users_call,)


def _came_while_it_waited_for(method, waiting, run, longest, *, shared_for):
    """Whether a run's request came while `waiting` waited for one that hung, sent for it or `shared_for` s before."""
    post = waiting.posts[0]
    has_hung = any(
        (process, asked) == (post.process, method) and post.taken_at - shared_for <= at < post.taken_at + 0.1
        for at, process, asked in waiting.world.upstream.hung
    )
    return has_hung and run.request.sent_at < min(post.began_at, post.taken_at + longest)


def _may_be_in_doubt(run, at):
    """Whether the proxy had lost sight of a run by that time."""
    return (
        run.request.was_unanswered
        or run.hung_up_at < at
        or run.process.stopping_at < at
        or history.has_new_token(run, at)
        or history.store_failed(run.process, run.request.sent_at, at)
    )
