"""When the proxy polls, and what it does when a poll fails.

Gaps are measured at the upstream. A busy machine stretches them, so real ones are bounded only from below.
Upper bounds are checked in the simulation, whose clock is virtual.
"""

import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from tests.simulation.clients import Request
from tests.simulation.kinds import RESUMING
from tests.simulation.troubles import Fault
from tests.support import wait_until
from tests.support.calls import verdict, wait_for_keepalives

NEVER_MS = 600_000


def gaps(task):
    """The seconds before each poll."""
    return [later.at - earlier.at for earlier, later in pairwise([task.request, *task.polls])]


@pytest.fixture
def flash(start_proxy, upstream, connect):
    """Start a flash whose task has this hint, through a proxy with these settings."""

    def flash(hint_ms=50, **settings):
        upstream.poll_interval_ms = hint_ms
        call = connect(start_proxy(upstream, **settings)).call("flash")
        return call, upstream.wait_for_task()

    return flash


@pytest.fixture
def simulated_flash(start_world):
    """Start a flash on the virtual clock. Its task gives this hint from the first poll on."""

    def simulated_flash(hint_ms, **settings):
        world = start_world(**settings)
        request = Request(world.client("alice", RESUMING), "flash", "board", replica=0)
        world.clock.advance(1, until=lambda: request.executions)
        [run] = request.executions
        run.poll_interval_ms = hint_ms
        return world, run

    return simulated_flash


def simulated_gaps(run):
    return [later - earlier for earlier, later in pairwise([run.started_at, *run.polls])]


def is_paced_at(seconds, waits):
    """Whether there are waits, and each is that long but for a tenth of jitter and the simulated latency."""
    return bool(waits) and all(seconds <= wait <= seconds * 1.1 + 0.01 for wait in waits)


def unavailable(request):
    request.respond(503)


# Pace


def test_a_quick_task_does_not_wait_out_a_long_hint(simulated_flash):
    world, run = simulated_flash(5000)
    world.clock.advance(0.3)
    world.upstream.end(run, "completed")
    world.clock.advance(0.4)
    assert [answer.kind for answer in run.request.answers] == ["result"]


def test_early_polls_double_up_to_the_hint_and_no_further(simulated_flash):
    world, run = simulated_flash(800)
    world.clock.advance(10)
    waits = simulated_gaps(run)
    early, later = waits[:5], waits[5:]  # about 50, 50, 100, 200 and 400 ms, then the hint
    assert is_paced_at(0.05, early[:1])
    assert [round(after / before) for before, after in pairwise(early)] == [1, 2, 2, 2]
    assert is_paced_at(0.8, later)


def test_without_early_polls_none_comes_before_the_hint(flash):
    call, task = flash(5000, early_polls=False)
    task.complete()
    assert call.text() == "done"
    [gap] = gaps(task)
    assert gap >= 5


def test_early_polls_can_be_turned_off_for_one_tool(start_proxy, upstream, connect):
    upstream.poll_interval_ms = NEVER_MS
    upstream.tool("soak", upstream.create_task)
    lab = {"url": upstream.url, "tools": {"soak": {"early_polls": False}}}
    client = connect(start_proxy(upstreams={"lab": lab}).url_of("lab"))
    client.call("soak")
    soak = upstream.wait_for_task()
    client.call("flash")
    upstream.wait_for_task(1).wait_for_poll(3)
    assert not soak.polls


@pytest.mark.parametrize("early_polls", [True, False])
def test_the_hint_is_followed_as_it_changes(simulated_flash, early_polls):
    world, run = simulated_flash(100, early_polls=early_polls)
    world.clock.advance(3)
    for hint_ms in (700, 100):
        run.poll_interval_ms = hint_ms
        told = len(run.polls) + 1  # the next poll brings the new hint
        world.clock.advance(3)
        assert is_paced_at(hint_ms / 1000, simulated_gaps(run)[told:])


def test_a_hint_holds_until_another_is_given(flash):
    _, task = flash(1500, early_polls=False)
    task.poll_interval_ms = None
    task.wait_for_poll(2)
    assert min(gaps(task)) >= 1.5


