"""Stacks, each shown once for all the ranks that share it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.diagnose.memo import per_object
from rankwatch.report.html.excerpts import SourceLines
from rankwatch.report.html.view import JobView, RankLabel
from rankwatch.snapshot import RankState
from rankwatch.stack import Frame, Raised, Stack

_MOST_STACKS = 16
_MOST_FRAMES = 40
_MOST_ERROR_LINES = 12
_OPEN = 3
_ENDED, _MAIN, _UNFINISHED, _LAST = "where it ended", "main thread", "unfinished call", "last call"
_THREAD, _CHILD = _ASIDE = "other thread", "child process"


class StackLine(NamedTuple):
    """A frame with the text of its line."""

    frame: Frame
    code: str


@dataclass(frozen=True)
class SharedStack:
    """A stack, and the ranks that are at it."""

    who: RankLabel
    kind: str
    where: str
    error: list[str]
    lines: list[StackLine]
    """Innermost first."""
    left_out: int
    is_open: bool


def build(view: JobView, files: SourceLines) -> tuple[list[SharedStack], int]:
    """The stacks to show, the culprits' first and then the most common; and how many were left out."""
    alike: dict[Hashable, tuple[str, Stack, Raised | None, dict[int, None]]] = {}
    shapes: dict[Hashable, int] = {}

    @per_object
    def shape(stack: Stack) -> int:
        """Without the files: nodes may keep the same code in different folders."""
        return shapes.setdefault(tuple([(frame.function, frame.line) for frame in stack]), len(shapes))

    for rank in sorted(view.snapshot.ranks):
        for kind, stack, raised in _stacks(view, view.snapshot.ranks[rank]):
            key = (view.role(rank)[:2], kind, shape(stack), view.where(stack), raised and raised.type)
            alike.setdefault(key, (kind, stack, raised, {}))[3][rank] = None
    found = sorted(alike.values(), key=lambda entry: (entry[0] in _ASIDE, -len(entry[3])))
    blamed = [entry for entry in found if next(iter(entry[3])) in view.badges]
    others = [entry for entry in found if next(iter(entry[3])) not in view.badges]
    kept = [*blamed[: max(_MOST_STACKS // 2, _MOST_STACKS - len(others))], *others][:_MOST_STACKS]
    shown = []
    for place, (kind, stack, raised, ranks) in enumerate(kept):
        lines = [StackLine(frame, files.line(frame)) for frame in _trimmed(stack)]
        error = _error(raised, next(iter(ranks)) if len(ranks) > 1 else None)
        is_open = view.verdict.is_fault and place < _OPEN and kind not in _ASIDE
        hidden = len(stack) - len(lines)
        shown.append(SharedStack(view.label(ranks), kind, view.where(stack), error, lines, hidden, is_open))
    return shown, len(found) - len(kept)


def _stacks(view: JobView, state: RankState) -> Iterator[tuple[str, Stack, Raised | None]]:
    """A call's stack stands in where no live one was read."""
    ending = state.ending
    live = [(_CHILD if one.pid != state.pid else _MAIN if one.main else _THREAD, one.stack) for one in state.stacks]
    if ending and (ending.stack or ending.raised):
        yield _ENDED, ending.stack or (ending.raised.stack if ending.raised else ()), ending.raised
    elif not any(kind == _MAIN and stack for kind, stack in live):
        stuck = view.stuck(state.rank)
        for task in stuck[:1] or state.tasks[-1:]:
            live.append((_UNFINISHED if stuck else _LAST, task.waits_at or task.stack))
    yield from ((kind, stack, None) for kind, stack in live if stack)


def _trimmed(stack: Stack) -> list[Frame]:
    """Of a deep stack, the innermost frames and then the user's own."""
    frames = list(reversed(stack))
    if len(frames) <= _MOST_FRAMES:
        return frames
    half = _MOST_FRAMES // 2
    return [*frames[:half], *[frame for frame in frames[half:] if frame.is_user][:half]]


def _error(raised: Raised | None, example: int | None) -> list[str]:
    if raised is None:
        return []
    lines = f"{raised.type}: {raised.message}".strip(": \n").split("\n")
    more = [f"({len(lines) - _MOST_ERROR_LINES:,} more lines left out)"] if lines[_MOST_ERROR_LINES:] else []
    return [*([] if example is None else [f"On rank {example}:"]), *lines[:_MOST_ERROR_LINES], *more]
