"""Time and bus bandwidth against size, as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rankwatch.text import printable
from rankwatch_bench import units
from rankwatch_bench.errors import BadInput

_LEGEND_COLUMNS = 2

Points = Sequence[tuple[float, float]]
"""Bytes and seconds."""


@dataclass(frozen=True)
class Series:
    """One collective in a plot: its measured dots, its line, and the stretches that are extrapolated."""

    label: str
    bus_factor: float
    dots: Points = ()
    line: Points = ()
    dashed: Sequence[Points] = ()


def draw(path: Path, title: str, series: Sequence[Series]) -> None:
    """Write the plot. The file's ending chooses its format."""
    legend_rows = -(-len(series) // _LEGEND_COLUMNS)
    figure = Figure(figsize=(12, 5 + 0.19 * legend_rows), layout="constrained")
    times, bandwidths = figure.subplots(1, 2, sharex=True)
    for place, one in enumerate(series):
        style = {"color": f"C{place}", "marker": "os^vD"[place // 10 % 5], "markersize": 4}
        times.plot([], [], label=_literal(one.label), **style)
        strokes = [(one.dots, {"linestyle": ""}), (one.line, {"marker": ""})]
        strokes += [(points, {"marker": "", "linestyle": ":"}) for points in one.dashed]
        for points, stroke in strokes:
            shown = [(size, seconds) for size, seconds in points if size > 0 and seconds > 0]
            sizes = [size for size, _ in shown]
            times.plot(sizes, [seconds * 1e6 for _, seconds in shown], **style | stroke)
            bandwidths.plot(sizes, [size / seconds / 1e9 * one.bus_factor for size, seconds in shown], **style | stroke)
    times.set(yscale="log", ylabel="time (µs)")
    times.set_xscale("log", base=2)
    bandwidths.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    for axes in (times, bandwidths):
        axes.set_xlabel("size")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: units.size(size)))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=_LEGEND_COLUMNS, fontsize="small")
    figure.suptitle(_literal(title))
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise BadInput(f"the plot {path} cannot be written: {error}") from error


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")
