"""Open stores. A test runs on both kinds, unless its module overrides `url`."""

import subprocess
import sys

import pytest

from mcp_task_proxy.store import store_at

REPLICA_PROGRAM = """
import asyncio, sys
from mcp_task_proxy.store import Entry, store_at

async def main():
    store = store_at(sys.argv[1])
    print("ready", flush=True)
    input()
    await store.open()
    await store.heartbeat(1)
    await store.write([Entry(store.replica, b"committed", 600, ("t",))])
    print(store.replica, store.secret.hex(), flush=True)
    input()

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "store.db"


@pytest.fixture
def sqlite_url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(params=["sqlite_url", "redis_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def new_store(url):
    """Makes unopened stores, and closes them after the test."""
    stores = []

    def make(at=url):
        stores.append(store_at(at))
        return stores[-1]

    yield make
    for store in stores:
        await store.close()


@pytest.fixture
async def store(new_store):
    await (store := new_store()).open()
    return store


@pytest.fixture
async def peer(new_store, store):
    await (peer := new_store()).open()
    return peer


@pytest.fixture
def start_replicas(url):
    """Starts processes that open the store at the same moment. Gives each one's process, name and secret."""
    processes = []

    def start(count):
        command = [sys.executable, "-c", REPLICA_PROGRAM, url]
        for _ in range(count):
            processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        for process in processes:
            print(file=process.stdin, flush=True)
        return [(process, *process.stdout.readline().split()) for process in processes]

    yield start
    for process in processes:
        with process:
            process.kill()
