"""On each rank, an action comes after those whose results it needs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.layout import ABSENT, Layout, where
from rankwatch_pipeline.proof.result import Problem


def errors(layout: Layout) -> Iterator[Problem]:
    """The actions that run before one that they need."""
    for check in (_within_a_stage, _between_stages, _losses):
        yield from check(layout)


def _within_a_stage(layout: Layout) -> Iterator[Problem]:
    forward, full, inputs, weights = layout.at[: kinds.COMPUTING]
    for first, then, role in (
        (forward, full, "forward"),
        (forward, inputs, "forward"),
        (inputs, weights, "input backward"),
    ):
        for action, needed in where(layout.precedes(then, first), then, first):
            yield layout.problem(action, "order", f"runs before its {role}, {layout.cite(needed, action)}")


def _between_stages(layout: Layout) -> Iterator[Problem]:
    producer, consumer = layout.transfers.producer, layout.transfers.consumer
    early = layout.precedes(consumer, producer)
    for action, needed in where(early, consumer, producer):
        yield layout.problem(action, "order", f"runs before {layout.cite(needed, action)}, whose output it needs")
    if layout.schedule.has_comms:
        return
    too_soon = (producer != ABSENT) & (consumer != ABSENT) & ~early & (layout.step[consumer] <= layout.step[producer])
    if layout.schedule.lockstep:
        reason = "needs the output of {}, which in lockstep arrives only after that step"
    else:
        too_soon &= layout.rank[consumer] == layout.rank[producer]
        reason = "overlaps with {}, whose output it needs"
    for action, needed in where(too_soon, consumer, producer):
        yield layout.problem(action, "order", reason.format(layout.cite(needed, action)))


def _losses(layout: Layout) -> Iterator[Problem]:
    """torch appends each loss to a list, and a backward takes the one at its microbatch's index."""
    forwards = layout.at[kinds.FORWARD, -1]
    forwards = np.sort(forwards[(forwards != ABSENT) & (layout.rank[forwards] == layout.owner[-1])])
    first, then = forwards[:-1], forwards[1:]
    for action, other in where(layout.microbatch[first] > layout.microbatch[then], first, then):
        reason = "the last stage must run its forwards in order, or its backwards take the wrong losses"
        yield layout.problem(action, "order", f"runs before {layout.cite(other, action)}: {reason}")
