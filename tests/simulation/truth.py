"""Whether an answer or an HTTP status was true: its cause must be in the history, at that process and at that time."""

from tests.simulation import history
from tests.simulation.troubles import OF_THE_UPSTREAM, Fault
from tests.simulation.users import OVERLAP_SECONDS

_KEEPS_A_CALL_UNSENT = (Fault.REFUSES, Fault.THROTTLES)
_SLOW_RECORDING_SECONDS = 2


def is_true(request, answer):
    world, statuses = request.world, statuses_in(request.world, answer)
    match answer.kind:
        case "result":
            return "completed" in statuses
        case "failed" | "error":  # A JSON-RPC error is only ever the upstream's own.
            return "failed" in statuses or _could_not_learn_that_it_needs_a_task(request, answer)
        case "vanished" | "unknown":
            return "forgotten" in statuses
        case "cancelled":
            is_sent = any(run.cancels for run in history.runs_of(request))
            is_given_up = any(was_given_up(each, answer.at) for each in history.intents_of(history.alike(request)))
            return is_sent or "cancelled" in statuses or is_given_up
        case "not_started":
            return not request.executions and (answer.blames_the_board or _could_not_start(request, answer))
        case "out_of_contact":
            return _could_not_poll(request, answer)
        case "still_running":
            twin_may_have_the_result = len(history.twins_of(request.intent)) > 1
            return answer.invites_a_repeat or twin_may_have_the_result or _a_repeat_may_miss_the_call(request, answer)
        case "superseded":
            return _board_was_used_since(request, answer)
        case "shortened":
            return "completed" in statuses and any(
                each.was_reset for other in history.alike(request) for each in other.streams
            )
        case "input_unavailable":
            runs = history.runs_of(request) if request.refuses_questions else ()
            missed_the_withdrawal = any(history.could_not_see_withdrawal(run, answer.at) for run in runs)
            return world.settings.hold == "json" or missed_the_withdrawal or replies_outside_the_session(request)
        case "send_again":
            return request.client.kind.name == "google-adk"
    return False


def is_fair_status(request, stream):
    world, period = request.world, (stream.opened_at, stream.began_at)
    match stream.status:
        case 307:
            return world.settings.hold == "redirect" and request.client.kind.redirects
        case 401:
            return history.renewed_token(request, *period)
        case 404:
            return history.could_not_know_session(stream)
        case 429:
            return world.legacy and history.upstream_failed(world, *period, [Fault.THROTTLES])
        case 503:
            return history.could_not_decide(request, stream) or stream.process.stopping_at <= stream.began_at
    return False


def statuses_in(world, answer):
    return {world.upstream.executions[each].status for each in answer.run_names}


def was_given_up(intent, at):
    """Whether the agent had cancelled, had failed to answer a question, or as a modern client had stayed away."""
    unasked = any(answer.kind == "input_unavailable" for each in intent.requests for answer in each.written_answers)
    if unasked or _could_not_be_asked(intent, at) or any(each.cancelled_at <= at for each in intent.requests):
        return True
    served = [stream for stream in history.streams_of(intent) if stream.began_at < at]
    returns = [each.began_at for each in served[1:]] + [at]
    absences = [back - stream.left_at for stream, back in zip(served, returns, strict=False)]
    return intent.requests[0].client.kind.is_modern and max(absences, default=0) >= history.ABANDON_SECONDS - 1


def _could_not_be_asked(intent, at):
    """A question came for a response that had begun as JSON, and its process died before it could say so."""
    return any(
        not each.is_stream and each.began_at < at and max(run.asked_at, each.opened_at) <= at < each.process.gone_at
        for run in intent.executions
        for each in history.streams_of(intent)
        if each.process.gone_at == each.left_at
    )


