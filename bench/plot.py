"""The picture in docs/reference/performance.md."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from bench import held, quick
from bench.report import Row

_OURS, _OTHERS = "#1f6feb", "#afb8c1"


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    cpu, memory = figure.subplots(1, 2, width_ratios=(3, 2))

    costs = sorted((row for row in rows if row.unit == quick.UNIT), key=lambda row: -row.figure)
    colours = [_OURS if row.name.startswith(quick.PROXY) else _OTHERS for row in costs]
    bars = cpu.barh([row.name for row in costs], [row.figure for row in costs], color=colours)
    _finish(cpu, bars, "CPU for a quick call (ms)")
    cpu.set_xticks([])

    sizes = [row for row in rows if row.name.endswith(held.MEMORY)]
    bars = memory.bar([row.name.partition(":")[0] for row in sizes], [row.figure for row in sizes], color=_OURS)
    _finish(memory, bars, "Memory per task (KiB)")
    memory.set_yticks([])

    figure.savefig(path, dpi=110)


def _finish(axes: Axes, bars: BarContainer, title: str) -> None:
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
    axes.margins(0.1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
