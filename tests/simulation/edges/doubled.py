"""Why `second` ran for a repeat, although `first` had run."""

from math import inf

from tests.simulation import history
from tests.simulation.news import known_at, stored_at
from tests.simulation.troubles import Fault
from tests.simulation.upstream import HANG_SECONDS

_LISTING_SECONDS = 30 + HANG_SECONDS
_NO_LISTS = (Fault.REFUSES, Fault.UNAVAILABLE, Fault.THROTTLES, Fault.DROPS, Fault.HANGS, Fault.PAUSED)
_LOOK_AGAIN_SECONDS = 0.6
"""A replica looks twice a second for the request that a cancel names."""


def the_answer_was_lost_on_the_wire(first, second):
    """The answer went into a connection that was dead, but had not shown it."""
    return any(
        each.stream.missed_its_answer and each.at <= each.stream.closed_at and not each.stream.is_long_dead(each.at)
        for each in history.final_answers(first, until=second.started_at)
        if not each.stream.was_reset
    )


def the_repeat_overtook_the_news_that_a_large_result_was_cut(first, second):
    streams = [each.stream for each in history.final_answers(first, until=second.started_at) if each.stream.was_reset]
    return any(second.request.sent_at < known_at(second.process, each.process, each.reset_at) for each in streams)


def the_proxy_was_stopping_when_a_large_result_was_cut(first, second):
    """A process that is stopping no longer watches what becomes of the results that it has written."""
    streams = [each.stream for each in history.final_answers(first, until=second.started_at)]
    return any(each.was_reset and each.process.stopping_at < each.reset_at for each in streams)


def a_silent_client_gave_up_while_a_large_result_was_on_its_way(first, second):
    """The client goes on reading, so the result arrives whole, and nothing shows that nobody wanted it any more."""
    return any(
        answer.at < request.timed_out_at < answer.at + answer.stream.transfer_seconds and not answer.stream.was_reset
        for request in first.request.intent.requests
        for answer in request.written_answers
        if answer.is_final and first.started_at < answer.at < second.started_at
    )


def the_first_request_still_looked_attached(first, second):
    """The first connection was dead, but had not shown it. So the repeat looked like a parallel twin."""
    moments = max(first.request.sent_at, second.request.sent_at), second.started_at

    def is_young(at):
        return at - first.started_at < first.request.world.settings.rejoin_after_seconds + 0.5

    streams = history.streams_of(first.request.intent)
    return any(each.left_at <= at < each.closed_at for each in streams for at in moments if is_young(at))


def the_news_of_a_timeout_was_held_up(first, second):
    """A request that had timed out was still attached, and the repeat's replica could not know of the timeout."""
    asked_at, reconnect = second.request.sent_at, first.request.world.settings.reconnect_seconds
    return any(
        request.timed_out_at <= asked_at < request.streams[-1].left_at + reconnect
        and asked_at < _timeout_known_at(second.process, request, first)
        for request in first.request.intent.requests
        if request.streams
    )


def a_timeout_crossed_a_result_too_quick_to_be_stored(first, second):
    """The cancel came before the call or about when its result did, or went to a replica that never learns of it."""
    is_quick = not first.has_task and first.reported_at < first.started_at + history.GRACE_SECONDS
    return is_quick and any(
        each.process is not first.process or not first.started_at < each.opened_at < first.reported_at - 0.1
        for each in first.request.cancels
    )


def the_client_had_silently_given_up(first, second):
    """The result went to a request that had timed out, from a replica that could not know that yet."""
    return any(
        request.timed_out_at <= answer.at < _timeout_known_at(answer.stream.process, request, first, by_retry=True)
        for request in history.alike(first.request)
        for answer in request.written_answers
        if answer.is_final and not answer.stream.missed_its_answer
    )


def the_caller_has_a_new_opaque_token_and_a_new_session(first, second):
    """The simulated clients' keys are long, so with a key such a repeat is refused."""
    return not first.request.world.keys and history.is_another_caller(first.request, second.request)


def another_program_called_and_the_upstream_could_not_vouch_for_it(first, second):
    """Without the upstream's word, a request with another User-Agent counts as another caller's."""
    world = first.request.world
    has_no_task = first.reported_at > second.request.sent_at or not history.has_known_task(first)
    denies_its_tasks = world.troubles.between(second.request.sent_at, second.started_at, [Fault.LAGS])
    cannot_vouch = world.legacy or has_no_task or denies_its_tasks or first.forgotten_at < second.started_at
    return not world.keys and history.is_another_program(first.request, second.request) and cannot_vouch


def the_first_call_could_not_be_known_yet(first, second):
    """A tool's first slow call is stored only after 2 s, and any call only when the store takes it."""
    world = first.request.world
    if history.records_first(world):
        return False
    slow_since, teacher = world.upstream.first_held(first.tool)
    is_known_slow = teacher and known_at(first.process, teacher, slow_since) < first.request.sent_at
    if is_known_slow and world.settings.record_first == "auto":
        since, period = first.started_at, (first.request.sent_at, second.started_at)
        if not (history.store_failed(first.process, *period) or history.store_failed(second.process, *period)):
            return False
    else:
        since = history.worth_storing_at(first)
    return second.request.sent_at < known_at(second.process, first.process, since)


def the_store_was_emptied_and_nobody_wrote_the_call_back(first, second):
    world = first.request.world
    return history.was_emptied(world, first.request.sent_at, second.started_at) and (
        known_at(second.process, first.process, first.started_at) == inf
    )


