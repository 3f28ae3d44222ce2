"""A schedule as a value: what each rank does, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from rankwatch.text import printable, shorten
from rankwatch_pipeline import kinds, table

Numbers = npt.NDArray[np.int64]

_EDGE_RANKS, _EDGE_STEPS = 2, 3


class Actions(NamedTuple):
    """A column for each property, sorted by rank and step. The parts of an overlap share their step."""

    rank: Numbers
    step: Numbers
    stage: Numbers
    kind: Numbers
    microbatch: Numbers


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """Each rank's actions, step by step, as `load` makes them. It may have errors: `check` finds them.

    schedule = load([["0F0", "0B0"], ["1F0", "1B0"]])
    schedule.row(1)  # ("1F0", "1B0")
    print(schedule)  # the table of steps by ranks
    """

    name: str
    ranks: int
    stages: int
    microbatches: int
    actions: Actions
    lockstep: bool = False
    """Its runtime exchanges data between steps, as PipelineScheduleMulti's own loop does, so that idle cells count."""
    scales: bool = False
    """Its object has `scale_grads`, which only a REDUCE_GRAD carries out."""
    held: tuple[int, tuple[int, ...]] | None = None
    """The rank of its object, and the stages that it was given."""
    _rows: dict[int, tuple[str, ...]] = field(default_factory=dict, init=False)

    @cached_property
    def has_comms(self) -> bool:
        """Whether it spells out its sends and receives."""
        return bool(((self.actions.kind >= kinds.COMPUTING) & (self.actions.kind < kinds.PER_MICROBATCH)).any())

    @cached_property
    def bounds(self) -> list[int]:
        """Rank r has the actions from `bounds[r]` up to `bounds[r + 1]`."""
        return [int(bound) for bound in np.searchsorted(self.actions.rank, np.arange(self.ranks + 1))]

    @cached_property
    def steps(self) -> int:
        """The steps of its longest row."""
        return int(self.actions.step.max(initial=-1)) + 1

    def length(self, rank: int) -> int:
        """The steps up to a rank's last action."""
        start, end = self.bounds[rank : rank + 2]
        return int(self.actions.step[end - 1]) + 1 if end > start else 0

    def row(self, rank: int) -> tuple[str, ...]:
        """A rank's cells, in torch's spelling. An idle one is empty."""
        if rank not in self._rows:
            own = slice(*self.bounds[rank : rank + 2])
            cells: list[list[str]] = [[] for _ in range(self.length(rank))]
            for step, *action in zip(*(column[own].tolist() for column in self.actions[1:]), strict=True):
                cells[step].append(kinds.spell(*action))
            self._rows[rank] = tuple(f"({';'.join(c)}){kinds.OVERLAP}" if c[1:] else "".join(c) for c in cells)
        return self._rows[rank]

    def to_csv(self) -> str:
        """The text of a CSV file that torch can read."""
        return "".join(",".join(self.row(rank)) + "\n" for rank in range(self.ranks))

    def __len__(self) -> int:
        return len(self.actions.kind)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return self._sizes == other._sizes and all(map(np.array_equal, self.actions, other.actions))

    def __hash__(self) -> int:
        return hash(self._sizes)

    def __str__(self) -> str:
        return "\n".join(table.build({rank: self.row(rank) for rank in range(self.ranks)}, range(self.steps)).lines())

    def __repr__(self) -> str:
        def edges(rank: int | None) -> str:
            if rank is None:
                return "..."
            row = self.row(rank)
            cells = ("..." if step is None else shorten(row[step], 28) for step in _edges(len(row), _EDGE_STEPS))
            return f"[{', '.join(cell or '-' for cell in cells)}]"

        rows = ",\n          ".join(map(edges, _edges(self.ranks, _EDGE_RANKS)))
        sizes = f"ranks={self.ranks}, stages={self.stages}, microbatches={self.microbatches}"
        return f"Schedule([{rows}],\n         name={shorten(self.name, 40)!r}, {sizes})"

    @property
    def headline(self) -> str:
        """Its name and sizes, on one line."""
        sizes = ((self.ranks, "rank", "s"), (self.stages, "stage", "s"), (self.microbatches, "microbatch", "es"))
        counts = [f"{count:,} {noun}{ending * (count != 1)}" for count, noun, ending in sizes]
        comms = "with" if self.has_comms else "without"
        return f"{printable(self.name)}: {', '.join(counts)}, {comms} sends and receives"

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.ranks, self.stages, self.microbatches, self.lockstep


def _edges(count: int, edge: int) -> Sequence[int | None]:
    return range(count) if count <= 2 * edge else [*range(edge), None, *range(count - edge, count)]