@pytest.mark.parametrize(("hint", "least"), [(0, 0.1), (1, 0.1), (-5, 0.1), (None, 1), ("soon", 1)])
def test_a_tiny_hint_meets_a_floor_and_a_missing_one_a_default(flash, hint, least):
    _, task = flash(hint, early_polls=False)
    task.wait_for_poll(2)
    assert min(gaps(task)) >= least


@pytest.mark.parametrize("hint", [1e300, 10**400], ids=["huge", "beyond a float"])
def test_an_absurd_hint_does_not_break_the_call(flash, hint):
    call, task = flash(hint)
    task.complete()
    assert call.text() == "done"


def test_polls_that_hang_do_not_hold_up_another_task(start_proxy, upstream, connect):
    client = connect(start_proxy(upstream))
    answer_poll, stuck = upstream.methods["tasks/get"], []
    upstream.methods["tasks/get"] = lambda request: answer_poll(request) if len(stuck) == 70 else stuck.append(request)
    calls = [client.call("flash", {"board": board}) for board in range(70)]
    wait_until(lambda: len(stuck) == 70, "more polls to hang than there are slots")
    other = client.call("flash")
    upstream.wait_for_task(70).complete("meanwhile")
    assert other.text() == "meanwhile"
    assert not any(request.disconnected for request in stuck)

    upstream.methods["tasks/get"] = answer_poll
    for task in upstream.tasks:
        task.complete()
    for request in stuck:
        request.result(answer_poll(request))
    assert {call.text() for call in calls} == {"done"}


def test_a_task_is_polled_beyond_its_ttl(client, upstream):
    def short_lived(request):
        task = upstream.create_task(request)
        task.ttl_ms = 1
        return task

    upstream.tool("flash", short_lived)
    call = client.call("flash")
    upstream.wait_for_task().wait_for_poll(5)
    upstream.tasks[0].complete()
    assert call.text() == "done"


def test_a_task_outlives_retention_and_the_outage_limit_while_it_answers(flash):
    call, task = flash(retention_seconds=0.2, upstream_outage_seconds=0.2)
    task.wait_for_poll(10)
    task.complete()
    assert call.text() == "done"


def test_polling_stops_with_the_task(client, upstream):
    call = client.call("flash")
    ended = upstream.wait_for_task()
    ended.complete()
    call.result()
    polls = len(ended.polls)
    client.call("flash")
    upstream.wait_for_task(1).wait_for_poll(4)
    assert len(ended.polls) == polls


# Failed polls

FAILED_POLLS = {
    "dropped": lambda request: request.drop(),
    "503": unavailable,
    "429": lambda request: request.respond(429),
    "a gateway's 404": lambda request: request.respond(404, b"<h1>Not Found</h1>", {"Content-Type": "text/html"}),
    "internal error": lambda request: request.error(-32603, "The queue is busy"),
    "not json": lambda request: request.respond(200, b"{", {"Content-Type": "application/json"}),
    "no status": lambda request: {},
    "another task": lambda request: {"taskId": "other", "status": "cancelled"},
    "unknown status": lambda request: {"taskId": request.params["taskId"], "status": "queued"},
}


@pytest.mark.parametrize("fault", FAILED_POLLS)
def test_a_failed_poll_is_tried_again(flash, upstream, fault):
    upstream.intercept("tasks/get", FAILED_POLLS[fault])
    call, task = flash()
    task.complete()
    assert call.text() == "done"
    assert (len(upstream.polls), upstream.executions) == (2, 1)


def test_polls_that_hang_then_fail_then_succeed_give_the_result(flash, upstream):
    upstream.intercept("tasks/get", lambda request: None, unavailable)
    call, task = flash()
    task.complete()
    assert call.text(timeout=60) == "done"
    assert len(upstream.polls) == 3


def test_retries_back_off(flash, upstream):
    upstream.intercept("tasks/get", *[unavailable] * 3)
    _, task = flash()
    task.wait_for_poll()
    waits = [later.at - earlier.at for earlier, later in pairwise(upstream.polls[:4])]
    assert all(wait >= least for wait, least in zip(waits, (0.25, 0.5, 1), strict=True))


