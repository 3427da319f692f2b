"""What a release stored must open in every later one. A sample in `stored/` is never regenerated."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import redis
import respx

from tests.support import text_result

STORED = Path(__file__).parents[1] / "stored"
UPSTREAM_URL = "http://127.0.0.1:9/mcp"  # records name their upstream, and respx stands in for it
FOR_EVER = 1e10
FLASH = {"name": "flash", "inputSchema": {"type": "object"}}
SAMPLES = sorted(file.name for pattern in ("*.sql", "*-redis.json") for file in STORED.glob(pattern))
FROM_FORMAT_3 = [name for name in SAMPLES if int(re.search(r"\d+", name)[0]) >= 3]
"""These were made with `lock = ["board"]`, and also hold what format 3 added."""


def answer(request, **result):
    return httpx.Response(200, json={"jsonrpc": "2.0", "id": json.loads(request.content)["id"], "result": result})


def restore_sqlite(sample, path):
    with closing(sqlite3.connect(path)) as store:
        store.executescript(sample.read_text())
    return f"sqlite:///{path}"


def restore_redis(sample, url):
    """A sample lists the commands that make it. Each character of theirs stands for a byte."""
    with redis.Redis.from_url(url, encoding="latin-1") as store:
        for command in json.loads(sample.read_text())["commands"]:
            store.execute_command(*command)
    return url


@pytest.fixture(params=SAMPLES)
def restored(request, tmp_path, start_redis, start_proxy, connect):
    """A proxy on a stored sample, a client with the session that the sample has, and the client's event ids."""
    sample = STORED / request.param
    is_sqlite = sample.suffix == ".sql"
    url = restore_sqlite(sample, tmp_path / "store.db") if is_sqlite else restore_redis(sample, start_redis().url)
    router = respx.Router(assert_all_called=False)
    router.post(json__method="tools/list").side_effect = lambda request: answer(request, tools=[FLASH])
    router.post(json__method="tasks/get", json__params__taskId="running").side_effect = lambda request: answer(
        request, taskId="running", status="completed", result=text_result("flashed after the upgrade")
    )
    proxy = start_proxy(
        upstream_url=UPSTREAM_URL,
        transport=httpx.MockTransport(router.async_handler),
        store_url=url,
        retention_seconds=FOR_EVER,
        lock=["board"] if sample.name in FROM_FORMAT_3 else None,
    )
    kept = json.loads(sample.with_suffix(".json").read_text())
    client = connect(proxy, token="sample-token", initialize=False)
    client.session_id = kept["session"]
    return client, kept


def resumed_text(client, event_id):
    response = client.get(event_id)
    response.wait_for_end()
    return json.loads(response.events[-1].data)["result"]["content"][0]["text"]


def test_a_stored_session_still_works(restored):
    client, _ = restored
    assert client.request("ping").result() == {}


def test_a_stored_running_call_is_resumed_to_its_result(restored):
    client, kept = restored
    assert resumed_text(client, kept["running"]) == "flashed after the upgrade"


def test_a_stored_result_is_replayed(restored):
    client, kept = restored
    assert resumed_text(client, kept["finished"]) == "flashed before the upgrade"


def test_a_repeat_joins_a_stored_call(restored):
    client, _ = restored
    result = client.call("flash", {"board": "finished"}).result()
    assert result["content"][0]["text"] == "flashed before the upgrade"


@pytest.mark.parametrize("restored", FROM_FORMAT_3, indirect=True)
def test_a_stored_key_lock_hold_and_queued_call_keep_their_meaning(restored):
    client, kept = restored

    def flash(meta=None, **arguments):
        return client.call("flash", arguments, meta=meta).result()["content"][0]["text"]

    assert flash(board="keyed", meta={"mcp-task-proxy/key": "sample-key"}) == "flashed once"
    assert "An operator can release" in flash(board="doubtful", image="other")
    assert "its cable is loose" in flash(board="broken")
    assert "was not started" in resumed_text(client, kept["queued"])