def _could_not_start(request, answer):
    """A repeat may have joined a call that was then not started, so every request for the operation counts."""
    posts = [post for each in history.alike(request) for post in each.posts if post.opened_at <= answer.at]
    asked_at = history.alike(request)[0].sent_at if request.tool == "flash_if_confirmed" else request.sent_at
    token_expired_first = history.renewed_token(request, asked_at, answer.at - OVERLAP_SECONDS)
    if token_expired_first or _raced_its_own_repeat(request) or _could_not_list_the_tools(request, answer):
        return True
    return any(
        history.upstream_failed(request.world, post.opened_at, min(post.handled_at, answer.at), _KEEPS_A_CALL_UNSENT)
        or post.process.stopping_at <= answer.at
        or post.left_at <= answer.stream.opened_at  # The client was away when its call would have been sent.
        or history.could_not_decide(request, post)
        for post in posts
        if post in request.posts or post.handled_at > request.sent_at or request.world.settings.lock_wait_seconds
    )


def _raced_its_own_repeat(request):
    """An identical request was still being recorded, and this one lost to it, or joined it just as it was given up."""

    def unsent_until(other):
        # A call goes on being recorded after its client has left, which takes seconds if the store is slow.
        handled_at = other.posts[0].handled_at
        is_slow = request.world.troubles.between(handled_at, handled_at, [Fault.STORE_SLOW])
        return min(
            [handled_at + _SLOW_RECORDING_SECONDS * bool(is_slow), *(run.started_at for run in other.executions)]
        )

    # Users with no token of their own have the same keys, until the upstream has told them apart.
    others = [each for each in request.world.boards[request.board] if each is not request and each.posts]
    return history.records_first(request.world) and any(
        each.sent_at < request.ended_at and request.sent_at < unsent_until(each) + 1 for each in others
    )


def _could_not_list_the_tools(request, answer):
    """A key needs the defaults in the tool's schema, which a process that has ever run the tool has."""
    world, process = request.world, answer.stream.process
    has_run_it = any(
        (run.process, run.tool) == (process, request.tool) and run.started_at < request.sent_at
        for run in world.upstream.executions.values()
    )
    is_keyed = world.keys or world.settings.replay_seconds
    return is_keyed and not has_run_it and history.upstream_failed(world, request.sent_at - 30, answer.at)


def _board_was_used_since(request, answer):
    """Another call counts from when it took the board, even if it then failed to reach the upstream."""
    old = [request.world.upstream.executions[each] for each in answer.run_names]
    others = [each for each in request.world.boards[request.board] if each not in [run.request for run in old]]
    return old and any(
        each.sent_at < answer.at and each.ended_at > old[0].ended_at for each in others if each is not request
    )


def _could_not_poll(request, answer):
    """The upstream was down for long enough, the credentials were refused, or the store had lost the result."""
    world = request.world
    outages = world.troubles.between(request.sent_at, answer.at, OF_THE_UPSTREAM)
    if outages and answer.at - outages[0].start >= world.settings.upstream_outage_seconds - 1:
        return True
    is_continued = answer.stream is not request.streams[0]
    return (is_continued and history.could_not_decide(request, answer.stream)) or any(
        history.has_new_token(run, answer.at - history.PARKED_SECONDS)
        or (world.legacy and run.process.stopping_at < answer.at)  # The task's session died with that process.
        or history.was_emptied(request.world, run.ended_at, answer.at)
        for run in history.runs_of(request)
    )


def _a_repeat_may_miss_the_call(request, answer):
    """The store may lack the call, or a parked call may need a token by which its caller cannot be recognized."""
    first = history.alike(request)[0]
    return history.store_failed(answer.stream.process, answer.at, answer.at) or (
        not request.session and history.renewed_token(request, first.sent_at, answer.at)
    )


def _could_not_learn_that_it_needs_a_task(request, answer):
    world = request.world
    return world.legacy and not request.executions and history.upstream_failed(world, request.sent_at - 30, answer.at)


def replies_outside_the_session(request):
    """A legacy upstream takes a reply only in the session that it asked in, which only the sender's replica knows."""
    return [
        reply
        for reply in request.replies
        for run in history.runs_of(request)
        if request.world.legacy and request.session != run.request.session and reply.process is not run.process
    ]
