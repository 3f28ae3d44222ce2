"""When each action of a valid schedule would run, and what follows for idle time and memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rankwatch_pipeline import kinds
from rankwatch_pipeline.errors import BadInput
from rankwatch_pipeline.proof.check import check
from rankwatch_pipeline.proof.layout import Layout
from rankwatch_pipeline.proof.simulation import simulate
from rankwatch_pipeline.schedule import Schedule
from rankwatch_pipeline.sources import Source

Times = npt.NDArray[np.float64]

_MOST_COST = 1e12


@dataclass(frozen=True, eq=False, repr=False)
class Timeline:
    """When each action runs, if a rank runs it as soon as it has its input. Messages and idle cells take no time."""

    schedule: Schedule
    costs: Mapping[str, float]
    starts: Times
    ends: Times
    """Of each of `schedule.actions`."""
    duration: float
    bubbles: tuple[float, ...]
    """By rank: the share of `duration` in which it is idle."""
    peaks: tuple[int, ...]
    """By rank: the most microbatches whose activations its stages hold, each from its F to its B or W."""

    @property
    def bubble(self) -> float:
        """The ranks' mean share of idle time."""
        return sum(self.bubbles) / len(self.bubbles)

    def __repr__(self) -> str:
        return f"Timeline(duration={self.duration:g}, bubble={self.bubble:.3f}, peak={max(self.peaks)})"


def timeline(source: Source, costs: Mapping[str, float] | None = None) -> Timeline:
    """Simulate a schedule in time. It raises InvalidSchedule.

    F, I and W cost 1 unless given, and B as much as I and W together.

    timeline("schedule.csv", {"F": 2, "B": 5}).bubble
    """
    result = check(source)
    result.raise_if_invalid()
    return of_valid(result.schedule, all_costs(costs or {}))


def all_costs(given: Mapping[str, float]) -> dict[str, float]:
    """The costs of F, B, I and W, with defaults for those not given. It raises BadInput."""
    for name, cost in given.items():
        if name not in kinds.NAMES[: kinds.COMPUTING] or not (math.isfinite(cost) and 0 < cost <= _MOST_COST):
            raise BadInput(f"{name}={cost:g} is no cost. Give F, B, I or W a number above 0, up to {_MOST_COST:g}")
    half = given.get("B", 2) / 2
    inputs, weights = given.get("I", half), given.get("W", half)
    return {"F": given.get("F", 1), "B": given.get("B", inputs + weights), "I": inputs, "W": weights}


def of_valid(schedule: Schedule, costs: Mapping[str, float]) -> Timeline:
    """The timeline of a schedule that has passed `check`."""
    layout, firsts = Layout(schedule), schedule.bounds[:-1]
    spans = np.array([costs.get(name, 0.0) for name in kinds.NAMES], float)[layout.kind]
    worked = np.concatenate([np.cumsum(own) for own in np.split(spans, firsts[1:])])
    ends = worked + _delays(layout, worked - spans, worked)
    duration = float(ends.max())
    bubbles = 1 - np.add.reduceat(spans, firsts) / duration
    # Each rank frees all that it takes, so one running sum serves them all.
    live = np.cumsum((layout.kind == kinds.FORWARD) * 1 - np.isin(layout.kind, (kinds.BACKWARD, kinds.WEIGHT)))
    peaks = np.maximum.reduceat(live, firsts)
    return Timeline(schedule, costs, ends - spans, ends, duration, (*bubbles.clip(0).tolist(),), (*peaks.tolist(),))


def _delays(layout: Layout, starts: Times, ends: Times) -> Times:
    """How long its rank has waited in all by each action, given the times that it would have without waiting."""
    waits, order, _ = simulate(layout)
    ranks = np.append(layout.rank[waits.held], -1)
    # The last wait of the same rank at or before each action. -1 is none, and finds the 0 at the end of `delays`.
    latest = np.searchsorted(waits.held, layout.index, side="right") - 1
    latest[ranks[latest] != layout.rank] = -1
    previous = np.where(np.diff(ranks, prepend=-1) == 0, np.arange(len(ranks)) - 1, -1).tolist()
    theirs, leads = latest[waits.awaited].tolist(), (ends[waits.awaited] - starts[waits.held]).tolist()
    delays = [0.0] * len(ranks)
    for wait in order:
        delays[wait] = max(delays[previous[wait]], delays[theirs[wait]] + leads[wait])
    return np.array(delays)[latest]
