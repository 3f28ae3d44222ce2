"""What is wrong with the plan itself, put together from the rows that the ranks have noted."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rankwatch.text import ranks
from rankwatch_pipeline.errors import BadInput
from rankwatch_pipeline.explain.positions import Position
from rankwatch_pipeline.plan import Plan

if TYPE_CHECKING:
    from rankwatch_pipeline.proof.result import Problem

MOST_CELLS = 200_000
"""The check holds up the verdict, by about a microsecond for each."""

_MOST_SIDES = 3
_SETTINGS: dict[str, Callable[[Plan], object]] = {
    "the schedule": lambda plan: plan.schedule,
    "the number of stages": lambda plan: plan.stages,
    "the number of microbatches": lambda plan: plan.microbatches,
    "running a backward, which takes a loss_fn and no eval()": lambda plan: "yes" if plan.has_backward else "no",
}


def disagreements(members: Sequence[Position], iteration: int | None) -> list[str]:
    """A sentence for each setting on which the ranks of one iteration differ. Another may rightly have others."""
    plans = [(one.rank, one.plan) for one in members if one.plan and one.iteration == iteration]
    lines = []
    for what, describe in _SETTINGS.items():
        sides: dict[object, list[int]] = {}
        for rank, plan in plans:
            sides.setdefault(describe(plan), []).append(rank)
        if len(sides) > 1:
            named = [f"{value} on {ranks(own)}" for value, own in sides.items()][:_MOST_SIDES]
            lines.append(f"The ranks disagree on {what}: {'; '.join(named)}.")
    return lines


def errors(members: Sequence[Position]) -> tuple[Problem, ...]:
    """The checker's errors, where every rank is known to run a list of actions in the same iteration."""
    plans = tuple(
        one.plan for one in members if one.plan and one.plan.is_program and one.iteration == members[0].iteration
    )
    if [plan.row for plan in plans] != list(range(len(members))) or sum(len(one.cells) for one in members) > MOST_CELLS:
        return ()
    return _checked(plans)


@functools.lru_cache(4)
def _checked(plans: tuple[Plan, ...]) -> tuple[Problem, ...]:
    from rankwatch_pipeline.proof.check import check

    first, rows = plans[0], [plan.actions.split(",") for plan in plans]
    try:
        return check(rows, stages=first.stages, microbatches=first.microbatches, lockstep=first.lockstep).errors
    except BadInput:  # a subclass has actions of its own
        return ()
