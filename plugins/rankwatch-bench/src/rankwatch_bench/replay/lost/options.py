"""The meetings that each call may have been part of, and how many of them each meeting still needs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwatch import ANY
from rankwatch_bench.replay.trace import MESSAGES, Call, TracedGroup

Party = tuple[int, str]
"""A rank, and its op if that is a message."""
Meeting = tuple[Party, ...]
Signature = tuple[object, ...]


class Assumption(NamedTuple):
    """The group to take for all calls, for an op's, or for those of a count too. No members stand for the world."""

    members: tuple[int, ...]
    op: str = ""
    elements: int | None = None


class Options:
    def __init__(self, groups: Sequence[TracedGroup], assumptions: Sequence[Assumption]) -> None:
        """The first group is the world."""
        self.world = groups[0]
        self.assumptions = assumptions
        self.assumed: set[Signature] = set()
        """The calls that the assumptions are applied to."""
        self.groups: dict[Meeting, list[TracedGroup]] = {}
        """Counting cannot tell groups of the same members apart, so the first stands for all."""
        self.quotas: dict[Signature, Mapping[Meeting, int]] = {}
        """A signature that is not here fits no groups."""
        self.of = functools.cache(self._find)
        self._own: list[list[TracedGroup]] = [[] for _ in self.world.members]
        self._taken: Counter[tuple[int, Signature, Meeting]] = Counter()
        for group in sorted(groups, key=lambda group: -len(group.members)):
            twins = self.groups.setdefault(meeting_of(group), [])
            for rank in () if twins else group.members:
                self._own[rank].append(group)
            twins.append(group)

    def assume(self, keys: Iterable[Signature]) -> None:
        self.assumed = set(keys)
        self.of.cache_clear()

    def left(self, rank: int, call: Call) -> list[Meeting]:
        """The largest comes first. A group of one would take any call, and so explains none that does not fit."""
        options, key = self.of(rank, call), signature(call)
        if len(options) == 1:
            return list(options)
        if key not in self.quotas:
            return [meeting for meeting in options if len(meeting) > 1]
        return [m for m in options if self._taken[rank, key, m] < self.quotas[key].get(m, 0)] or [options[0]]

    def take(self, rank: int, call: Call, meeting: Meeting, times: int = 1) -> None:
        self._taken[rank, signature(call), meeting] += times

    def progress(self, rank: int, call: Call, meeting: Meeting) -> float:
        key = signature(call)
        return self._taken[rank, key, meeting] / self.quotas.get(key, {}).get(meeting, 1)

    def _find(self, rank: int, call: Call) -> tuple[Meeting, ...]:
        groups = [call.group] if call.group else [group for group in self._own[rank] if call.fits(rank, group.members)]
        if not call.group and signature(call) in self.assumed:
            scopes = ((call.op, call.count), (call.op, None), ("", None))
            given = ([one.members for one in self.assumptions if (one.op, one.elements) == scope] for scope in scopes)
            wanted = (members or self.world.members for members in next(filter(None, given), []))
            groups = [g for members in wanted for g in groups if tuple(sorted(g.members)) == members][:1] or groups
        if call.op not in MESSAGES:
            return tuple(map(meeting_of, groups))
        peers = (
            peer for group in groups for peer in (group.members if call.peer == ANY else [group.members[call.peer]])
        )
        ends = ((rank, peer) if call.op == "send" else (peer, rank) for peer in dict.fromkeys(peers) if peer != rank)
        return tuple(((sender, "send"), (receiver, "recv")) for sender, receiver in ends)


@functools.lru_cache(maxsize=1 << 16)
def signature(call: Call) -> Signature:
    """What is equal in calls that pair."""
    if call.op in MESSAGES:
        return "message", call.dtype * bool(call.count), call.count, call.tag
    return (call.op,) if call.op == "all_to_all" else (call.op, call.dtype * bool(call.count), call.count, call.root)


@functools.lru_cache(maxsize=4096)
def meeting_of(group: TracedGroup) -> Meeting:
    return tuple((rank, "") for rank in sorted(group.members))
