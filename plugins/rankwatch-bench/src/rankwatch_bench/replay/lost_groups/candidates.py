"""The matches that each call may have been part of, and how many of them each match still needs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwatch import ANY
from rankwatch_bench.replay.trace import MESSAGES, TracedCall, TracedGroup

Participant = tuple[int, str]
"""A rank, and its op if that is a message."""
Match = tuple[Participant, ...]
Signature = tuple[object, ...]


class Assumption(NamedTuple):
    """The group to take for all calls, for an op's, or for those of a count too. No members stand for the world."""

    members: tuple[int, ...]
    op: str = ""
    elements: int | None = None


class Candidates:
    """The possible matches of each call. The first of `groups` is the world."""

    def __init__(self, groups: Sequence[TracedGroup], assumptions: Sequence[Assumption]) -> None:
        self.world = groups[0]
        self.assumptions = assumptions
        self.assumed: set[Signature] = set()
        """The calls that the assumptions are applied to."""
        self.groups: dict[Match, list[TracedGroup]] = {}
        """Counting cannot tell groups of the same members apart, so the first stands for all."""
        self.quotas: dict[Signature, Mapping[Match, int]] = {}
        """A signature that is not here fits no groups."""
        self.of = functools.cache(self._find)
        self._own: list[list[TracedGroup]] = [[] for _ in self.world.members]
        self._taken: Counter[tuple[int, Signature, Match]] = Counter()
        for group in sorted(groups, key=lambda group: -len(group.members)):
            alike = self.groups.setdefault(match_of(group), [])
            for rank in () if alike else group.members:
                self._own[rank].append(group)
            alike.append(group)

    def assume(self, keys: Iterable[Signature]) -> None:
        """Apply the user's assumptions to the calls with these signatures, and to no others."""
        self.assumed = set(keys)
        self.of.cache_clear()

    def left(self, rank: int, call: TracedCall) -> list[Match]:
        """The matches that are still open to a call, the largest first.

        A group of one would take any call, and so explains none that does not fit.
        """
        choices, key = self.of(rank, call), signature(call)
        if len(choices) == 1:
            return list(choices)
        if key not in self.quotas:
            return [match for match in choices if len(match) > 1]
        return [m for m in choices if self._taken[rank, key, m] < self.quotas[key].get(m, 0)] or [choices[0]]

    def take(self, rank: int, call: TracedCall, match: Match, times: int = 1) -> None:
        """Count a rank's call towards a match."""
        self._taken[rank, signature(call), match] += times

    def progress(self, rank: int, call: TracedCall, match: Match) -> float:
        """The share of a match's calls that a rank has been given."""
        key = signature(call)
        return self._taken[rank, key, match] / self.quotas.get(key, {}).get(match, 1)

    def _find(self, rank: int, call: TracedCall) -> tuple[Match, ...]:
        groups = [call.group] if call.group else [group for group in self._own[rank] if call.fits(rank, group.members)]
        if not call.group and signature(call) in self.assumed:
            scopes = ((call.op, call.count), (call.op, None), ("", None))
            given = ([one.members for one in self.assumptions if (one.op, one.elements) == scope] for scope in scopes)
            wanted = (members or self.world.members for members in next(filter(None, given), []))
            groups = [g for members in wanted for g in groups if tuple(sorted(g.members)) == members][:1] or groups
        if call.op not in MESSAGES:
            return tuple(map(match_of, groups))
        peers = (
            peer for group in groups for peer in (group.members if call.peer == ANY else [group.members[call.peer]])
        )
        ends = ((rank, peer) if call.op == "send" else (peer, rank) for peer in dict.fromkeys(peers) if peer != rank)
        return tuple(((sender, "send"), (receiver, "recv")) for sender, receiver in ends)


@functools.lru_cache(maxsize=1 << 16)
def signature(call: TracedCall) -> Signature:
    """What is equal in calls that pair."""
    if call.op in MESSAGES:
        return "message", call.dtype * bool(call.count), call.count, call.tag
    return (call.op,) if call.op == "all_to_all" else (call.op, call.dtype * bool(call.count), call.count, call.root)


@functools.lru_cache(maxsize=4096)
def match_of(group: TracedGroup) -> Match:
    """The match of a collective on a group."""
    return tuple((rank, "") for rank in sorted(group.members))
