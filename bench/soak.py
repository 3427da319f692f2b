"""Run mixed traffic and faults through one proxy to see that it levels off, and then run bench.restart."""

import asyncio
import re
import sys
from dataclasses import replace
from math import ceil
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import restart
from bench.connection import get
from bench.crowd import paced
from bench.program import argument_parser, program
from bench.report import MIB, TIMES, Row, print_table
from bench.servers import STORES, Proxy, proxied
from bench.visits import Visits

RETENTION_SECONDS = 20
SESSION_SECONDS = 30
"""Sessions are bounded by their number, so `max_sessions` is set to as many as arrive in this time."""
OUTAGES = 12
OUTAGE_SECONDS = 3
_SAMPLE_SECONDS = 0.5
_SETTLE_SECONDS = 60


class Sample(NamedTuple):
    memory: float
    descriptors: float
    store: float


GROWTH_ALLOWED = Sample(memory=1.03, descriptors=1.1, store=1.1)


async def measure(folder: Path, store: str, seconds: float, rate: float) -> list[Row]:
    settings = {"retention_seconds": RETENTION_SECONDS, "max_sessions": ceil(rate * SESSION_SECONDS)}
    settings["keep_undelivered_seconds"] = RETENTION_SECONDS
    async with proxied(folder, store, **settings) as (proxy, upstream):
        visits = Visits(proxy, upstream)
        proxy.announce(f"soak: {seconds:g} s")
        samples, _, _ = await asyncio.gather(
            _sample(proxy, seconds), paced(rate, visits.visit, range(ceil(seconds * rate))), _disrupt(visits, seconds)
        )
        still_held = await _settle(proxy)
        ledger = await upstream.control("ledger")
    _print_minutes(samples)
    rows = [
        *_growth(samples),
        *_account(visits, ledger["runs"], set(ledger["cancelled"])),
        Row("calls still held afterwards", still_held, must=0),
    ]
    return [replace(row, name=f"Soak on {STORES[store]}: {row.name}") for row in rows]


async def _sample(proxy: Proxy, seconds: float) -> list[Sample]:
    samples = []
    for _ in range(max(ceil(seconds / _SAMPLE_SECONDS), 3)):
        await asyncio.sleep(_SAMPLE_SECONDS)
        samples.append(Sample(proxy.memory(), proxy.process.num_fds(), proxy.store_bytes()))
    return samples


async def _disrupt(visits: Visits, seconds: float) -> None:
    """Evenly spaced, so that each third of the soak has as many outages. A short soak has one."""
    count = OUTAGES if seconds / OUTAGES > 5 * OUTAGE_SECONDS else 1
    period = seconds / count
    await asyncio.sleep(period / 2)
    await paced(1 / period, visits.outage, [min(OUTAGE_SECONDS, period / 4)] * count)


async def _settle(proxy: Proxy) -> float:
    """Wait for the abandoned tasks to end. Returns how many calls the proxy holds even then."""
    for _ in range(ceil(_SETTLE_SECONDS / _SAMPLE_SECONDS)):
        metrics = (await get(proxy.port, "/metrics")).body
        if not (held := float(re.search(rb"^mcp_task_proxy_held_calls (.*)", metrics, re.MULTILINE)[1])):
            break
        await asyncio.sleep(_SAMPLE_SECONDS)
    return held


def _typical(samples: list[Sample]) -> Sample:
    return Sample(*map(median, zip(*samples, strict=True)))


def _print_minutes(samples: list[Sample]) -> None:
    step = round(60 / _SAMPLE_SECONDS)
    minutes = [_typical(samples[start : start + step]) for start in range(0, len(samples), step)]
    print_table(
        ["Minute", "Memory (MiB)", "Descriptors", "Store (MiB)"],
        (
            [str(number), f"{each.memory / MIB:.1f}", f"{each.descriptors:.0f}", f"{each.store / MIB:.1f}"]
            for number, each in enumerate(minutes, 1)
        ),
    )


def _growth(samples: list[Sample]) -> list[Row]:
    third = len(samples) // 3
    middle, last = _typical(samples[-2 * third : -third]), _typical(samples[-third:])
    return [
        Row(f"{name} levelled off, last third against middle third", after / before, TIMES, must=allowed)
        for name, before, after, allowed in zip(Sample._fields, middle, last, GROWTH_ALLOWED, strict=True)
    ]


def _account(visits: Visits, runs: dict[str, int], cancelled: set[str]) -> list[Row]:
    for fault in visits.faults[:10]:
        print(fault, file=sys.stderr)
    misreported = sum(runs.get(key, 0) not in allowed for key, allowed in visits.allowed_runs.items())
    return [
        Row("calls lost or wrongly answered", len(visits.faults), must=0),
        Row("calls run twice", sum(count > 1 for count in runs.values()), must=0),
        Row("calls that ran more or less often than their answer says", misreported, must=0),
        Row("tasks cancelled unasked", len(cancelled - visits.cancelled), must=0),
        Row("calls in all", len(visits.allowed_runs)),
        *(Row(name, count) for name, count in sorted(visits.tally.items())),
        Row("cancels that did not reach the upstream", len(visits.cancelled - cancelled)),
    ]


def main() -> None:
    parser = argument_parser("bench.soak", __doc__, ["sqlite"])
    parser.add_argument("--seconds", type=float, default=600, help="the length of the soak")
    parser.add_argument("--rate", type=float, default=40, help="new clients a second")
    parser.add_argument("--no-restart", action="store_true", help="stop after the soak")
    options = parser.parse_args()
    with program(options) as bench:
        for store in options.store:
            bench.run(f"soak on {store}", measure(bench.folder, store, options.seconds, options.rate), options.seconds)
            if not options.no_restart:
                part = restart.measure(bench.folder, store, options.tasks, options.ramp)
                bench.run(f"restart on {store}", part, options.tasks / options.ramp)


if __name__ == "__main__":
    main()
