"""The table of steps by ranks, whole or around some of its cells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwatch.text import grid

Place = tuple[int, int]
"""A rank and a step."""

MOST_CELLS = 2_000_000

_GAP = "..."


class Table(NamedTuple):
    rows: tuple[tuple[str, ...], ...]
    marked: tuple[tuple[int, int], ...]
    blamed: tuple[tuple[int, int], ...]

    def lines(self) -> list[str]:
        return grid(*self)


def around(steps: Iterable[int], reach: int, end: int) -> set[int]:
    return {near for step in steps for near in range(max(step - reach, 0), min(step + reach + 1, end))}


def build(
    cells: Mapping[int, Sequence[str]], steps: Iterable[int], marked: Iterable[Place] = (), blamed: Iterable[Place] = ()
) -> Table:
    """`cells` has a row for each rank to show. Steps that are left out between others become one line of dots."""
    rows = [("step" if any(cells.values()) else "", *(f"rank {rank}" for rank in cells))]
    lines: dict[int, int] = {}
    for step in sorted(steps):
        if lines and step - 1 not in lines:
            rows.append((_GAP, *[""] * len(cells)))
        lines[step] = len(rows)
        rows.append((str(step), *(row[step] if step < len(row) else "" for row in cells.values())))
    columns = {rank: column for column, rank in enumerate(cells, 1)}

    def locate(places: Iterable[Place]) -> tuple[tuple[int, int], ...]:
        return tuple((lines[step], columns[rank]) for rank, step in places if step in lines and rank in columns)

    return Table(tuple(rows), locate(marked), locate(blamed))
