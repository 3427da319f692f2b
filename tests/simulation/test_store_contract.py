"""The simulated store keeps the contract of the real ones. If it were kinder, the search would prove nothing."""

import time
from itertools import count
from types import SimpleNamespace

import pytest

from mcp_task_proxy.store import Entry
from tests.simulation.store import Connection, Database
from tests.simulation.troubles import Troubles
from tests.stores.conftest import anyio_backend, peer, store  # noqa: F401
from tests.stores.test_contract import *  # noqa: F403

# This test starts operating system processes, which cannot share a store in memory.
del test_processes_that_start_together_agree_on_the_secret  # noqa: F821


class RealClock:
    def __init__(self):
        self.epoch = time.time()

    @property
    def now(self):
        return time.time() - self.epoch


@pytest.fixture(params=[0, 2], ids=["as SQLite", "as Redis"])
def new_store(request):
    clock, numbers = RealClock(), count()
    database = Database(clock, Troubles(clock), latency=0.001, lease=request.param)
    return lambda: Connection(database, SimpleNamespace(name=f"proxy-{next(numbers)}", gone=False))


@pytest.fixture
async def start_replicas(new_store):
    """One replica that has beaten and committed, as the real stores' fixture leaves each of its processes."""
    replica = new_store()
    await replica.open()
    await replica.heartbeat(1)
    await replica.write([Entry(replica.replica, b"committed", 600, ("t",))])
    return lambda count: [(SimpleNamespace(kill=replica.sever), replica.replica, replica.secret.hex())]
