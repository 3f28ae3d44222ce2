"""How the members of a group learn that all of them have arrived, and mean the same group.

Frameworks connect in calls that cannot be timed out cleanly, and hang where members disagree. So each member first
posts a random number with its list of members, and then a digest of all the numbers that it has read. Equal digests
show that every member is there now, whatever an earlier attempt, group or restart has left under the same key.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import struct
import time
import zlib
from collections.abc import Sequence

from rankwatch.backend import Backend
from rankwatch.errors import CommAborted, CommError, GroupConflict
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.text import numbers
from rankwatch.threads import Latch

_NONCE = 16
_NO_DIGEST = bytes(16)
_IN_CONFLICT = b"\xff" * 16
_MEMBERS_AT = _NONCE + len(_NO_DIGEST)
_LONGEST_PAUSE = 0.1
_PAUSE_PER_MEMBER = 0.0005

_reported: set[bytes] = set()
"""The notices that this process has raised a conflict over. They may outlast a corrected declaration."""


class Rendezvous:
    """One member's wait for the others to arrive with the same list of members."""

    def __init__(self, backend: Backend, name: str, members: tuple[int, ...], rank: int, world_size: int) -> None:
        self.key = ""
        """Once all have met: a text that they share, and no one else has."""
        self.absent: Sequence[int] = ()
        self.cancelled = Latch()
        self._backend = backend
        self._name = name
        self._topic = f"{world_size}/{name}"
        self._members = members
        self._rank = rank
        self._peers = [member for member in members if member != rank]
        self._readers = self._peers
        self._packed = _pack(members)
        self._posted = b""
        self._disagreeing: tuple[int, tuple[int, ...]] | None = None
        """A member that has other members under this name, and may yet close that group and come."""

    def wait(self, timeout: float) -> bool:
        """Wait for every member, or return False with `absent` set. It raises GroupConflict where they disagree."""
        start, nonce = time.monotonic(), os.urandom(_NONCE)
        longest = max(_LONGEST_PAUSE, len(self._members) * _PAUSE_PER_MEMBER)
        try:
            self._post(nonce + _NO_DIGEST + self._packed)
            while not self._all_are_here(nonce):
                waited = time.monotonic() - start
                if waited >= timeout:
                    if self._disagreeing:
                        raise self._conflict(*self._disagreeing)
                    self.withdraw()
                    return False
                if self.cancelled.wait(min(max(waited / 10, 0.001), longest, timeout - waited)):
                    raise CommAborted(f"group {self._name} was closed while it was connecting")
        except BaseException as error:
            if not isinstance(error, GroupConflict):  # that notice stays, for the others to find
                self.withdraw()
            raise
        return True

    def withdraw(self) -> None:
        """Keep a late member from connecting to one that has left, and free the name."""
        try:
            self._post(b"")
        except CommError as error:
            if raised_by_signal_handler(error):
                raise

    def _all_are_here(self, nonce: bytes) -> bool:
        found = self._backend.notices(self._topic, self._peers) if self._peers else {}
        posted = {rank: notice for rank, notice in found.items() if notice}
        self._disagreeing = None
        for rank, notice in list(posted.items()):
            if notice[_MEMBERS_AT:] != self._packed and (theirs := _unpack(notice[_MEMBERS_AT:])) != self._members:
                state = notice[_NONCE:_MEMBERS_AT]
                is_certain = state == _IN_CONFLICT or (state == _NO_DIGEST and self._rank in theirs)
                if is_certain and notice[:_NONCE] not in _reported:
                    _reported.update(other[:_NONCE] for other in found.values())
                    raise self._conflict(rank, theirs)
                self._disagreeing = (rank, theirs)
                del posted[rank]
        self.absent = [peer for peer in self._peers if peer not in posted]
        if self.absent:
            return False
        nonces = (posted.get(member, nonce)[:_NONCE] for member in self._members)
        digest = hashlib.sha256(b"".join(nonces)).digest()[: len(_NO_DIGEST)]
        self._post(nonce + digest + self._packed)
        self.key = digest.hex()
        self.absent = [rank for rank, notice in posted.items() if notice[_NONCE:_MEMBERS_AT] != digest]
        return not self.absent

    def _conflict(self, rank: int, theirs: tuple[int, ...]) -> GroupConflict:
        self._readers = sorted({*theirs, *self._readers} - {self._rank})  # they wait for this rank too
        self._post(self._posted[:_NONCE] + _IN_CONFLICT + self._packed)
        return conflict(self._name, f"rank {self._rank} declared", self._members, f"rank {rank}", theirs)

    def _post(self, notice: bytes) -> None:
        if self._readers and notice != self._posted:
            self._posted = notice
            self._backend.post(self._topic, notice, self._readers)


def conflict(name: str, one: str, ours: Sequence[int], other: str, theirs: Sequence[int]) -> GroupConflict:
    """The error for one name that was declared with two lists of members."""
    return GroupConflict(
        f"{one} group {name} with ranks [{numbers(ours)}], and {other} with ranks [{numbers(theirs)}]. They differ in"
        f" [{numbers(set(ours) ^ set(theirs))}]. Give both the same members, or different names."
    )


def _pack(members: Sequence[int]) -> bytes:
    """As steps, which repeat: a group of thousands takes a few dozen bytes."""
    steps = (member - before for before, member in itertools.pairwise((0, *members)))
    return zlib.compress(struct.pack(f"<{len(members)}i", *steps))


def _unpack(packed: bytes) -> tuple[int, ...]:
    return tuple(itertools.accumulate(step for (step,) in struct.iter_unpack("<i", zlib.decompress(packed))))
