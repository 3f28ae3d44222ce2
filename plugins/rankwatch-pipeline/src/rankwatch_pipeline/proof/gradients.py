"""The actions on a whole stage: reducing its gradients, and FSDP's unsharding and resharding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.layout import ABSENT, Layout, where
from rankwatch_pipeline.proof.result import Problem
from rankwatch_pipeline.schedule import Numbers

_UNDER_FSDP = "which raises under FSDP"


def errors(layout: Layout) -> Iterator[Problem]:
    """Each REDUCE_GRAD that is early, repeated or missing.

    REDUCE_GRAD also divides the gradients by the number of microbatches, so it matters without FSDP too.
    """
    actions = layout.index[layout.in_range & (layout.kind == kinds.REDUCE_GRAD)]
    lasts = _last_backwards(layout)[layout.stage[actions]]
    for action, last in where(layout.precedes(actions, lasts), actions, lasts):
        reason = f"runs before {layout.cite(last, action)}, whose gradients are then neither reduced nor scaled"
        yield layout.problem(action, "order", reason)
    seen: dict[int, int] = {}
    for action, stage in zip(actions.tolist(), layout.stage[actions].tolist(), strict=True):
        if (first := seen.setdefault(stage, action)) != action:
            reason = f"runs twice: {layout.cite(first, action)} has scaled the gradients already"
            yield layout.problem(action, "duplicate", reason)
    if layout.schedule.scales:
        yield from _unreduced(layout)


def warnings(layout: Layout) -> Iterator[Problem]:
    """What is wrong only under FSDP, or if the gradients are to be scaled.

    torch adds REDUCE_GRAD along with the sends and receives, and to no schedule that has those.
    """
    if not layout.schedule.scales and (layout.schedule.has_comms or (layout.kind == kinds.REDUCE_GRAD).any()):
        yield from _unreduced(layout)
    if np.isin(layout.kind, (kinds.UNSHARD, kinds.RESHARD)).any():
        yield from _sharding(layout)


def _unreduced(layout: Layout) -> Iterator[Problem]:
    reduced = np.isin(np.arange(layout.schedule.stages), layout.stage[layout.kind == kinds.REDUCE_GRAD])
    lasts = _last_backwards(layout)
    for (last,) in where(~reduced & (lasts != ABSENT), lasts):
        reason = "no REDUCE_GRAD follows, so this stage's gradients are neither reduced nor scaled"
        yield layout.problem(last, "missing", reason)


def _last_backwards(layout: Layout) -> Numbers:
    return np.asarray(layout.at[[kinds.BACKWARD, kinds.WEIGHT]].max(axis=(0, 2)))


def _sharding(layout: Layout) -> Iterator[Problem]:
    is_sharding = np.isin(layout.kind, (kinds.UNSHARD, kinds.RESHARD))
    actions = layout.index[layout.in_range & (is_sharding | (layout.kind < kinds.COMPUTING))]
    actions = actions[np.argsort(layout.stage[actions], kind="stable")]
    stage, kind = layout.stage[actions], np.where(is_sharding, layout.kind, kinds.FORWARD)[actions]
    before = np.where(np.diff(stage, prepend=ABSENT) == 0, np.roll(kind, 1), kinds.RESHARD)
    for wrong, what in (
        ((kind == kinds.FORWARD) & (before == kinds.RESHARD), "computes on a sharded stage"),
        ((kind == kinds.UNSHARD) & (before != kinds.RESHARD), "unshards a stage that is not sharded"),
        (
            (kind == kinds.RESHARD) & (before != kinds.FORWARD),
            "reshards a stage that has not computed since an UNSHARD",
        ),
    ):
        for (action,) in where(wrong, actions):
            yield layout.problem(action, "sharding", f"{what}, {_UNDER_FSDP}")
