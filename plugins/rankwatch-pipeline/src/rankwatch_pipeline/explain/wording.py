"""A position in words."""

from __future__ import annotations

from rankwatch import Snapshot
from rankwatch_pipeline import kinds
from rankwatch_pipeline.explain.positions import Position

_UNKNOWN = {
    "unseen": "has left no word of its place in the schedule",
    "not begun": "has not begun the schedule",
    "elsewhere": "has last run another pipeline",
}


def brief(schedule: str, at: Position) -> str:
    """A position in a few words: `Schedule1F1B step 4, 1F2: stage 1, forward of microbatch 2`."""
    if not at.is_inside:
        return f"{schedule}: rank {at.rank} is outside the schedule" if at.state != "unseen" else schedule
    if at.action is None:
        return f"{schedule}: {_preparation(at)}"
    lead = {"waiting": "waiting for the input of ", "after": "after "}.get(at.state, "")
    return f"{schedule}{'' if at.step is None else f' step {at.step}'}, {lead}{_action(at)}"


def sentence(snapshot: Snapshot, at: Position) -> str:
    """A rank's position as a sentence."""
    if at.plan is None:
        return f"Rank {at.rank} {_UNKNOWN[at.state]}."
    state = snapshot.ranks[at.rank]
    verb = "raised" if at.raised else "ended" if state.ending else "is stopped" if state.stopped else "is"
    if not at.is_inside:
        return f"Rank {at.rank} {verb} outside the schedule, after iteration {at.iteration:,}."
    if at.action is None:
        return f"Rank {at.rank} {verb} before its first action, {_preparation(at)}."
    step = "" if at.step is None else f"step {at.step}, "
    lead = {"waiting": f"at {step}" * bool(step) + "waiting for the input of ", "after": f"after {step}"}
    return f"Rank {at.rank} {verb} {lead.get(at.state, f'in {step}')}{_action(at)}."


def _action(at: Position) -> str:
    what = "loss" if at.state == "loss" else kinds.MEANINGS[kinds.NUMBERS[at.kind or ""]]
    return f"{at.action}: stage {at.stage}, {what}{'' if at.microbatch is None else f' of microbatch {at.microbatch}'}"


def _preparation(at: Position) -> str:
    return "setting the pipeline up" if at.stage is None else f"inferring the shapes of stage {at.stage}"
