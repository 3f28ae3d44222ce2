"""All checks together."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from rankwatch_pipeline.proof import coverage, gradients, messages, order, simulation
from rankwatch_pipeline.proof import lockstep as in_lockstep
from rankwatch_pipeline.proof.layout import Layout
from rankwatch_pipeline.proof.result import Problem, Result
from rankwatch_pipeline.sources import Source, load


def check(
    source: Source, *, stages: int | None = None, microbatches: int | None = None, lockstep: bool | None = None
) -> Result:
    """Find every error of a schedule. It takes what `load` does, and raises BadInput only for what is no schedule.

    check(ScheduleInterleaved1F1B(stages, 8)).raise_if_invalid()
    for error in check("schedule.csv").errors:
        print(error.rank, error.step, error.action, error.reason)
    """
    layout = Layout(load(source, stages=stages, microbatches=microbatches, lockstep=lockstep))
    errors = chain(
        *(checks.errors(layout) for checks in (coverage, order, messages, gradients, in_lockstep)),
        simulation.errors(layout, simulation.simulate(layout)),
    )
    warnings = chain(*(checks.warnings(layout) for checks in (coverage, gradients, in_lockstep)))
    return Result(layout.schedule, _sorted(errors), _sorted(warnings))


def _sorted(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """A cycle may only follow from another error, so cycles come last."""
    return tuple(sorted(problems, key=lambda one: (one.code == "cycle", one.rank or 0, one.step or 0)))
