"""Making a schedule from whatever holds one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from rankwatch_pipeline import cells, extent, files, private
from rankwatch_pipeline.errors import BadInput
from rankwatch_pipeline.schedule import Schedule

Source = Any
"""A Schedule, a path, a schedule of torch's, or each rank's actions in a list or a dict."""

_Rows = Iterable[tuple[int, Sequence[str]]]


def load(
    source: Source,
    *,
    stages: int | None = None,
    microbatches: int | None = None,
    lockstep: bool | None = None,
    comms: bool = True,
) -> Schedule:
    """Read a schedule without judging it. It raises BadInput. Sizes that nothing states are inferred.

    load("schedule.csv", microbatches=8)
    load(ScheduleInterleaved1F1B(stages, 8), comms=False)  # as it was before torch added sends and receives
    load([["0F0", None, "0B0"], ["1F0", "1B0"]])
    """
    if isinstance(source, Schedule):
        schedule = source
    elif isinstance(source, (str, os.PathLike)):
        schedule = parse(files.read(source), os.fspath(source))
    elif hasattr(source, "pipeline_order"):
        schedule = _from_torch(source, comms)
    elif isinstance(source, (Mapping, list, tuple)):
        schedule = _assemble(_listed(source if isinstance(source, Mapping) else dict(enumerate(source))), "schedule")
    else:
        raise BadInput(
            f"a {type(source).__name__} is no schedule. Pass a path, a schedule of torch's or rows of actions"
        )
    return resized(schedule, stages, microbatches, lockstep)


def parse(text: str, name: str) -> Schedule:
    """The schedule in the text of a CSV file."""
    return _assemble(files.rows(text, name), name)


def resized(schedule: Schedule, stages: int | None, microbatches: int | None, lockstep: bool | None) -> Schedule:
    """The schedule with those of its settings replaced that are not None."""
    if stages is None and microbatches is None and lockstep is None:
        return schedule
    stages = schedule.stages if stages is None else stages
    microbatches = schedule.microbatches if microbatches is None else microbatches
    if not (isinstance(stages, Integral) and isinstance(microbatches, Integral)):
        raise BadInput(f"stages and microbatches are whole numbers, and not {stages!r} and {microbatches!r}")
    if min(stages, microbatches) < 1 or stages * microbatches > cells.MOST_ACTIONS:
        raise BadInput(
            f"{stages:,} stages by {microbatches:,} microbatches are out of bounds: each must be at least 1, and their"
            f" product at most {cells.MOST_ACTIONS:,}"
        )
    lockstep = schedule.lockstep if lockstep is None else lockstep
    return replace(schedule, stages=stages, microbatches=microbatches, lockstep=lockstep)


def _assemble(rows: _Rows, name: str) -> Schedule:
    ranks, actions = cells.decode(rows, name)
    stages = extent.stages(actions, ranks)
    return resized(Schedule(name, ranks, stages, 1, actions), stages, extent.microbatches(actions, stages), None)


def _from_torch(source: Any, comms: bool) -> Schedule:
    name, order = type(source).__name__, private.order(source, comms=comms)
    if not order:
        raise BadInput(f"this {name} lists no actions: its pipeline_order is empty")
    stages, microbatches, ranks = private.sizes(source)
    rows = {rank: private.cells(source, actions) for rank, actions in order.items()}
    schedule = _assemble(_listed({**dict.fromkeys(range(ranks), ()), **rows}), name)
    schedule = replace(schedule, scales=comms and private.scales_by_action(source), held=private.held(source))
    return resized(schedule, stages, microbatches, private.is_lockstep(source))


def _listed(order: Mapping[Any, Any]) -> _Rows:
    for rank in range(len(order)):
        row = order.get(rank)
        if not isinstance(row, (list, tuple)):
            raise BadInput(f"rank {rank} has no list of actions. Give one to each rank from 0 to {len(order) - 1}")
        yield rank + 1, ["" if action is None else str(action) for action in row]
