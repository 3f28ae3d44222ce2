"""What to measure, from the flags to a list of sweeps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwatch.backend import DTYPES, IN_PARTS, REDUCE_OPS, REDUCING, ROOTED, Support
from rankwatch.text import numbers
from rankwatch_bench import outputs, units
from rankwatch_bench.collectives import COLLECTIVES, WIDTHS
from rankwatch_bench.errors import BadInput

MOST_SIZES = 10_000
ALL = "all"
_NEEDS = {"sendrecv": ("batch", "send", "recv"), "send": ("send", "recv")}

Layout = tuple[tuple[int, ...], ...]
"""Groups of one size that share no rank, and are measured at once."""


@dataclass(frozen=True)
class BenchSettings:
    """The flags of `rankwatch bench` that say what to measure and write."""

    collectives: Sequence[str]
    sizes: Sequence[int]
    dtypes: Sequence[str]
    reduce_ops: Sequence[str]
    root: int
    iterations: int
    warmup: int
    check: bool
    average: int
    group_sizes: Sequence[int]
    strided: bool
    groups: Layout
    through_api: bool
    progress: bool
    json: Path | None
    csv: Path | None
    plot: Path | None

    def check_files(self) -> None:
        """Refuse an output file that cannot be written."""
        for flag, path in (("--json", self.json), ("--csv", self.csv), ("--plot", self.plot)):
            outputs.check(flag, path)


@dataclass(frozen=True)
class Sweep:
    """One collective, dtype and reduce op over a range of sizes. It makes one table."""

    collective: str
    layout: Layout
    dtype: str
    reduce_op: str
    root: int
    counts: tuple[int, ...]
    """The elements of one rank's part, or of the whole buffer where it has no parts."""

    @property
    def ranks(self) -> int:
        """The size of each group."""
        return len(self.layout[0])

    def bytes(self, count: int) -> int:
        """The size of the whole buffer, as nccl-tests counts it."""
        return count * WIDTHS.get(self.dtype, 0) * (self.ranks if self.collective in IN_PARTS else 1)


def sizes(first: int, last: int, factor: float | None, step: int | None) -> list[int]:
    """The sizes in bytes that `-b`, `-e`, `-f` and `-i` stand for."""
    if first > last:
        raise BadInput(f"-b is {units.size(first)}, which is more than -e, {units.size(last)}")
    if factor in (None, 1) and not step:
        factor, step = (2, None) if factor is None else (1, 1 << 20)
    found = [first]
    while True:
        size = found[-1] + step if step and factor in (None, 1) else max(int(found[-1] * (factor or 1)), found[-1] + 1)
        if size > last:
            return found
        if len(found) == MOST_SIZES:
            raise BadInput(f"-b, -e, -f and -i give more than {MOST_SIZES:,} sizes")
        found.append(size)


def layouts(settings: BenchSettings, world: int) -> list[Layout]:
    """The sets of groups that `--group` and `--group-size` stand for, or else the world."""
    found = [settings.groups] if settings.groups else []
    for members in settings.groups:
        if members[-1] >= world:
            raise BadInput(f"--group {numbers(members)}: the world's ranks count from 0 to {world - 1}")
    listed = [rank for members in settings.groups for rank in members]
    if len(set(listed)) < len(listed) or len(set(map(len, settings.groups))) > 1:
        raise BadInput("--group: the groups are measured at once, so they must have one size and share no rank")
    for size in settings.group_sizes or ([] if found else [world]):
        if world % size:
            raise BadInput(f"--group-size {size} does not divide the world's {world} ranks")
        many = world // size
        starts, stride = (range(many), many) if settings.strided else (range(0, world, size), 1)
        found.append(tuple(tuple(range(start, start + size * stride, stride)) for start in starts))
    for layout in found:
        if settings.root >= len(layout[0]):
            raise BadInput(f"-r {settings.root}: a group's ranks count from 0 to {len(layout[0]) - 1}")
    return found


def sweeps(settings: BenchSettings, world: int, support: Support) -> tuple[list[Sweep], list[str]]:
    """The sweeps to run, and what `all` has passed over. What was named and cannot be measured is refused."""
    found, lacking = [], []
    for layout, (collective, dtype, reduce_op) in itertools.product(layouts(settings, world), _kinds(settings)):
        ranks = len(layout[0])
        lacks = (support.lack(op, dtype, reduce_op) for op in _NEEDS.get(collective, (collective,)))
        lack = next(filter(None, lacks), f"{collective} in a group of one" * (collective in _NEEDS and ranks == 1))
        if lack and ALL not in (*settings.collectives, *settings.dtypes, *settings.reduce_ops):
            raise BadInput(f"{support.transport} does not support {lack}; see `rankwatch backends`")
        if lack:
            lacking.append(lack)
            continue
        unit = WIDTHS.get(dtype, 0) * (ranks if collective in IN_PARTS else 1)
        counts = tuple(dict.fromkeys(max(1, size // unit) if unit else 0 for size in settings.sizes))
        found.append(Sweep(collective, layout, dtype, reduce_op, settings.root if collective in ROOTED else -1, counts))
    if not found:
        raise BadInput(f"{support.transport} does not support {lacking[0]}; see `rankwatch backends`")
    return found, list(dict.fromkeys(lacking))


def _kinds(settings: BenchSettings) -> Iterator[tuple[str, str, str]]:
    for collective in COLLECTIVES if ALL in settings.collectives else settings.collectives:
        dtypes = DTYPES if ALL in settings.dtypes else settings.dtypes
        reduce_ops = REDUCE_OPS if ALL in settings.reduce_ops else settings.reduce_ops
        for dtype in [""] if collective == "barrier" else dtypes:
            for reduce_op in reduce_ops if collective in REDUCING else [""]:
                yield collective, dtype, reduce_op
