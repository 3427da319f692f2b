"""Unmodified clients get the result of one flash, through write timeouts, restarts and their own deadlines.

The clients of a test run at once, each on a board of its own. They start seconds apart, so where something must
happen in mid-flash for all of them, the scripted upstream holds the flashes open until it has.
"""

import pytest

from tests.support import CONFIRMED, elicitation, wait_until
from tests.support.calls import OWN_META, metric
from tests.support.real_clients import START_SECONDS

ADKS = ("adk-2.7", "adk-2.17")
CLIENTS = (*ADKS, "typescript")
NO_DEADLINE = 600


@pytest.fixture
def upstream(start_upstream):
    return start_upstream(poll_interval_ms=200)


@pytest.fixture
def start_flashes(start_client, upstream):
    """Have each client call `flash`, and wait for all the tasks."""

    def start_flashes(server, names=CLIENTS, **options):
        options = {"timeout": NO_DEADLINE} | options
        runs = {name: start_client(name, server, "flash", {"board": name}, **options) for name in names}
        upstream.wait_for_task(len(names) - 1, timeout=START_SECONDS)
        for task in upstream.tasks:
            task.wait_for_poll()
        return runs

    return start_flashes


def finish_flashes(tasks):
    for task in tasks:
        task.complete(f"Flashed {task.request.arguments['board']}")


def assert_each_flashed_once(runs, upstream):
    for name, run in runs.items():
        outcome = run.outcome()
        assert outcome.succeeded, (name, outcome.attempts)
        assert outcome.result["content"][0]["text"] == f"Flashed {name}"
    assert sorted(call.arguments["board"] for call in upstream.calls) == sorted(runs)
    assert upstream.cancels == []


def wait_for_log(proxies, tasks, event, count=1):
    """Wait for `count` more lines with this event about each task."""

    def tally():
        lines = [line for proxy in proxies for line in proxy.log.splitlines() if f" {event} " in line]
        return [sum(task.id in line for line in lines) for task in tasks]

    targets = [seen + count for seen in tally()]
    what = f"{count} more of {event!r} for each task"
    wait_until(lambda: all(map(int.__ge__, tally(), targets)), what, timeout=60, interval=0.1)


def own_facts(attempt):
    result = attempt["result"]
    return (result.get("_meta") or result["meta"])[OWN_META]


@pytest.mark.parametrize("max_stream_seconds", [None, 1.5], ids=["learned", "configured"])
def test_a_flash_five_times_the_write_timeout_is_delivered(
    hardware, board, spawn_proxy, start_gateway, start_client, max_stream_seconds
):
    write_timeout = 5
    proxy = spawn_proxy(hardware, max_stream_seconds=max_stream_seconds, reconnect_seconds=0.2)
    gateway = start_gateway(proxy, write_timeout=write_timeout)
    arguments = {"image": "firmware.bin", "seconds": 5 * write_timeout}
    runs = {
        f"{board}-{name}": start_client(name, gateway, "flash_firmware", arguments | {"board": f"{board}-{name}"})
        for name in CLIENTS
    }

    for own_board, run in runs.items():
        assert run.outcome().text == f"Flashed firmware.bin to {own_board}"
        assert hardware.operations(own_board) == ["finished"]
    if max_stream_seconds:
        assert gateway.timeouts == 0
    else:
        assert metric(proxy, "cuts_total") >= len(CLIENTS)


def test_a_client_too_old_to_resume_is_handed_off_until_it_has_the_result(
    hardware, board, start_proxy, start_gateway, start_client
):
    gateway = start_gateway(start_proxy(hardware, max_stream_seconds=1.5), write_timeout=5)
    arguments = {"board": board, "image": "firmware.bin", "seconds": 8}
    outcome = start_client("mcp-1.16", gateway, "flash_firmware", arguments, attempts=20).outcome()

    assert {own_facts(attempt)["outcome"] for attempt in outcome.attempts[:-1]} == {"still_running"}
    assert outcome.text.startswith(f"Flashed firmware.bin to {board}")
    assert (hardware.operations(board), gateway.timeouts) == (["finished"], 0)


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGTERM"])
def test_a_restart_in_mid_flash_loses_nothing(upstream, spawn_proxy, start_flashes, signal):
    # A client tries twice, `reconnect_seconds` apart. On a busy machine, the default would not cover a start.
    proxy = spawn_proxy(upstream, reconnect_seconds=15)
    runs = start_flashes(proxy)
    if signal == "SIGTERM":
        assert proxy.stop() == 0
    proxy.restart()
    finish_flashes(upstream.tasks)

    assert_each_flashed_once(runs, upstream)


