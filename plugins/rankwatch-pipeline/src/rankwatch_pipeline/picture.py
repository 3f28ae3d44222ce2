"""A timeline as a picture."""

from __future__ import annotations

import os

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rankwatch.text import numbers
from rankwatch_pipeline import kinds, summary
from rankwatch_pipeline.errors import BadInput
from rankwatch_pipeline.schedule import Numbers
from rankwatch_pipeline.timing import Timeline

FORMATS = (".png", ".svg", ".pdf")

_COLOURS = ("#3f6fb5", "#c8571b", "#b07d00", "#23875f")
_PALEST = 0.62
_MOST_LABELS = 3000
_MOST_SHAPES = 20_000
_MOST_NAMED_RANKS = 64
_WIDEST = 36
_DIGIT = 0.075
"""In inches, as the widest picture."""


def draw(timeline: Timeline, path: str | os.PathLike[str]) -> None:
    """Draw a timeline into a file, whose ending chooses the format.

    draw(timeline("schedule.csv"), "schedule.svg")
    """
    if os.path.splitext(path)[1].lower() not in FORMATS:
        raise BadInput(f"the picture {os.fspath(path)} must end in one of {', '.join(FORMATS)}")
    schedule = timeline.schedule
    actions = np.flatnonzero(schedule.actions.kind < kinds.COMPUTING)
    shortest = float((timeline.ends - timeline.starts)[actions].min())
    wanted = timeline.duration / shortest * _DIGIT * (len(str(schedule.microbatches - 1)) + 1)
    has_room = wanted <= _WIDEST and len(actions) <= _MOST_LABELS and schedule.ranks <= _MOST_NAMED_RANKS
    size = (max(wanted, 7) + 4 if has_room else 20, 1.7 + min(0.36 * schedule.ranks, 14))
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    axes = figure.subplots()
    _boxes(axes, timeline, actions, has_room)
    _frame(axes, timeline)
    axes.set_title(f"{schedule.headline}\n{summary.caption(timeline)}", fontsize=10, parse_math=False)
    used = np.unique(schedule.actions.kind[actions]).tolist()
    legend = [Patch(color=_COLOURS[kind], label=f"{kinds.NAMES[kind]}: {kinds.MEANINGS[kind]}") for kind in used]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
    try:
        figure.savefig(path)
    except OSError as error:
        raise BadInput(f"cannot write {os.fspath(path)}: {error.strerror}") from error


def _boxes(axes: Axes, timeline: Timeline, actions: Numbers, has_room: bool) -> None:
    schedule = timeline.schedule
    rank, _, stage, kind, microbatch = (column[actions] for column in schedule.actions)
    left, right, top, bottom = timeline.starts[actions], timeline.ends[actions], rank - 0.42, rank + 0.42
    paleness = np.zeros(schedule.stages)
    for own in (summary.stages_of(timeline, one) for one in range(schedule.ranks)):
        paleness[own] = np.linspace(0, _PALEST, len(own))
    colours = to_rgba_array(_COLOURS)[kind]
    colours += (1 - colours) * paleness[stage, None]
    corners = np.stack([left, top, right, top, right, bottom, left, bottom], axis=1).reshape(-1, 4, 2)
    style = {"edgecolors": "white", "linewidths": 0.6 * has_room, "antialiaseds": has_room}
    boxes = PolyCollection(corners, facecolors=colours, **style)  # type: ignore[arg-type]
    boxes.set_rasterized(len(actions) > _MOST_SHAPES)
    axes.add_collection(boxes, autolim=False)
    if has_room:
        for x, y, number, pale in zip((left + right) / 2, rank, microbatch, paleness[stage], strict=True):
            ink = "black" if pale > _PALEST / 3 else "white"
            axes.text(x, y, str(number), ha="center", va="center", fontsize=7, color=ink, in_layout=False)


def _frame(axes: Axes, timeline: Timeline) -> None:
    ranks = timeline.schedule.ranks
    named = range(0, ranks, -(-ranks // _MOST_NAMED_RANKS))
    axes.set(xlim=(0, timeline.duration), ylim=(ranks - 0.5, -0.5), facecolor="#f0f1f3")
    axes.set_xlabel("time; a number is a microbatch, and a rank's later stages are paler", fontsize=9)
    held = (summary.stages_of(timeline, rank) for rank in named)
    names = [f"rank {rank}: stage{'s' * bool(own[1:])} {numbers(own)}" for rank, own in zip(named, held, strict=True)]
    axes.set_yticks(named, names, fontsize=9)
    figures = [f"bubble {timeline.bubbles[rank]:.1%}, peak {timeline.peaks[rank]:,}" for rank in named]
    axes.secondary_yaxis("right").set_yticks(named, figures, fontsize=9)
