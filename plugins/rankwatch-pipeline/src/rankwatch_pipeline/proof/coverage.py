"""Each stage is on one rank, and runs each microbatch once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.layout import ABSENT, Layout, Mask, where
from rankwatch_pipeline.proof.result import Problem


def errors(layout: Layout) -> Iterator[Problem]:
    """The actions that are out of range, misplaced, repeated or missing."""
    for check in (_out_of_range, _misplaced, _not_held, _repeated, _never_run, _half_run):
        yield from check(layout)


def warnings(layout: Layout) -> Iterator[Problem]:
    """A warning if a rank was given its stages out of order."""
    rank, held = layout.schedule.held or (0, ())
    if list(held) != sorted(held):
        yield Problem(rank, 0, "", "placement", f"the stages are given as {[*held]}, which hangs shape inference")


def _not_held(layout: Layout) -> Iterator[Problem]:
    if layout.schedule.held:
        rank, held = layout.schedule.held
        actions = layout.index[layout.in_range & (layout.rank == rank)]
        stages, firsts = np.unique(layout.stage[actions], return_index=True)
        for action, stage in where(~np.isin(stages, held), actions[firsts], stages):
            yield layout.problem(action, "placement", f"stage {stage} is not among those of this rank, {[*held]}")


def _out_of_range(layout: Layout) -> Iterator[Problem]:
    stages, microbatches = layout.schedule.stages, layout.schedule.microbatches
    for action, stage, microbatch in where(~layout.in_range, layout.index, layout.stage, layout.microbatch):
        noun, value, count = ("stage", stage, stages) if stage >= stages else ("microbatch", microbatch, microbatches)
        yield layout.problem(action, "range", f"{noun} {value} is out of range: the last is {count - 1}")


def _misplaced(layout: Layout) -> Iterator[Problem]:
    actions = layout.index[layout.in_range]
    stages = layout.stage[actions]
    owners = layout.owner[stages]
    for action, stage, owner in where(layout.rank[actions] != owners, actions, stages, owners):
        yield layout.problem(action, "placement", f"stage {stage} is on rank {owner}, and cannot be on two ranks")
    for first, last in _runs(layout.owner == ABSENT):
        stages_are = f"stage {first} is" if first == last else f"stages {first} to {last} are"
        yield Problem(None, None, "", "missing", f"{stages_are} missing from every rank")
    for rank in np.flatnonzero(np.diff(layout.schedule.bounds) == 0).tolist():
        yield Problem(rank, 0, "", "placement", "the rank has no stage")


def _repeated(layout: Layout) -> Iterator[Problem]:
    actions = layout.index[layout.counted]
    firsts = layout.at[layout.kind[actions], layout.stage[actions], layout.microbatch[actions]]
    for action, first in where(actions != firsts, actions, firsts):
        yield layout.problem(action, "duplicate", f"runs twice: it is a duplicate of {layout.cite(first, action)}")
    full = layout.at[kinds.BACKWARD]
    for half in (layout.at[kinds.INPUT], layout.at[kinds.WEIGHT]):
        for action, whole in where((half != ABSENT) & (full != ABSENT), half, full):
            reason = f"runs twice: {layout.cite(whole, action)} is the whole backward. Use B, or I and then W"
            yield layout.problem(action, "duplicate", reason)


def _never_run(layout: Layout) -> Iterator[Problem]:
    """These have no cell, so each is shown after the last of its rank."""
    idle = (layout.at[: kinds.COMPUTING] == ABSENT).all(axis=0) & (layout.owner != ABSENT)[:, None]
    for stage in np.flatnonzero(idle.any(axis=1)).tolist():
        rank = int(layout.owner[stage])
        for first, last in _runs(idle[stage]):
            which = f"microbatch {first}" if first == last else f"microbatches {first} to {last}"
            reason = f"is missing: stage {stage} runs no forward and no backward of {which}"
            yield Problem(
                rank, layout.schedule.length(rank), kinds.spell(stage, kinds.FORWARD, first), "missing", reason
            )


def _half_run(layout: Layout) -> Iterator[Problem]:
    forward, full, inputs, weights = layout.at[: kinds.COMPUTING]
    later = np.where(layout.backward != ABSENT, layout.backward, weights)
    is_split = full == ABSENT
    for present, lacking, kind, role in (
        (later, forward == ABSENT, kinds.FORWARD, "forward"),
        (forward, later == ABSENT, kinds.BACKWARD, "backward"),
        (weights, is_split & (inputs == ABSENT), kinds.INPUT, "input backward"),
        (inputs, is_split & (weights == ABSENT), kinds.WEIGHT, "weight backward"),
    ):
        for (action,) in where((present != ABSENT) & lacking, present):
            name = kinds.spell(int(layout.stage[action]), kind, int(layout.microbatch[action]))
            yield layout.problem(action, "missing", f"its {role}, {name}, is missing")


def _runs(mask: Mask) -> Iterator[tuple[int, int]]:
    """The first and last index of each stretch where it holds."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True)
