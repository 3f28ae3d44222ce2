"""What a fitted model has measured, as a table."""

from __future__ import annotations

from rankwatch.backend import bus_factor
from rankwatch.text import align_columns, names, printable
from rankwatch_bench import units
from rankwatch_bench.model.curve import Curve
from rankwatch_bench.model.fitted import Fitted

_HEADER = ("collective", "ranks", "per host", "sizes", "least time", "peak busbw", "from")


def render(model: Fitted) -> str:
    """A table with a line for each curve."""
    return "\n".join(align_columns([_HEADER, *map(_row, model.curves)]))


def _row(curve: Curve) -> tuple[str, ...]:
    ends = dict.fromkeys(units.size(curve.points[end][0]) for end in (0, -1))
    peak = max(size / seconds for size, seconds in curve.points) * bus_factor(curve.collective, curve.ranks)
    return (
        curve.collective,
        str(curve.ranks),
        str(curve.ranks_per_host or "unknown"),
        " to ".join(ends),
        units.duration(curve.least_seconds),
        f"{peak / 1e9:.4g} GB/s" if peak else "-",
        printable(names("", curve.sources, most=2).partition(" ")[2]),
    )
