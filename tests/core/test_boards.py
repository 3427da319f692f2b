"""Which boards a request names."""

import pytest
from msgspec import Raw, json

from mcp_task_proxy.core.locks.boards import MOST_BOARDS, depends_on_defaults, named_by
from mcp_task_proxy.errors import Forbidden
from mcp_task_proxy.settings import Policy, Settings
from mcp_task_proxy.translate.defaults import defaults


def named(arguments, lock=("board",), schema=None, **policy):
    raw = Raw(arguments if isinstance(arguments, bytes) else json.encode(arguments))
    return named_by(raw, defaults(Raw(json.encode(schema or {}))), Policy(lock=lock, **policy))


def keys(*args, **options):
    return {board.key for board in named(*args, **options).for_record()}


@pytest.mark.parametrize(
    "spellings",
    [
        [7, 7.0, "7", "07", " 7 ", "7.0", "+7", "7e0", "0x07", "\N{FULLWIDTH DIGIT SEVEN}", [7], ["7", "007"]],
        ["b2", "B2", "b 2", "b02", "b2\n"],
        [0, "-0", "00", "0.0"],
        [100, "1e2", "0100"],
        [True, "true", "True"],
        [10**40 + 1, str(10**40 + 1)],
    ],
)
def test_spellings_of_one_board(spellings):
    assert len(set().union(*(keys({"board": each}) for each in spellings))) == 1


def test_different_boards_stay_apart():
    boards = [7, 70, -7, 7.5, "7a", "b2", "b20", "b-2", 0, "", 10**40, 10**40 + 1, "x" * 300, "x" * 301, "1e999"]
    assert len(set().union(*(keys({"board": each}) for each in boards))) == len(boards)


@pytest.mark.parametrize(
    ("arguments", "lock", "expected"),
    [
        ({"boards": [7, 8]}, ["boards"], [("7",), ("8",)]),
        ({"boards": []}, ["boards"], []),
        ({"board": None}, ["board"], []),
        ({"target": {"board": 7}}, ["target.board"], [("7",)]),
        ({"targets": [{"board": 7}, {"board": [8, None]}, {}, 3]}, ["targets.board"], [("7",), ("8",)]),
        ({"target.board": 7}, ["target.board"], [("7",)]),
        ({"target": "7"}, ["target.board"], []),
        ({"rack": "a", "unit": [1, 2]}, ["unit", "rack"], [("1", "a"), ("2", "a")]),
        ({"board": {"b": 1, "a": 2}}, ["board"], [('{"a":2,"b":1}',)]),
    ],
)
def test_lists_and_paths(arguments, lock, expected):
    assert list(named(arguments, lock).each) == expected


def test_the_configured_order_counts_and_the_names_do_not():
    by_board = keys({"rack": 1, "board": 2}, ["rack", "board"])
    assert by_board == keys({"unit": 2, "rack": 1}, ["rack", "unit"])
    assert by_board != keys({"rack": 2, "unit": 1}, ["rack", "unit"])


def test_a_default_counts_at_any_depth_and_before_lock_value():
    inner = {"properties": {"board": {"default": 3}}}
    schema = {"properties": {"board": {"default": 7}, "target": inner, "whole": {"default": {"board": 4}}}}
    found = [
        named({}, [path], schema, lock_value="bench").each for path in ("board", "target.board", "whole.board", "x")
    ]

    assert found == [(("7",),), (("3",),), (("4",),), (("bench",),)]
    assert depends_on_defaults({"rack": 1}, Policy(lock=["rack", "board"]))
    assert not depends_on_defaults({"rack": 1, "board": 0}, Policy(lock=["rack", "board"]))


def test_values_are_stored_only_if_they_may_be_shown():
    arguments = {"target": {"board": "B7"}, "rack": 1}

    def stored(**policy):
        return named(arguments, ["rack", "target.board"], **policy).for_record()[0].values

    assert (stored(), stored(show_arguments=["rack"]), stored(show_arguments=["rack", "target"])) == (
        (),
        (),
        ("1", "B7"),
    )


def test_too_many_boards_are_refused():
    assert len(keys({"board": list(range(MOST_BOARDS))})) == MOST_BOARDS
    with pytest.raises(Forbidden, match=f"limit of {MOST_BOARDS}"):
        named({"board": list(range(100_000))})
    with pytest.raises(Forbidden):
        named({"rack": list(range(20)), "board": list(range(20))}, ["rack", "board"])


def test_an_empty_lock_opts_out_of_a_wider_lock_value():
    tools = {"read": {"lock": []}, "own": {"lock": [], "lock_value": 7}, "none": {"lock_value": ""}}
    [route] = Settings(upstreams={"lab": {"url": "http://lab/mcp", "lock_value": "bench", "tools": tools}}).routes()

    assert [route.policy(tool).lock_value for tool in ("flash", "read", "own", "none")] == [("bench",), (), ("7",), ()]