def the_arguments_differ_and_a_process_had_never_got_the_schema(first, second):
    """One request spells out a default. A list of the tools that failed is not asked for again at once."""
    world = first.request.world

    def may_lack_schema(run):
        return world.troubles.between(run.request.sent_at - _LISTING_SECONDS, run.started_at, _NO_LISTS, run.process)

    def has_never_had_it(run):
        earlier = [each for each in world.upstream.executions.values() if each.request.sent_at <= run.request.sent_at]
        return all(may_lack_schema(each) for each in earlier if (each.process, each.tool) == (run.process, run.tool))

    is_respelled = len({str(each.arguments) for each in first.request.intent.requests}) > 1
    return is_respelled and (has_never_had_it(first) or has_never_had_it(second))


def the_cancel_of_a_timeout_overtook_its_request(first, second):
    """The replica looks for the request again twice a second, and the repeat came between two looks."""
    return any(
        cancel.opened_at < min(request.streams[0].began_at, request.sent_at + 2)
        and request.sent_at < second.request.sent_at < request.streams[0].began_at + 1
        for request in first.request.intent.requests
        for cancel in request.cancels
    )


def another_agent_with_the_same_credentials_had_joined(first, second):
    """The other agent cancelled the call, or was attached to it so that the repeat looked like a twin."""
    others = [each for each in history.alike(first.request) if each.intent is not first.request.intent]
    posts = [post for each in others if not each.executions for post in each.posts]
    return any(first.started_at < each.opened_at < second.started_at for each in posts)


def a_replica_started_without_the_store_and_had_the_wrong_time(first, second):
    return any(history.started_without_the_store(run.process) and run.process.loop.skew for run in (first, second))


def the_promise_was_true_when_it_was_made(first, second):
    """The store or the only replica had the call. Then that replica died, or the store failed the repeat's."""
    promise = join_promised_to(second.request)
    maker = promise.stream.process
    was_stored = not maker.world.troubles.between(promise.at - 0.1, promise.at - 0.1, history.NO_WRITES, maker)
    was_stored = was_stored or stored_at(first.process, history.worth_storing_at(first)) < promise.at
    was_alone = len(maker.world.replicas) == 1 and promise.at < maker.stopping_at
    return (was_stored or was_alone) and second.request.sent_at < known_at(second.process, maker, promise.at)


def join_promised_to(repeat):
    """The answer just before a repeat, if that said that a repeat would join."""
    requests = repeat.intent.requests
    answers = [answer for each in requests[: requests.index(repeat)][-1:] for answer in each.answers]
    return next((each for each in answers if each.facts.get("repeat") == "joins"), None)


BY_DEFAULT = (
    the_proxy_was_stopping_when_a_large_result_was_cut,
    a_silent_client_gave_up_while_a_large_result_was_on_its_way,
    the_repeat_overtook_the_news_that_a_large_result_was_cut,
    the_answer_was_lost_on_the_wire,
    the_first_request_still_looked_attached,
    the_news_of_a_timeout_was_held_up,
    a_timeout_crossed_a_result_too_quick_to_be_stored,
    the_client_had_silently_given_up,
    the_caller_has_a_new_opaque_token_and_a_new_session,
    the_first_call_could_not_be_known_yet,
    the_store_was_emptied_and_nobody_wrote_the_call_back,
    the_arguments_differ_and_a_process_had_never_got_the_schema,
    the_cancel_of_a_timeout_overtook_its_request,
    another_agent_with_the_same_credentials_had_joined,
    a_replica_started_without_the_store_and_had_the_wrong_time,
)
DESPITE_A_KEY = (
    the_caller_has_a_new_opaque_token_and_a_new_session,
    another_program_called_and_the_upstream_could_not_vouch_for_it,
)
"""`replay_seconds` covers one caller. Nothing excuses a second run for that caller, or with a client's own key."""
AFTER_A_PROMISED_JOIN = (
    the_caller_has_a_new_opaque_token_and_a_new_session,
    the_first_request_still_looked_attached,
    the_arguments_differ_and_a_process_had_never_got_the_schema,
    another_agent_with_the_same_credentials_had_joined,
    the_promise_was_true_when_it_was_made,
)


def _timeout_known_at(process, request, run, *, by_retry=False):
    """By when a process can know that a request timed out: from its cancel, or from its age if it sends none.

    A client that sends no cancel shows it for certain only `by_retry`, which is worth waiting for before a result.
    """
    post = request.posts[-1]
    if post.taken_at > post.opened_at + 0.1:  # A pause kept the request unread, so it looks younger than it is.
        return inf
    if request.cancels:
        cancel = request.cancels[-1]
        call_known_at = known_at(cancel.process, post.process, max(history.worth_storing_at(run), post.taken_at))
        found_at = max(cancel.began_at, call_known_at + _LOOK_AGAIN_SECONDS)
        return inf if cancel.status == 404 else known_at(process, cancel.process, found_at)
    if history.could_not_know_session(post):  # The session names the client, and so its deadlines.
        return inf
    retries = [each for each in history.posts_of(request.intent) if each.opened_at >= request.timed_out_at]
    if by_retry and retries and _was_held_up(retries[0], process):
        return inf
    return known_at(process, post.process, post.taken_at)


def _was_held_up(retry, holder):
    """Whether a retry was slow to join, or the news of that was slow to reach the replica that holds the result."""
    world, period = holder.world, (retry.opened_at, retry.opened_at + 1)
    return (
        history.store_failed(retry.process, *period)
        or history.a_peer_was_silent(retry.process, *period)
        or history.upstream_failed(world, *period)
        or world.troubles.between(*period, [Fault.STORE_SLOW])
    )
