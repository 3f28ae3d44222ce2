"""Calls made inside a backward pass, where DDP issues and waits from C++."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from rankwatch.record import After, Recorder, current_frames
from rankwatch.record.tracking import TrackedCall, Works
from rankwatch_torch import private

BUCKET_READERS = ("buffer", "gradients")
"""A communication hook calls one of these. DDP waits for such a hook's futures, and for no others."""


def caller() -> FrameType | None:
    """The frame that waits for this thread's backward pass. On a GPU, that runs with none of the user's frames."""
    if private.backward_pass() is None or threading.get_ident() == threading.main_thread().ident:
        return None
    waiting = [frame for frame in current_frames().values() if frame.f_code is private.backward_code()]
    return waiting[0] if len(waiting) == 1 else None


class Backward:
    """Sees DDP wait, in a callback that it queues after its last launch, by one callback before it and one after."""

    def __init__(self, recorder: Recorder, works: Works) -> None:
        self.at_end: Callable[[], object] = lambda: None
        self._hooked_pass: int | None = None
        self._recorder = recorder
        self._works = works
        self._pass: int | None = None
        self._calls: dict[TrackedCall, bool] = {}
        """The pass's calls, and whether C++ has made each."""

    def read_bucket(self, _bucket: object) -> None:
        """Observes a communication hook's reading of a bucket."""
        self._hooked_pass = private.backward_pass()

    def entered(self) -> None:
        """A call has begun. The first of a pass queues the callback before DDP's."""
        current = private.backward_pass()
        if current is not None and current != self._pass:
            calls: dict[TrackedCall, bool] = {}
            self._pass, self._calls = current, calls
            before = self._recorder.shield(self._before_callbacks)
            private.at_end_of_backward(lambda: before(current, calls))

    def launched(self, call: TrackedCall) -> None:
        """DDP waits at the end of the outermost pass, for calls that it made from C++ or whose futures it was given."""
        if call.work is None or self._pass is None or private.backward_pass() != self._pass:
            return
        # Not this frame, which would then hold itself, and so the Work, until a forked child collects them.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))] if call.plan.is_on_nccl else []
        if not any(frame.f_code is private.backward_code() for frame in frames):  # no nested pass, nor the caller's own
            self._calls[call] = all(frame.f_globals["__name__"].startswith("rankwatch") for frame in frames)

    def _before_callbacks(self, current: int, calls: dict[TrackedCall, bool]) -> None:
        self._works.unpin()
        # On the host, whoever holds a Work waits through it, and is seen doing so.
        launched, is_hooked = list(calls.items()), current == self._hooked_pass
        unheld = [call for call, _ in launched if call.plan.is_on_host and call.probe and call.is_dropped]
        awaited = (call for call, is_native in launched if is_native or (call.gave_its_future and is_hooked))
        waits = [self._works.begin_wait(call) for call in awaited if call.plan.is_on_nccl]
        calls.clear()
        for call in unheld:
            call.waiting()
        after = self._recorder.shield(self._after_callbacks)
        private.at_end_of_backward(lambda: after(unheld, waits))

    def _after_callbacks(self, on_host: list[TrackedCall], waits: list[After]) -> None:
        for call in on_host:
            call.waited()
            if state := call.poll():
                call.finish(state)
        for waited in waits:
            waited(None, None)
        self.at_end()
