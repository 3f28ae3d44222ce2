"""What the loop of PipelineScheduleMulti cannot run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.layout import ABSENT, Layout, where
from rankwatch_pipeline.proof.result import Problem


def errors(layout: Layout) -> Iterator[Problem]:
    """The steps that hold anything but one computation."""
    if layout.schedule.lockstep:
        is_overlap = (np.diff(layout.step, prepend=ABSENT) == 0) & (np.diff(layout.rank, prepend=ABSENT) == 0)
        for (action,) in where(is_overlap | (layout.kind >= kinds.COMPUTING), layout.index):
            yield layout.problem(action, "lockstep", "a step in lockstep is one F, B, I or W")


def warnings(layout: Layout) -> Iterator[Problem]:
    """The stages that would send a message to their own rank."""
    if layout.schedule.lockstep:
        forwards = layout.at[kinds.FORWARD, :-1, 0]
        for (action,) in where((np.diff(layout.owner) == 0) & (forwards != ABSENT), forwards):
            reason = "the next stage is on this rank, and in lockstep is sent a message, which gloo cannot do"
            yield layout.problem(action, "lockstep", reason)
