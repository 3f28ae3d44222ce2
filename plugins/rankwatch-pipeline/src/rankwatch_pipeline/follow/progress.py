"""A rank's way through its schedule, whichever framework runs that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import Any

from rankwatch.record import After, Patches, Recorder
from rankwatch_pipeline.kinds import NONE
from rankwatch_pipeline.plan import AFTER, FINISHED, PREPARING, TOPIC
from rankwatch_pipeline.private import NEEDED, Event

Described = tuple[str, Sequence[int]]
"""A plan's text, and the global ranks of its pipeline."""


class Progress:
    """Marks a rank's place in its schedule. It runs only under `Recorder.around`."""

    def __init__(self, recorder: Recorder, patches: Patches) -> None:
        self.step = NONE
        self.action = (NONE, NONE, NONE)
        """Its kind, stage and microbatch."""
        self._phase = FINISHED
        self.recorder = recorder
        self._patches = patches
        self._iteration = 0
        self._live_on: int | None = None
        """The thread that runs the followed schedule."""
        self._schedule: object = None
        self._lacking = ""
        """It is said only once a schedule runs: every job of Paddle's imports its pipelines."""

    def observe_all(self, events: Iterable[Event], follower: object) -> list[Any]:
        """Show each event's function to the follower's method for it, and return the wrappers."""
        wrappers = []
        for module, owner, function, event in events:
            home = getattr(sys.modules.get(module), owner, None) if owner else sys.modules.get(module)
            if function in getattr(home, "__dict__", ()):
                around = self.recorder.around(getattr(follower, f"on_{event}"))
                wrappers.append(self._patches.wrap(home, function, around))
            elif event in NEEDED:
                self._lacking = f"this release has no {owner}.{function}"
        return wrappers

    @property
    def is_live(self) -> bool:
        """Whether this thread runs the followed schedule. A process has one bookmark, so others are passed over."""
        return self._live_on == get_ident()

    def begin(self, schedule: object, describe: Callable[[], Described | None]) -> After | None:
        """A schedule is about to run a step. Follow it, unless another is being followed."""
        if self._schedule is not None:
            return self._mute() if self.is_live and schedule is not self._schedule else None
        described, obstacle = None, self._lacking
        try:
            described = describe() if self.recorder.groups.joined and not obstacle else None
        except (AttributeError, LookupError, TypeError) as error:
            obstacle = f"{type(error).__name__}: {error}"
        if obstacle:
            self.recorder.warn(f"{type(schedule).__name__} is not followed ({obstacle}); verdicts will name no stage")
        if described is None:
            self.recorder.follow(TOPIC, None)
            return None
        self.recorder.follow(TOPIC, *described)
        self._iteration += 1
        self._live_on, self._schedule, self.step = get_ident(), schedule, NONE
        self.move(PREPARING, NONE, NONE, NONE)
        return self._end

    def move(self, phase: int, kind: int, stage: int, microbatch: int) -> After | None:
        """Mark the start of an action. What it returns marks its end."""
        if self._live_on != get_ident():
            return None
        self._phase, self.action = phase, (kind, stage, microbatch)
        self.recorder.mark(self._iteration, phase, self.step, kind, stage, microbatch)
        return self._done

    def _done(self, _result: Any, error: BaseException | None) -> None:
        if error is None:
            self._phase = AFTER
            self.recorder.mark(self._iteration, AFTER, self.step, *self.action)

    def _end(self, _result: Any, error: BaseException | None) -> None:
        self._live_on = self._schedule = None
        if error is None:
            self.recorder.mark(self._iteration, FINISHED, NONE, NONE, NONE, NONE)
        else:
            self.recorder.mark(self._iteration, self._phase, self.step, *self.action, True)

    def _mute(self) -> After:
        def unmute(_result: Any, _error: BaseException | None) -> None:
            self._live_on = get_ident()

        self._live_on = None
        return unmute
