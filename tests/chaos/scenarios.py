"""What is done to three replicas, and what must hold all the same."""

import itertools
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random
from statistics import median

from tests.support import PROXY_COMMAND, child_environment, wait_until
from tests.support.adapters import Adapter
from tests.support.processes import Redis
from tests.support.proxies import ProxyProcess

from .agents import Agent
from .lab import JOB, Lab

AGENTS = 24
FAULTS = ("kill", "pause", "store outage", "kill", "pause")
PAUSE_SECONDS = 6  # longer than a lease
SETTLE_SECONDS = 5
SENDING_SECONDS = 1  # for a task id to get from the server to the store
BOARDS = ("board-1", "board-2", "board-3")
CALM_SECONDS = 15  # The first fault waits this long, so that a queue is also seen at its ordinary pace.
HANDOVER_SECONDS = 1
RECOVERY_SECONDS = 15  # A lease takes up to 5 s to run out, and a queue then waits 10 s for a lost call's repeat.


@dataclass(frozen=True)
class Scenario:
    settings: dict
    boards: tuple = ()
    strict: bool = True
    """No double run is excused, and Redis keeps its data over the outage."""
    ways: tuple = ()
    """The upstreams, all in one `lock_group`, among which the agents are shared out. By default there is one."""


SCENARIOS = {
    "defaults": Scenario({}, strict=False),
    "record-first": Scenario({"record_first": "always"}),
    "lock": Scenario({"lock": ["board"]}, boards=BOARDS),
    "queue": Scenario({"lock": ["board"], "lock_wait_seconds": 60}, boards=BOARDS, ways=("task", "job", "adapt")),
}


