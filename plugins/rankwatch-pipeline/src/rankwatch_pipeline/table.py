"""The table of steps by ranks, whole or around some of its cells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwatch.text import grid

RankStep = tuple[int, int]
"""A rank and a step."""

MOST_CELLS = 2_000_000

_GAP = "..."


class Table(NamedTuple):
    """Rows of text, and the cells to point at by row and column."""

    rows: tuple[tuple[str, ...], ...]
    marked: tuple[tuple[int, int], ...]
    blamed: tuple[tuple[int, int], ...]

    def lines(self) -> list[str]:
        """The aligned lines."""
        return grid(*self)


def around(steps: Iterable[int], reach: int, end: int) -> set[int]:
    """The steps below `end` that are within `reach` of these."""
    return {near for step in steps for near in range(max(step - reach, 0), min(step + reach + 1, end))}


def build(
    cells: Mapping[int, Sequence[str]],
    steps: Iterable[int],
    marked: Iterable[RankStep] = (),
    blamed: Iterable[RankStep] = (),
) -> Table:
    """The table of these steps, with a column for each rank of `cells`. A gap in them becomes a line of dots."""
    rows = [("step" if any(cells.values()) else "", *(f"rank {rank}" for rank in cells))]
    lines: dict[int, int] = {}
    for step in sorted(steps):
        if lines and step - 1 not in lines:
            rows.append((_GAP, *[""] * len(cells)))
        lines[step] = len(rows)
        rows.append((str(step), *(row[step] if step < len(row) else "" for row in cells.values())))
    columns = {rank: column for column, rank in enumerate(cells, 1)}

    def locate(places: Iterable[RankStep]) -> tuple[tuple[int, int], ...]:
        return tuple((lines[step], columns[rank]) for rank, step in places if step in lines and rank in columns)

    return Table(tuple(rows), locate(marked), locate(blamed))
