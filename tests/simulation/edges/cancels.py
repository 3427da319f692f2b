"""Why a cancel never reached the upstream, or one reached it that the run's caller had not sent."""

from math import inf

from tests.simulation import history, truth
from tests.simulation.news import known_at
from tests.simulation.troubles import Fault
from tests.simulation.users import OVERLAP_SECONDS

# A cancel never reached the upstream


def the_task_was_lost(run, request):
    return history.task_stored_at(run) == inf


def the_credentials_died_with_the_process(run, request):
    """The process that had the client's credentials stopped before it could send the cancel."""
    # A task that the upstream denies for a moment is parked too, as it may only be hidden from a stranger.
    is_denied = request.world.troubles.between(request.cancelled_at, inf, [Fault.LAGS])
    needs_credentials = request.client.user.headers or request.world.legacy or is_denied
    holder = _last_exchange(request).process
    due = _cancel_due_at(run, request)
    return needs_credentials and due > request.cancelled_at + 0.2 and holder.stopping_at < due


def the_token_expired_first(run, request):
    """The last token that the client showed expired before the cancel could be sent."""
    shown_at = _last_exchange(request).opened_at
    return history.renewed_token(request, shown_at, _cancel_due_at(run, request) - OVERLAP_SECONDS)


def it_looked_like_a_timeout(run, request):
    """The proxy read the cancel at about the time when some framework that looks the same on the wire gives up."""
    age = (request.cancels[-1].taken_at if request.cancels else request.cancelled_at) - request.posts[-1].taken_at
    return request.client.kind.user_agent and any(abs(age - each) < 0.1 * each + 0.2 for each in (5, 20, 30, 60))


def a_modern_client_left_between_two_streams(run, request):
    """A client that cannot resume, and is about to send the call again, looks the same."""
    return request.client.kind.is_modern and request.streams[-1].left_at < request.cancelled_at


def it_crossed_a_hand_off(run, request):
    """The request had been answered by the time that the cancel was looked at, even if the client missed that."""
    looked_at = request.cancelled_at
    if cancel := request.cancels and request.cancels[-1]:
        looked_at = max(cancel.began_at, known_at(cancel.process, request.posts[-1].process, cancel.opened_at))
    return any(
        each.at < looked_at + 1 or each.stream.missed_its_answer
        for each in request.written_answers
        if each.kind != "cancelled" and (each.stream is request.streams[-1] or each.kind == "still_running")
    )


def the_replica_did_not_know_the_session(run, request):
    cancel = request.cancels and request.cancels[-1]
    return cancel and cancel.status == 404 and history.could_not_know_session(cancel)


def it_overtook_a_request_that_was_held_up(run, request):
    """The cancel came so long before a paused replica read the request that it could have meant an earlier one."""
    period = request.sent_at, request.cancelled_at
    return request.cancels and request.world.troubles.between(*period, [Fault.PAUSED], run.process)


def a_replica_that_started_without_the_store_misdated_the_request(run, request):
    """The request seems to have come after its own cancel."""
    processes = {each.process for each in (*request.posts, *request.cancels)}
    return len(processes) > 1 and any(history.started_without_the_store(each) and each.loop.skew for each in processes)


def another_request_had_joined_and_still_waited(run, request):
    joiners = [each for each in history.alike(request) if each.intent is not request.intent and not each.executions]
    return any(each.sent_at < request.cancelled_at + 1 < each.ended_at for each in joiners)


NOT_CANCELLED = (
    another_request_had_joined_and_still_waited,
    a_replica_that_started_without_the_store_misdated_the_request,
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
    waits_for_another_run = len(run.request.intent.executions) > 1
    return any(
        joiner.cancelled_at <= run.cancels[0]
        and (waits_for_another_run or not _was_attached(run.request.intent, joiner, at))
        for joiner in history.alike(run.request)
        for at in (joiner.cancelled_at, run.cancels[0])
    )


def the_client_refused_a_question_whose_withdrawal_could_not_be_seen(run):
    refusals = [reply for each in run.request.intent.requests if each.refuses_questions for reply in each.replies]
    is_refused = any(each.opened_at < run.cancels[0] for each in refusals)
    return is_refused and history.could_not_see_withdrawal(run, run.cancels[0])


def a_reply_came_on_a_new_session_at_another_replica(run):
    """Only the sender's replica can reply in a legacy upstream's session. The news of that crossed a hand-off."""
    return any(
        reply.opened_at < min(run.cancels[0], request.ended_at) and request.outcome == "still_running"
        for request in run.request.intent.requests
        for reply in truth.replies_outside_the_session(request)
    )


CANCELLED_UNASKED = (
    a_reply_came_on_a_new_session_at_another_replica,
    a_joiner_cancelled_while_the_first_caller_was_away,
    the_client_refused_a_question_whose_withdrawal_could_not_be_seen,
)


def _last_exchange(request):
    return (request.cancels or request.streams)[-1]


def _cancel_due_at(run, request):
    """By when the upstream should have the cancel: once there is a task, and a modern client has stayed away."""
    holder = _last_exchange(request).process
    task_known_at = known_at(holder, run.process, run.reported_at)
    ready_at = history.reaches_upstream_at(holder, max(request.cancelled_at, task_known_at))
    if request.client.kind.is_modern:  # Its 30 s begin again while a replica is silent.
        silences = request.world.troubles.between(request.cancelled_at - 4, inf, (*history.NO_WRITES, Fault.KILLED))
        return max([ready_at, *(each.end + 4 for each in silences)]) + history.ABANDON_SECONDS
    return ready_at


def _was_attached(intent, joiner, at):
    """Whether one request waited all along, and at that time was on a stream or had just been told to resume."""
    for request in intent.requests:
        streams = [each for each in request.streams if each.began_at < at - 1]
        if streams and request.posts[-1].opened_at < joiner.sent_at and at < request.ended_at:
            is_heard = not request.world.troubles.between(at - 4, at + 1, (*history.NO_WRITES, Fault.KILLED))
            return is_heard and (at + 1 < streams[-1].left_at or streams[-1].is_rotated)
    return False
