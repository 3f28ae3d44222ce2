"""Each step in a task's life, as one write to the ring. Its twin `compiled/writer.h` writes the same bytes."""

from __future__ import annotations

import mmap
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from rankwatch.journal import writer
from rankwatch.journal.layout import BLOCKED, HOLDS_STREAM, MAIN_THREAD, MEASURED, QUEUED, TIMED, EncodedCall, Record
from rankwatch.journal.notes import NotesWriter
from rankwatch.record import cuda, labels
from rankwatch.record.events import EventTracker
from rankwatch.record.order import StreamOrder
from rankwatch.task import OPEN, State, is_sampled

SiteOf = Callable[[FrameType | None, FrameType | None], int | None]

_ISSUED, _STARTED, _UNOBSERVED = State.ISSUED, State.STARTED, State.UNOBSERVED  # an enum's members are slow to read


class TaskWriter(writer.RingWriter):
    """Writes tasks to the ring, and follows those on a device. Arguments are positional.

    The methods that it inherits need the lock held. No event is recorded under it, as a full queue blocks that.
    """

    def __init__(
        self,
        ring: mmap.mmap,
        notes: NotesWriter,
        clock: Callable[[], float],
        site_of: SiteOf,
        main_thread: int,
        lock: AbstractContextManager[object],
    ) -> None:
        super().__init__(ring, notes)
        self.last_call = 0
        self._clock = clock
        self._site_of = site_of
        self._main_thread = main_thread
        self._lock = lock
        self._waiting: dict[Record, int] = {}
        self._order = StreamOrder()
        self._events: EventTracker | None = None
        self._successor: TaskWriter | None = None

    # Tasks

    def begin(
        self, encoded: EncodedCall, flags: int, stream: int, on_behalf_of: FrameType | None, first: Record | None, /
    ) -> Record:
        """Write a new task. `first` is the task with which the device launches this one."""
        now, ident = self._clock(), threading.get_ident()
        site = self._site_of(sys._getframe(1), on_behalf_of) or 0
        own_flags = flags | BLOCKED | (MAIN_THREAD if ident == self._main_thread else 0)
        thread = threading.get_native_id()
        record = Record(
            encoded.world, encoded.group, encoded.backend, encoded.call, site, now, thread, own_flags, stream
        )
        record.awaited_at = record.changed_at = now
        record.labels = labels.current.packed
        with self._lock:
            if self._successor:
                return self._successor.begin(encoded, flags, stream, on_behalf_of, None)
            self._waiting[record] = ident
            self.add(record, encoded)
            if not encoded.is_teardown:
                self.last_call = record.index
            if stream:
                launch = first and first.launch
                record.launch = launch or self._order.launch(record.index, stream, encoded.communicator)
                if self._events and self._events.add(record, encoded.is_measurable and is_sampled(record.seq)):
                    record.is_followed = True
                    record.flags |= QUEUED
            self.update(record)
        if self._events and record.launch:
            self._events.mark_start(record.launch, stream)
        return record

    def start(self, record: Record, is_observed: bool, waits_seen: bool, fence: int, /) -> bool:
        """Mark it as started, and return whether it was open. `fence` is a stream whose later work waits for it."""
        with self._lock:
            if record.state not in OPEN:
                return False
            if waits_seen:
                record.awaited_at = 0.0
            self._change(record, _STARTED if is_observed or record.is_followed else _UNOBSERVED, fence)
        if fence and self._events and record.launch:
            self._events.mark_end(record.launch, fence, is_sync=True)
        return True

    def expect_unseen_wait(self, record: Record, /) -> None:
        """Take the task to be waited for from now on."""
        with self._lock:
            if not record.awaited_at:
                record.awaited_at = self._clock()
                self.update(record)

    def waiting(self, record: Record, flags: int, /) -> None:
        """This thread is about to wait for the task."""
        with self._lock:
            if not record.is_over:
                ident = self._waiting[record] = threading.get_ident()
                record.thread = threading.get_native_id()
                flags |= BLOCKED | (MAIN_THREAD if ident == self._main_thread else 0)
                record.flags = record.flags & ~(TIMED | MAIN_THREAD) | flags
                record.awaited_at = record.awaited_at or self._clock()
                self.update(record)

    def ordering(self, record: Record, stream: int, /) -> None:
        """A stream is about to be made to wait for it."""
        if self._events and record.launch:
            self._events.mark_wait(record.launch, stream)

    def waited(self, record: Record, fence: int, /) -> None:
        """A wait for the task is over. `fence` is a stream that it has ordered after the task."""
        with self._lock:
            if record in self._waiting or (fence and not record.is_over):
                self._change(record, record.state, fence)
        if fence and self._events and record.launch:
            self._events.mark_end(record.launch, fence, is_sync=False)

    def finish(self, record: Record, state: State, /) -> bool:
        """End a task, and return whether it was open."""
        if state is State.FAILED and self._events and record.launch:
            self._events.check_device()
            self._pulse()
        with self._lock:
            was_open = record.state in OPEN
            if was_open or record.state is _UNOBSERVED:
                self._change(record, state, 0)
        return was_open

    def reached(self, record: Record, seconds: float | None, /) -> None:
        """Its stream has got to it. `seconds` is how long it then ran, by the device's clock."""
        with self._lock:
            if seconds is not None:
                record.started_at, record.flags = record.changed_at - seconds, record.flags | MEASURED
            elif not record.started_at:
                record.started_at = self._clock() if record.is_open else record.changed_at
            record.flags &= ~QUEUED
            self.update(record)

    def waits(self) -> list[tuple[Record, int]]:
        """Each task that a thread is blocked on, with that thread's ident."""
        return list(self._waiting.copy().items())

    def note_wait_site(self, record: Record, site: int, /) -> None:
        """Note where a thread waits for the task."""
        with self._lock:
            if record in self._waiting:
                record.wait_site = site
                self.update(record)

    def _change(self, record: Record, state: State, fence: int) -> None:
        if fence and record.launch:
            self._order.hold(fence, record.launch)
            record.flags |= HOLDS_STREAM
            record.awaited_at = record.awaited_at or self._clock()
        if record.state is _ISSUED:
            self.accept(record)
        if state is not record.state:
            record.state, record.changed_at = state, self._clock()
        record.flags &= ~BLOCKED
        self._waiting.pop(record, None)
        self.update(record)

    # The device

    def record_event(self, event: int, stream: int, /) -> None:
        """The job has recorded an event of its own. Any number that is the event's alone names it."""
        with self._lock:
            self._order.record_event(event, stream)

    def wait_event(self, event: int, stream: int, /) -> None:
        """The job has made a stream wait for an event of its own."""
        with self._lock:
            self._order.wait_event(event, stream)

    def use_runtime(self, runtime: cuda.Runtime, /) -> None:
        """Follow launches by this runtime's events from now on."""
        self._events = self._events or EventTracker(runtime, self)

    def end_group(self, group: int, state: State, /) -> None:
        """End a group's launches. An abort frees their kernels, after which their events pass as if they had run."""
        if self._events:
            self._events.end_group(group, state)

    def poll(self) -> tuple[str, int] | None:
        """Look at the device. Return the function and the code of a CUDA error that has ended all looking."""
        if self._events is None:
            return None
        self._events.poll()
        self._pulse()
        error = self._events.error
        return (error.function, error.code) if error else None

    def pause(self, change: int, /) -> None:
        """Return once no poll runs. None queries the device while the changes add up to more than 0."""
        if self._events:
            with self._events.polling:
                self._events.pauses += change

    def stop(self) -> None:
        """The process is ending. This writer polls only when it is told to, so there is nothing to stop."""

    def note_terminate(self, dump: bytes, /) -> None:
        """Have a C++ exception that aborts the process noted in that file. Only native code can."""

    def _pulse(self) -> None:
        assert self._events
        error = self._events.error
        if not self._events.pauses and not self._successor:
            writer.device_pulse(self._map, self._clock(), error.code if error and error.code in cuda.STICKY else 0)

    # The switch to the compiled writer

    def hand_over(self, make: Callable[[tuple[int, int, int]], TaskWriter]) -> TaskWriter | None:
        """If no task is open, have another writer go on from its last call, its next slot and its next extras."""
        if self._events and not self._waiting:
            if self._events.error or self._events.pauses or not self._events.polling.acquire(blocking=False):
                return None
            try:
                self._events.poll(may_set_device=False)
            finally:
                self._events.polling.release()
        with self._lock:
            if not (self._successor or self._waiting or any(self._is_open)):
                self._successor = make((self.last_call, self._next_slot, self._next_split))
                self._map = mmap.mmap(-1, len(self._map))  # for the threads that still hold this writer
        return self._successor
