"""A rank's plan of work, and its place in it. The plan is noted once, and the place overwrites the last."""

from __future__ import annotations

import mmap
from collections.abc import Callable

from rankwatch.journal import layout
from rankwatch.journal.notes import NotesWriter, Plan

_HERE = slice(layout.BOOKMARK_AT, layout.BOOKMARK_AT + layout.BOOKMARK.size)
_ZEROS = (0,) * layout.PLACE_SIZE


class Bookmarks:
    """Writes the plans and the bookmark, to bytes of the ring that no task writer touches."""

    def __init__(self, ring: mmap.mmap, notes: NotesWriter, clock: Callable[[], float]) -> None:
        self._ring = ring
        self._notes = notes
        self._clock = clock
        self._numbers: dict[Plan, int] = {}
        self._room = layout.PLANS_LIMIT
        self._current = 0

    def follow(self, plan: Plan | None) -> None:
        """Make this the current plan. Past the limit none is followed, so that the notes keep room for calls."""
        if plan and plan not in self._numbers and len(plan.text) <= self._room:
            before = self._notes.size
            self._notes.plan(len(self._numbers) + 1, plan)
            self._numbers[plan] = len(self._numbers) + 1
            self._room -= self._notes.size - before
        self._current = self._numbers.get(plan, 0) if plan else 0
        if not self._current:
            self.mark(())

    def mark(self, place: tuple[int, ...]) -> None:
        """Overwrite the place in the current plan."""
        self._ring[_HERE] = layout.BOOKMARK.pack(self._current, self._clock(), *place, *_ZEROS[len(place) :])
