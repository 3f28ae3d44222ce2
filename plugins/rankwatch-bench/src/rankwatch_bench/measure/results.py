"""From the ranks' times to a row of results, and the rows as files."""

from __future__ import annotations

import csv
import io
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy
from msgspec import Struct, structs

from rankwatch.backend import bus_factor
from rankwatch_bench import outputs
from rankwatch_bench.measure.settings import BenchSettings, Sweep
from rankwatch_bench.measure.trial import Sample

FORMAT = 1
_OVER_RANKS = (lambda medians: medians[0], numpy.mean, min, max)
"""By the number of nccl-tests' `-a`."""


class BenchRow(Struct, frozen=True):
    """The result for one size of one sweep, as `--json` and `--csv` write it."""

    collective: str
    bytes: int
    seconds: float
    wrong: int | None
    count: int
    dtype: str
    reduce_op: str
    root: int
    ranks: int
    ranks_per_host: int
    groups: int
    algbw: float
    busbw: float
    iterations: int
    mean: float
    min: float
    p50: float
    p90: float
    p99: float
    max: float
    slowest_rank: int
    slowest_seconds: float
    bare: bool


class BenchResults(Struct, kw_only=True):
    """All that `--json` writes."""

    format: int = FORMAT
    backend: str
    transport: str
    device: str
    clock: str
    world: int
    hosts: int
    complete: bool = False
    results: list[BenchRow]


def summarise(
    sweep: Sweep, count: int, samples: Sequence[Sample], hosts: Sequence[str], settings: BenchSettings
) -> BenchRow:
    """One row from every rank's sample."""
    timed = [rank for rank, sample in enumerate(samples) if sample.seconds]
    times = numpy.array([samples[rank].seconds for rank in timed])
    medians = numpy.median(times, axis=1)
    seconds, size = float(_OVER_RANKS[settings.average](medians)), sweep.bytes(count)
    algbw = size / seconds / 1e9 if seconds else 0.0
    fastest, p50, p90, p99, slowest = numpy.percentile(times, (0, 50, 90, 99, 100)).tolist()
    return BenchRow(
        sweep.collective,
        size,
        seconds,
        sum(sample.wrong for sample in samples) if settings.check else None,
        count,
        sweep.dtype,
        sweep.reduce_op,
        sweep.root,
        sweep.ranks,
        max(Counter(hosts[rank] for rank in sweep.layout[0]).values()),
        len(sweep.layout),
        algbw,
        algbw * bus_factor(sweep.collective, sweep.ranks),
        settings.iterations,
        float(times.mean()),
        fastest,
        p50,
        p90,
        p99,
        slowest,
        timed[int(medians.argmax())],
        float(medians.max()),
        samples[timed[0]].is_bare,
    )


def save(results: BenchResults, settings: BenchSettings) -> None:
    """Write the files of `--json` and `--csv`."""
    if settings.json:
        outputs.write_json(settings.json, results)
    if settings.csv:
        text, shared = io.StringIO(), ("backend", "transport", "device", "complete")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*BenchRow.__struct_fields__, *shared])
        writer.writerows(
            [*structs.astuple(row), *(getattr(results, name) for name in shared)] for row in results.results
        )
        outputs.write(settings.csv, text.getvalue().encode())


def draw(results: BenchResults, settings: BenchSettings) -> None:
    """Write the file of `--plot`."""
    if settings.plot:
        from rankwatch_bench import plot

        series = []
        for (collective, dtype, reduce_op, ranks), rows in itertools.groupby(results.results, _kind):
            points = [(row.bytes, row.seconds) for row in rows]
            label = " ".join(filter(None, (collective, dtype, reduce_op))) + f", {ranks} ranks"
            if dtype:
                series.append(plot.Series(label, bus_factor(collective, ranks), points, points))
        plot.draw(settings.plot, f"{results.backend} on {results.transport}, {results.device}", series)


def _kind(row: BenchRow) -> tuple[str, str, str, int]:
    return row.collective, row.dtype, row.reduce_op, row.ranks
