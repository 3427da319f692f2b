"""Search for broken promises, for as long as asked. Ctrl-C or SIGTERM ends it early, with the figures so far."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

from tests.simulation.search import Report, explore, prepare_worker

_WORLDS_PER_LINE = 50


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000, help="stop after the world that brings the count to this")
    parser.add_argument("--seed", type=int, default=0, help="that of the first world; the others count up from it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many worlds to run at once")
    parser.add_argument("--keyed", action="store_true", help="only worlds with idempotency keys or replay_seconds")
    options, total = parser.parse_args(), Report()
    os.environ["PYTHONHASHSEED"] = "0"  # The order of a set must not change what a seed means.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _search(options, total)
    _summarize(total)
    return bool(total.broken or total.excesses)


def _search(options, total):
    seeds = range(options.seed, options.seed + options.calls)
    with get_context("spawn").Pool(options.jobs, prepare_worker) as pool:
        for seed, report in zip(seeds, pool.imap(partial(explore, keyed=options.keyed), seeds), strict=True):
            for promise, example in report.examples.items():
                if promise not in total.examples:
                    print(example, end="\n\n", flush=True)
            if report.broken:
                print(f"seed {seed} breaks: {dict(report.broken)}", flush=True)
            total.add(report)
            if total.counts["calls"] >= options.calls:
                return
            if total.counts["worlds"] % _WORLDS_PER_LINE == 0:
                print(f"{total.counts['calls']:,} calls so far. Broken: {dict(total.broken) or 'none'}", flush=True)


def _summarize(total):
    excused = {": ".join(key).replace("_", " "): count for key, count in total.excused.items()}
    for heading, counts in (("Simulated", total.counts), ("Excused by an edge", excused), ("Broken", total.broken)):
        print(f"{heading}:" if counts else f"{heading}: none")
        for name, number in sorted(counts.items()):
            print(f"{number:>12,}  {name}")
    print("\n  ".join(["Over a ceiling:", *total.excesses]) if total.excesses else "Over a ceiling: none")


if __name__ == "__main__":
    sys.exit(main())
