"""Fixtures that start the parts in tests/support, and end them when the test does."""

import gc
import os
import signal
import uuid
from contextlib import ExitStack

import pytest

from tests.simulation.world import World
from tests.support.environment import OFFLINE
from tests.support.gateway import Gateway
from tests.support.link import Link
from tests.support.processes import HardwareServer, Nginx, Process, Redis
from tests.support.protocol import MODERN
from tests.support.proxies import ProxyProcess, ProxyThread
from tests.support.raw_client import RawClient
from tests.support.real_clients import ClientRun
from tests.support.task_server import TaskServer

os.environ.update(OFFLINE)


def pytest_configure():
    # Under `nohup`, the tests' subprocesses would inherit the ignoring of SIGHUP. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    gc.set_threshold(20_000, 20, 100)  # as under `serve`


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every module and test again


@pytest.fixture
def cleanup():
    """One stack for every part, so that they end in the reverse of the order they started in."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def launch(cleanup, tmp_path_factory):
    """Build a subprocess in a new folder. It is killed at the end, and a failing test shows its log."""

    def launch(kind, *args, **options):
        process = kind(tmp_path_factory.mktemp(kind.__name__), *args, **options)
        if isinstance(process, Process):
            process.spawn()
        cleanup.callback(lambda: print(f"--- {kind.__name__} ---\n{process.log[-10_000:]}"))
        cleanup.callback(process.kill)
        return process

    return launch


@pytest.fixture
def running(cleanup):
    """Start a server that lives in this process."""

    def running(server):
        cleanup.callback(server.start().stop)
        return server

    return running


@pytest.fixture
def start_upstream(running):
    return lambda **options: running(TaskServer(**options))


@pytest.fixture
def upstream(start_upstream):
    return start_upstream()


@pytest.fixture
def start_proxy(running, tmp_path_factory):
    def start_proxy(upstream=None, **settings):
        settings = {"upstream_url": upstream and upstream.url, **settings}
        return running(ProxyThread(tmp_path_factory.mktemp("ProxyThread"), **settings))

    return start_proxy


@pytest.fixture
def proxy(start_proxy, upstream):
    return start_proxy(upstream)


@pytest.fixture
def spawn_replicas(launch):
    def spawn_replicas(count, upstream=None, **settings):
        settings = {"upstream_url": upstream and upstream.url, **settings}
        replicas = [launch(ProxyProcess, **settings) for _ in range(count)]
        return [replica.wait_until_ready() for replica in replicas]

    return spawn_replicas


@pytest.fixture
def spawn_proxy(spawn_replicas):
    return lambda upstream=None, **settings: spawn_replicas(1, upstream, **settings)[0]


@pytest.fixture(scope="session")
def hardware(tmp_path_factory):
    """One FastMCP server for all tests, which keep apart by each using its own `board`."""
    server = HardwareServer(tmp_path_factory.mktemp("HardwareServer")).spawn()
    try:
        yield server.wait_until_ready()
    finally:
        server.kill()


@pytest.fixture
def board():
    return f"board-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def start_gateway(running):
    return lambda *backends, **options: running(Gateway(*backends, **options))


@pytest.fixture
def start_link(running):
    return lambda *args, **options: running(Link(*args, **options))


@pytest.fixture
def start_nginx(launch):
    return lambda backend, **options: launch(Nginx, backend, **options).wait_until_ready()


@pytest.fixture
def start_redis(launch):
    return lambda **options: launch(Redis, **options).wait_until_ready()


@pytest.fixture
def connect(cleanup):
    """A raw client of a server or URL. A legacy one comes with its session open."""

    def connect(server, *args, initialize=True, **options):
        client = RawClient(getattr(server, "url", server), *args, **options)
        cleanup.callback(client.close)
        if initialize and client.revision != MODERN:
            client.initialize()
        return client

    return connect


@pytest.fixture
def client(connect, proxy):
    return connect(proxy)


@pytest.fixture
def start_client(launch):
    """Have a real client call a tool, in the background."""

    def start_client(name, server, *args, **options):
        return launch(ClientRun, name, getattr(server, "url", server), *args, **options)

    return start_client


@pytest.fixture
def start_world(cleanup):
    """The proxy in a simulation, on a virtual clock. A failing test shows the transcript."""

    def start_world(**surroundings):
        world = World(**surroundings)
        cleanup.callback(lambda: print("\n".join(world.transcript)))
        cleanup.callback(world.dismantle)
        return world

    return start_world
