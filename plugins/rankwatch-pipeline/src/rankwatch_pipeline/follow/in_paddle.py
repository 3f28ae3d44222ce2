"""Following fleet's pipelines. They list no actions, and each stage takes its microbatches in order."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from rankwatch.record import After
from rankwatch_pipeline import kinds, private
from rankwatch_pipeline.follow.trail import Described, Trail
from rankwatch_pipeline.kinds import BACKWARD, FORWARD
from rankwatch_pipeline.plan import AFTER, LOSS, RUNNING, WAITING, Plan


def install(trail: Trail) -> None:
    trail.observe_all(private.PADDLE_EVENTS, _Follower(trail))


class _Follower:
    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._seat = private.PaddleSeat(0, (), 1, 0, is_plain=False)
        self._begun: Counter[tuple[int, int]] = Counter()
        """By kind and stage."""

    def on_train(self, model: Any, /, *_: object, static_scheduler: bool = False, **options: object) -> After | None:
        if static_scheduler:  # it only spells the order
            return None
        return self._trail.begin(model, lambda: self._describe(model, not options.get("forward_only")))

    def on_eval(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._trail.begin(model, lambda: self._describe(model, False))

    def _describe(self, model: Any, has_backward: bool) -> Described | None:
        if not (seat := private.paddle_seat(model)):
            return None
        self._seat = seat
        self._begun.clear()
        return _text(type(model).__name__, seat, has_backward), seat.ranks

    def on_forward(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._run(FORWARD, model)

    def on_backward(self, model: Any, /, *_: object, **__: object) -> After | None:
        return self._run(BACKWARD, model)

    def _run(self, kind: int, model: Any) -> After | None:
        if not self._trail.is_live:
            return None
        stage = self._stage(model)
        self._begun[kind, stage] += 1
        return self._trail.move(RUNNING, kind, stage, self._begun[kind, stage] - 1)

    def on_loss(self, model: Any, /, *_: object, **__: object) -> None:
        if self._trail.is_live and (stage := self._stage(model)) == self._seat.stages - 1:
            self._trail.move(LOSS, FORWARD, stage, self._begun[FORWARD, stage] - 1)

    def _stage(self, model: Any) -> int:
        return private.paddle_chunk(model) * len(self._seat.ranks) + self._seat.row

    def on_forward_input(self, *_: object, **__: object) -> None:
        self._exchange(WAITING, FORWARD)

    def on_backward_input(self, *_: object, **__: object) -> None:
        self._exchange(WAITING, BACKWARD)

    def on_backward_output(self, *_: object, **__: object) -> None:
        """It follows the receive for the next forward."""
        self._exchange(AFTER, BACKWARD)

    def _exchange(self, phase: int, kind: int) -> None:
        if self._seat.is_plain:
            stage = self._seat.row
            self._trail.move(phase, kind, stage, self._begun[kind, stage] - (phase == AFTER))


@functools.lru_cache(16)
def _text(name: str, seat: private.PaddleSeat, has_backward: bool) -> str:
    """The order of plain 1F1B: a stage is ahead by one forward for each stage after it."""
    ahead, order = seat.stages - seat.row - 1, []
    for turn in range(seat.microbatches + ahead if seat.is_plain else 0):
        order += [kinds.spell(seat.row, FORWARD, turn)] * (turn < seat.microbatches)
        order += [kinds.spell(seat.row, BACKWARD, turn - ahead)] * (has_backward and turn >= ahead)
    return Plan(name, seat.stages, seat.microbatches, seat.row, ",".join(order), has_backward).text()
