"""Calls between their return and their end: what every adapter tells the recorder of them, and of streams."""

from __future__ import annotations

import itertools
import threading
import weakref
from dataclasses import dataclass, field

from rankwatch.journal.layout import Record
from rankwatch.record import cuda
from rankwatch.record.recorder import After, GroupHandle, Probe, Recorder
from rankwatch.task import State

_FEWEST_EVENTS = 1024
_event_numbers = itertools.count(1)


@dataclass(eq=False)
class InFlight:
    """The tasks that start and end together: one call's, a batch's or a graph's.

    flight = InFlight(recorder, [recorder.begin(group, "nccl", call, stream=stream)])
    ...  # the framework's call
    flight.launched(fence=stream)
    """

    recorder: Recorder
    records: list[Record] = field(default_factory=list)
    first: Record | None = None
    """Of a batch, the task that was begun first. It is not among `records` if the collectives API has claimed it."""

    @property
    def is_open(self) -> bool:
        return any(record.is_open for record in self.records)

    def launched(self, probe: Probe | None = None, *, fence: int = 0) -> None:
        """The backend has taken them. `fence` is the stream of a synchronous call, whose later work runs after it.

        A device spins in a collective until it ends, and its host may wait for the whole device, unseen. So one whose
        end will be seen counts as waited for at once. A message may be posted long before it is needed.
        """
        for record in self.records:
            is_awaited = fence or (probe and record.stream and record.call.op not in ("send", "recv"))
            self.recorder.started(record, probe, waits_seen=not is_awaited, fence=fence)

    def wait(self, *, stream: int = 0, blocks: bool = True, timed: bool = False) -> After:
        """A thread is about to wait for them, or to make `stream` do so. What it returns takes the outcome.

        On the host they have ended once the wait has. On a device only events and probes show that.
        """
        recorder, records = self.recorder, self.records
        for record in records:
            if stream and recorder.writer:
                recorder.writer.ordering(record, stream)
            if blocks:
                recorder.waiting(record, timed=timed)

        def after(_result: object, error: BaseException | None) -> None:
            for record in records:
                # On a device, a wait that runs out aborts the communicator.
                if error is not None and (record.stream or not timed):
                    recorder.fail(record, error)
                elif error is None and not record.stream:
                    recorder.finish(record)
                else:
                    recorder.waited(record, fence=stream)

        return after

    def expect_unseen_wait(self) -> None:
        for record in self.records:
            self.recorder.expect_unseen_wait(record)

    def fail(self, error: BaseException) -> None:
        for record in self.records:
            self.recorder.fail(record, error)


class Batches:
    """The batch that each thread has open. NCCL launches it at its outermost end, whichever groups its calls are on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[int, tuple[InFlight, int]] = {}

    @property
    def any_is_open(self) -> bool:
        return bool(self._open)

    def current(self) -> InFlight | None:
        found = self._open.get(threading.get_ident()) if self._open else None
        return found[0] if found else None

    def start(self, *_args: object, **_kwargs: object) -> After:
        """An observer of the framework's function that opens one."""

        def after(_result: object, error: BaseException | None) -> None:
            if error is None:
                batch, depth = self._open.get(threading.get_ident()) or (InFlight(self._recorder), 0)
                self._open[threading.get_ident()] = (batch, depth + 1)

        return after

    def add(self, batch: InFlight, record: Record) -> None:
        """A call of the batch has returned."""
        batch.records.append(record)
        self._recorder.started(record, None if record.is_followed else _not_yet, waits_seen=True)

    def end(self) -> InFlight | None:
        """The batch that is about to be launched. That blocks the host while NCCL connects to peers that are new."""
        batch, depth = self._open.pop(threading.get_ident(), (None, 1))
        if batch and depth > 1:
            self._open[threading.get_ident()] = (batch, depth - 1)
        elif batch and batch.records:
            for record in batch.records:
                self._recorder.waiting(record)
            return batch
        return None


def _not_yet() -> None:
    """A probe that keeps a task open until its batch is launched."""


class Streams:
    """What a job does to its device's streams, apart from its calls."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Not by its address, which a new event that was never recorded may get.
        # And in no WeakKeyDictionary: what a signal handler raises in its callback is lost.
        self._numbers: dict[int, tuple[weakref.ref[object], int]] = {}
        self._tidy_at = _FEWEST_EVENTS

    def _number(self, event: object) -> int:
        reference, number = self._numbers.get(id(event), (None, 0))
        return number if reference and reference() is event else 0

    def record_event(self, event: object, stream: int) -> None:
        if writer := self._recorder.writer:
            if len(self._numbers) > self._tidy_at:
                self._numbers = {key: known for key, known in self._numbers.copy().items() if known[0]() is not None}
                self._tidy_at = _FEWEST_EVENTS + 2 * len(self._numbers)
            number = self._number(event) or next(_event_numbers)
            self._numbers[id(event)] = (weakref.ref(event), number)
            writer.record_event(number, stream)

    def wait_event(self, event: object, stream: int) -> None:
        """The stream's later work runs after the calls that the event's stream waited for when it was recorded."""
        if (writer := self._recorder.writer) and (number := self._number(event)):
            writer.wait_event(number, stream)

    def abort(self, group: GroupHandle, *, failed: bool) -> None:
        """The group's kernels are about to be freed, after which their events pass as if the calls had finished."""
        if writer := self._recorder.writer:
            writer.end_group(group.number, State.FAILED if failed else State.UNOBSERVED)

    def capture(self, *, begins: bool) -> None:
        """A capture of a graph begins or has ended. Polling goes on meanwhile, where that does not break it."""
        recorder, runtime = self._recorder, cuda.runtime()
        if not (runtime and runtime.can_poll_during_capture):
            (recorder.monitor.pause if begins else recorder.monitor.resume)()
            recorder.follow_device()
            if recorder.writer:
                recorder.writer.pause(1 if begins else -1)
