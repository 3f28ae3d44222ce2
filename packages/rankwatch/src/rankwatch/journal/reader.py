"""Reading a journal from outside, at any instant, while its rank writes or after it is dead."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rankwatch.journal import fences, layout, spool
from rankwatch.journal.layout import BOOKMARK, DEVICE, HEAD, IDENTITY, PROGRESS, PULSE, SLOT, Block
from rankwatch.journal.notes import Notes
from rankwatch.snapshot import Bookmark, Head, History
from rankwatch.task import Channel, CommTask, State

_TRIES = 4
_STRIDE = 64
_EMPTY_SLOT = bytes(SLOT.size)


@dataclass(frozen=True)
class Ring:
    """One reading of a ring."""

    revision: int = 0
    issued: int = 0
    tasks: tuple[CommTask, ...] = ()
    heads: dict[int, dict[Channel, Head]] = field(default_factory=dict)
    """By world."""
    gave_up: bool = False
    overflowed: bool = False
    polled_at: float = 0.0
    free_threads: int | None = None
    device_error: int = 0
    damage: str = ""
    header: bytes = b""
    body: bytes = b""


class JournalReader:
    """Follows one process's journal. `read` decodes only what has changed since the last call."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.notes = Notes()
        self.ring = Ring()
        self._notes_path = folder / f"{name}{spool.NOTES}"
        self._ring_path = folder / f"{name}{spool.RING}"
        self._tasks: dict[int, CommTask] = {}
        self._fences: dict[int, fences.Fence] | None = None
        self._heads: dict[int, tuple[int, Channel, Head]] = {}
        self._histories: dict[int | None, History] = {}
        self._notes_wanted = 0
        self._mark: tuple[Any, ...] | None = None

    @property
    def damage(self) -> list[str]:
        """What is wrong with its files, each named."""
        notes = self.notes.damage or ("is cut short" if len(self.notes.data) < self._notes_wanted else "")
        found = ((self._notes_path.name, notes), (self._ring_path.name, self.ring.damage))
        return [f"journal {name} {what}" for name, what in found if what]

    def read(self, *, afresh: bool = False) -> None:
        """Read what has changed. `afresh` is for a rank that has ended, perhaps before it announced a write."""
        self._read_notes()
        try:
            with open(self._ring_path, "rb", buffering=0) as file:
                self._read_ring(file.fileno(), afresh)
        except OSError as error:
            if self.notes.joins or not isinstance(error, FileNotFoundError):
                self.ring = replace(self.ring, damage=f"cannot be read: {error.strerror}")

    def files(self) -> dict[str, tuple[bytes, ...]]:
        """The bytes behind the last reading, by file name. They are in parts, so that nothing is copied."""
        ring = {self._ring_path.name: (self.ring.header, self.ring.body)} if self.ring.header else {}
        return {self._notes_path.name: (self.notes.data,), **ring}

    def history(self, world: int | None) -> History:
        """The tasks of one world, as of the last reading."""
        if world not in self._histories:
            self._histories[world] = History(task for task in self.ring.tasks if task.world == world)
        return self._histories[world]

    def bookmark(self, world: int | None) -> Bookmark | None:
        """The process's last bookmark, if it belongs to that world."""
        plan = self.notes.plans.get(self._mark[0]) if self._mark else None
        if not self._mark or not plan or plan.world != world or self.ring.gave_up:
            return None
        return Bookmark(plan.topic, plan.text, plan.ranks, self._mark[2:], self._mark[1])

    def release(self) -> None:
        """Forget the tasks of a journal that will not be judged again."""
        self.ring, self._tasks, self._heads, self._histories = Ring(), {}, {}, {}
        self.notes = Notes(self.notes.process, self.notes.joins, exit=self.notes.exit)

    def _read_notes(self) -> None:
        try:
            size = os.stat(self._notes_path).st_size
            if size > layout.NOTES_LIMIT:
                self.notes.damage = f"is larger than {layout.NOTES_LIMIT >> 20} MB"
            elif size > len(self.notes.data):
                with open(self._notes_path, "rb") as file:
                    file.seek(len(self.notes.data))
                    self.notes.extend(file.read())
        except OSError as error:
            self.notes.damage = f"cannot be read: {error.strerror}"

    def _read_ring(self, file: int, afresh: bool) -> None:
        identity = IDENTITY.unpack(os.pread(file, IDENTITY.size, 0))
        if not identity or identity[0] != layout.MAGIC or identity[1] not in layout.FORMATS:
            what = f"has format {identity[1]}; upgrade rankwatch" if identity else "has no valid header"
            self.ring = replace(self.ring, damage=what)
            return
        # The header first: whatever it announces was written before it, and so is in what is read next.
        progress_bytes, progress = _whole(file, PROGRESS, layout.PROGRESS_AT)
        pulse_bytes, pulse = _whole(file, PULSE, layout.PULSE_AT)
        device_bytes, device = _whole(file, DEVICE, layout.DEVICE_AT)
        revision, issued, self._notes_wanted, channels, flags = progress or (0, 0, 0, layout.CHANNELS, 0)
        polled_at, counted_at, free_threads = pulse or (0.0, 0, -1)
        polled_at, device_error = device or (polled_at, 0)
        if identity[1] <= fences.LAST_FORMAT and self._fences is None:
            self._fences = {}
        if afresh or self.ring.damage or not progress or revision != self.ring.revision:
            self.ring = self._read_body(file, min(channels, layout.CHANNELS), bool(flags & layout.GAVE_UP))
            self._histories = {}
        header = (IDENTITY.pack(*identity) + self._read_mark(file)).ljust(layout.PROGRESS_AT, b"\0") + progress_bytes
        header = (header.ljust(layout.PULSE_AT, b"\0") + pulse_bytes).ljust(layout.DEVICE_AT, b"\0") + device_bytes
        self.ring = replace(
            self.ring,
            revision=revision,
            issued=issued,
            overflowed=bool(flags & layout.OVERFLOWED),
            polled_at=polled_at,
            free_threads=free_threads if counted_at == revision and free_threads >= 0 else None,
            damage=self.ring.damage or ("" if progress else "has a damaged header"),
            device_error=device_error,
            header=header.ljust(layout.HEADS_AT, b"\0"),
        )

    def _read_mark(self, file: int) -> bytes:
        if not self.notes.plans:
            return b""
        data, self._mark = _whole(file, BOOKMARK, layout.BOOKMARK_AT)
        if self._mark and self._mark[0] > len(self.notes.plans):
            self._read_notes()
        return data

    def _read_body(self, file: int, channels: int, gave_up: bool) -> Ring:
        body = bytearray(os.pread(file, layout.RING_SIZE - layout.HEADS_AT, layout.HEADS_AT))
        before = b"" if self.ring.damage else self.ring.body
        heads = dict(_changed(file, body, before, HEAD, layout.HEADS_AT, layout.CHANNELS))
        slots = dict(_changed(file, body, before, SLOT, layout.SLOTS_AT, layout.SLOTS))
        self._read_notes()  # again: a task's group and call site are noted just before it
        tables, splits = self.notes.tables, memoryview(body)[layout.SPLITS_AT - layout.HEADS_AT :]
        bad = 0
        for place, fields in heads.items():
            self._heads.pop(place, None)
            if fields and fields[0] in tables.groups:
                channel = Channel(tables.groups[fields[0]].key, layout.name(fields[1]), *fields[2:5])
                self._heads[place] = (self.notes.group_worlds[fields[0]], channel, Head(*fields[5:]))
        for place, fields in slots.items():
            self._tasks.pop(place, None)
            try:
                if fields and self._fences is not None:
                    fields, self._fences[place] = fences.take(fields)
                if fields:
                    self._tasks[place] = tables.task(fields, splits)
            except LookupError:
                bad += 1
            bad += fields is None
        bad += sum(place not in self._heads for place in range(channels))
        by_world: dict[int, dict[Channel, Head]] = {}
        for world, channel, head in self._heads.values():
            by_world.setdefault(world, {})[channel] = head
        tasks = sorted(self._tasks.values(), key=lambda task: task.index)
        if self._fences is not None:
            tasks = fences.upgrade(tasks, {task.index: self._fences[place] for place, task in self._tasks.items()})
        if gave_up:
            tasks = [_unobserved(task) for task in tasks]
        short = len(body) < layout.RING_SIZE - layout.HEADS_AT
        damage = "is cut short" if short else f"has {bad} unreadable records" if bad else ""
        return Ring(tasks=tuple(tasks), heads=by_world, gave_up=gave_up, damage=damage, body=bytes(body))


