"""The promises about locks: one operation on a board, and no refusal of a board that is free."""

from itertools import pairwise
from math import inf

from tests.simulation import history
from tests.simulation.news import known_at, stored_at


def locked_runs_never_overlap(world, requests):
    runs = sorted((run for each in requests for run in each.executions), key=lambda run: run.started_at)
    for first, second in pairwise(runs if world.settings.lock else ()):
        if second.started_at < first.ended_at:
            yield "overlap", f"{second} began while {first} was running"


def a_free_board_is_not_refused(world, requests):
    for request in requests:
        for answer in request.answers[:1]:
            if answer.blames_the_board and not may_be_taken(request, answer):
                yield "kept lock", f"{request} was refused a board that was free"


def may_be_taken(request, answer):
    """Whether, for all that the refusing process could know, another call had the board."""
    others = [each for each in request.world.boards[request.board] if each is not request and each.sent_at < answer.at]
    return any(request.sent_at < _frees_board_at(each, answer.stream.process) for each in others)


def _frees_board_at(request, observer):
    """By when a process can know that a request's call has ended, or will never be sent."""
    if request.was_unanswered:
        return inf
    if request.executions:
        run = request.executions[0]
        is_in_doubt = run.status == "forgotten" or run.hung_up_at < inf or (run.cancels and not run.has_task)
        return inf if is_in_doubt else history.end_known_at(observer, run)
    if request.tool == "flash_if_confirmed" and not request.answers:  # The call may still wait for the confirmation.
        return inf
    # A call that is given up unsent keeps the board until its record has been written.
    given_up = [(each.process, stored_at(each.process, each.handled_at)) for each in request.posts]
    return max((known_at(observer, process, at) for process, at in given_up), default=0)
