"""Why a caller got an old outcome, was told that the outcome is unknown, waited for ever, or was always refused."""

from math import inf

from tests.simulation import boards, history, truth
from tests.simulation.history import alike, runs_of
from tests.simulation.news import known_at, stored_at
from tests.simulation.troubles import Fault
from tests.simulation.users import WITH_JWTS

_BACKOFF_SECONDS = 2
"""A poll that fails this shortly before a task ends can put off the next until the task is forgotten."""

# A new call got the outcome of an earlier one


def the_delivery_was_not_stored_yet(delivery, intent):
    """This needs a death or a failing store, because otherwise a replica waits to hear from its peers."""
    source = delivery.stream.process
    return any(
        (
            source.gone_at < post.began_at
            or any(history.store_failed(each, delivery.at, post.began_at) for each in (source, post.process))
        )
        and post.opened_at < known_at(post.process, source, delivery.at)
        for post in history.posts_of(intent)
    )


def a_replica_that_started_without_the_store_misjudged_the_order(delivery, intent):
    processes = [each.process for each in (delivery.stream, *history.posts_of(intent))]
    return any(history.started_without_the_store(each) and each.loop.skew for each in processes)


def a_paused_replica_read_an_abandoned_request_after_its_repeat(delivery, intent):
    """The old request joins as the latest, and never gets the result, which therefore counts as undelivered."""
    repeat = next(each for each in intent.requests[0].world.requests if delivery.stream in each.streams)
    return any(
        post.left_at <= repeat.sent_at < post.taken_at < delivery.at and post.process is not repeat.posts[0].process
        for post in history.posts_of(repeat.intent)
    )


STALE = (
    the_delivery_was_not_stored_yet,
    a_replica_that_started_without_the_store_misjudged_the_order,
    a_paused_replica_read_an_abandoned_request_after_its_repeat,
)


# The caller was told that the outcome is unknown


def the_upstream_gave_no_answer_to_the_call(request, answer):
    return answer.kind == "unknown" and any(each.was_unanswered and each.sent_at < answer.at for each in alike(request))


def the_upstream_forgot_the_task(request, answer):
    """It forgot before a poll saw the end or a new token was tried, or the news of that poll was lost."""
    world = request.world

    def could_not_be_polled(run):
        period = run.ended_at, run.forgotten_at
        pollers = {run.process, *run.pollers}
        return (
            history.upstream_failed(world, run.ended_at - _BACKOFF_SECONDS, run.forgotten_at)
            or any(world.troubles.between(*period, [Fault.PAUSED], each) for each in pollers)
            or any(each.stopping_at < run.forgotten_at for each in pollers)
        )

    def was_out_of_sight(run):
        if not (sightings := history.sightings_of_end(run)):
            return could_not_be_polled(run)
        return all(
            known_at(answer.stream.process, witness, at) > answer.at or history.was_emptied(world, at, answer.at)
            for at, witness in sightings
        )

    return any(
        run.forgotten_at < answer.at and (history.has_new_token(run, answer.at) or was_out_of_sight(run))
        for run in runs_of(request)
    )


def its_process_stopped_before_there_was_a_task(request, answer):
    """That includes a call that was recorded, or waited for input, and had not been started."""
    senders = [(run.process, run.reported_at) for run in runs_of(request)]
    senders += [(post.process, inf) for each in alike(request) if not each.executions for post in each.posts]
    return any(history.stopped_at(sender) <= min(reported_at, answer.at) for sender, reported_at in senders)


def its_process_stopped_before_the_store_had_the_task(request, answer):
    """With a store that works, this is only before the first byte of a stream that holds the task."""
    return any(run.process.gone_at < answer.at and history.task_stored_at(run) == inf for run in runs_of(request))


def its_process_was_silent_for_a_lease_before_the_store_had_the_task(request, answer):
    """So another replica took the process for dead."""
    world = request.world
    senders = [(run.process, history.task_stored_at(run)) for run in runs_of(request)]
    senders += [(post.process, inf) for each in alike(request) if not each.executions for post in each.posts]
    return world.database.lease and any(
        silence.process and silence.start < stored and silence.end - silence.start > 1
        for sender, stored in senders
        for silence in world.troubles.between(alike(request)[0].sent_at - 4, answer.at, history.SILENCE, sender)
    )


