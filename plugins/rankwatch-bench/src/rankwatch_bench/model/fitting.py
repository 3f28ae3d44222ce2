"""From sweeps to a model."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from rankwatch.text import printable, shorten
from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.model.curve import Curve
from rankwatch_bench.model.fitted import Fitted, layout
from rankwatch_bench.model.sweep import MeasuredSweep

# Runs on one cluster differ by a few percent; by this much, they measured different things.
_DISAGREEMENT = 1.5


def fit(sweeps: Sequence[MeasuredSweep], warn: Callable[[str], None] = lambda _: None) -> Fitted:
    """A curve for each collective and set of ranks, through the median of its sweeps."""
    for field in ("hardware", "backend"):
        sources = {kind: sweep.source for sweep in sweeps if (kind := getattr(sweep, field))}
        if len(sources) > 1:
            kinds = ", ".join(f"{shorten(kind, 60)} in {source}" for kind, source in list(sources.items())[:4])
            warn(f"a model describes one cluster, but these differ in their {field}: {kinds}")
    alike = defaultdict(list)
    for sweep in sweeps:
        alike[sweep.collective, sweep.ranks, sweep.ranks_per_host].append(sweep)
    curves = [_merged(group, warn) for group in alike.values()]
    curves.sort(key=lambda curve: (COLLECTIVES.index(curve.collective), curve.ranks, curve.ranks_per_host or 0))
    return Fitted(tuple(curves))


def _merged(sweeps: Sequence[MeasuredSweep], warn: Callable[[str], None]) -> Curve:
    first = sweeps[0]
    curves = [Curve(first.collective, first.ranks, first.ranks_per_host, _medians(sweep.points)) for sweep in sweeps]
    sizes = sorted({size for sweep in sweeps for size, _ in sweep.points})
    # Each sweep counts at the others' sizes too, or two that differ a little would give a zigzag.
    covered = [[(size, curve.seconds(size)) for size in sizes if curve.covers(size)] for curve in curves]
    points = _medians(point for one in covered for point in one)

    usual = dict(points)
    slowness = [median(seconds / usual[size] for size, seconds in one) for one in covered]
    if (ratio := max(slowness) / min(slowness)) > _DISAGREEMENT:
        slow, fast = (_described(sweeps[slowness.index(pick(slowness))]) for pick in (max, min))
        what = f"{first.collective} on {layout(first.ranks, first.ranks_per_host)}"
        warn(f"{what} takes {ratio:.1f} times as long in {slow} as in {fast}. The model takes the median")
    sources = tuple(dict.fromkeys(printable(os.path.basename(sweep.source)) for sweep in sweeps))
    return Curve(first.collective, first.ranks, first.ranks_per_host, points, sources)


def _medians(points: Iterable[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    times = defaultdict(list)
    for size, seconds in points:
        times[size].append(seconds)
    return tuple((size, float(f"{median(times[size]):.9g}")) for size in sorted(times))


def _described(sweep: MeasuredSweep) -> str:
    kind = " ".join(filter(None, (sweep.dtype, sweep.reduce_op)))
    details = ", ".join(filter(None, (f"line {sweep.line}" if sweep.line else "", kind)))
    return f"{sweep.source} ({details})" if details else sweep.source
