"""Where a promise does not hold. docs/guarantees.md has a row for each."""

from itertools import pairwise
from math import inf

from tests.simulation.news import known_at, stored_at
from tests.simulation.troubles import OF_THE_UPSTREAM, Fault
from tests.simulation.upstream import HANG_SECONDS
from tests.simulation.users import WITH_JWTS

_GRACE_SECONDS = 2
_LISTING_SECONDS = 30 + HANG_SECONDS
_NO_LISTS = (Fault.REFUSES, Fault.UNAVAILABLE, Fault.THROTTLES, Fault.DROPS, Fault.HANGS, Fault.PAUSED)
_NO_POLLS = (*OF_THE_UPSTREAM, Fault.PAUSED)
_SILENCE = (Fault.PAUSED, Fault.CUT_OFF, Fault.STORE_DOWN)
_NO_WRITES = (*_SILENCE, Fault.STORE_FULL, Fault.STORE_UNSURE, Fault.STORE_EMPTIED)


# `second` ran for a repeat, although `first` had run


def the_answer_was_lost_on_the_wire(first, second):
    """It went into a connection that was dead, but had not shown it."""
    return any(
        each.stream.missed_its_answer and each.at <= each.stream.closed_at and not each.stream.is_long_dead(each.at)
        for each in _final_answers(first, until=second.started_at)
    )


def the_first_request_still_looked_attached(first, second):
    """Its connection was dead, but had not shown it. So the repeat looked like a parallel twin."""
    moments = max(first.request.sent_at, second.request.sent_at), second.started_at

    def is_young(at):
        return at - first.started_at < first.request.world.settings.rejoin_after_seconds + 0.5

    streams = _streams(first.request.intent)
    return any(each.left_at <= at < each.closed_at for each in streams for at in moments if is_young(at))


def the_news_of_a_timeout_was_held_up(first, second):
    """The request was still attached. Its cancel had not got through, or a pause made it look younger than it was."""
    world, asked_at = first.request.world, second.request.sent_at
    return any(
        request.timed_out_at <= asked_at < request.streams[-1].left_at + world.settings.reconnect_seconds
        and (
            world.troubles.between(request.sent_at - 4, asked_at, (*_NO_WRITES, Fault.STORE_SLOW))
            or any(
                asked_at < known_at(second.process, each.process, _worth_storing_at(first) + 0.6)
                for each in request.cancels
            )
        )
        for request in first.request.intent.requests
        if request.streams
    )


def a_timeout_crossed_a_result_too_quick_to_be_stored(first, second):
    """The cancel came before the call or about when its result did, or went to a replica that never learns of it."""
    is_quick = not first.has_task and first.reported_at < first.started_at + _GRACE_SECONDS
    return is_quick and any(
        each.process is not first.process or not first.started_at < each.opened_at < first.reported_at - 0.1
        for each in first.request.cancels
    )


def the_client_had_silently_given_up(first, second):
    """The result waits for the retry, but not for a retry or a cancel that is held up."""
    world = first.request.world
    return any(
        request.timed_out_at <= answer.at and world.troubles.between(request.timed_out_at - 5, answer.at)
        for request in _alike(first.request)
        for answer in request.written_answers
        if answer.is_final and not answer.stream.missed_its_answer
    )


def the_caller_has_a_new_opaque_token_and_a_new_session(first, second):
    same_session = first.request.session and first.request.session == second.request.session
    return (
        _has_new_token(first, second.started_at)
        and first.request.client.user.name not in WITH_JWTS
        and not same_session
    )


def the_first_call_could_not_be_known_yet(first, second):
    """A tool's first slow call is stored only after 2 s, and any call only when the store takes it."""
    world = first.request.world
    slow_since, teacher = world.upstream.first_held(first.tool)
    is_known_slow = teacher and known_at(first.process, teacher, slow_since) < first.request.sent_at
    if is_known_slow and world.settings.record_first == "auto":
        if not world.troubles.between(first.request.sent_at - 4, second.started_at, _NO_WRITES):
            return False
        since = first.started_at
    else:
        since = _worth_storing_at(first)
    return second.request.sent_at < known_at(second.process, first.process, since)


