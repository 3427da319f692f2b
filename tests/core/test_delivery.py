"""The states of a response, what its commit shows, and what a cut answer does to a call."""

import pytest

from mcp_task_proxy.core import delivery
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.merge import merge
from mcp_task_proxy.core.record import Closing
from mcp_task_proxy.core.response import Response
from mcp_task_proxy.core.shortening import shortened
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.translate.revisions import MODERN
from tests.core.script import COMPLETED, RESUMING, START, Http, Script, known_as, transcript

PYTHON_1 = known_as("mcp", "python-httpx/0.29.0", RESUMING)


def response(**settings):
    settings = Settings(upstream_url="http://lab/mcp", **settings)
    return Response(Http(START, START), Deadlines(settings), Client(), MODERN, settings, "a")


def delivered():
    script = Script().with_task()
    script.then(COMPLETED, on.Closed("first", Closing.DELIVERED))
    script.rotate()
    return script


def test_a_response_cannot_write_an_answer_that_it_has_not_fetched():
    with pytest.raises(RuntimeError, match="from WAITING to WRITTEN"):
        response().written()


@pytest.mark.parametrize(
    ("stored", "has_peers", "draining", "findable"),
    [(True, True, True, True), (False, False, False, True), (False, True, False, False), (False, False, True, False)],
)
def test_after_a_failed_commit_only_this_process_can_find_the_call(stored, has_peers, draining, findable):
    each = response()
    each.deadlines.draining = draining
    each.committed(stored=stored, has_peers=has_peers)
    assert each.findable is findable


@pytest.mark.parametrize(
    ("limit", "age", "idle", "is_cut"),
    [(None, 20, 0, True), (None, 20, 15, False), (30, 30, 15, True), (30, 20, 15, False), (30, 50, 45, False)],
)
def test_a_reset_shows_a_cut_while_bytes_move_or_at_the_gateways_limit(limit, age, idle, is_cut):
    assert delivery.reset_shows_cut(response(max_stream_seconds=limit), idle, START + age) is is_cut


def test_a_cut_takes_the_delivery_back_in_every_copy():
    here = delivered()
    there = here.copy_at("b")
    here.then(on.AnswerCut("first", 1))

    for merged in (merge(here.call, there.call, "a"), merge(there.call, here.call, "b")):
        assert (merged.awaited, merged.cut_answers, merged.is_shortened) == (True, 1, False)


def test_a_cut_that_is_noticed_late_leaves_a_later_delivery_alone():
    script = delivered()
    script.resume()
    script.then(on.Closed("first", Closing.DELIVERED), on.AnswerCut("first", 1))
    assert script.call.delivered


@pytest.mark.parametrize(
    ("ready", "size", "step"), [(0.5, 3_000_000, "deliver"), (9, 3_000_000, "commit, rotate"), (9, 100, "deliver")]
)
def test_a_large_answer_late_in_a_resumed_stream_gets_a_fresh_one(ready, size, step):
    script = Script(**PYTHON_1).with_task()
    script.rotate()
    script.resume()
    assert transcript(script, {ready: COMPLETED}, size=size, max_stream_seconds=20)[-1] == f"{ready} s: {step}"


def test_a_result_that_cannot_keep_its_shape_is_shortened_to_an_error():
    result = {"content": [], "structuredContent": {f"sample {number}": number for number in range(10_000)}}
    call = delivered().call
    short = shortened(call, call.newest, {"result": result})["result"]
    assert (short["isError"], "structuredContent" in short) == (True, False)
    assert '"sample 0":0' in short["content"][0]["text"]