def test_a_success_after_failed_polls_resets_the_pace(simulated_flash):
    world, run = simulated_flash(100)
    world.clock.advance(1)
    world.troubles.begin(Fault.UNAVAILABLE, 2)
    world.clock.advance(10)
    waits = simulated_gaps(run)
    outage = waits.index(max(waits))
    assert waits[outage] >= 2
    assert is_paced_at(0.1, waits[outage + 1 :])


@pytest.mark.parametrize(
    ("status", "retry_after"),
    [(429, lambda: "1"), (503, lambda: "1"), (503, lambda: formatdate(time.time() + 2, usegmt=True))],
    ids=["429", "503", "date"],
)
def test_retry_after_is_honoured(flash, upstream, status, retry_after):
    upstream.intercept("tasks/get", lambda request: request.respond(status, headers={"Retry-After": retry_after()}))
    call, task = flash()
    task.complete()
    assert call.text() == "done"
    assert upstream.polls[1].at - upstream.polls[0].at >= 1


def test_retry_after_is_honoured_beside_a_json_rpc_error(flash, upstream):
    def rate_limited(request):
        request.response_headers["Retry-After"] = "1"
        request.error(-32000, "Too many requests", status=429)

    upstream.intercept("tasks/get", rate_limited)
    call, task = flash()
    task.complete()
    assert call.text() == "done"
    assert upstream.polls[1].at - upstream.polls[0].at >= 1


# Outages


def test_a_five_second_outage_loses_nothing_and_a_call_made_during_it_is_told_so(flash, upstream):
    call, task = flash(keepalive_seconds=0.5)
    task.wait_for_poll()
    upstream.stop()
    task.complete("flashed")

    during = call.client.call("flash", {"board": "other"})
    assert verdict(during).items() >= {"outcome": "not_started", "repeat": "safe"}.items()
    assert "could not connect to the upstream" in during.text()
    wait_for_keepalives(call, 11)  # five seconds from the first to the last
    assert not call.answered
    upstream.start()

    assert call.text() == "flashed"
    assert len(call.responses) == upstream.executions == 1


def test_past_the_outage_limit_the_client_is_told_and_a_repeat_picks_the_task_up(flash, upstream):
    call, task = flash(upstream_outage_seconds=0.5)
    task.wait_for_poll()
    upstream.stop()
    assert verdict(call).items() >= {"outcome": "out_of_contact", "repeat": "joins", "taskId": task.id}.items()
    assert "will not start the operation again" in call.text()

    task.complete("flashed")
    upstream.start()
    assert call.client.call("flash").text().startswith("flashed")
    assert (upstream.executions, upstream.cancels) == (1, [])


def test_a_repeat_while_the_outage_lasts_still_starts_nothing(flash, upstream):
    answer_poll = upstream.methods["tasks/get"]
    upstream.methods["tasks/get"] = unavailable
    call, task = flash(upstream_outage_seconds=0.3)
    assert verdict(call)["outcome"] == "out_of_contact"
    assert verdict(call.client.call("flash")).items() >= {"outcome": "out_of_contact", "repeat": "joins"}.items()

    upstream.methods["tasks/get"] = answer_poll
    task.complete("flashed")
    assert call.client.call("flash").text().startswith("flashed")
    assert upstream.executions == 1


def test_where_a_repeat_cannot_rejoin_the_outage_answer_says_that_it_would_run_again(flash, upstream):
    upstream.methods["tasks/get"] = unavailable
    call, _ = flash(upstream_outage_seconds=0.3, rejoin=False)
    assert verdict(call).items() >= {"outcome": "out_of_contact", "repeat": "runs_again"}.items()
    call.client.call("flash")
    upstream.wait_for_task(1)
    assert upstream.executions == 2


def test_a_retry_after_beyond_the_outage_limit_does_not_leave_the_client_waiting(flash, upstream):
    upstream.methods["tasks/get"] = lambda request: request.respond(503, headers={"Retry-After": "3600"})
    call, _ = flash(upstream_outage_seconds=0.5)
    assert verdict(call)["outcome"] == "out_of_contact"


def test_separate_outages_do_not_add_up(flash, upstream):
    upstream.intercept("tasks/get", *[unavailable, upstream.dispatch] * 4)
    call, task = flash(upstream_outage_seconds=0.5)
    task.wait_for_poll(5)
    task.complete()
    assert call.text() == "done"