def the_arguments_differ_and_a_process_had_never_got_the_schema(first, second):
    """One spells out a default. A list of the tools that failed is not asked for again at once."""
    world = first.request.world

    def may_lack_schema(run):
        return world.troubles.between(run.request.sent_at - _LISTING_SECONDS, run.started_at, _NO_LISTS, run.process)

    def has_never_had_it(run):
        earlier = [each for each in world.upstream.executions.values() if each.request.sent_at <= run.request.sent_at]
        return all(may_lack_schema(each) for each in earlier if (each.process, each.tool) == (run.process, run.tool))

    is_respelled = len({str(each.arguments) for each in first.request.intent.requests}) > 1
    return is_respelled and (has_never_had_it(first) or has_never_had_it(second))


def the_cancel_of_a_timeout_overtook_its_request(first, second):
    """It is looked for again twice a second, and the repeat came in between."""
    return any(
        cancel.opened_at < min(request.streams[0].began_at, request.sent_at + 2)
        and request.sent_at < second.request.sent_at < request.streams[0].began_at + 1
        for request in first.request.intent.requests
        for cancel in request.cancels
    )


def another_agent_with_the_same_credentials_had_joined(first, second):
    """It cancelled the call, or was attached so that the repeat looked like a twin."""
    others = [each for each in _alike(first.request) if each.intent is not first.request.intent]
    posts = [post for each in others if not each.executions for post in each.posts]
    return any(first.started_at < each.opened_at < second.started_at for each in posts)


def a_replica_started_without_the_store_and_had_the_wrong_time(first, second):
    return _started_without_the_store(first.process) or _started_without_the_store(second.process)


DOUBLED = (
    the_answer_was_lost_on_the_wire,
    the_first_request_still_looked_attached,
    the_news_of_a_timeout_was_held_up,
    a_timeout_crossed_a_result_too_quick_to_be_stored,
    the_client_had_silently_given_up,
    the_caller_has_a_new_opaque_token_and_a_new_session,
    the_first_call_could_not_be_known_yet,
    the_arguments_differ_and_a_process_had_never_got_the_schema,
    the_cancel_of_a_timeout_overtook_its_request,
    another_agent_with_the_same_credentials_had_joined,
    a_replica_started_without_the_store_and_had_the_wrong_time,
)


# A new call got the outcome of an earlier one


def the_delivery_was_not_stored_yet(delivery, intent):
    """Only if the store was in trouble or a process died. Otherwise a replica waits to hear from its peers."""
    source = delivery.stream.process
    return any(
        (source.gone_at < post.began_at or _store_troubles(source.world, delivery.at, post.began_at))
        and post.opened_at < known_at(post.process, source, delivery.at)
        for post in _posts(intent)
    )


def a_replica_that_started_without_the_store_misjudged_the_order(delivery, intent):
    return any(_started_without_the_store(each.process) for each in (delivery.stream, *_posts(intent)))


STALE = (the_delivery_was_not_stored_yet, a_replica_that_started_without_the_store_misjudged_the_order)


# The caller was told that the outcome is unknown


def the_upstream_gave_no_answer_to_the_call(request, answer):
    return any(each.was_unanswered for each in _alike(request))


def the_upstream_forgot_the_task(request, answer):
    """Before any poll saw its end, or before it could vouch for a new token, or the store lost what a poll saw."""
    return any(
        run.forgotten_at < answer.at
        and (
            _has_new_token(run, answer.at)
            or request.world.troubles.between(run.ended_at - HANG_SECONDS, run.forgotten_at, _NO_POLLS)
            or all(
                known_at(answer.stream.process, poller, at) > answer.at or _was_emptied(request.world, at, answer.at)
                for at, poller in zip(run.polls, run.pollers, strict=True)
                if at >= run.ended_at
            )
        )
        for run in _runs(request)
    )


