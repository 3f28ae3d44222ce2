"""A timeline in the terminal: a line for each rank, with its bubble and its peak."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rankwatch.text import grid, numbers
from rankwatch_pipeline import kinds
from rankwatch_pipeline.timing import Timeline

_WIDEST = 72
_IDLE = "."


def lines(timeline: Timeline, ranks: Sequence[int]) -> list[str]:
    """The table of these ranks, and the caption."""
    rows = [("rank", "stages", "bubble", "peak live", "timeline")]
    for rank in ranks:
        bubble, peak = f"{timeline.bubbles[rank]:.1%}", f"{timeline.peaks[rank]:,}"
        rows.append((str(rank), numbers(stages_of(timeline, rank)), bubble, peak, _strip(timeline, rank)))
    return [*grid(rows), "", caption(timeline)]


def caption(timeline: Timeline) -> str:
    """A timeline's figures in one sentence."""
    used = {kinds.NAMES[kind] for kind in np.unique(timeline.schedule.actions.kind).tolist()}
    costs = ", ".join(f"{name}={cost:g}" for name, cost in timeline.costs.items() if name in used)
    return (
        f"Bubble fraction {timeline.bubble:.1%}; peak live microbatches {max(timeline.peaks):,};"
        f" duration {timeline.duration:,.10g} with {costs}."
    )


def stages_of(timeline: Timeline, rank: int) -> list[int]:
    """The stages on a rank."""
    own = slice(*timeline.schedule.bounds[rank : rank + 2])
    return [int(stage) for stage in np.unique(timeline.schedule.actions.stage[own])]


def _strip(timeline: Timeline, rank: int) -> str:
    """What the rank does in the middle of each of some equal stretches of time."""
    own = slice(*timeline.schedule.bounds[rank : rank + 2])
    starts, ends, kind = timeline.starts[own], timeline.ends[own], timeline.schedule.actions.kind[own]
    width = round(min(timeline.duration / min(timeline.costs.values()), _WIDEST))
    instants = (np.arange(width) + 0.5) * timeline.duration / width
    running = np.searchsorted(ends, instants, side="right").clip(max=len(ends) - 1)
    is_busy = (starts[running] <= instants) & (instants < ends[running])
    return "".join(np.where(is_busy, np.array(kinds.NAMES)[kind[running]], _IDLE))
