"""The ring of a journal, from the rank's side. The caller holds a lock; nothing here makes a system call per task."""

from __future__ import annotations

import mmap
import posix
import zlib
from dataclasses import dataclass

from rankwatch.journal import files, layout
from rankwatch.journal.layout import PACKED_HEAD, PROGRESS, PULSE, SLOT, EncodedCall, Record
from rankwatch.journal.notes import NotesWriter
from rankwatch.task import OPEN

TAGGED_CHANNELS = layout.CHANNELS - 1024
"""Tags are the one kind of channel that a job can make without end. They leave room for the others."""

_PROGRESS = slice(layout.PROGRESS_AT, layout.PROGRESS_AT + PROGRESS.size)


def create(path: str) -> mmap.mmap:
    """An empty ring, at revision 1. It is real zeros: a store into a hole dies with SIGBUS when the disk is full."""
    draft = path + ".new"
    try:
        with files.opened(draft, files.NEW) as file:
            files.write_all(file, layout.IDENTITY.pack(layout.MAGIC, layout.FORMAT).ljust(layout.RING_SIZE, b"\0"))
            ring = mmap.mmap(file, layout.RING_SIZE)
    except OSError:
        files.remove(draft)
        raise
    ring[_PROGRESS] = PROGRESS.pack(1, 0, 0, 0, 0)
    pulse(ring, 0.0, 0, -1)
    posix.rename(draft, path)
    return ring


def pulse(ring: mmap.mmap, polled_at: float, revision: int, free_threads: int) -> None:
    """Write when the monitor last polled, and how many threads were free at that revision, or -1."""
    ring[layout.PULSE_AT : layout.PULSE_AT + PULSE.size] = PULSE.pack(polled_at, revision, free_threads)


def device_pulse(ring: mmap.mmap, polled_at: float, error: int) -> None:
    """Write when the device was last polled, and the CUDA error with which it has faulted, or 0."""
    ring[layout.DEVICE_AT : layout.DEVICE_AT + layout.DEVICE.size] = layout.DEVICE.pack(polled_at, error)


@dataclass(slots=True)
class _Counter:
    place: int
    seq: int = 0
    digest: int = 0
    accepted: int = 0


class RingWriter:
    """Numbers tasks, and writes them to the ring's slots."""

    def __init__(self, ring: mmap.mmap, notes: NotesWriter) -> None:
        self.revision = 1
        self.issued = 0
        self._map = ring
        self._notes = notes
        self._flags = 0
        self._counters: dict[bytes, _Counter] = {}
        self._owners = [0] * layout.SLOTS  # by index: a record would keep its call's splits alive
        self._is_open = [False] * layout.SLOTS
        self._next_slot = 0
        self._next_split = 0

    def add(self, record: Record, encoded: EncodedCall) -> None:
        """Give a new task its index, its sequence number and a slot. `update` writes it there."""
        record.index = self.issued = self.issued + 1
        record.arguments, record.channel = encoded.arguments, encoded.channel
        if encoded.channel and (counter := self._counters.get(encoded.channel) or self._open_channel(encoded)):
            record.previous_digest = counter.digest
            record.seq = counter.seq = counter.seq + 1
            record.digest = counter.digest = zlib.crc32(encoded.signature, counter.digest)
        if encoded.splits or record.labels:
            self._store_extras(record, layout.pack_extras(record.labels, encoded.splits))
        record.slot = self._free_slot()
        self._owners[record.slot] = record.index

    def update(self, record: Record) -> None:
        """Write a task to its slot, unless a later one has taken that."""
        if self._owners[record.slot] == record.index:
            self._is_open[record.slot] = record.state in OPEN
            at = layout.SLOTS_AT + record.slot * SLOT.size
            self._map[at : at + SLOT.size] = record.pack()
        self.publish()

    def accept(self, record: Record) -> None:
        """Move the channel's head. It waits for the backend's consent, so that a head is never taken back."""
        if record.seq:
            counter = self._counters[record.channel]
            if record.seq > counter.accepted:
                counter.accepted = record.seq
                self._write_head(record.channel, counter.place, record.seq, record.digest)

    def retract(self, record: Record) -> bool:
        """Take back a refused call's number. False where a later call has been numbered since."""
        seq, record.seq = record.seq, 0
        if seq:
            counter = self._counters[record.channel]
            if counter.seq != seq:
                return False
            counter.seq, counter.digest = seq - 1, record.previous_digest
        return True

    def give_up(self) -> None:
        """Mark the journal as one whose recording has stopped."""
        self._flags |= layout.GAVE_UP
        self.publish()

    def publish(self) -> None:
        """Raise the revision, which tells readers that something has changed."""
        self.revision = revision = self.revision + 1
        self._map[_PROGRESS] = PROGRESS.pack(revision, self.issued, self._notes.size, len(self._counters), self._flags)

    def _open_channel(self, encoded: EncodedCall) -> _Counter | None:
        place = len(self._counters)
        if place >= (TAGGED_CHANNELS if encoded.is_tagged else layout.CHANNELS):
            self._flags |= layout.OVERFLOWED
            return None
        self._write_head(encoded.channel, place, 0, 0)
        return self._counters.setdefault(encoded.channel, _Counter(place))

    def _write_head(self, channel: bytes, place: int, seq: int, digest: int) -> None:
        at = layout.HEADS_AT + place * PACKED_HEAD.size
        self._map[at : at + PACKED_HEAD.size] = PACKED_HEAD.pack(channel, seq, digest)

    def _store_extras(self, record: Record, packed: bytes) -> None:
        if len(packed) <= layout.SPLITS_SIZE:
            start = self._next_split if self._next_split + len(packed) <= layout.SPLITS_SIZE else 0
            self._next_split = start + len(packed)
            self._map[layout.SPLITS_AT + start : layout.SPLITS_AT + self._next_split] = packed
            record.splits = (start, len(packed), zlib.crc32(packed))

    def _free_slot(self) -> int:
        """The ring steps over unfinished tasks. Only when it is nearly all unfinished is one of them lost."""
        slot = self._next_slot
        for _ in range(layout.SLOTS):
            if not self._is_open[slot]:
                break
            slot = (slot + 1) % layout.SLOTS
        else:
            slot = self._drop_newest()
        self._next_slot = (slot + 1) % layout.SLOTS
        return slot

    def _drop_newest(self) -> int:
        """Others wait at the oldest tasks. Freeing a stretch keeps the search from running for every call."""
        dropped = sorted(range(layout.SLOTS), key=self._owners.__getitem__)[-layout.SLOTS // 4 :]
        for slot in dropped:
            self._owners[slot], self._is_open[slot] = 0, False
            at = layout.SLOTS_AT + slot * SLOT.size
            self._map[at : at + SLOT.size] = bytes(SLOT.size)
        return dropped[0]