class Run:
    def __init__(self, scenario, seed, folder):
        self.scenario = scenario
        self.seed = seed
        self.folder = folder
        self.faults = []
        self.lab = Lab(f"agent-{number}" for number in range(AGENTS))

    def perform(self, seconds):
        with ExitStack() as cleanup:
            cleanup.callback(self.lab.start().stop)
            self.redis = self._spawn(cleanup, Redis, "redis", persistent=self.scenario.strict).wait_until_ready()
            settings = self._upstreams(cleanup) | {"store_url": self.redis.url, **self.scenario.settings}
            self.replicas = [self._spawn(cleanup, ProxyProcess, f"replica-{n}", **settings) for n in range(3)]
            for replica in self.replicas:
                replica.wait_until_ready()
            agents = [self._agent(number) for number in range(AGENTS)]
            self.started_at = time.monotonic()
            until = self.started_at + seconds
            with ThreadPoolExecutor(AGENTS) as pool:
                running = [pool.submit(agent.run, until, self._release) for agent in agents]
                self._inject_faults(until)
            for each in running:
                each.result()
            self.last = [agents[0].flash(board, time.monotonic() + SETTLE_SECONDS)[0] for board in self.scenario.boards]
        self.operations = [operation for agent in agents for operation in agent.operations]

    def _upstreams(self, cleanup):
        if not self.scenario.ways:
            return {"upstream_url": self.lab.url}
        adapter = self._spawn(cleanup, Adapter, "adapter", url=self.lab.url).wait_until_ready()
        own = {"task": {}, "job": {"jobs": {"flash": JOB}}, "adapt": {"url": adapter.url}}
        shared = {"url": self.lab.url, "lock_group": "lab"}
        return {"upstreams": {way: shared | own[way] for way in self.scenario.ways}}

    def _agent(self, number):
        ways, patience = self.scenario.ways, self.scenario.settings.get("lock_wait_seconds", 0)
        way = ways and ways[number // 4 % len(ways)]  # Each way thus has agents of all four revisions.
        urls = [replica.url_of(way) if way else replica.url for replica in self.replicas]
        tool = "flash_and_wait" if way == "adapt" else "flash"
        return Agent(number, Random(f"{self.seed}/{number}"), urls, self.scenario.boards, tool, patience)

    def summary(self):
        endings = Counter(operation.ending for operation in self.operations)
        steps = Counter(step for operation in self.operations for _, step, _ in operation.history)
        doubled = sum(len(runs) > 1 for runs in self.lab.runs.values())
        return (
            f"  faults: {_counted(Counter(kind for kind, *_ in self.faults))}\n"
            f"  {len(self.operations)} operations: {_counted(endings)}\n"
            f"  {steps['call']} calls, {steps['resume']} resumes, {steps['timeout']} timeouts,"
            f" {steps['crossed']} answers that crossed a hang-up\n"
            f"  the server ran {sum(map(len, self.lab.runs.values()))}, {doubled} of them again"
        ) + (self._queue_summary() if self.scenario.ways else "")

    def _queue_summary(self):
        gaps = list(self._handovers())
        calm = [seconds for _, _, seconds, is_calm in gaps if is_calm]
        return (
            f": {_counted(self._starts())}\n"
            f"  {len(gaps)} times a board was free while an agent waited: for {median(calm):.2f} s in the median and"
            f" {max(calm):.2f} s at most of the {len(calm)} with no fault near,"
            f" and otherwise for {max(seconds for _, _, seconds, _ in gaps):.1f} s at most outside the faults"
        )

    def _starts(self):
        """How many flashes each of the lab's tools began. Each way into the lab has a tool of its own."""
        return Counter(call.params["name"] for call in self.lab.calls if "image" in call.arguments)

    def _handovers(self):
        """Each time that a board was free while an agent's request for it was open, less the time of any fault."""
        faults = [(began, ended) for _, began, ended, _ in self.faults]
        for board, flashes in self.lab.boards.items():
            wanting = [each for each in self.operations if each.arguments["board"] == board]
            for done, following in itertools.pairwise(flashes):
                since, until = done.ends, following.began
                if any(each.was_waiting(since, until) for each in wanting if each.image != done.image):
                    in_faults = sum(max(0, min(until, ended) - max(since, began)) for began, ended in faults)
                    is_calm = not any(began < until and since < ended + RECOVERY_SECONDS for began, ended in faults)
                    yield board, since - self.started_at, until - since - in_faults, is_calm

    def violations(self):
        if self.scenario.boards:
            yield from self.lab.overlaps
            yield from (f"{each.arguments['board']} stayed locked" for each in self.last if each.ending != "completed")
        if len(self._starts()) < len(self.scenario.ways):
            yield f"not every kind of upstream was used: {_counted(self._starts())}"
        for board, since, seconds, is_calm in self._handovers() if self.scenario.ways else ():
            if seconds > (HANDOVER_SECONDS if is_calm else RECOVERY_SECONDS):
                yield f"{board} was free for {seconds:.1f} s from {since:.1f} s, while an agent waited"
        if not any(each.ending == "completed" and each.started_at > self.faults[0][1] for each in self.operations):
            yield "nothing was completed after the first fault"
        for operation in self.operations:
            if problem := self._problem_with(operation):
                yield f"{operation.image} {problem}: {operation.arguments}\n{self._timeline(operation)}"

    def _problem_with(self, operation):
        runs = self.lab.runs.get(operation.image, [])
        # Unless it must record first, a replica with no store runs a call that it does not know.
        if len(runs) > 1 and (self.scenario.strict or not any(self._without_store(at) for at in runs)):
            return "ran twice"
        if operation.ending == "not_started":
            return runs and "ran, but was said not to have started"
        if operation.ending == "unknown":  # true only of a call that was being sent when its replica stopped
            sent_by = runs[0] + SENDING_SECONDS if runs else operation.history[-1][0]
            stops = [began for kind, began, *_ in self.faults if kind != "store outage"]
            return not any(operation.started_at < stop < sent_by for stop in stops) and "was lost"
        return operation.ending != "completed" and f"ended as {operation.ending}"

    def _without_store(self, at):
        outages = ((began, ended) for kind, began, ended, _ in self.faults if kind == "store outage")
        return any(began < at < ended + SETTLE_SECONDS for began, ended in outages)

    def _timeline(self, operation):
        first, last = operation.history[0][0], operation.history[-1][0]
        lines = [*operation.history, *((at, "RUN", "") for at in self.lab.runs.get(operation.image, []))]
        for kind, began, ended, target in self.faults:
            if began < last and ended > first - SETTLE_SECONDS:
                lines += [(began, kind.upper(), target), (ended, "BACK", target)]
        lines.sort(key=lambda line: line[0])
        return "\n".join(f"    {at - self.started_at:6.2f} {step} {str(detail)[:160]}" for at, step, detail in lines)

    def _inject_faults(self, until):
        random = Random(self.seed)
        time.sleep(CALM_SECONDS if self.scenario.ways else 0)
        for kind in itertools.cycle(FAULTS):
            time.sleep(random.uniform(3, 6))
            target = self.redis if kind == "store outage" else random.choice(self.replicas)
            began = time.monotonic()
            if kind == "pause":
                with target.paused():
                    time.sleep(PAUSE_SECONDS)
            else:
                target.kill()
                time.sleep(random.uniform(1, 6))
                target.start()
            self.faults.append((kind, began, time.monotonic(), target.folder.name))
            if time.monotonic() > until - PAUSE_SECONDS:
                return

    def _release(self, board, call_id):
        """What an operator does about a lock whose call is `unknown`: look at the board, then free it."""
        if self.scenario.boards:
            command = [PROXY_COMMAND, "calls", "release", call_id]
            env = child_environment({"MCP_TASK_PROXY_STORE_URL": self.redis.url})
            wait_until(lambda: not self.lab.is_busy(board), f"{board} to be idle")
            wait_until(lambda: not subprocess.run(command, env=env, capture_output=True).returncode, "a release")

    def _spawn(self, cleanup, kind, name, **options):
        (folder := self.folder / name).mkdir(parents=True)
        process = kind(folder, **options).spawn()
        cleanup.callback(process.kill)
        return process


def _counted(counter):
    return ", ".join(f"{count} {name}" for name, count in counter.most_common())
