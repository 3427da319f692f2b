"""How `store_url` is read, and how it is shown."""

import asyncio
import sys

import pytest

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.store import store_at

from .entries import MIB, entry, holds

pytestmark = pytest.mark.anyio


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


async def test_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = store_at("sqlite:///odd ?#%41.db")
    assert list(tmp_path.iterdir()) == []
    await store.open()
    await store.close()
    assert [str(file) for file in tmp_path.iterdir()] == [store.location] == [f"{tmp_path}/odd ?#%41.db"]


@pytest.mark.parametrize(
    "bad",
    [
        "store.db",
        "sqlite:///",
        "sqlite://store.db",
        "postgres://me:hunter2@127.0.0.1",
        "redis://",
        "redis://:hunter2/x@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/first",
        "redis://:hunter2@127.0.0.1?no_such_option=1",
        "redis://:hunter2@127.0.0.1?retry=3",
        "redis://:hunter2@127.0.0.1?credential_provider=vault",
        "redis://:hunter2@127.0.0.1?redis_connect_func=connect",
        "redis://:hunter2@127.0.0.1?socket_keepalive_options=1",
        "redis://:hunter2@127.0.0.1?socket_timeout=soon",
    ],
)
def test_a_bad_url_is_refused_without_its_password(bad):
    with pytest.raises(StartupError, match="store_url must be") as refusal:
        store_at(bad)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("value", ["true", "false"])  # redis-py takes any text for true.
def test_decode_responses_is_refused_by_name(value):
    with pytest.raises(StartupError, match="without decode_responses"):
        store_at(f"redis://127.0.0.1:1?decode_responses={value}")


@pytest.mark.parametrize("options", ["encoding=utf-16", "max_connections=1", "protocol=3&client_name=lab&db=2"])
async def test_options_that_suit_other_programs_do_no_harm(new_store, redis_url, options):
    await (store := new_store(f"{redis_url}?{options}")).open()
    await store.write([written := entry("é", bytes([255]) * MIB)])
    assert await asyncio.gather(*(holds(store, written) for _ in range(20))) == [True] * 20


def test_the_location_has_no_password():
    assert store_at("rediss://me:hunter2@127.0.0.1:1/2?password=x").location == "rediss://127.0.0.1:1/2"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(StartupError, match=r"mcp-task-proxy\[redis\]"):
        store_at("redis://127.0.0.1:1")
