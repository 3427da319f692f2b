"""A world drawn from a seed: a few hundred agents at work together, through the same few troubles."""

import gc
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from random import Random
from time import process_time

from tests.simulation.agents import STORIES, Agent
from tests.simulation.clients import Client
from tests.simulation.kinds import KNOWN, UNKNOWN, AtDeadline
from tests.simulation.promises import findings
from tests.simulation.transcript import transcript
from tests.simulation.troubles import OF_A_PROCESS, OF_THE_STORE, OF_THE_UPSTREAM, Fault
from tests.simulation.users import WITH_JWTS, WITH_TOKENS
from tests.simulation.world import World

AGENTS = 200

_BUSY_SECONDS = 15
_FAULTS = (*OF_A_PROCESS * 3, *[Fault.KILLED] * 4, *OF_THE_STORE * 2, *OF_THE_UPSTREAM)
_STRICT = ({"record_first": "always"}, {"lock": ["board"]})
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


class Lab:
    """A world, and the habits of its callers."""

    def __init__(self, seed, surroundings=None):
        self.chance = Random(seed)
        self.surroundings = self._draw_surroundings() if surroundings is None else surroundings
        self.is_strict = self.surroundings.get("record_first") == "always" or "lock" in self.surroundings
        """Its callers repeat only as the same caller, and lose nothing that the proxy cannot know they lost."""
        known = [each for each in KNOWN if not (self.is_strict and each.at_deadline is AtDeadline.KEEPS_READING)]
        self.kinds = self.chance.sample(UNKNOWN, 2) + self.chance.sample(known, 3)
        if self.surroundings.get("legacy"):
            self.kinds = [each for each in self.kinds if not each.is_modern]
        self.world = World(seed=seed, **self.surroundings)
        self._clients = {}

    def _draw_surroundings(self):
        one_of = self.one_of
        replicas = one_of(1, 2, 3, 3, 3)
        recording = one_of({}, {}, {}, {"record_first": "never"}, *_STRICT)
        holding = one_of(*_HOLDING)
        has_gateway = recording not in _STRICT and (
            "max_stream_seconds" in holding or one_of(True, False, False, False)
        )
        return {
            "write_timeout": 6 if has_gateway else inf,
            "replicas": replicas,
            "upstream_outage_seconds": 60,  # so that what waits for it ends before the world does
            "lease": one_of(0, 4) if replicas == 1 else one_of(0, 4, 4, 4, 4),
            "store_latency": one_of(0.001, 0.001, 0.015),
            "skew": one_of(0, 2, 90),
            "poll_interval_ms": one_of(2000, 5000),
            "stamps_requests": one_of(False, True),
            "early_polls": one_of(False, False, False, True),
            "client_deadline_seconds": one_of(*[None] * 5, 5),
            **one_of({}, {}, {"rejoin_after_seconds": 4}),
            **holding,
            **recording,
            "legacy": one_of(None, None, None, None, "with tasks", "with resumable streams", "plain"),
            **one_of(*[{}] * 9, {"on_cancel": "keep"}),
        }

    def one_of(self, *values):
        return self.chance.choice(values)

    def client(self, user, kind):
        """Agents share sessions, as the calls of one program do."""
        return self._clients.setdefault((user, kind), Client(self.world, self.world.users[user], kind))

    def work(self, agents, faults=None, stories=STORIES, kinds=None):
        self.kinds = kinds or self.kinds
        world, chance = self.world, self.chance
        for fault in chance.choices(_FAULTS, k=self.one_of(0, 1, 2, 2, 3, 3, 4, 5)) if faults is None else faults:
            seconds = chance.choice(_SECONDS.get(fault, (0.3, 3, 6, 10)))
            if fault is not Fault.STORE_EMPTIED or (world.database.lease and not self.is_strict):
                world.clock.later(chance.uniform(0, _BUSY_SECONDS), world.cause, fault, seconds, chance.randrange(6))
        for name in chance.sample(WITH_JWTS if self.is_strict else WITH_JWTS + WITH_TOKENS, self.one_of(0, 0, 1, 2)):
            world.clock.later(chance.uniform(0, _BUSY_SECONDS), world.users[name].refresh_token)
        for number, story in enumerate(chance.choices(list(stories), stories.values(), k=agents)):
            agent = Agent(self, Random(chance.random()), f"board-{number}")
            world.clock.later(chance.uniform(0, _BUSY_SECONDS), world.spawn, story(agent))
        world.clock.advance(_BUSY_SECONDS + 0.1)
        world.settle()


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    excused: Counter = field(default_factory=Counter)
    broken: Counter = field(default_factory=Counter)
    examples: dict = field(default_factory=dict)
    """The first breach of each promise, with its seed and transcript."""

    def add(self, other):
        self.counts += other.counts
        self.excused += other.excused
        self.broken += other.broken
        self.examples = other.examples | self.examples


def explore(seed, agents=AGENTS, surroundings=None, **choices):
    """Whatever is not chosen is drawn from the seed."""
    began, report = process_time(), Report()
    gc.disable()  # nearly all that a world makes is kept until its end
    lab = Lab(seed, surroundings)
    world = lab.world
    try:
        lab.work(agents, **choices)
        for finding in findings(world):
            if finding.edge:
                report.excused[f"{finding.promise}: {finding.edge.replace('_', ' ')}"] += 1
                continue
            report.broken[finding.promise] += 1
            if finding.promise not in report.examples:
                heading = [f"seed {seed}, {finding.promise}: {finding.words}", str(lab.surroundings)]
                report.examples[finding.promise] = "\n".join(heading + transcript(world, finding.requests))
        report.counts.update(worlds=1, calls=len(world.requests), runs=len(world.upstream.executions))
        report.counts.update(operations=len({each.intent for each in world.requests}), troubles=len(world.troubles))
    finally:
        world.dismantle()
        gc.enable()
    report.counts["CPU ms"] = round(1000 * (process_time() - began))
    return report
