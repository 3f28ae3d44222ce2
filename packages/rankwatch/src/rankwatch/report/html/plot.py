"""The straggler plot: above the axis the waiting that a rank causes, below it the waiting that it does."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from rankwatch.diagnose import stragglers
from rankwatch.report.html.view import JobView
from rankwatch.snapshot import RankState

WIDTH, HALF = 960, 90
_FEWEST_CALLS = 10
_MOST_BARS = 192
_MOST_TICKS = 8
_NAME_WIDTH = 130
_SCALES = (0.1, 0.2, 0.5, 1.0)


class Bar(NamedTuple):
    """One bar, for one rank or a range of them."""

    x: float
    up: float
    down: float
    title: str
    is_slow: bool
    name: str


@dataclass(frozen=True)
class Plot:
    """The straggler plot, laid out."""

    bars: list[Bar]
    bar_width: float
    ranks_per_bar: int
    scale: float
    """The share of time at the top, and at the bottom."""
    ticks: list[tuple[float, int]]


def _has_a_run(state: RankState) -> bool:
    """Timing a large job's every channel, only to find each too short, would double the page's cost."""
    longest = len(state.tasks) - (len(state.history.counts) - 1)  # each other channel has a task at least
    return bool(state.timings) or longest >= _FEWEST_CALLS


def build(view: JobView) -> Plot | None:
    """The plot, or None where too few calls were timed.

    A bar of many ranks rises as high as its worst, so that one slow rank in thousands is not averaged away.
    """
    loads = stragglers.loads(view.snapshot) if any(map(_has_a_run, view.snapshot.ranks.values())) else {}
    if not loads:
        return None
    size = max(view.snapshot.size, max(loads) + 1)
    each = 1 << (-(-size // _MOST_BARS) - 1).bit_length()
    count = -(-size // each)
    step = WIDTH / count
    width = min(step * 0.8, 56)
    bins: dict[int, list[int]] = {}
    for rank in loads:
        bins.setdefault(rank // each, []).append(rank)
    waits = {at: median(loads[rank].waits for rank in ranks) for at, ranks in bins.items()}
    peak = max(*waits.values(), *(load.causes for load in loads.values()))
    scale = next((scale for scale in _SCALES if peak <= scale), 1.0)
    slow = {straggler.rank for straggler in view.verdict.stragglers}
    worst = {at: max(ranks, key=lambda rank: (rank in slow, loads[rank].causes)) for at, ranks in bins.items()}
    bars: list[Bar] = []
    for at, rank in sorted(worst.items(), key=lambda pair: -loads[pair[1]].causes):
        x, causes = (at + 0.5) * step, loads[rank].causes
        title = f"rank {rank} holds the others up for {causes:.1%} of the time; "
        title += "it waits" if each == 1 else f"a typical rank of {at * each}-{max(bins[at])} waits"
        has_room = rank in slow and all(abs(bar.x - x) > _NAME_WIDTH for bar in bars if bar.name)
        up, down = (round(HALF * share / scale, 1) for share in (causes, waits[at]))
        name = f"rank {rank}: {causes:.0%}" if has_room else ""
        bars.append(Bar(round(x, 1), up, down, f"{title} {waits[at]:.1%}", rank in slow, name))
    stride = 1 << (-(-count // _MOST_TICKS) - 1).bit_length()
    ticks = [(round((at + 0.5) * step, 1), at * each) for at in range(0, count, stride)]
    return Plot(bars, round(width, 1), each, scale, ticks)
