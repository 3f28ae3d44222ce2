"""Reading a rank's bookmark."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import msgspec

from rankwatch import Snapshot
from rankwatch_pipeline import kinds
from rankwatch_pipeline.kinds import NONE
from rankwatch_pipeline.plan import AFTER, FORMAT, PHASES, TOPIC, WAITING, Place, Plan
from rankwatch_pipeline.private import SCHEDULE_FILES

_MOST_PLANS = 512
_AT_ONCE = (kinds.SEND_F, kinds.SEND_B, kinds.RESHARD)


@dataclass(frozen=True)
class Position:
    """Where one rank is. One of which nothing is known has only the first two fields."""

    rank: int
    state: str
    """One of `PHASES`; or else `unseen`, `not begun`, or `elsewhere` in another pipeline."""
    iteration: int | None = None
    raised: bool = False
    step: int | None = None
    stage: int | None = None
    action: str | None = None
    kind: str | None = None
    microbatch: int | None = None
    plan: Plan | None = None
    cells: tuple[str, ...] = ()
    pipeline: tuple[int, ...] = ()

    @property
    def is_inside(self) -> bool:
        """Whether the rank has begun a schedule and not finished it."""
        return self.plan is not None and self.state != "finished"

    def facts(self) -> dict[str, object]:
        """The fields that verdict.json holds."""
        names = ("rank", "iteration", "state", "raised", "step", "stage", "action", "kind", "microbatch")
        return {name: getattr(self, name) for name in names}


def position(snapshot: Snapshot, rank: int) -> Position:
    """Where a rank is in its schedule, by its bookmark."""
    state = snapshot.ranks.get(rank)
    if state is None or not state.complete:
        return Position(rank, "unseen")
    mark = state.bookmark
    if mark is None or mark.topic != TOPIC:
        return Position(rank, "elsewhere" if mark else "not begun")
    plan, cells = _decode(mark.plan)
    place = Place(*(*mark.place, *[0] * len(Place._fields))[: len(Place._fields)])
    if plan is None or place.phase not in range(len(PHASES)) or place.kind not in range(NONE, len(kinds.NAMES)):
        return Position(rank, "unseen")
    place = _located(place, cells)
    step, stage, microbatch = (None if n == NONE else n for n in (place.step, place.stage, place.microbatch))
    action, kind = (None, None) if place.kind == NONE else (_spell(place), kinds.NAMES[place.kind])
    fields = (PHASES[place.phase], place.iteration, bool(place.has_raised), step, stage, action, kind, microbatch)
    return Position(rank, *fields, plan, cells, mark.ranks)


def was_caught(snapshot: Snapshot, at: Position) -> bool:
    """Whether an exception has left the schedule, and is not what ended the rank."""
    ending = snapshot.ranks[at.rank].ending if at.raised else None
    return at.raised and not any(frame.file.endswith(SCHEDULE_FILES) for frame in (ending.stack if ending else ()))


@functools.lru_cache(_MOST_PLANS)
def _decode(text: str) -> tuple[Plan | None, tuple[str, ...]]:
    try:
        plan = msgspec.json.decode(text, type=Plan)
    except msgspec.DecodeError:
        return None, ()
    return (plan, tuple(plan.actions.split(",")) if plan.actions else ()) if plan.format <= FORMAT else (None, ())


def _spell(place: Place) -> str:
    return kinds.spell(place.stage, place.kind, place.microbatch)


def _located(place: Place, cells: tuple[str, ...]) -> Place:
    """Only torch's runtime counts steps, and it gives no word as it begins two of its waits."""
    if place.kind == NONE:
        return place
    action = _spell(place)
    if place.step not in range(len(cells)):
        return place._replace(step=cells.index(action) if action in cells else NONE)
    if place.step == len(cells) - 1 and place.kind in _AT_ONCE:  # for all its sends, after its last action
        return place._replace(phase=AFTER)
    parts = cells[place.step].removesuffix(kinds.OVERLAP).strip("()").split(";")
    if place.phase == AFTER and action in parts[:-1] and (following := kinds.parse(parts[parts.index(action) + 1])):
        stage, kind, microbatch = following  # for the input of an overlap's next part
        return place._replace(phase=WAITING, stage=stage, kind=kind, microbatch=microbatch)
    return place
