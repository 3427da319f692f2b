"""The proxy's replicas and all that surrounds them, with a record of what happened."""

import asyncio
import logging
import traceback
from collections import defaultdict
from contextlib import ExitStack
from math import inf
from random import Random
from unittest.mock import patch

from mcp_task_proxy.settings import Settings
from tests.simulation.clients import Client
from tests.simulation.clock import Clock
from tests.simulation.legacy_upstream import LegacyServer
from tests.simulation.operators import Operator
from tests.simulation.process import Process
from tests.simulation.store import Database
from tests.simulation.transcript import transcript
from tests.simulation.troubles import OF_A_PROCESS, Fault, Troubles
from tests.simulation.upstream import Server
from tests.simulation.users import NAMES, User

_SETTLING_SECONDS = 240


class World(logging.Handler):
    def __init__(
        self,
        *,
        seed=0,
        replicas=1,
        store_latency=0.001,
        lease=0,
        skew=0,
        poll_interval_ms=2000,
        write_timeout=inf,
        stamps_requests=False,
        legacy=None,
        keys=None,
        **settings,
    ):
        """`skew` bounds the error of each wall clock. A gateway has the `write_timeout`, and `stamps_requests`.

        A `legacy` upstream is "with tasks", "with resumable streams" or "plain". With `keys`, agents send an
        idempotency key for each operation, in the "header" or in "_meta".
        """
        super().__init__()
        self.settings = Settings(**{"upstream_url": "http://upstream.invalid/mcp"} | settings)
        self.write_timeout, self.stamps_requests = write_timeout, stamps_requests
        self.requests, self.exchanges, self.processes, self.log, self.crashes = [], [], [], [], []
        self.boards = defaultdict(list)
        """The requests about each."""
        self.sessions = {}
        """The exchange that opened each."""
        self.clock = Clock()
        self.troubles = Troubles(self.clock)
        self.database = Database(self.clock, self.troubles, latency=store_latency, lease=lease)
        self.legacy, self.keys = legacy, keys
        self.upstream = (LegacyServer if legacy else Server)(self, poll_interval_ms)
        self.users = {name: User(self, name) for name in NAMES}
        self.operator = Operator(self)
        self.settled_at = inf
        self._chance, self._skew = Random(seed), skew
        self._errands = set()
        self._patches = ExitStack()
        self._patches.enter_context(self.clock.installed(seed))
        self._listen_to_log()
        self.replicas = [self._start() for _ in range(replicas)]
        self.clock.advance(10, until=lambda: all(each.listening for each in self.replicas))
        self.clock.advance(1)

    @property
    def transcript(self):
        return transcript(self, self.requests)

    def client(self, user, kind):
        """With its session open."""
        client = Client(self, self.users[user], kind)
        self.clock.advance(10, until=self.spawn(client.connect()).done)
        return client

    def route(self, replica):
        """As a load balancer would: to that replica, or else to another that listens."""
        replica = (self._chance.randrange(6) if replica is None else replica) % len(self.replicas)
        return next((each for each in self.replicas[replica:] + self.replicas[:replica] if each.listening), None)

    def spawn(self, coroutine):
        """Run something on the clients' side. The world has not settled until it ends."""
        task = self.clock.outside.create_task(coroutine)
        self._errands.add(task)
        task.add_done_callback(self._errand_done)
        return task

    sleep = staticmethod(asyncio.sleep)

    def cause(self, fault, seconds=0, replica=0):
        """A process that stops is away for `seconds`, and a clock steps by them."""
        replica %= len(self.replicas)
        process = self.replicas[replica] if fault in OF_A_PROCESS else None
        if process and not process.is_steady:
            return
        self.troubles.begin(fault, 0 if fault is Fault.CLOCK_STEP else seconds, process)
        match fault:
            case Fault.KILLED | Fault.TERMINATED:
                process.kill() if fault is Fault.KILLED else process.terminate()
                self.clock.later(seconds, self._replace, replica)
            case Fault.PAUSED:
                process.pause(seconds)
            case Fault.CLOCK_STEP:
                process.loop.skew += seconds
            case Fault.STORE_EMPTIED:
                self.database.empty()

    def settle(self):
        """Let the troubles pass and every agent finish. Then stop the proxy."""
        self.clock.advance(_SETTLING_SECONDS, until=lambda: not self._errands and not self.troubles.current)
        self.clock.advance(_SETTLING_SECONDS, until=lambda: all(each.is_steady for each in self.replicas))
        self.settled_at = self.clock.now
        self.hung = [each for each in self.requests if each.is_waiting or each.intent.is_pursued]
        for task in self._errands:
            task.cancel()
        for request in self.hung:
            request.cut(away=inf)
        for process in self.replicas:
            process.terminate()
        self.clock.advance(self.settings.drain_seconds + 10, until=lambda: all(each.gone for each in self.replicas))
        self.crashes += [f"{each} did not exit" for each in self.replicas if not each.gone]

    def dismantle(self):
        for process in self.processes:
            process.kill()
        self.emit = lambda record: None  # what a killed process does as its tasks unwind never happened
        self.clock.close()
        self._patches.close()

    def crashed(self, context):
        trace = "".join(traceback.format_exception(context["exception"])) if "exception" in context else ""
        self.crashes.append(f"{context['message']}\n{trace}")

    def emit(self, record):
        line = self.format(record) if record.exc_info else record.getMessage()
        self.log.append((self.clock.now, self.clock.running, line))
        if record.exc_info or (record.levelno >= logging.ERROR and not (self.troubles and "store" in line.lower())):
            self.crashes.append(f"the proxy logged an error: {line}")

    def _listen_to_log(self):
        logger = logging.getLogger("mcp_task_proxy")
        self._patches.enter_context(patch.multiple(logger, handlers=[self], propagate=False))
        self._patches.callback(logger.setLevel, logger.level)
        logger.setLevel(self.settings.log_level.upper())

    def _errand_done(self, task):
        self._errands.remove(task)
        if not task.cancelled():
            task.result()

    def _start(self):
        uptime, skew = self._chance.uniform(0, 1e6), self._chance.uniform(-self._skew, self._skew)
        self.processes.append(Process(self, f"proxy-{len(self.processes)}", uptime=uptime, skew=skew))
        return self.processes[-1]

    def _replace(self, replica):
        if self.replicas[replica].gone:
            self.replicas[replica] = self._start()
        else:
            self.clock.later(0.1, self._replace, replica)
