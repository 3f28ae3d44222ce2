"""Each step in a task's life, as one write to the ring. Its twin `compiled/ledger.cpp` writes the same bytes."""

from __future__ import annotations

import mmap
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from rankwatch.journal.layout import BATCHED, BLOCKED, MAIN_THREAD, Form, Record
from rankwatch.journal.notes import NotesWriter
from rankwatch.journal.writer import RingWriter
from rankwatch.record import labels
from rankwatch.task import OPEN, State

SiteOf = Callable[[FrameType | None, FrameType | None], int | None]

_ISSUED, _STARTED, _UNOBSERVED = State.ISSUED, State.STARTED, State.UNOBSERVED  # an enum's members are slow to read


class Ledger(RingWriter):
    """Arguments are positional. The methods that it inherits need the lock held."""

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

    def begin(self, form: Form, flags: int, stream: int, on_behalf_of: FrameType | None, /) -> Record:
        now, ident = self._clock(), threading.get_ident()
        site = self._site_of(sys._getframe(1), on_behalf_of) or 0
        flags |= BLOCKED | (MAIN_THREAD if ident == self._main_thread else 0)
        thread = threading.get_native_id()
        record = Record(form.world, form.group, form.backend, form.call, site, now, thread, flags, stream)
        record.awaited_at = record.changed_at = now
        record.labels = labels.current.packed
        with self._lock:
            self._waiting[record] = ident
            self.add(record, form)
            if not form.is_teardown:
                self.last_call = record.index
        return record

    def start(self, record: Record, is_observed: bool, waits_seen: bool, fence: int, /) -> bool:
        """Return whether it was open."""
        with self._lock:
            if record.state not in OPEN:
                return False
            if waits_seen:
                record.awaited_at = 0.0
            self._change(record, _STARTED if is_observed else _UNOBSERVED, fence)
        return True

    def expect_unseen_wait(self, record: Record, /) -> None:
        with self._lock:
            if not record.awaited_at:
                record.awaited_at = self._clock()
                self.update(record)

    def waiting(self, record: Record, flags: int, /) -> None:
        with self._lock:
            if record.state in OPEN or record.state is _UNOBSERVED:
                ident = self._waiting[record] = threading.get_ident()
                record.thread = threading.get_native_id()
                flags |= BLOCKED | (MAIN_THREAD if ident == self._main_thread else 0)
                record.flags = record.flags & BATCHED | flags
                record.awaited_at = record.awaited_at or self._clock()
                self.update(record)

    def waited(self, record: Record, fence: int, /) -> None:
        with self._lock:
            if record in self._waiting:
                self._change(record, record.state, fence)

    def finish(self, record: Record, state: State, /) -> bool:
        """Return whether it was open."""
        with self._lock:
            was_open = record.state in OPEN
            if was_open or record.state is _UNOBSERVED:
                self._change(record, state, 0)
        return was_open

    def waits(self) -> list[tuple[Record, int]]:
        """Each task that a thread is blocked on, with that thread's ident."""
        return list(self._waiting.copy().items())

    def note_wait_site(self, record: Record, site: int, /) -> None:
        with self._lock:
            if record in self._waiting:
                record.wait_site = site
                self.update(record)

    def _change(self, record: Record, state: State, fence: int) -> None:
        if fence and not record.fence_stream:
            record.fence_stream, record.fence_index = fence, self.issued + 1
        if record.state is _ISSUED:
            self.accept(record)
        if state is not record.state:
            record.state, record.changed_at = state, self._clock()
        record.flags &= ~BLOCKED
        self._waiting.pop(record, None)
        self.update(record)
