"""Whether a request joins, runs, waits or is refused."""

import pytest
from msgspec.structs import replace

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.operation import describe, effective_query
from mcp_task_proxy.core.record import Closing
from mcp_task_proxy.core.rejoin import Arrival, View, decide
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate.defaults import defaults
from mcp_task_proxy.wire.values import encode, parse
from tests.core.script import COMPLETED, RESUMING, START, Script, known_as

HERE = View(heard=frozenset("a"))
SILENT = known_as("mcp", "python-httpx/0.29.0", RESUMING)


def verdict(script, view=HERE, session="one", is_set=False):
    repeat = Arrival(session, rejoin_after=30, rejoin_after_is_set=is_set)
    return type(decide(repeat, [script.call], view, script.now)).__name__


def test_a_twin_runs_and_a_late_repeat_joins():
    script = Script().with_task()
    assert (verdict(script.after(4)), verdict(script.after(26))) == ("Run", "Join")


@pytest.mark.parametrize(("lock", "expected"), [("board", "Run"), ("", "Join")])
def test_a_new_key_runs_after_the_release_of_a_lock_but_not_of_a_quota(lock, expected):
    script = Script(call_fields={"lock": lock, "caller": "ci"}, keys={"old": 60}).with_task()
    script.cut()
    script.then(on.CredentialsRefused(), on.Released())
    repeat = Arrival("one", 30, rejoin_after_is_set=False, keys=["new"])
    assert script.call.released
    assert type(decide(repeat, [script.call], HERE, script.now)).__name__ == expected


def test_a_replica_whose_clock_is_far_behind_does_not_take_a_repeat_for_a_twin():
    assert (verdict(Script().with_task().after(-0.2)), verdict(Script().with_task().after(-60))) == ("Run", "Join")


@pytest.mark.parametrize(("asked_after", "expected"), [(1, "Join"), (3, "Run")])
def test_a_result_that_went_to_a_later_joiner_does_not_make_a_waiting_repeat_new(asked_after, expected):
    script = Script().with_task()
    script.cut()
    joiner = replace(script.call.newest, id="joiner", joined=True, stream=0, asked_at=START + 2)
    script.after(2).then(on.Attached(joiner, 1, "a"), COMPLETED, on.Closed("joiner", Closing.DELIVERED))
    repeat = Arrival("one", 30, rejoin_after_is_set=False, asked_at=START + asked_after)
    assert type(decide(repeat, [script.call], HERE, START + 3)).__name__ == expected


def test_a_repeat_waits_for_a_client_that_is_between_two_streams():
    script = Script().with_task()
    script.rotate()
    assert (verdict(script.after(4)), verdict(script.after(1))) == ("LookAgain", "Join")


def test_a_silent_clients_own_session_joins_from_its_shortest_deadline_on():
    script = Script(**SILENT).with_task().after(7)
    assert verdict(script) == "Join"
    assert verdict(script, session="two") == verdict(script, is_set=True) == "Run"


def test_a_silent_clients_retry_does_not_wait_for_the_request_that_it_gave_up():
    script = Script(**SILENT).with_task().after(6)
    script.rotate()
    assert verdict(script.after(1)) == "Join"


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        pytest.param(View(frozenset("b"), frozenset("a"), expects_news=True), "LookAgain", id="not yet heard"),
        pytest.param(View(frozenset("ab")), "Run", id="heard since"),
        pytest.param(View(frozenset("b"), frozenset("a")), "Join", id="silent"),
        pytest.param(View(frozenset("b")), "Join", id="dead"),
    ],
)
def test_attached_counts_only_on_a_replica_that_has_been_heard_from(view, expected):
    assert verdict(Script().with_task().after(4), view) == expected


def test_a_result_that_a_silent_replica_may_have_sent_is_neither_reused_nor_run_again():
    script = Script().with_task()
    script.then(COMPLETED)
    assert verdict(script, View(frozenset("b"), frozenset("a"))) == "Refuse"


def test_a_session_that_has_the_result_runs_again_while_another_still_waits_for_it():
    script = Script().with_task()
    script.attach("other", session="two")
    script.then(on.Closed("other", Closing.HANDED_OFF), COMPLETED, on.Closed("first", Closing.DELIVERED))
    assert (verdict(script, session="one"), verdict(script, session="two")) == ("Run", "Join")


# The same call

SCHEMA = {
    "properties": {
        "board": {"default": "a"},
        "verify": {"default": True},
        "options": {"anyOf": [{"$ref": "#/$defs/Options"}, {"type": "null"}], "default": None},
    },
    "$defs": {"Options": {"properties": {"speed": {"default": 5}, "next": {"$ref": "#/$defs/Options"}}}},
}


def operation(arguments, tool="flash", **policy):
    return describe("lab", tool, "", parse(encode(arguments)), defaults(SCHEMA), Policy(**policy))


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({}, {"board": "a", "verify": True, "options": None}, True),
        ({"board": "a"}, {"verify": True}, True),
        ({"options": {}}, {"options": {"speed": 5.0}}, True),
        ({}, {"verify": False}, False),
        ({}, {"verify": 1}, False),
        ({}, {"options": {}}, False),
    ],
    ids=repr,
)
def test_an_argument_at_its_default_is_one_left_out(first, second, same):
    assert (operation(first).signatures[0] == operation(second).signatures[0]) == same


def test_a_lock_goes_by_values_whatever_the_tool_or_the_spelling():
    def lock(arguments, name="board", tool="flash"):
        return operation(arguments, tool, lock=[name]).lock

    assert lock({"board": 7}) == lock({"board": "7", "verify": False}) == lock({"unit": 7.0}, "unit", "erase")
    assert lock({}) == lock({"board": "a"}) != lock({"board": "b"})
    assert lock({"board": 7}, "unit") == ""


def test_only_what_reaches_the_upstream_of_a_query_counts():
    url = "http://lab/mcp?site=north"
    assert (
        effective_query("b=2&a=1&site=south", url) == effective_query("a=1&b=%32", url) != effective_query("a=1", url)
    )
    assert effective_query("site=south", url) == ""


def test_a_caller_prints_none_of_its_credentials():
    assert "secret" not in str([Caller({"authorization": "secret"}, identity="secret", tenant="secret")])
