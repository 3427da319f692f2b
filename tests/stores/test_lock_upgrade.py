"""Locks that a real process of store format 2 took still hold after the upgrade."""

import pytest

from tests.stores.test_upgrade import released  # noqa: F401
from tests.support import MODERN
from tests.support.calls import outcome_and_repeat, start_flash
from tests.support.queues import enqueue, locks_command


@pytest.mark.parametrize("released", ["d34a78c"], indirect=True)
def test_old_locks_hold(released, url, upstream, spawn_proxy, connect):  # noqa: F811
    upstream.tool("by_rack", upstream.create_task)
    tools = {"by_rack": {"lock": ["rack", "board"]}}
    upstreams = {"lab": {"url": upstream.url, "lock": ["board"], "tools": tools}}
    proxy = spawn_proxy(env=released, store_url=url, upstreams=upstreams)
    client = connect(proxy.url_of("lab"), MODERN)
    upstream.intercept("tools/call", lambda request: request.drop())
    assert outcome_and_repeat(client.call("flash", {"board": "B2"}))[0] == "unknown"
    client.call("by_rack", {"rack": "east", "board": 3})
    upstream.wait_for_task()
    start_flash(client, upstream, {"board": [4, 5]})
    _, task = start_flash(client, upstream, {"board": 7})
    proxy.kill()

    del proxy.env["PYTHONPATH"]
    proxy.settings |= {"lock_wait_seconds": 60, "retention_seconds": 0.05}
    proxy.start()
    assert "An operator can release" in client.call("echo", {"board": "b2"}).text()
    enqueue(client, {"rack": "east", "board": "3", "again": True}, "by_rack")
    enqueue(client, {"board": [4, 5]}, "echo")
    waiting = enqueue(client, {"board": "07"}, "echo")
    task.complete()
    assert waiting.text() == "echo"

    assert locks_command(proxy, "release", "b2")[0] == 0
    assert client.call("echo", {"board": "B2"}).text() == "echo"
