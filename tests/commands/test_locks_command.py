"""`mcp-task-proxy locks`, beside a running proxy."""

import json

import pytest

from mcp_task_proxy.cli import main
from tests.support import text_result, wait_until
from tests.support.calls import disconnect, outcome_and_repeat, start_flash
from tests.support.job_server import JobTools
from tests.support.observed import audit_lines
from tests.support.proxies import to_toml
from tests.support.queues import enqueue

SEVEN = {"board": 7}
TEAMS = {name: {"tokens": [f"{name}-token"], "allow": ["*"]} for name in ("firmware", "qa")}


@pytest.fixture
def audit(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def start(start_proxy, upstream, tmp_path, audit):
    def start(**settings):
        settings = {"lock": ["board"], "show_arguments": ["board"], "lock_wait_seconds": 60} | settings
        proxy = start_proxy(None if "upstreams" in settings else upstream, audit_file=audit, **settings)
        (tmp_path / "lab.toml").write_text("".join(f"{k} = {to_toml(v)}\n" for k, v in proxy.settings.items()))
        return proxy

    return start


@pytest.fixture
def locks(tmp_path, capsys):
    """Returns the exit status and all that was printed."""

    def locks(*arguments):
        capsys.readouterr()
        status = main(["locks", *arguments, "--config", str(tmp_path / "lab.toml")])
        return status, "".join(capsys.readouterr())

    return locks


@pytest.fixture
def listed(locks):
    return lambda: json.loads(locks("list", "--json")[1])


def actions(audit, *fields):
    return [tuple(line.get(field) for field in fields) for line in audit_lines(audit) if line.get("via") == "locks"]


def test_list_shows_who_has_each_board_and_who_waits(start, upstream, connect, locks, listed):
    proxy = start(callers=TEAMS, lock_reserve_seconds=600)
    assert "Nothing is locked" in locks("list")[1]
    firmware, qa = (connect(proxy, token=f"{name}-token") for name in TEAMS)
    qa.call("echo", {"board": "[red]10"}).answer()
    start_flash(firmware, upstream, SEVEN)
    enqueue(qa, {"board": "07"}, "echo")
    locks("hold", "8", "--reason", "bent pins")

    seven, eight, ten = listed()
    assert (seven["state"], seven["tool"], seven["caller"], seven["needsForce"]) == (
        "in_use",
        "flash",
        "firmware",
        True,
    )
    assert [(each["tool"], each["caller"], each["attached"]) for each in seven["waiting"]] == [("echo", "qa", True)]
    assert (eight["values"], eight["state"], eight["reason"]) == (["8"], "out_of_service", "bent pins")
    assert (ten["state"], ten["caller"], ten["until"] > ten["since"]) == ("reserved", "qa", True)
    table = locks("list")[1]
    assert all(words in table for words in ("flash firmware", "echo qa", "bent pins", "[red]10", "until 20"))


def test_a_hold_lasts_until_it_is_released_and_a_model_is_told_why(start, upstream, connect, locks, audit):
    client = connect(proxy := start())
    _, task = start_flash(client, upstream, SEVEN)
    waiting = enqueue(client, SEVEN, "echo")
    status, printed = locks("hold", "07", "B2", "--reason", "the probe is being replaced")

    assert (status, "still running on it" in printed) == (0, True)
    assert "out of service until an operator releases it: the probe is being replaced" in waiting.text()
    task.complete()
    proxy.restart()
    assert outcome_and_repeat(client.call("echo", {"board": "b2"})) == ("not_started", "safe")
    assert locks("release", "7", "b2")[0] == 0
    assert client.call("echo", SEVEN).text() == "echo"
    assert locks("release", "7")[0] == 1
    assert actions(audit, "event", "lock", "reason") == [
        ("hold", "07", "the probe is being replaced"),
        ("hold", "B2", "the probe is being replaced"),
        ("release", "7", None),
        ("release", "b2", None),
    ]
    assert all("@" in operator for (operator,) in actions(audit, "operator"))


def test_only_force_frees_the_board_of_a_running_task(start, upstream, connect, locks, audit):
    client = connect(start())
    first, task = start_flash(client, upstream, SEVEN)
    waiting = enqueue(client, SEVEN, "echo")
    status, printed = locks("release", "7")
    assert (status, "--force" in printed, actions(audit)) == (1, True, [])

    assert (locks("release", "7", "--force")[0], waiting.text()) == (0, "echo")
    assert actions(audit, "event", "tool", "forced") == [("release", "flash", True)]
    task.complete("late")
    assert first.text() == "late"


@pytest.mark.parametrize("settings", [{}, {"replay_seconds": 600}])
def test_after_a_forced_release_only_a_new_key_runs_the_call_again(start, upstream, connect, locks, settings):
    client = connect(proxy := start(**settings))
    old_key, new_key = ({"headers": {"Idempotency-Key": key}} for key in ("old", "new"))
    first, task = start_flash(client, upstream, SEVEN, **old_key)
    disconnect(first, proxy)
    assert "new idempotency key" in locks("release", "7", "--force")[1]

    second, second_task = start_flash(client, upstream, SEVEN, **new_key)
    second_task.complete("second")
    assert second.text() == "second"
    task.complete("first")
    late = client.call("flash", SEVEN, **old_key)
    assert ("first" in late.text(), upstream.executions) == (True, 2)
    assert late.result().get("isError") and outcome_and_repeat(late) == ("superseded", "replays")
    assert "second" in client.call("flash", SEVEN, **new_key).text()


def test_a_retry_joins_the_call_with_its_own_key_although_replay_seconds_cover_another(start, upstream, connect, locks):
    client = connect(proxy := start(replay_seconds=600))
    old_key, new_key = ({"headers": {"Idempotency-Key": key}} for key in ("old", "new"))
    first, task = start_flash(client, upstream, SEVEN, **old_key)
    locks("release", "7", "--force")
    second, second_task = start_flash(client, upstream, SEVEN, **new_key)
    disconnect(second, proxy)
    task.complete("first")
    assert first.text() == "first"

    second_task.complete("second")
    assert "second" in client.call("flash", SEVEN, **new_key).text()
    assert "second" in client.call("flash", SEVEN).text()


def test_a_late_result_is_out_of_date_if_one_of_its_boards_was_released_and_used(start, upstream, connect, locks):
    client, both = connect(proxy := start()), {"board": [7, 8]}
    first, task = start_flash(client, upstream, both)
    disconnect(first, proxy)
    locks("release", "7", "--force")
    second, second_task = start_flash(client, upstream, SEVEN)
    second_task.complete("second")
    assert second.text() == "second"
    task.complete("first")
    assert outcome_and_repeat(client.call("flash", both)) == ("superseded", "runs_again")


def test_a_forced_release_ends_a_job_whose_server_answers_only_errors(
    start, upstream, connect, locks, listed, capsys, tmp_path
):
    lab = JobTools(upstream)
    proxy = start(upstreams=lab.upstreams())
    client = connect(proxy.url_of("lab"))
    first = client.call("flash", SEVEN)
    lab.wait_for_job().wait_for_poll()
    upstream.tool("flash_status", lambda _: text_result("Error executing tool", isError=True))
    (lock,) = wait_until(lambda: [each for each in listed() if each["reason"]], "polls to fail", interval=0.1)
    assert "may still be running" in locks("release", "7")[1]
    assert main(["calls", "release", lock["callId"], "--config", str(tmp_path / "lab.toml")]) == 1
    assert "locks release BOARD --force" in "".join(capsys.readouterr())

    assert locks("release", "7", "--force")[0] == 0
    assert outcome_and_repeat(first) == ("unknown", "runs_again")
    restarted = JobTools(upstream)
    second = client.call("flash", SEVEN)
    restarted.wait_for_job().finish("second")
    assert second.text() == "second"


def test_a_lock_whose_value_is_not_stored_is_released_by_value_or_by_id(start, upstream, connect, locks, listed):
    client = connect(start(show_arguments=[]))
    upstream.intercept("tools/call", lambda request: request.drop())
    client.call("flash", {"board": ["hush-1", "hush-2"]}).answer()
    wait_until(lambda: [lock["state"] for lock in listed()] == ["in_doubt"] * 2, "the outcome to be stored")
    assert ("hush" in locks("list")[1], "show_arguments" in locks("list")[1]) == (False, True)

    assert locks("release", "HUSH-1")[0] == 0
    [left] = listed()
    assert left["reason"].startswith("the call ended as unknown")
    assert client.call("echo", {"board": "hush-1"}).text() == "echo"
    assert "An operator can release" in client.call("echo", {"board": "hush-2"}).text()
    assert (locks("release", left["id"])[0], listed()) == (0, [])


def test_release_ends_a_reservation(start, connect, locks):
    proxy = start(lock_reserve_seconds=600)
    for _ in range(2):
        connect(proxy, token="firmware").call("echo", SEVEN).answer()
    waiting = enqueue(connect(proxy, token="qa"), SEVEN, "echo")

    assert (locks("release", "7")[0], waiting.text()) == (0, "echo")


def test_choosing_an_upstream_and_bad_input(start, upstream, connect, locks, listed):
    racks = {"url": upstream.url, "lock": ["rack", "board"], "lock_group": "racks"}
    proxy = start(upstreams={"bench": {"url": upstream.url}, "east": racks, "west": racks})
    for arguments, words in [
        (["hold", "7", "--reason", "x"], "Choose with --upstream: bench, racks"),
        (["release", "7", "--upstream", "nowhere"], "No upstream named nowhere"),
        (["hold", "7", "--reason", "x", "--upstream", "east"], "2 values, in this order: rack, board"),
        (["hold", "7", "--reason", " ", "--upstream", "bench"], "The reason should be"),
        (["hold", "7", "--reason", "\x1b[2J", "--upstream", "bench"], "The reason should be"),
        (["hold", "", "--reason", "x", "--upstream", "bench"], "A value should be"),
        (["release", "id:0123", "--upstream", "bench"], "No lock has the id"),
    ]:
        status, printed = locks(*arguments)
        assert (status, words in printed) == (1, True), printed
    assert listed() == []

    assert locks("hold", "a", "7", "--reason", "rewiring", "--upstream", "east")[0] == 0
    assert "rewiring" in connect(proxy.url_of("west")).call("echo", {"rack": "A", "board": 7}).text()
    heading, row = (line.split() for line in locks("list")[1].splitlines()[:2])
    assert (heading[1], row[2]) == ("GROUP/UPSTREAM", "racks")
    assert locks("release", "a", "7", "--upstream", "racks")[0] == 0
