"""The proxy's promises, for a blocking stdio server behind `adapt`."""

import pytest

from tests.support import CONFIRMED, wait_until
from tests.support.calls import OWN_META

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


def outcome_of(call):
    return call.result()["_meta"][OWN_META]["outcome"]


def next_flash(client, board):
    """The answer to a different flash of the same board."""
    return client.call("flash", {"board": board, "seconds": 0.01}).text()


def test_a_call_whose_server_died_is_unknown_and_keeps_its_lock(start_adapter, start_proxy, connect, board):
    adapter = start_adapter()
    client = connect(start_proxy(adapter, lock=["board"]))
    flash = client.call("flash", {"board": board})
    adapter.wait_for_log("call held")
    crash = client.call("crash", {"board": "another"})

    assert (outcome_of(flash), outcome_of(crash)) == ("unknown", "unknown")
    assert "the outcome is unknown: the server was killed by signal 9" in flash.text()
    assert (flash.text().count("outcome"), "failed" in flash.text()) == (1, False)
    assert client.call("echo").text() == "{}"
    assert "Flashed" not in next_flash(client, board)
    assert "Flashed" not in next_flash(client, "another")
    assert adapter.steps(board) == ["started"]
    assert [call["params"]["name"] for call in adapter.received("tools/call")] == ["flash", "crash", "echo"]


def test_a_confirmed_cancel_frees_the_lock(adapter, start_proxy, connect, board):
    client = connect(start_proxy(adapter, lock=["board"]))
    flash = client.call("flash", {"board": board})
    adapter.wait_for(board)
    flash.cancel()
    adapter.wait_for(board, "stopped")
    wait_until(lambda: "Flashed" in next_flash(client, board), "the board to be free", interval=0.2)


def test_an_unconfirmed_cancel_keeps_the_lock(start_adapter, spawn_proxy, connect, board):
    adapter = start_adapter()
    proxy = spawn_proxy(adapter, lock=["board"])
    client = connect(proxy, capabilities=CAN_ANSWER)
    flash = client.call("flash", {"board": board, "on_cancel": "ignore"})
    adapter.wait_for_log("call held")
    flash.cancel()
    wait_until(lambda: "nothing confirmed" in proxy.log, "the call to end in doubt")

    assert "Flashed" not in next_flash(client, board)
    assert adapter.steps(board) == ["started"]
    assert client.call("erase", {"board": "another"}).text() == "decline", "the cancelled call may have asked"
    adapter.finish(board)
    adapter.wait_for_log("ran_to_its_end=True")


def test_a_key_does_not_replay_the_refusal_of_an_adapter_that_was_stopping(start_adapter, start_proxy, connect, board):
    adapter = start_adapter()
    client = connect(start_proxy(adapter))
    keyed_echo = {"name": "echo", "arguments": {}, "_meta": {"mcp-task-proxy/key": "build-17"}}
    flash = client.call("flash", {"board": board})
    adapter.wait_for(board)
    adapter.terminate()
    adapter.wait_for_log("waiting before stopping")
    assert "the adapter is stopping" in client.request("tools/call", keyed_echo).error()["message"]

    adapter.finish(board)
    assert (flash.text(), adapter.wait()) == (f"Flashed {board}", 0)
    adapter.start()
    wait_until(lambda: adapter.log.count(" serving url=") == 2, "the adapter to serve again")
    assert client.request("tools/call", keyed_echo).text() == "{}"
