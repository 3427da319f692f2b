"""Run real clients through real gateways and the proxy, and count what ran at the server.

A run with no filter also writes the tables in docs/reference/compatibility.md. Exits with 1 if a cell fails.
"""

import argparse
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.support.real_clients import Driver

from .cells import Cell, kill_in_mid_operation
from .lab import Lab
from .scenarios import ALL, SCENARIOS
from .tables import PAGE, describe, write_page

QUICK = ("adk-2.7", "adk-2.17", "mcp-1.16", "mcp-2-modern", "typescript", "ai-sdk-2", "java")
QUICK_RECONNECT_SECONDS = 10


def parse_arguments():
    names = f"clients: {' '.join(ALL)}\n\nscenarios: {' '.join(SCENARIOS)}"
    parser = argparse.ArgumentParser("python -m tests.matrix", description=__doc__, epilog=names)
    parser.add_argument("--clients", nargs="+", metavar="PATTERN", default=["*"], help="names or shell patterns")
    parser.add_argument("--scenarios", nargs="+", metavar="PATTERN", default=["*"], help="names or shell patterns")
    parser.add_argument("--short", action="store_true", help="leave out operations that take over a minute")
    parser.add_argument("--quick", action="store_true", help="as --short, with fewer clients and slower reconnects")
    parser.add_argument("--jobs", type=int, default=2, help="how many clients run at once (default: 2)")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if every cell passes")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not select(options):
        parser.error("no cell matches these filters; --help lists the names")
    return options


def select(options):
    def matches(name, patterns):
        return any(fnmatch(name, pattern) for pattern in patterns)

    return [
        (client, for_a_slow_machine(scenario) if options.quick else scenario)
        for scenario in SCENARIOS.values()
        if matches(scenario.name, options.scenarios) and not (scenario.slow and (options.short or options.quick))
        for client in scenario.clients
        if matches(client, options.clients) and (client in QUICK or not options.quick)
    ]


def for_a_slow_machine(scenario):
    """Give killed proxies, several of which start at once, longer to be back before their clients' two tries."""
    if not scenario.kill:
        return scenario
    return replace(scenario, settings=scenario.settings | {"reconnect_seconds": QUICK_RECONNECT_SECONDS})


def run_batch(lab, cleanup, cells, turn):
    """Run cells of one client at once, in one process."""
    client = cells[0].client
    with turn:
        driver = Driver(lab.new_folder(client), client, [cell.job() for cell in cells])
        cleanup.callback(driver.kill)
        to_kill = [cell for cell in cells if cell.scenario.kill]
        busy_at_kill = kill_in_mid_operation(to_kill) if to_kill else set()
        outcomes = [driver.outcome(index) for index in range(len(cells))]
    verdicts = {}
    for cell, outcome in zip(cells, outcomes, strict=True):
        verdict = verdicts[client, cell.scenario.name] = cell.judge(outcome, busy_at_kill)
        lines = [f"{'FAIL' if verdict.fault else 'ok':4} {cell.board}: {verdict.fault or describe(verdict)}"]
        if verdict.fault:
            lines += [f"       {attempt!s:.400}" for attempt in outcome.attempts]
            lines.append(f"       logs: {cell.site.proxy.folder.name}, {cell.site.gateway.folder.name}")
        print("\n".join(lines) + "\n", end="", flush=True)
    return verdicts


def run(selection, folder, jobs):
    with ExitStack() as cleanup:
        lab = Lab(folder, cleanup, sorted({scenario.server for _, scenario in selection}))
        batches = defaultdict(list)
        for client, scenario in selection:
            batches[client, scenario.slow].append(Cell(client, scenario, lab.site_for(scenario, client)))
        turns, pool = threading.Semaphore(jobs), ThreadPoolExecutor(len(batches))
        # Slow operations are mostly idle, so they need no turn.
        running = [
            pool.submit(run_batch, lab, cleanup, cells, nullcontext() if slow else turns)
            for (_, slow), cells in batches.items()
        ]
        return {key: verdict for batch in running for key, verdict in batch.result().items()}


def main():
    options = parse_arguments()
    selection = select(options)
    folder = Path(tempfile.mkdtemp(prefix="matrix-"))
    print(f"Running {len(selection)} cells, with logs in {folder}", flush=True)
    try:
        verdicts = run(selection, folder, options.jobs)
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        sys.exit(missing.msg)
    failed = sum(bool(verdict.fault) for verdict in verdicts.values())
    print(f"{len(verdicts) - failed} cells passed, {failed} failed")
    if len(selection) == sum(len(scenario.clients) for scenario in SCENARIOS.values()):
        write_page(verdicts)
        print(f"Wrote {PAGE}")
    if not (failed or options.keep):
        shutil.rmtree(folder)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
