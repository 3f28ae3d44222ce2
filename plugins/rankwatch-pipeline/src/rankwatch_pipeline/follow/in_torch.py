"""Following torch.distributed.pipelining. No attribute holds the running action, so the calls around it tell."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from rankwatch.record import After
from rankwatch_pipeline import kinds, private
from rankwatch_pipeline.follow.progress import Described, Progress
from rankwatch_pipeline.kinds import BACKWARD, FORWARD, INPUT, NONE, REDUCE_GRAD, WEIGHT
from rankwatch_pipeline.plan import LOSS, PREPARING, RUNNING, WAITING, Plan
from rankwatch_pipeline.private import Loop

_MOST_REMEMBERED = 16


def install(progress: Progress) -> None:
    """Observe torch's schedules. A job that compiles the function around its step still gets its stages compiled."""
    private.hide_from_compiler(progress.recorder.shield(install), and_callees=True)  # all shields share their code
    for wrapper in progress.observe_all(private.TORCH_EVENTS, _Follower(progress)):
        wrapper.__code__ = wrapper.__code__.replace()  # the adapter's wrappers share it, and hide what they call
        private.hide_from_compiler(wrapper, and_callees=False)


class _Follower:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._receives_late = False
        """The loop posts a receive only when it needs the data. The others do so long before."""
        self._skips_backwards = False
        """Such a loop calls the stage's backward in an evaluation too, where that does nothing."""
        self._customised: set[str] = set()
        self._texts: deque[tuple[object, list[object], str]] = deque(maxlen=_MOST_REMEMBERED)

    def on_step(self, schedule: Any, /, *_: object, **__: object) -> After | None:
        return self._progress.begin(schedule, lambda: self._describe(schedule))

    def _describe(self, schedule: Any) -> Described:
        loop = private.loop_of(schedule)
        row, ranks = private.row_and_ranks(schedule)
        actions = private.order(schedule).get(row, ())
        stages, microbatches, _ = private.sizes(schedule)
        self._receives_late, self._customised = loop is Loop.SINGLE, private.customised(schedule)
        self._skips_backwards = self._receives_late and not private.has_backward(schedule)
        lockstep = private.is_lockstep(schedule)
        settings = (type(schedule).__name__, stages or 0, microbatches or 0, row)
        manner = (private.has_backward(schedule), loop is Loop.RUNTIME or lockstep, lockstep)
        text = self._remembered((settings, manner), actions)
        if text is None:
            text = Plan(*settings, ",".join(private.cells(schedule, actions)), *manner).text()
            self._texts.appendleft(((settings, manner), list(actions), text))
        return text, ranks

    def _remembered(self, key: object, actions: Sequence[object]) -> str | None:
        """The list is compared, as a job may load or edit one between steps. That costs far less than spelling it."""
        return next((text for known, listed, text in self._texts if known == key and listed == actions), None)

    def on_shapes(self, stage: Any, /, *_: object, **__: object) -> None:
        self._progress.move(PREPARING, NONE, stage.stage_index, NONE)

    def on_action(self, action: Any) -> None:
        if self._progress.is_live:
            name, stage, microbatch = private.first_part(action)
            kind = kinds.NUMBERS.get(name, NONE)
            waits = FORWARD <= kind < WEIGHT and action.computation_type not in self._customised
            self._progress.step += 1
            self._progress.move(WAITING if waits else RUNNING, kind, stage, NONE if microbatch is None else microbatch)

    def on_forward_input(self, stage: Any, fwd_chunk_id: int = NONE, *_: object, **__: object) -> None:
        if self._receives_late:
            self._progress.move(WAITING, FORWARD, stage.stage_index, fwd_chunk_id)

    def on_backward_input(self, stage: Any, bwd_chunk_id: int = NONE, *_: object, **__: object) -> None:
        if self._receives_late and not self._skips_backwards:
            self._progress.move(WAITING, BACKWARD, stage.stage_index, bwd_chunk_id)

    def on_forward(self, stage: Any, fwd_chunk_id: int = NONE, *_: object, **__: object) -> After | None:
        return self._progress.move(RUNNING, FORWARD, stage.stage_index, fwd_chunk_id)

    def on_loss(self, *_: object, **__: object) -> After | None:
        return self._progress.move(LOSS, *self._progress.action)

    def on_backward(
        self, stage: Any, bwd_chunk_id: int = NONE, loss: object = None, full_backward: bool = True, *_: Any, **__: Any
    ) -> After | None:
        if self._skips_backwards:
            return None
        return self._progress.move(RUNNING, BACKWARD if full_backward else INPUT, stage.stage_index, bwd_chunk_id)

    def on_weights(self, stage: Any, bwd_chunk_id: int = NONE, *_: object, **__: object) -> After | None:
        return self._progress.move(RUNNING, WEIGHT, stage.stage_index, bwd_chunk_id)

    def on_reduce(self, stage: Any, /, *_: object, **__: object) -> After | None:
        return self._progress.move(RUNNING, REDUCE_GRAD, stage.stage_index, NONE)
