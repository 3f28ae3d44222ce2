"""The world that this process is in, and its groups."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rankwatch.record.guard import not_resumable
from rankwatch.record.hooks import Hooks
from rankwatch.record.journal import Journal
from rankwatch.record.monitor import Monitor
from rankwatch.record.sites import stack_of
from rankwatch.redaction import mask
from rankwatch.task import GroupInfo


@dataclass(frozen=True)
class GroupHandle:
    """A group that has been declared to the recorder."""

    number: int
    world: int
    info: GroupInfo
    rank: int
    """This process's global rank."""


class GroupTable:
    """The open groups of this process's world, whether an adapter or the collectives API has declared them."""

    def __init__(self, journal: Journal, monitor: Monitor, hooks: Hooks) -> None:
        self._journal = journal
        self._monitor = monitor
        self._hooks = hooks
        self._before_join: list[Callable[[], None]] = []
        self._bound: weakref.WeakKeyDictionary[Any, GroupHandle] = weakref.WeakKeyDictionary()
        self.reset()

    def reset(self) -> None:
        """Start again in no world, as a forked child does."""
        self.place: tuple[int, int] | None = None
        """The process's rank and the size of its world."""
        self._open: dict[int, GroupHandle] = {}
        self._default: GroupHandle | None = None
        self._held: set[int] = set()
        self._uncounted: set[int] = set()
        self._generations: Counter[str] = Counter()

    # The world

    @property
    def joined(self) -> bool:
        """Whether the process is in a world."""
        return self.place is not None

    def before_join(self, action: Callable[[], None]) -> Callable[[], None]:
        """Run `action` before each entry into a world, which a launcher never makes. What it returns cancels that."""
        self._before_join.append(action)
        return lambda: self._before_join.remove(action)

    @not_resumable
    def join(self, rendezvous: object, rank: int, size: int) -> None:
        """See `Recorder.join`."""
        journal = self._journal
        journal.announce()
        for action in self._before_join:
            action()
        with journal.lock:
            journal.open()
            if journal.files:
                self._monitor.start()
            self._generations.clear()
            journal.join(rendezvous, rank, size, self._monitor.native_id)
            self.place = (rank, size)
        journal.changed()

    @not_resumable
    def enter(self, rendezvous: object, rank: int, size: int) -> GroupHandle:
        """Join a world, unless the API or an adapter has done so, and return its default group."""
        if self.place != (rank, size):
            for number in self._held & self._open.keys():
                self.stop_counting(self._open[number])
            self._held.clear()
            self.leave()
            self.join(rendezvous, rank, size)
        if self._default is None or not self.is_open(self._default):
            self._default = self.declare("default", range(size))
        return self._default

    @not_resumable
    def leave(self, *, failed: bool = False) -> None:
        """See `Recorder.leave`."""
        journal = self._journal
        if self._held & self._open.keys():
            self.close(*(group for group in self._open.values() if group.number not in self._held))
        elif journal.world is not None:
            if not failed:
                self.close(*self._open.values())
            with journal.lock:
                journal.announce().leave(journal.world, journal.clock(), failed)
                self._open.clear()
                journal.world = self.place = None
            journal.changed()

    # Its groups

    @not_resumable
    def declare(
        self, name: str, members: Iterable[int], ordinal: int | None = None, description: str = "", held: bool = False
    ) -> GroupHandle:
        """See `Recorder.declare`."""
        notes, world, members = self._journal.announce(), self._journal.world, tuple(members)
        assert world is not None
        with self._journal.lock:
            first = GroupInfo(name, members).key
            info = GroupInfo(
                name, members, ordinal, self._generations[first], mask(description), stack_of(sys._getframe())
            )
            self._generations[first] += 1
            handle = GroupHandle(notes.group(world, info), world, info, notes.tables.ranks[world])
            self._open[handle.number] = handle
            if held:
                self._held.add(handle.number)
        if handle.rank in members:
            self._hooks.group_created(info)
        return handle

    def is_open(self, group: GroupHandle) -> bool:
        """Whether the group is of the current world, and has not been closed."""
        return self._open.get(group.number) is group

    @not_resumable
    def close(self, *groups: GroupHandle) -> None:
        """Promise that this rank makes no further call on these groups."""
        journal = self._journal
        assert journal.writer
        with journal.lock:
            closing = [group for group in groups if self._open.pop(group.number, None)]
            journal.announce().close([group.number for group in closing], journal.clock(), journal.issued)
            journal.writer.publish()
        journal.changed()
        for group in closing:
            if group.rank in group.info.members:
                self._hooks.group_destroyed(group.info)

    def stop_counting(self, group: GroupHandle) -> None:
        """Admit that a group carries calls which cannot be seen. Its calls are then compared no more."""
        journal = self._journal
        with journal.lock:
            if journal.writer and group.number not in self._uncounted:
                self._uncounted.add(group.number)
                journal.announce().uncounted(group.number)
                journal.writer.publish()

    def by_number(self, number: int) -> GroupHandle | None:
        """The open group that a record names."""
        return self._open.get(number)

    # The framework's groups that the collectives API has made

    def bind(self, native: object, group: GroupHandle) -> None:
        """Say that calls on the framework's group `native` belong to a group that is declared already."""
        self._bound[native] = group

    def bound_to(self, native: object) -> GroupHandle | None:
        """What `bind` has said of it."""
        return self._bound.get(native)

    def bindings(self) -> list[tuple[Any, GroupHandle]]:
        """All that `bind` has said, of the framework's groups that are still alive."""
        return list(self._bound.items())
