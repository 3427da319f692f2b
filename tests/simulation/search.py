"""A world drawn from a seed: a few hundred agents at work together, through the same few troubles."""

import gc
import signal
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from random import Random
from time import process_time
from typing import NamedTuple

from tests.simulation.agents import STORIES, Agent
from tests.simulation.clients import Client
from tests.simulation.edges.ceilings import excesses
from tests.simulation.kinds import KNOWN, UNKNOWN
from tests.simulation.promises import findings
from tests.simulation.transcript import transcript
from tests.simulation.troubles import OF_A_PROCESS, OF_THE_STORE, OF_THE_UPSTREAM, Fault
from tests.simulation.users import WITH_JWTS, WITH_TOKENS
from tests.simulation.world import World

AGENTS = 200

_BUSY_SECONDS = 15
_FAULTS = (*OF_A_PROCESS * 3, *[Fault.KILLED] * 4, *OF_THE_STORE * 2, *OF_THE_UPSTREAM)
_RECORDING = ({}, {}, {}, {"record_first": "never"}, {"record_first": "always"}, *[{"lock": ["board"]}] * 2)
_KEYED = ({"keys": "header"}, {"keys": "_meta"}, *[{"replay_seconds": 600}] * 2)
"""No world lasts as long as these keys do."""
_UNKEYED = (*[{}] * 11, {"replay_seconds": 3})
_HOLDING = (
    *[{}] * 4,
    *[{"max_stream_seconds": 6}] * 2,
    {"max_stream_seconds": 6, "hold": "redirect"},
    {"hold": "json"},
)
_SECONDS = {
    Fault.KILLED: (0.1, 5),
    Fault.TERMINATED: (0.1, 5),
    Fault.CLOCK_STEP: (-30, 30, -3600, 3600),
    Fault.STORE_EMPTIED: (0,),
    Fault.LAGS: (0.3, 2),
}


class Conditions(NamedTuple):
    """What a seed means, apart from the agents."""

    surroundings: dict
    """The arguments of `World`, the proxy's settings among them."""
    faults: list
    kinds: list

    @classmethod
    def draw(cls, seed, *, keyed=False):
        """A quarter of all worlds have keys or a long `replay_seconds`. If `keyed`, this one has."""
        chance = Random(f"conditions {seed}")
        faults = chance.choices(_FAULTS, k=chance.choice((0, 1, 2, 2, 3, 3, 4, 5)))
        kinds = chance.sample(UNKNOWN, 2) + chance.sample(KNOWN, 3)
        return cls(_draw_surroundings(chance, keyed), faults, kinds)


def _draw_surroundings(chance, keyed):
    def one_of(*values):
        return chance.choice(values)

    replicas, holding = one_of(1, 2, 3, 3, 3), one_of(*_HOLDING)
    has_gateway = "max_stream_seconds" in holding or one_of(True, False, False, False)
    keying = one_of(*_KEYED) if keyed else one_of(*_KEYED, *_UNKEYED)
    recording = one_of(*_RECORDING)
    if "replay_seconds" in keying and recording == {"record_first": "never"}:  # The settings refuse this pair.
        recording = {}
    locking = {
        "lock_wait_seconds": one_of(0, 8, 40, 40),
        "lock_reserve_seconds": one_of(0, 0, 3),
        "lock_expiry_seconds": one_of(None, 15),
        "lock_after_cancel": one_of("release", "release", "hold"),
    }
    return {
        "write_timeout": 6 if has_gateway else inf,
        "replicas": replicas,
        "upstream_outage_seconds": 60,  # Whatever waits this long must end before the world does.
        "drain_seconds": 5,
        "lease": one_of(0, 4) if replicas == 1 else one_of(0, 4, 4, 4, 4),
        "store_latency": one_of(0.001, 0.001, 0.015),
        "skew": one_of(0, 2, 90),
        "poll_interval_ms": one_of(2000, 5000),
        "stamps_requests": one_of(False, True),
        "early_polls": one_of(False, False, False, True),
        "client_deadline_seconds": one_of(*[None] * 5, 5),
        **one_of({}, {}, {"rejoin_after_seconds": 4}),
        **holding,
        **keying,
        **recording,
        **(locking if "lock" in recording else {}),
        "legacy": one_of(None, None, None, None, "with tasks", "with resumable streams", "plain"),
        **one_of(*[{}] * 9, {"on_cancel": "keep"}),
    }


class Lab:
    """A world at work. Its agents behave alike whatever the proxy's settings are."""

    def __init__(self, seed, conditions):
        self.chance, self.conditions = Random(seed), conditions
        self.world = World(seed=seed, **conditions.surroundings)
        self.kinds = [each for each in conditions.kinds if not (each.is_modern and self.world.legacy)]
        self._clients = {}

    def client(self, user, kind):
        """Agents share sessions, as the calls of one program do."""
        return self._clients.setdefault((user, kind), Client(self.world, self.world.users[user], kind))

    def work(self, agents=AGENTS, stories=STORIES):
        world, chance = self.world, self.chance

        def at_some_time(action, *args):
            world.clock.later(chance.uniform(0, _BUSY_SECONDS), action, *args)

        for fault in self.conditions.faults:
            if fault is not Fault.STORE_EMPTIED or world.database.lease:  # Only Redis can restart empty.
                seconds = chance.choice(_SECONDS.get(fault, (0.3, 3, 6, 10)))
                at_some_time(world.cause, fault, seconds, chance.randrange(6))
        for name in chance.sample(WITH_JWTS + WITH_TOKENS, chance.choice((0, 0, 1, 2))):
            at_some_time(world.users[name].refresh_token)
        for number, story in enumerate(chance.choices(list(stories), stories.values(), k=agents)):
            at_some_time(world.spawn, story(Agent(self, Random(chance.random()), f"board-{number}")))
        world.clock.advance(_BUSY_SECONDS + 0.1)
        world.settle()


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    excused: Counter = field(default_factory=Counter)
    broken: Counter = field(default_factory=Counter)
    examples: dict = field(default_factory=dict)
    """The first breach of each promise, with its seed and transcript."""

    @property
    def excesses(self):
        return excesses(self.excused, self.counts["operations"])

    def add(self, other):
        self.counts += other.counts
        self.excused += other.excused
        self.broken += other.broken
        self.examples = other.examples | self.examples


def prepare_worker():
    """Leave Ctrl-C to the parent process, which prints the figures."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # The collection after each world then skips the imported modules.


def explore(seed, conditions=None, *, keyed=False, **work):
    """Run one world and judge its history. Without `conditions`, they are drawn from the seed."""
    began, report = process_time(), Report()
    gc.disable()  # Nearly all that a world makes is kept until its end, so collecting earlier only costs time.
    lab = Lab(seed, conditions or Conditions.draw(seed, keyed=keyed))
    world = lab.world
    try:
        lab.work(**work)
        for finding in findings(world):
            if finding.edge:
                report.excused[finding.promise, finding.edge] += 1
                continue
            report.broken[finding.promise] += 1
            if finding.promise not in report.examples:
                heading = [f"seed {seed}, {finding.promise}: {finding.words}", str(lab.conditions.surroundings)]
                report.examples[finding.promise] = "\n".join(heading + transcript(world, finding.requests))
        report.counts.update(worlds=1, calls=len(world.requests), runs=len(world.upstream.executions))
        report.counts.update(operations=len({each.intent for each in world.requests}), troubles=len(world.troubles))
    finally:
        world.dismantle()
        gc.enable()
    report.counts["CPU ms"] = round(1000 * (process_time() - began))
    return report
