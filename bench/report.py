"""Figures, their targets, and the tables that show them."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from math import inf
from pathlib import Path

import psutil

KIB = 1024
MIB = 1024 * KIB
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Row:
    """A figure. Its targets are upper bounds, unless it is `at_least`."""

    name: str
    figure: float
    unit: str = ""
    must: float | None = None
    aim: float | None = None
    at_least: bool = False
    on_page: bool = True
    """Whether docs/reference/performance.md should show it, if it has a `must`."""

    @property
    def failed(self) -> bool:
        return self._misses(self.must)

    def cells(self) -> list[str]:
        verdict = "FAIL" if self.failed else "pass, aim missed" if self._misses(self.aim) else "pass"
        return [self.name, self._show(self.figure), self._bound(self.must), self._bound(self.aim), verdict]

    def page_line(self) -> str:
        return _line([self.name, self._show(self.figure), self._bound(self.must)])

    def _misses(self, target: float | None) -> bool:
        return target is not None and not (self.figure >= target if self.at_least else self.figure <= target)

    def _bound(self, target: float | None) -> str:
        return "" if target is None else f"{'≥' if self.at_least else '≤'} {self._show(target)}"

    def _show(self, value: float) -> str:
        return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") + self.unit


def ratio(amount: float, base: float) -> float:
    """A run that is scaled far down may have nothing to divide by."""
    return amount / base if base > 0 else inf


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    if rows := list(rows):
        print("\n".join(map(_line, [header, ["---"] * len(header), *rows])), end="\n\n")


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def print_report(rows: list[Row]) -> None:
    print_table(["Target", "Figure", "Must", "Aim", "Verdict"], (row.cells() for row in rows if row.must is not None))
    print_table(["Detail", "Figure"], (row.cells()[:2] for row in rows if row.must is None))
    print(hardware())


def record(rows: list[Row], page: Path) -> None:
    """Renew each line of the page's tables that has a row's name, and the line on the hardware.

    A row that has a `must` but no line on the page is printed, ready to be pasted in.
    """
    lines = {row.name: row.page_line() for row in rows}
    text = re.sub(r"(?m)^\| (.*?) \|.*", lambda line: lines.get(line[1], line[0]), page.read_text())
    page.write_text(re.sub(r"(?m)^Hardware: .*", lambda _: hardware(), text))
    for row in rows:
        if row.must is not None and row.on_page and row.page_line() not in text:
            print(f"{page.name} lacks: {row.page_line()}", file=sys.stderr)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("starlette", "uvicorn", "fastmcp"))
    return (
        f"Hardware: {model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 1024 / MIB:.0f} GiB. "
        f"{platform.system()} {platform.release()}, Python {platform.python_version()}, {libraries}."
    )