def its_process_stopped_before_there_was_a_task(request, answer):
    """That includes a call that was recorded, or waited for input, and had not been started."""
    senders = [(run.process, run.reported_at) for run in _runs(request)]
    senders += [(post.process, inf) for each in _alike(request) if not each.executions for post in each.posts]
    return any(_stopped_at(sender) <= min(reported_at, answer.at) for sender, reported_at in senders)


def its_process_stopped_before_the_store_had_the_task(request, answer):
    """With a store that works, this is only before the first byte of a stream that holds the task."""
    return any(run.process.gone_at < answer.at and _task_stored_at(run) == inf for run in _runs(request))


def its_process_was_silent_for_a_lease_before_the_store_had_the_task(request, answer):
    """So another took it for dead."""
    world = request.world
    senders = [(run.process, _task_stored_at(run)) for run in _runs(request)]
    senders += [(post.process, inf) for each in _alike(request) if not each.executions for post in each.posts]
    return world.database.lease and any(
        silence.process and silence.start < stored and silence.end - silence.start > 1
        for sender, stored in senders
        for silence in world.troubles.between(_alike(request)[0].sent_at - 4, answer.at, _SILENCE, sender)
    )


def the_store_never_got_the_request_that_is_continued(request, answer):
    """Its process stopped or lost its lease first. The call is not lost, but this event id or state leads nowhere."""
    return any(
        _store_troubles(request.world, post.opened_at, post.began_at)
        and stored_at(post.process, post.began_at) > answer.at
        for post in [each for each in request.posts if each is not answer.stream][-1:]
    )


def the_store_was_emptied_and_nobody_could_write_it_back(request, answer):
    """Every replica has a call's record. A result that no task keeps is only at its sender, if small and unsent."""

    def was_only_in_the_store(run):
        return run.process.gone_at < answer.at or run.plan.padding or _final_answers(run, answer.stream.opened_at)

    return any(
        _was_emptied(request.world, run.started_at, answer.at)
        and (
            known_at(answer.stream.process, run.process, min(run.reported_at, answer.at)) > answer.at
            or (not run.has_task and was_only_in_the_store(run))
        )
        for run in _runs(request)
    )


def the_caller_has_a_new_token_and_there_is_no_task_to_try_it_on(request, answer):
    runs, refreshes = _runs(request), request.client.user.refreshes
    if not runs:  # it was waiting for input
        return any(request.sent_at <= each <= answer.at for each in refreshes)
    return any(_has_new_token(run, answer.at) and not _has_known_task(run) for run in runs)


def a_legacy_upstreams_session_died_with_the_process(request, answer):
    """The server shows the call only to the session that made it, and the client has come back with another."""
    return request.world.legacy and any(
        run.process.stopping_at < answer.at and run.request.session != _alike(request)[-1].session
        for run in _runs(request)
    )


def a_redirect_was_followed_with_a_new_opaque_token_and_no_session(request, answer):
    is_hop = len(request.posts) > 1 and request.posts[-2].status == 307
    is_stranger = not request.session and request.client.user.name not in WITH_JWTS
    return is_hop and is_stranger and any(_has_new_token(run, answer.at) for run in _runs(request))


LOST = (
    a_redirect_was_followed_with_a_new_opaque_token_and_no_session,
    a_legacy_upstreams_session_died_with_the_process,
    the_upstream_gave_no_answer_to_the_call,
    the_upstream_forgot_the_task,
    its_process_stopped_before_there_was_a_task,
    its_process_stopped_before_the_store_had_the_task,
    its_process_was_silent_for_a_lease_before_the_store_had_the_task,
    the_store_never_got_the_request_that_is_continued,
    the_store_was_emptied_and_nobody_could_write_it_back,
    the_caller_has_a_new_token_and_there_is_no_task_to_try_it_on,
)


