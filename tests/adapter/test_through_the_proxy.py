"""The proxy's promises, for a blocking stdio server behind `adapt`."""

import pytest

from tests.support import CONFIRMED

from .conftest import CAN_ANSWER


@pytest.mark.parametrize("signal", ["kill", "stop"])
def test_a_flash_survives_a_restart_of_the_proxy(adapter, spawn_proxy, connect, board, signal):
    proxy = spawn_proxy(adapter)
    call = connect(proxy).call("flash", {"board": board}, progress=True)
    call.follow_until(lambda: call.last_event_id and f"writing {board} (40%)" in str(call.progress[1:]), "progress")
    getattr(proxy, signal)()
    adapter.finish(board)
    proxy.start()
    assert call.text() == f"Flashed {board}"
    assert adapter.steps(board) == ["started", "finished"]


def test_a_question_reaches_a_legacy_client(adapter, start_proxy, connect):
    client = connect(start_proxy(adapter), capabilities=CAN_ANSWER)
    call = client.call("erase")
    client.reply(call.wait_for("elicitation/create"), CONFIRMED)
    assert call.text() == "accept"
