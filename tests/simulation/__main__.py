"""Search for broken promises, for as long as asked."""

import argparse
import os
import sys
from functools import partial
from multiprocessing import get_context

from tests.simulation.search import Report, explore

_WORLDS_PER_LINE = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000, help="stop after the world that brings the count to this")
    parser.add_argument("--seed", type=int, default=0, help="that of the first world; the others count up from it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many worlds to run at once")
    parser.add_argument("--keyed", action="store_true", help="only worlds with idempotency keys or replay_seconds")
    options = parser.parse_args()
    total = Report()
    os.environ["PYTHONHASHSEED"] = "0"  # The order of a set must not change what a seed means.
    with get_context("spawn").Pool(options.jobs) as pool:
        for report in pool.imap(
            partial(explore, keyed=options.keyed), range(options.seed, options.seed + options.calls)
        ):
            for promise, example in report.examples.items():
                if promise not in total.examples:
                    print(example, end="\n\n", flush=True)
            if report.broken:
                print(f"seed {options.seed + total.counts['worlds']} breaks: {dict(report.broken)}", flush=True)
            total.add(report)
            if total.counts["worlds"] % _WORLDS_PER_LINE == 0:
                broken = dict(total.broken) or "none"
                print(f"{total.counts['calls']:,} calls so far. Broken: {broken}", file=sys.stderr, flush=True)
            if total.counts["calls"] >= options.calls:
                break
    for heading, counts in (
        ("Simulated", total.counts),
        ("Excused by an edge", {": ".join(key).replace("_", " "): count for key, count in total.excused.items()}),
        ("Broken", total.broken),
    ):
        print(f"{heading}:" if counts else f"{heading}: none")
        for name, number in sorted(counts.items()):
            print(f"{number:>12,}  {name}")
    print("Over a ceiling:", *total.excesses or ["none"], sep="\n  " if total.excesses else " ")
    print(f"CPU for each call: {total.counts['CPU ms'] / total.counts['calls']:.1f} ms")
    return bool(total.broken or total.excesses)


if __name__ == "__main__":
    sys.exit(main())