# A client waits for ever


def its_reply_was_held_up_until_its_process_or_token_died(request):
    """The store or the upstream was in trouble. The task waits for an answer that the client believes it has given."""
    world = request.world
    return any(
        reply.status == 202
        and (reply.process.stopping_at < world.settled_at or request.client.user.refreshes)
        and world.troubles.between(reply.opened_at - 4, reply.began_at, _NO_WRITES + OF_THE_UPSTREAM)
        for reply in request.replies
    )


def a_legacy_upstream_asked_in_a_session_that_only_another_replica_knows(request):
    """The client has joined from a new session, and the server takes the reply only in the old one."""
    return request.world.legacy and any(
        each.session != run.request.session and reply.process is not run.process
        for each in request.intent.requests
        for reply in each.replies
        for run in _runs(request)
    )


def every_answer_is_lost_on_the_wire(request):
    """The operation takes just as long as a write timeout that the proxy was not told of."""
    runs = request.intent.executions
    return len(runs) > 3 and all(the_answer_was_lost_on_the_wire(*pair) for pair in pairwise(runs[-3:]))


HUNG = (
    its_reply_was_held_up_until_its_process_or_token_died,
    a_legacy_upstream_asked_in_a_session_that_only_another_replica_knows,
    every_answer_is_lost_on_the_wire,
)


# A cancel never reached the upstream


def the_task_was_lost(run, request):
    return _task_stored_at(run) == inf


def the_credentials_died_with_the_process(run, request):
    """Before it could send the cancel: there was no task yet, the upstream was down, or a modern client had 30 s."""
    if not (request.client.user.headers or request.world.legacy):
        return False
    holder = (request.cancels or request.streams)[-1].process
    due = max(request.cancelled_at + 30 * request.client.kind.is_modern, run.reported_at)
    is_delayed = due > request.cancelled_at or any(
        not each.process or each.fault in _SILENCE for each in request.world.troubles.between(due - 4, due + 2)
    )
    return is_delayed and holder.stopping_at < inf and holder.stopping_at < request.world.settled_at


def the_token_expired_first(run, request):
    return any(at > request.sent_at for at in request.client.user.refreshes)


def it_looked_like_a_timeout(run, request):
    """It came at about the time when some framework that looks the same on the wire gives up."""
    age = request.cancelled_at - request.posts[-1].opened_at
    return request.client.kind.user_agent and any(abs(age - each) < 0.1 * each + 0.2 for each in (5, 20, 30, 60))


def a_modern_client_left_between_two_streams(run, request):
    """That is also what a client does that cannot resume, and is about to send the call again."""
    return request.client.kind.is_modern and request.streams[-1].left_at < request.cancelled_at


def it_crossed_a_hand_off(run, request):
    """The request had been answered by the time that the cancel was looked at."""
    looked_at = request.cancelled_at
    if cancel := request.cancels and request.cancels[-1]:
        looked_at = max(cancel.began_at, known_at(cancel.process, request.posts[-1].process, cancel.opened_at))
    return any(
        each.at < looked_at + 1 or each.stream.missed_its_answer
        for each in request.written_answers
        if each.kind != "cancelled" and each.stream is request.streams[-1]
    )


def the_replica_did_not_know_the_session(run, request):
    cancel = request.cancels and request.cancels[-1]
    return cancel and cancel.status == 404 and _store_troubles(request.world, 0, cancel.began_at)


def it_overtook_a_request_that_was_held_up(run, request):
    """By so much that it could have meant an earlier request with the same id."""
    return request.cancels and request.world.troubles.between(
        request.sent_at, request.cancelled_at, [Fault.PAUSED], run.process
    )


NOT_CANCELLED = (
    it_overtook_a_request_that_was_held_up,
    the_replica_did_not_know_the_session,
    a_modern_client_left_between_two_streams,
    the_task_was_lost,
    the_credentials_died_with_the_process,
    the_token_expired_first,
    it_looked_like_a_timeout,
    it_crossed_a_hand_off,
)


