"""A FastMCP 3.4 task asks its questions on the GET stream of the session that made it, whoever waits for it now."""

import pytest

from tests.matrix.servers import LabServer
from tests.support.calls import outcome_and_repeat, rejoined_text

SEVEN = {"board": "7"}
ELICIT = "elicitation/create"
YES = {"action": "accept", "content": {"value": True}}


@pytest.fixture
def lab(launch):
    return launch(LabServer, "fastmcp-3.4").wait_until_ready()


@pytest.fixture
def proxy(start_proxy, lab):
    return start_proxy(lab, lock=["board"], rejoin_after_seconds=0)


@pytest.fixture
def start_erase(proxy, connect):
    """A new agent's client, its GET stream, and its call of a tool that asks twice."""

    def start_erase():
        client = connect(proxy, capabilities={"elicitation": {}})
        stream = client.listen()
        assert stream.response.status == 200
        return client, stream, client.call("erase", SEVEN)

    return start_erase


def test_the_session_that_made_the_task_is_asked_only_on_its_own_stream(start_erase):
    client, stream, call = start_erase()
    for index in range(2):
        client.reply(stream.wait_for(ELICIT, index), YES)

    assert (call.text(), call.received(ELICIT)) == ("Run 1 on 7", [])


def test_an_agent_that_died_during_a_question_is_asked_again_on_its_new_session(start_erase, lab, monkeypatch):
    monkeypatch.setattr("mcp_task_proxy.downstream.feeds._LINGER_SECONDS", 0.01)
    dead, stream, _ = start_erase()
    stream.wait_for(ELICIT)
    dead.close()
    client, _, call = start_erase()
    for index in range(2):
        client.reply(call.wait_for(ELICIT, index), YES)

    assert (rejoined_text(call), lab.operations("7")) == ("Run 1 on 7", ["finished"])


def test_it_is_told_if_the_first_session_was_lost_with_the_proxy(start_erase, proxy, lab):
    dead, stream, _ = start_erase()
    stream.wait_for(ELICIT)
    dead.close()
    proxy.restart()
    client, _, call = start_erase()
    client.reply(call.wait_for(ELICIT), YES)

    assert (outcome_and_repeat(call)[0], lab.operations("7")) == ("input_unavailable", [])