def the_store_never_got_the_request_that_is_continued(request, answer):
    """The request's process stopped or lost its lease first. The call is not lost, but this event id leads nowhere."""
    return any(
        history.store_failed(post.process, post.opened_at, post.began_at)
        and stored_at(post.process, post.began_at) > answer.at
        for post in [each for each in request.posts if each is not answer.stream][-1:]
    )


def the_store_was_emptied_and_nobody_could_write_it_back(request, answer):
    """Every replica has a call's record. A result that no task keeps is only at its sender, if small and unsent."""

    def was_only_in_the_store(run):
        was_sent = history.final_answers(run, answer.stream.opened_at)
        return run.process.gone_at < answer.at or run.plan.padding or was_sent

    return any(
        history.was_emptied(request.world, run.started_at, answer.at)
        and (
            known_at(answer.stream.process, run.process, min(run.reported_at, answer.at)) > answer.at
            or (not run.has_task and was_only_in_the_store(run))
        )
        for run in runs_of(request)
    )


def the_caller_has_a_new_token_and_there_is_no_task_to_try_it_on(request, answer):
    if not (runs := runs_of(request)):  # The call was waiting for input.
        return history.renewed_token(request, request.sent_at, answer.stream.opened_at)
    return any(history.has_new_token(run, answer.stream.opened_at) and not history.has_known_task(run) for run in runs)


def a_legacy_upstreams_session_died_with_the_process(request, answer):
    """The server shows the call only to the session that made it, and the client has come back with another."""
    return request.world.legacy and any(
        run.process.stopping_at < answer.at and run.request.session != alike(request)[-1].session
        for run in runs_of(request)
    )


def a_redirect_was_followed_with_a_new_opaque_token_and_no_session(request, answer):
    is_hop = len(request.posts) > 1 and request.posts[-2].status == 307
    is_stranger = not request.session and request.client.user.name not in WITH_JWTS
    return is_hop and is_stranger and history.renewed_token(request, request.sent_at, answer.stream.opened_at)


def a_round_or_a_redirect_could_not_be_matched_to_its_call(request, answer):
    """A resume can be told to try again later, but a request that continues a call must be answered at once."""
    is_continued = answer.stream in request.posts[1:]
    return answer.kind == "out_of_contact" and is_continued and history.could_not_decide(request, answer.stream)


def the_call_was_parked_and_its_caller_has_no_name_but_its_token(request, answer):
    is_stranger = not request.session and request.client.user.name not in WITH_JWTS
    is_parked = any(history.has_new_token(run, answer.at - history.PARKED_SECONDS) for run in runs_of(request))
    return answer.kind == "out_of_contact" and is_stranger and is_parked


def a_new_token_could_not_be_tried_for_a_result_that_had_been_written(request, answer):
    """If the client were told to resume later, it might repeat the call instead, and that would run."""
    stream = answer.stream
    return history.upstream_failed(request.world, stream.opened_at, answer.at) and any(
        history.has_new_token(run, stream.opened_at) and history.final_answers(run, stream.opened_at)
        for run in runs_of(request)
    )


def a_new_token_could_not_be_tried_for_a_call_that_was_cancelled(request, answer):
    """A cancelled call takes no repeats, so the client is not told to resume later."""
    stream = answer.stream
    return history.upstream_failed(request.world, stream.opened_at, answer.at) and any(
        history.has_new_token(run, stream.opened_at) and run.cancels and run.ended_at < answer.at
        for run in request.executions
    )


