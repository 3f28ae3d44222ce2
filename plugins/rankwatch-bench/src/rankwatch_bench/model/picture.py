"""A model's curves as series for the plot: dots where measured, a dotted line where it extrapolates."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, product

from rankwatch.backend import bus_factor
from rankwatch_bench import units
from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model.curve import LARGEST_SIZE, Curve
from rankwatch_bench.model.fitted import Fitted, layout
from rankwatch_bench.model.protocol import Model, NotMeasured
from rankwatch_bench.plot import Points, Series

_SAMPLES = 200
_MARGIN = 4
_USUAL_SIZES = (2**10, 2**30)


def series(
    model: Model,
    collectives: Sequence[str] = (),
    ranks: Sequence[int] = (),
    per_host: int | None = None,
    smallest: int | None = None,
    largest: int | None = None,
) -> list[Series]:
    """The series to plot. Without `collectives` or `ranks`, all that the model has."""
    if not isinstance(model, Fitted) and not ranks:
        raise BadInput("a model in Python does not list what it has measured. Pass --ranks")
    curves = []
    if isinstance(model, Fitted):
        curves = [curve for name in dict.fromkeys(collectives) for curve in model.curves_of(name)] or list(model.curves)
    curves = [curve for curve in curves if curve.collective != "barrier"]

    measured = sorted({size for curve in curves for size, _ in curve.points})
    low, high = (measured[0] // _MARGIN, min(measured[-1] * _MARGIN, LARGEST_SIZE)) if measured else _USUAL_SIZES
    low, high = (
        max(smallest or min(low, (largest or high) // _MARGIN), 1),
        largest or max(high, (smallest or 0) * _MARGIN),
    )
    if low >= high:
        raise BadInput(f"-b {units.size(low)} is not below -e {units.size(high)}")
    spread = {round(low * (high / low) ** (step / _SAMPLES)) for step in range(_SAMPLES + 1)}

    def one(model: Model, collective: str, count: int, on_host: int | None, curve: Curve | None) -> Series:
        dots = [point for point in curve.points if low <= point[0] <= high] if curve else []
        return _series(model, collective, count, on_host, sorted(spread.union(size for size, _ in dots)), dots)

    drawn = []
    if ranks or per_host:
        names = [name for name in collectives or COLLECTIVES if name != "barrier"]
        for name, count in dict.fromkeys(product(names, ranks or sorted(curve.ranks for curve in curves))):
            with suppress(*() if collectives else (NotMeasured,)):
                drawn.append(one(model, name, count, per_host, _measured(curves, name, count, per_host)))
    else:
        drawn = [one(Fitted((own,)), own.collective, own.ranks, own.ranks_per_host, own) for own in curves]
    if not drawn:
        raise BadInput("there is nothing to plot: no collective that has a size was measured")
    return drawn


def _measured(curves: Sequence[Curve], collective: str, ranks: int, per_host: int | None) -> Curve | None:
    """Where several were measured and none was asked for, the model answers for the fullest hosts."""
    alike = [curve for curve in curves if (curve.collective, curve.ranks) == (collective, ranks)]
    alike = [curve for curve in alike if not per_host or curve.ranks_per_host == min(per_host, ranks)]
    return max(alike, key=lambda curve: curve.ranks_per_host or 0, default=None)


def _series(
    model: Model, collective: str, ranks: int, per_host: int | None, sizes: Sequence[int], dots: Points
) -> Series:
    answers = [model.predict(collective, ranks, size, per_host) for size in sizes]
    points = [(size, answer.seconds) for size, answer in zip(sizes, answers, strict=True)]
    line: list[tuple[float, float]] = []
    dotted = []
    for extrapolates, group in groupby(range(len(sizes)), key=lambda place: bool(answers[place].extrapolated)):
        first, *_, last = 2 * list(group)
        if extrapolates:
            dotted.append(points[max(first - 1, 0) : last + 2])
        else:
            line += points[first : last + 1]
    return Series(f"{collective}, {layout(ranks, per_host)}", bus_factor(collective, ranks), dots, line, dotted)
