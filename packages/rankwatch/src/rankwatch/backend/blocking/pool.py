"""Reusing the native groups of a library that cannot free one."""

from __future__ import annotations

import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rankwatch.backend.blocking.control import ControlChannel
from rankwatch.interrupts import uninterrupted

_FIRST_ID = 1 << 30
"""Far above the ids that a framework counts out to its own groups."""
_LONGEST_WAIT = 60.0


class Pooled(NamedTuple):
    """A native group, with a number that is the same on all of its members."""

    native: Any
    id: int
    members: tuple[int, ...]


class Pool:
    """Native groups. The next group of the same members takes over one that all of them have given back.

    All members call `prepare` at once, with a channel among them. It returns the library's constructor, which takes the
    new group's id. Nothing can end a wait in that, so no member enters it until all have prepared.
    """

    def __init__(self, prepare: Callable[[ControlChannel], Callable[[int], Any]]) -> None:
        self._prepare = prepare
        self._idle: defaultdict[tuple[int, ...], deque[Pooled]] = defaultdict(deque)

    def take(self, channel: ControlChannel, timeout: float | None) -> Pooled:
        """An idle group or a new one. All members of the channel call it."""
        idle = self._idle[channel.members]
        try:
            spare = idle.pop()
        except IndexError:
            spare = None
        if len(set(channel.exchange(spare.id if spare else 0, timeout))) == 1 and spare:
            return spare
        if spare:
            idle.appendleft(spare)
        make = self._prepare(channel)
        id = channel.exchange(_FIRST_ID + secrets.randbelow(_FIRST_ID), _LONGEST_WAIT)[0]
        return Pooled(uninterrupted(make, id), id, channel.members)

    def give_back(self, pooled: Pooled) -> None:
        """Offer a group for reuse. Every call on it must have ended well."""
        self._idle[pooled.members].append(pooled)