# A task was cancelled, but not by the caller that started it


def a_joiner_cancelled_while_the_first_caller_was_away(run):
    """After a hand-off or a cut, nothing tells a second agent from the first one in a new session."""
    is_spare = len(run.request.intent.executions) > 1  # its caller was attached to the other run
    return any(
        joiner.cancelled_at <= run.cancels[0] and (is_spare or not _was_attached(run.request.intent, joiner, at))
        for joiner in _alike(run.request)
        for at in (joiner.cancelled_at, run.cancels[0])
    )


CANCELLED_UNASKED = (a_joiner_cancelled_while_the_first_caller_was_away,)


# An agent was refused until it gave up


def the_board_was_locked(request):
    return request.world.settings.lock and "what it acts on" in str(request.answers[0].message)


def the_upstream_cannot_vouch_for_a_new_token(request):
    is_new = any(_alike(request)[0].sent_at <= each <= request.sent_at for each in request.client.user.refreshes)
    runs = _runs(request)
    return is_new and (
        not runs
        or (request.world.legacy and runs[0].request.session != request.session)
        or any(_was_recorded_and_never_sent(each) for each in _alike(request))
        or any(each.forgotten_at < request.sent_at or not _has_known_task(each) for each in runs)
    )


REFUSED = (the_board_was_locked, the_upstream_cannot_vouch_for_a_new_token)


def _started_without_the_store(process):
    return process.world.troubles.between(process.started_at, process.started_at + 0.1, _SILENCE, process)


def _was_recorded_and_never_sent(request):
    is_cut_short = request.was_unanswered or any(post.process.gone_at <= post.left_at for post in request.posts)
    return is_cut_short and not request.executions


def _was_attached(intent, joiner, at):
    """By one request all along, which was on a stream at that time, or had just been told to resume."""
    for request in intent.requests:
        streams = [each for each in request.streams if each.began_at < at - 1]
        if streams and request.posts[-1].opened_at < joiner.sent_at and at < request.ended_at:
            is_heard = not request.world.troubles.between(at - 4, at + 1, (*_NO_WRITES, Fault.KILLED))
            return is_heard and (at + 1 < streams[-1].left_at or streams[-1].is_rotated)
    return False


def _alike(request):
    """The same user's requests about the board. A repeat may join any of their calls."""
    return [each for each in request.world.boards[request.board] if each.client.user is request.client.user]


def _runs(request):
    return [run for each in _alike(request) for run in each.executions]


def _streams(intent):
    return [stream for each in intent.requests for stream in each.streams]


def _posts(intent):
    return [post for each in intent.requests for post in each.posts]


def _final_answers(run, until):
    answers = [answer for each in run.request.intent.requests for answer in each.written_answers]
    return [each for each in answers if each.is_final and run.started_at <= each.at <= until]


def _store_troubles(world, since, until):
    return world.troubles.between(since - 4, until, _NO_WRITES)


def _was_emptied(world, since, until):
    return world.troubles.between(since, until, [Fault.STORE_EMPTIED])


def _has_new_token(run, at):
    return any(run.request.sent_at <= each <= at for each in run.request.client.user.refreshes)


def _worth_storing_at(run):
    return min(run.started_at + _GRACE_SECONDS, run.reported_at if run.has_task else inf)


def _has_known_task(run):
    return run.has_task and _task_stored_at(run) < inf


def _stopped_at(process):
    return min(process.gone_at, process.stopping_at + process.world.settings.drain_seconds)


def _task_stored_at(run):
    first_byte = run.request.posts[-1].began_at
    is_awaited = run.has_task and run.reported_at < first_byte < inf
    if is_awaited and not _store_troubles(run.request.world, run.reported_at, first_byte):
        return first_byte
    return stored_at(run.process, run.reported_at)
