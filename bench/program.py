"""What the commands share: a folder, a time limit on each part, the report and the exit status."""

import asyncio
import gc
import resource
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from bench.contract import Wrong
from bench.report import Row, print_report, record
from bench.servers import ROOT, STORES

PAGE = ROOT / "docs/reference/performance.md"

_SPARE_SECONDS = 300


def argument_parser(name: str, description: str, stores: list[str]) -> ArgumentParser:
    parser = ArgumentParser(f"python -m {name}", description=description, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10_000, help="calls to hold at once")
    parser.add_argument("--ramp", type=float, default=300, help="new held calls a second")
    parser.add_argument("--store", nargs="+", choices=STORES, default=stores, help="the stores to run on")
    parser.add_argument("--keep", type=Path, help="a folder to keep logs and stores in, and proxy.pid for a profiler")
    parser.add_argument("--record", action="store_true", help="put the figures in docs/reference/performance.md")
    return parser


class Program:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: list[Row] = []
        self.errors: list[str] = []

    def run(self, name: str, part: Coroutine[None, None, list[Row]], planned_seconds: float = 0) -> None:
        """A part that goes wrong fails the run, and lets the others go on."""
        began = monotonic()
        try:
            self.rows += asyncio.run(asyncio.wait_for(part, planned_seconds + _SPARE_SECONDS))
        except (Wrong, OSError) as error:
            self.errors.append(f"WRONG in {name}: {type(error).__name__}: {error}")
        print(f"{name} took {monotonic() - began:.0f} s", file=sys.stderr)

    def finish(self) -> None:
        print_report(self.rows)
        sys.exit("\n".join(self.errors + [f"FAIL: {row.name}" for row in self.rows if row.failed]) or 0)


@contextmanager
def program(options: Namespace) -> Iterator[Program]:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.set_threshold(100_000, 50, 100)  # a pause here would look like the proxy's silence
    with TemporaryDirectory(prefix="bench-") as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield (running := Program(folder))
    if options.record:
        record(running.rows, PAGE)
    running.finish()
