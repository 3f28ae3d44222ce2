"""Following fleet's pipelines. They list no actions, and each stage takes its microbatches in order."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from rankwatch.record import After
from rankwatch_pipeline import kinds, private
from rankwatch_pipeline.follow.progress import Described, Progress
from rankwatch_pipeline.kinds import BACKWARD, FORWARD
from rankwatch_pipeline.plan import AFTER, LOSS, RUNNING, WAITING, Plan


def install(progress: Progress) -> None:
    """Observe the methods of fleet's pipelines."""
    progress.observe_all(private.PADDLE_EVENTS, _Follower(progress))


class _Follower:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._place = private.PaddleRow(0, (), 1, 0, is_plain=False)
        self._begun: Counter[tuple[int, int]] = Counter()
        """By kind and stage."""

    def on_train(self, model: Any, /, *_: object, static_scheduler: bool = False, **options: object) -> After | None:
        if static_scheduler:  # it only spells the order
            return None
        return self._progress.begin(model, lambda: self._describe(model, not options.get("forward_only")))

    def on_eval(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._progress.begin(model, lambda: self._describe(model, False))

    def _describe(self, model: Any, has_backward: bool) -> Described | None:
        if not (place := private.paddle_row(model)):
            return None
        self._place = place
        self._begun.clear()
        return _text(type(model).__name__, place, has_backward), place.ranks

    def on_forward(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._run(FORWARD, model)

    def on_backward(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._run(BACKWARD, model)

    def _run(self, kind: int, model: Any) -> After | None:
        if not self._progress.is_live:
            return None
        stage = self._stage(model)
        self._begun[kind, stage] += 1
        return self._progress.move(RUNNING, kind, stage, self._begun[kind, stage] - 1)

    def on_loss(self, model: Any, /, *_: object, **__: object) -> None:
        if self._progress.is_live and (stage := self._stage(model)) == self._place.stages - 1:
            self._progress.move(LOSS, FORWARD, stage, self._begun[FORWARD, stage] - 1)

    def _stage(self, model: Any) -> int:
        return private.paddle_chunk(model) * len(self._place.ranks) + self._place.row

    def on_forward_input(self, *_: object, **__: object) -> None:
        self._exchange(WAITING, FORWARD)

    def on_backward_input(self, *_: object, **__: object) -> None:
        self._exchange(WAITING, BACKWARD)

    def on_backward_output(self, *_: object, **__: object) -> None:
        """It follows the receive for the next forward."""
        self._exchange(AFTER, BACKWARD)

    def _exchange(self, phase: int, kind: int) -> None:
        if self._place.is_plain:
            stage = self._place.row
            self._progress.move(phase, kind, stage, self._begun[kind, stage] - (phase == AFTER))


@functools.lru_cache(16)
def _text(name: str, place: private.PaddleRow, has_backward: bool) -> str:
    """The order of plain 1F1B: a stage is ahead by one forward for each stage after it."""
    ahead, order = place.stages - place.row - 1, []
    for turn in range(place.microbatches + ahead if place.is_plain else 0):
        order += [kinds.spell(place.row, FORWARD, turn)] * (turn < place.microbatches)
        order += [kinds.spell(place.row, BACKWARD, turn - ahead)] * (has_backward and turn >= ahead)
    return Plan(name, place.stages, place.microbatches, place.row, ",".join(order), has_backward).text()
