"""Errors of the bandwidth model beside two baselines, on logs of nccl-tests: python benchmarks/model.py FOLDER

Every log under FOLDER is read. One that names no collective takes it from its file's name. Sweeps on the same kind
of GPU count as one cluster when a set of ranks is held out.
"""

import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy

from rankwatch.backend import bus_factor
from rankwatch_bench.collectives import named
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import Fitted, inputs
from rankwatch_bench.model.fitting import fit
from rankwatch_bench.model.sweep import FitOptions, MeasuredSweep

Errors = dict[str, dict[str, list[float]]]
_IN_A_NAME = re.compile("all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|broadcast|sendrecv")


def read(folder: Path) -> list[MeasuredSweep]:
    sweeps, refused = [], 0
    for path in sorted(folder.rglob("*.log")):
        hint = _IN_A_NAME.search(path.name)
        try:
            sweeps += inputs.read([str(path)], FitOptions(collective=named(hint[0]) if hint else None))
        except BadInput as error:
            refused += 1
            print(error, file=sys.stderr)
    print(f"{len(sweeps)} sweeps; logs refused: {refused}")
    return sweeps


def score(errors: dict[str, list[float]], model: Fitted, held: MeasuredSweep) -> None:
    """The baselines get the nearest curve, and the bus factor to carry it to other ranks."""
    curve = min(model.curves, key=lambda curve: abs(numpy.log(curve.ranks / held.ranks)))
    sizes, times = numpy.array(curve.points, float).T
    scale = bus_factor(held.collective, held.ranks) / bus_factor(held.collective, curve.ranks)
    # Least squares on the relative error: on the absolute one, the largest size would decide alone.
    alpha, beta = numpy.linalg.lstsq(numpy.c_[1 / times, sizes / times], numpy.ones(len(times)), rcond=None)[0]
    for size, seconds in held.points:
        guesses = {
            "model": model.predict(held.collective, held.ranks, size, held.ranks_per_host).seconds,
            "alpha-beta": alpha + beta * size * scale,
            "constant bandwidth": size * scale / max(sizes / times),
        }
        for name, guess in guesses.items():
            errors[name].append(abs(guess / seconds - 1))


def hold_out_sizes(errors: Errors, sweep: MeasuredSweep) -> None:
    points = sorted(sweep.points)
    small = [point for point in points if point[0] <= 2**16]
    splits = {
        "every second size": (points[::2], points[1:-1:2]),
        "the three largest sizes": (points[:-3], points[-3:]),
        "the three smallest sizes": (points[3:], points[:3]),
        "the next three, beyond 64 KiB": (small, points[len(small) :][:3]),
    }
    for name, (kept, held) in splits.items():
        if len(kept) >= 3 and held:
            score(errors[name], fit([replace(sweep, points=tuple(kept))]), replace(sweep, points=tuple(held)))


def hold_out_ranks(errors: Errors, sweeps: list[MeasuredSweep]) -> None:
    curves = fit(sweeps).curves
    for curve in curves if len(curves) > 1 else ():
        rest = Fitted(tuple(other for other in curves if other is not curve))
        # Only sizes that the others measured too, so that the error is that of the ranks alone.
        points = tuple(point for point in curve.points if any(other.covers(point[0]) for other in rest.curves))
        if points:
            answer = rest.predict(curve.collective, curve.ranks, points[-1][0], curve.ranks_per_host)
            held = MeasuredSweep("", curve.collective, curve.ranks, curve.ranks_per_host, points)
            score(errors["a set of ranks, " + ("guessed" if answer.guessed else "over like links")], rest, held)


def main() -> None:
    if len(sys.argv) != 2 or not (sweeps := read(Path(sys.argv[1]))):
        sys.exit(__doc__)
    errors: Errors = defaultdict(lambda: defaultdict(list))
    clusters = defaultdict(list)
    for sweep in sweeps:
        hold_out_sizes(errors, sweep)
        if sweep.hardware and sweep.ranks > 1:
            clusters[sweep.hardware, sweep.collective].append(sweep)
    for cluster in clusters.values():
        hold_out_ranks(errors, cluster)

    methods = list(next(iter(errors.values()), ()))
    print(f"{'held out (median / 90th percentile)':36}{'points':>7}" + "".join(f"{name:>22}" for name in methods))
    for name, by_method in errors.items():
        cells = ["{:.1%} / {:.1%}".format(*numpy.percentile(by_method[method], (50, 90))) for method in methods]
        print(f"{name:36}{len(by_method['model']):7}" + "".join(f"{cell:>22}" for cell in cells))


if __name__ == "__main__":
    main()
