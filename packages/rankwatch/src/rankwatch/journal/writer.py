"""The ring of a journal, from the rank's side. The caller holds a lock; nothing here makes a system call per task."""

from __future__ import annotations

import mmap
import os
import zlib
from dataclasses import dataclass

from rankwatch import ops
from rankwatch.journal import layout
from rankwatch.journal.layout import HEAD, PROGRESS, PULSE, SLOT, Record
from rankwatch.journal.notes import NotesWriter
from rankwatch.task import CommTask, route

# Tags are the one kind of channel that a job can make without end. They leave room for the others.
_TAGGED_CHANNELS = layout.CHANNELS - 1024

_Key = tuple[int, str, int, int, int]


@dataclass(slots=True)
class _Counter:
    place: int
    seq: int = 0
    digest: int = 0
    accepted: int = 0


class RingWriter:
    def __init__(self, path: str, notes: NotesWriter) -> None:
        self.revision = 0
        self.issued = 0
        self._notes = notes
        self._flags = 0
        self._counters: dict[_Key, _Counter] = {}
        self._owners: list[Record | None] = [None] * layout.SLOTS
        self._next_slot = 0
        self._next_split = 0
        # Real zeros, not a sparse file: a store into a hole dies with SIGBUS when the disk is full.
        draft = path + ".new"
        try:
            with open(draft, "x+b") as file:
                file.write(layout.IDENTITY.pack(layout.MAGIC, layout.FORMAT).ljust(layout.RING_SIZE, b"\0"))
                file.flush()
                self._map = mmap.mmap(file.fileno(), layout.RING_SIZE)
        except OSError:
            if os.path.exists(draft):
                os.unlink(draft)
            raise
        self.publish()
        self.pulse(0.0, 0, -1)
        os.rename(draft, path)

    def add(self, record: Record, numbered: bool) -> None:
        """Give a new task its index, its sequence number and a slot."""
        self.issued += 1
        record.index = self.issued
        if numbered and (counter := self._counter(record)):
            record.previous_digest = counter.digest
            record.seq = counter.seq = counter.seq + 1
            record.digest = counter.digest = zlib.crc32(ops.signature(record.call).encode(), counter.digest)
        if record.call.send_splits or record.labels:
            self._store_extras(record)
        record.slot = self._free_slot()
        self._owners[record.slot] = record
        self.update(record)

    def update(self, record: Record) -> None:
        if self._owners[record.slot] is record:
            at = layout.SLOTS_AT + record.slot * SLOT.size
            self._map[at : at + SLOT.size] = record.pack()
        self.publish()

    def accept(self, record: Record) -> None:
        """Move the channel's head. It waits for the backend's consent, so that a head is never taken back."""
        if record.seq:
            key = self._key(record)
            counter = self._counters[key]
            if record.seq > counter.accepted:
                counter.accepted = record.seq
                self._write_head(key, counter.place, record.seq, record.digest)

    def retract(self, record: Record) -> bool:
        """Take back a refused call's number. False where a later call has been numbered since."""
        seq, record.seq = record.seq, 0
        if seq:
            counter = self._counters[self._key(record)]
            if counter.seq != seq:
                return False
            counter.seq, counter.digest = seq - 1, record.previous_digest
        return True

    def give_up(self) -> None:
        self._flags |= layout.GAVE_UP
        self.publish()

    def publish(self) -> None:
        self.revision += 1
        block = PROGRESS.pack(self.revision, self.issued, self._notes.size, len(self._counters), self._flags)
        self._map[layout.PROGRESS_AT : layout.PROGRESS_AT + PROGRESS.size] = block

    def pulse(self, polled_at: float, revision: int, free_threads: int) -> None:
        self._map[layout.PULSE_AT : layout.PULSE_AT + PULSE.size] = PULSE.pack(polled_at, revision, free_threads)

    def task(self, record: Record) -> CommTask:
        fields = SLOT.unpack(record.pack())
        assert fields is not None
        return self._notes.tables.task(fields, memoryview(self._map)[layout.SPLITS_AT :])

    def _key(self, record: Record) -> _Key:
        call = record.call
        rank = self._notes.tables.ranks[record.world]
        return (record.group, record.backend, *route(rank, call.op, call.peer, call.tag))

    def _counter(self, record: Record) -> _Counter | None:
        key = self._key(record)
        counter = self._counters.get(key)
        if counter is None:
            place = len(self._counters)
            if place >= (_TAGGED_CHANNELS if record.call.tag else layout.CHANNELS):
                self._flags |= layout.OVERFLOWED
                return None
            self._write_head(key, place, 0, 0)
            counter = self._counters[key] = _Counter(place)
        return counter

    def _write_head(self, key: _Key, place: int, seq: int, digest: int) -> None:
        at = layout.HEADS_AT + place * HEAD.size
        self._map[at : at + HEAD.size] = HEAD.pack(key[0], key[1].encode(), *key[2:], seq, digest)

    def _store_extras(self, record: Record) -> None:
        packed = layout.pack_extras(record.call, record.labels)
        if len(packed) <= layout.SPLITS_SIZE:
            start = self._next_split if self._next_split + len(packed) <= layout.SPLITS_SIZE else 0
            self._next_split = start + len(packed)
            self._map[layout.SPLITS_AT + start : layout.SPLITS_AT + self._next_split] = packed
            record.splits = (start, len(packed), zlib.crc32(packed))

    def _free_slot(self) -> int:
        """The ring steps over unfinished tasks. Only when it is nearly all unfinished is one of them lost."""
        slot = self._next_slot
        for _ in range(layout.SLOTS):
            owner = self._owners[slot]
            if owner is None or not owner.is_open:
                break
            slot = (slot + 1) % layout.SLOTS
        else:
            slot = self._drop_newest()
        self._next_slot = (slot + 1) % layout.SLOTS
        return slot

    def _drop_newest(self) -> int:
        """Others wait at the oldest tasks. Freeing a stretch keeps the search from running for every call."""
        open_tasks = sorted((owner for owner in self._owners if owner), key=lambda owner: owner.index)
        dropped = open_tasks[-layout.SLOTS // 4 :]
        for owner in dropped:
            self._owners[owner.slot] = None
            at = layout.SLOTS_AT + owner.slot * SLOT.size
            self._map[at : at + SLOT.size] = bytes(SLOT.size)
        return dropped[0].slot