LOST = (
    a_new_token_could_not_be_tried_for_a_call_that_was_cancelled,
    a_new_token_could_not_be_tried_for_a_result_that_had_been_written,
    a_round_or_a_redirect_could_not_be_matched_to_its_call,
    the_call_was_parked_and_its_caller_has_no_name_but_its_token,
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
LOST_IN_THE_QUEUE = (the_store_never_got_the_request_that_is_continued,)


# A client waits for ever


def its_reply_was_held_up_until_its_process_or_token_died(request):
    """The task waits for a reply that the client believes it has given."""

    def died_first(reply):
        passed_on_at = history.reaches_upstream_at(reply.process, reply.began_at)
        is_held_up = passed_on_at > reply.began_at + 1 or history.store_failed(
            reply.process, reply.opened_at, reply.began_at
        )
        until = max(passed_on_at, stored_at(reply.process, reply.began_at))
        return is_held_up and (
            reply.process.stopping_at < until or history.renewed_token(request, reply.opened_at, until)
        )

    return any(reply.status == 202 and died_first(reply) for reply in request.replies)


def its_reply_came_on_a_new_session_before_the_news_of_the_question(request):
    """The store kept the question from the reply's replica, which therefore relayed it into the wrong session."""

    def was_unknown(reply, asker, run):
        asked_at = max(run.asked_at, asker.opened_at)
        is_held_up = any(history.store_failed(each.process, asked_at, reply.began_at) for each in (asker, reply))
        is_news_late = asked_at <= reply.began_at < known_at(reply.process, asker.process, asked_at)
        return asked_at < asker.left_at and is_held_up and is_news_late

    replies = [each for each in truth.replies_outside_the_session(request) if each.status == 202]
    return any(
        was_unknown(reply, stream, run) for reply in replies for stream in request.streams for run in runs_of(request)
    )


def its_result_takes_longer_to_cross_the_link_than_the_client_waits(request):
    return request.intent.plan.transfer_seconds > request.client.kind.deadline and runs_of(request)


def a_gateway_kept_cutting_it_behind_a_taken_board(request):
    """The proxy was not told of a gateway's limit, which is shorter than the wait in the queue."""
    world = request.world
    is_cut_first = not world.settings.max_stream_seconds and world.write_timeout < world.settings.lock_wait_seconds
    cannot_resume = world.settings.hold == "json" or not request.client.kind.resumes
    return is_cut_first and cannot_resume and not request.executions and boards.stays_taken(request)


def a_cancelled_call_waited_for_a_legacy_session_that_had_died(request):
    """Had nobody cancelled it, the call would have ended as `vanished` at the same moment."""
    is_unconfirmed = request.outcome == "cancelled" and not any(run.cancels for run in runs_of(request))
    return is_unconfirmed and a_legacy_upstreams_session_died_with_the_process(request, request.answers[0])


LATE = (
    its_result_takes_longer_to_cross_the_link_than_the_client_waits,
    a_cancelled_call_waited_for_a_legacy_session_that_had_died,
)
HUNG = (
    its_reply_came_on_a_new_session_before_the_news_of_the_question,
    its_reply_was_held_up_until_its_process_or_token_died,
    its_result_takes_longer_to_cross_the_link_than_the_client_waits,
    a_gateway_kept_cutting_it_behind_a_taken_board,
)


# An agent was refused until it gave up


def the_upstream_cannot_vouch_for_a_new_token(request):
    runs = runs_of(request)
    return history.renewed_token(request, alike(request)[0].sent_at, request.sent_at) and (
        not runs
        or (request.world.legacy and runs[0].request.session != request.session)
        or any(_was_recorded_and_never_sent(each) for each in alike(request))
        or any(each.forgotten_at < request.sent_at or not history.has_known_task(each) for each in runs)
    )


def the_key_came_with_a_new_opaque_token_and_a_new_session(request):
    """The refusal takes the place of a second run."""
    blames_the_key = request.world.keys and request.answers[0].facts.get("repeat") == "refused"
    return blames_the_key and any(history.is_another_caller(each, request) for each in request.intent.requests[:-1])


REFUSED = (the_key_came_with_a_new_opaque_token_and_a_new_session, the_upstream_cannot_vouch_for_a_new_token)


def _was_recorded_and_never_sent(request):
    is_cut_short = request.was_unanswered or any(post.process.gone_at <= post.left_at for post in request.posts)
    return is_cut_short and not request.executions
