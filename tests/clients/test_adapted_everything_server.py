"""`@modelcontextprotocol/server-everything` over stdio, behind `adapt`: the TypeScript SDK's tasks and questions."""

import pytest

from tests.adapter.conftest import CAN_ANSWER, TaskClient
from tests.support import text_of
from tests.support.adapters import Adapter, everything_server


@pytest.fixture
def adapter(launch):
    return launch(Adapter, everything_server()).wait_until_ready()


@pytest.fixture
def task_client(adapter, cleanup):
    cleanup.callback((client := TaskClient(adapter.url, CAN_ANSWER)).close)
    return client


def test_the_question_of_a_servers_own_task_reaches_its_caller_beside_another_call(
    adapter, task_client, start_proxy, connect
):
    other = task_client.start("trigger-long-running-operation", duration=600)
    client = connect(start_proxy(adapter), capabilities=CAN_ANSWER)
    assert not any("execution" in tool for tool in client.request("tools/list").result()["tools"])

    call = client.call("simulate-research-query", {"topic": "python", "ambiguous": True}, progress=True)
    client.reply(call.wait_for("elicitation/create"), {"action": "accept", "content": {"interpretation": "snake"}})
    assert call.text().startswith("# Research Report: python (snake)")
    assert "..." in "".join(each.get("message", "") for each in call.progress), "its stages are shown"
    assert task_client.task(other)["status"] == "working"


def test_the_cancel_of_a_task_is_confirmed_and_that_of_a_plain_call_is_not(task_client):
    plain = task_client.start("trigger-long-running-operation", duration=60)
    task = task_client.start("simulate-research-query", topic="boards")
    for task_id in (task, plain):
        task_client.cancel(task_id)
    ended = [task_client.settled(task_id) for task_id in (task, plain)]
    assert [(each["status"], "_meta" in each) for each in ended] == [("cancelled", False), ("cancelled", True)]


def test_sampling_reaches_a_legacy_client(adapter, start_proxy, connect):
    client = connect(start_proxy(adapter), capabilities={"sampling": {}})
    call = client.call("trigger-sampling-request", {"prompt": "Which board?"})
    sample = {"role": "assistant", "model": "scripted", "content": {"type": "text", "text": "The blue one"}}
    client.reply(call.wait_for("sampling/createMessage"), sample)
    assert "The blue one" in text_of(call.result())
