"""The history of some requests in words. It is put together from the records, and only when somebody asks."""

import re
from math import inf


def transcript(world, requests):
    runs = [each for request in requests for each in request.executions]
    lines = [(each.start, f"** {each}") for each in world.troubles]
    lines += [(each.started_at, f"** {each} starts") for each in world.processes[len(world.replicas) :]]
    for user in {each.client.user for each in requests}:
        lines += [(at, f"** {user} gets a new token") for at in user.refreshes]
    for request in requests:
        lines += _of_request(request)
    for board in {each.board for each in requests}:
        if hold := world.operator.holds.get(board):
            lines.append((hold.confirmed_at, f"** an operator holds {board}"))
        lines += [(each.end, f"** an operator releases {board}") for each in world.operator.releases.get(board, ())]
    for run in runs:
        lines += _of_run(run)
    lines += _of_log(world, runs, everything=requests is world.requests)
    return [f"{at:9.3f}  {words}" for at, words in sorted(lines, key=lambda each: each[0]) if at < inf]


def _of_request(request):
    first = request.intent.requests[0]
    purpose = f"{request.intent.plan}" if request is first else f"repeats {first}"
    yield request.sent_at, f"{request}: {request.tool} {request.board} by {request.client}, {purpose}"
    if not request.executions:
        yield request.world.upstream.reached_at.get(request, inf), f"{request} reaches the upstream, and does not run"
    yield request.cancelled_at, f"{request} is cancelled"
    yield request.timed_out_at, f"{request} times out"
    yield request.ended_at, f"{request} ends with {request.answers[0].kind if request.answers else 'no answer'}"
    for stream in request.streams:
        yield stream.opened_at, f"{request} {stream.scope['method']}s at {stream.process}"
        if stream.status != 200:
            yield stream.began_at, f"{request} gets HTTP {stream.status}"
        for at, body in stream.writes:
            yield at, f"{request} {'<-' if at <= stream.left_at else 'misses'} {_shortened(body)}"
        if not stream.complete or stream.left_at < stream.writes[-1][0]:
            yield stream.left_at, f"{request} loses its connection (closed at {stream.closed_at:.3f})"
    for exchange in request.cancels + request.replies:
        what = "cancel" if exchange in request.cancels else "reply"
        yield exchange.opened_at, f"{request}'s {what} goes to {exchange.process}: HTTP {exchange.status}"


def _of_run(run):
    yield run.started_at, f"{run} starts, for {run.request} from {run.process}"
    yield run.reported_at, f"{run} is reported"
    yield run.withdrawn_at, f"{run} withdraws its question"
    yield run.hung_up_at, f"{run} loses its connection"
    yield run.ended_at, f"{run} is {run.status}"
    yield run.forgotten_at, f"{run} is forgotten"
    yield from ((at, f"{run} gets tasks/cancel") for at in run.cancels)
    for index, (at, poller) in enumerate(zip(run.polls, run.pollers, strict=True)):
        if run.pollers[index - 1 : index + 2 : 2] != [poller, poller]:
            yield at, f"{run} is polled by {poller}"


def _of_log(world, runs, *, everything):
    """The lines about these runs' calls, and the first time that a process logged each line about no call."""
    names = {each.name for each in runs}
    lines = [(at, loop, line, re.search(r"call=(\w+)", line)) for at, loop, line in world.log]
    calls = {call[1] for _, _, line, call in lines if call and names & set(re.findall(r"run#\d+", line))}
    processes = {each.loop: each for each in world.processes}
    seen = set()
    for at, loop, line, call in lines:
        if everything or (call[1] in calls if call else "session" not in line and (loop, line) not in seen):
            seen.add((loop, line))
            yield at, f"    {processes.get(loop)}: {line[:200]}"


def _shortened(body):
    words = re.sub(r'"jsonrpc":"2.0",|event: message|(?m:(?<=^id: )).*(?=.{12}\n)', "", body.decode(errors="replace"))
    return " ".join(words.split())[:260]