def test_a_cut_in_the_middle_of_the_final_event_loses_nothing(upstream, start_proxy, start_gateway, start_flashes):
    gateway = start_gateway(start_proxy(upstream, reconnect_seconds=0.2))
    runs = start_flashes(gateway)
    for task in upstream.tasks:
        name = task.request.arguments["board"]
        gateway.cut_final_event()
        task.complete(f"Flashed {name}")
        runs[name].outcome()

    assert gateway.cuts == len(CLIENTS)
    assert_each_flashed_once(runs, upstream)


def test_a_model_that_calls_again_after_a_hand_off_gets_the_result(upstream, spawn_proxy, start_flashes):
    deadline = 20  # The hand-off comes 15% before this, which leaves a busy client 3 s to read it.
    proxy = spawn_proxy(upstream, client_deadline_seconds=deadline)
    runs = start_flashes(proxy, (*CLIENTS, "adk-2.17-modern"), timeout=deadline, attempts=50)
    wait_for_log([proxy], upstream.tasks, "rejoined")
    finish_flashes(upstream.tasks)

    assert_each_flashed_once(runs, upstream)
    for run in runs.values():
        *hand_offs, last = run.outcome().attempts
        assert {own_facts(attempt)["outcome"] for attempt in hand_offs} == {"still_running"}
        assert own_facts(last)["rejoined"] is True


def test_a_model_that_calls_again_after_its_own_timeout_gets_the_result(upstream, spawn_proxy, start_flashes):
    """Each task ends just after a retry. A result that comes as a silent client's own deadline passes is an edge."""
    proxy = spawn_proxy(upstream, rejoin_after_seconds=1, reconnect_seconds=0.3)
    runs = start_flashes(proxy, (*CLIENTS, "adk-2.17-modern"), timeout=4, attempts=50)
    for task in list(upstream.tasks):
        wait_for_log([proxy], [task], "rejoined")
        finish_flashes([task])

    assert_each_flashed_once(runs, upstream)
    assert metric(proxy, "handoffs_total") == 0


@pytest.fixture
def start_fleet(upstream, spawn_replicas, start_gateway):
    def start_fleet(redis):
        replicas = spawn_replicas(3, upstream, store_url=redis.url, max_stream_seconds=1, reconnect_seconds=0.3)
        return replicas, start_gateway(*replicas)

    return start_fleet


def test_replicas_ride_out_a_kill_and_a_rolling_restart(upstream, start_redis, start_fleet, start_flashes):
    replicas, gateway = start_fleet(start_redis())
    runs = start_flashes(gateway, elicitation=CONFIRMED)
    wait_for_log(replicas, upstream.tasks, "resumed")

    busiest = max(replicas, key=lambda replica: metric(replica, "held_calls"))
    busiest.kill()
    wait_for_log(replicas, upstream.tasks, "resumed", 2)
    busiest.start()
    for replica in replicas:
        assert replica.stop() == 0
        replica.start()

    for task in upstream.tasks:
        task.ask(go=elicitation())
    wait_until(lambda: all(task.answers for task in upstream.tasks), "an answer from each client")
    finish_flashes(upstream.tasks)
    assert_each_flashed_once(runs, upstream)
    assert [task.answers for task in upstream.tasks] == [{"go": CONFIRMED}] * len(CLIENTS)
    assert [run.outcome().elicitations for run in runs.values()] == [["Go ahead?"]] * len(CLIENTS)


@pytest.mark.parametrize("persistent", [False, True], ids=["volatile", "persistent"])
def test_a_redis_restart_in_mid_flash_loses_nothing(upstream, start_redis, start_fleet, start_flashes, persistent):
    redis = start_redis(persistent=persistent)
    replicas, gateway = start_fleet(redis)
    runs = start_flashes(gateway)
    redis.kill()
    passed = len(gateway.passages)
    wait_until(lambda: len(gateway.passages) > passed + 4 * len(CLIENTS), "resumes while Redis is down")
    redis.start()
    wait_for_log(replicas, upstream.tasks, "resumed", 3)
    finish_flashes(upstream.tasks)

    assert_each_flashed_once(runs, upstream)
