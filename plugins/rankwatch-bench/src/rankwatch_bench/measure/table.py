"""The terminal's table, which starts with the columns of nccl-tests'."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rankwatch_bench.job.context import RankContext
from rankwatch_bench.measure.results import BenchRow
from rankwatch_bench.measure.settings import BenchSettings, Sweep

_COLUMNS = (
    ("size", "(B)", 12),
    ("count", "(elements)", 13),
    ("type", "", 11),
    ("redop", "", 8),
    ("root", "", 6),
    ("time", "(us)", 11),
    ("algbw", "(GB/s)", 8),
    ("busbw", "(GB/s)", 8),
    ("#wrong", "", 8),
    ("p90", "(us)", 11),
    ("p99", "(us)", 11),
    ("max", "(us)", 11),
    ("slowest", "(rank)", 9),
)
_THEIR_NAMES = {"float16": "half", "float32": "float", "float64": "double", "product": "prod", "all_to_all": "alltoall"}


def heading(context: RankContext, sweep: Sweep, settings: BenchSettings, backend: str) -> Iterator[str]:
    """The lines above a sweep's rows."""
    yield f"# Collective test starting: {_spell(sweep.collective)}_perf"
    yield (
        f"# backend: {backend} transport: {context.support.transport} clock: {context.clock.name}"
        f" warmup iters: {settings.warmup} iters: {settings.iterations} validation: {settings.check:d}"
    )
    yield "#"
    yield "# Using devices"
    for rank, number in sorted((rank, number) for number, members in enumerate(sweep.layout) for rank in members):
        member = context.members[rank]
        device = member.device_name or member.device
        yield f"#  Rank {rank:2} Group {number:2} Pid {member.pid:6} on {member.host} device {device}"
    yield "#"
    for part in (0, 1):
        yield "#" + _line([str(column[part]) for column in _COLUMNS])[1:]


def line(row: BenchRow) -> str:
    """One row."""
    return _line(
        [
            *map(str, (row.bytes, row.count, _spell(row.dtype), _spell(row.reduce_op), row.root)),
            _microseconds(row.seconds),
            f"{row.algbw:.2f}",
            f"{row.busbw:.2f}",
            "N/A" if row.wrong is None else str(row.wrong),
            *map(_microseconds, (row.p90, row.p99, row.max)),
            str(row.slowest_rank),
        ]
    )


def ending(rows: Sequence[BenchRow]) -> Iterator[str]:
    """The lines below a sweep's rows."""
    wrong = sum(row.wrong or 0 for row in rows)
    yield f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
    yield f"# Avg bus bandwidth    : {sum(row.busbw for row in rows) / len(rows):.6g}"
    yield "#"


def _line(cells: Sequence[str]) -> str:
    return "".join(f" {cell}".rjust(width) for cell, (_, _, width) in zip(cells, _COLUMNS, strict=True)).rstrip()


def _spell(name: str) -> str:
    return _THEIR_NAMES.get(name, name or "none")


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{2 if seconds < 1e-4 else 1 if seconds < 1e-2 else 0}f}"
