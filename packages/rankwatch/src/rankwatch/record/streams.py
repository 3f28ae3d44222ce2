"""The order that a job puts on its device's streams, apart from its calls."""

from __future__ import annotations

import itertools
import weakref

from rankwatch.record import cuda
from rankwatch.record.groups import GroupHandle
from rankwatch.record.recorder import Recorder
from rankwatch.task import State

_FEWEST_EVENTS = 1024
_event_numbers = itertools.count(1)


class Streams:
    """Tells the recorder of the job's own events, of captures of graphs, and of aborted groups.

    An event is given as CUDA's handle, which is 0 until it is first recorded, or as an object that is safe to refer to
    weakly. torch 2.11's events are not: they leave such a reference pointing to freed memory.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Not by its address, which a new event that was never recorded may get.
        # And in no WeakKeyDictionary: what a signal handler raises in its callback is lost.
        self._numbers: dict[int, tuple[weakref.ref[object], int]] = {}
        self._tidy_at = _FEWEST_EVENTS

    def _number(self, event: object) -> int:
        if isinstance(event, int):
            return event
        reference, number = self._numbers.get(id(event), (None, 0))
        return number if reference and reference() is event else 0

    def _new_number(self, event: object) -> int:
        if len(self._numbers) > self._tidy_at:
            self._numbers = {key: known for key, known in self._numbers.copy().items() if known[0]() is not None}
            self._tidy_at = _FEWEST_EVENTS + 2 * len(self._numbers)
        self._numbers[id(event)] = (weakref.ref(event), number := next(_event_numbers))
        return number

    def record_event(self, event: object, stream: int) -> None:
        """The job has recorded an event of its own on the stream."""
        if writer := self._recorder.journal.writer:
            writer.record_event(self._number(event) or self._new_number(event), stream)

    def wait_event(self, event: object, stream: int) -> None:
        """The stream's later work runs after the calls that the event's stream waited for when it was recorded."""
        if (writer := self._recorder.journal.writer) and (number := self._number(event)):
            writer.wait_event(number, stream)

    def wait_stream(self, other: object, number: int, stream: int) -> None:
        """The stream's later work runs after the present work of the framework's stream `other`, of that number."""
        self.record_event(other, number)
        self.wait_event(other, stream)

    def abort(self, group: GroupHandle, *, failed: bool) -> None:
        """The group's kernels are about to be freed, after which their events pass as if the calls had finished."""
        if writer := self._recorder.journal.writer:
            writer.end_group(group.number, State.FAILED if failed else State.UNOBSERVED)

    def capture(self, *, begins: bool) -> None:
        """A capture of a graph begins or has ended. Polling goes on meanwhile, where that does not break it."""
        recorder, runtime = self._recorder, cuda.runtime()
        if not (runtime and runtime.can_poll_during_capture):
            (recorder.monitor.pause if begins else recorder.monitor.resume)()
            recorder.journal.follow_device()
            if recorder.journal.writer:
                recorder.journal.writer.pause(1 if begins else -1)