def _unobserved(task: CommTask) -> CommTask:
    """The last word of a recorder that gave up is not the state of the task today."""
    if task.state is State.ISSUED:
        task = replace(task, seq=0)
    return replace(task, state=State.UNOBSERVED, blocked=False, awaited_at=None) if task.is_open else task


def _whole(file: int, block: Block, at: int) -> tuple[bytes, tuple[Any, ...] | None]:
    for _ in range(_TRIES):
        data = os.pread(file, block.size, at)
        if (fields := block.unpack(data)) or not any(data):
            break
    return data, fields


def _changed(
    file: int, body: bytearray, before: bytes, block: Block, table_at: int, length: int
) -> Iterator[tuple[int, tuple[Any, ...] | None]]:
    """Yield the records that differ from the last reading: () if empty, None if bad. Mends torn ones in `body`."""
    start = table_at - layout.HEADS_AT
    for first in range(0, length, _STRIDE):
        stretch = slice(start + first * block.size, start + (first + _STRIDE) * block.size)
        if body[stretch] == (before[stretch] if before else bytes(_STRIDE * block.size)):
            continue
        for place in range(first, first + _STRIDE):
            at = start + place * block.size
            data = bytes(body[at : at + block.size])
            if len(data) < block.size or data == before[at : at + block.size]:
                continue
            if data == _EMPTY_SLOT[: block.size]:
                yield place, ()
            elif fields := block.unpack(data):
                yield place, fields
            else:
                data, fields = _whole(file, block, layout.HEADS_AT + at)
                body[at : at + len(data)] = data
                yield place, fields
