"""Proof: ranks created their groups in different orders, so that one name stands for two groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from rankwatch.diagnose import alignment, divergence, wait_graph
from rankwatch.diagnose.blame.vote import by_majority
from rankwatch.diagnose.divergence import Divergence
from rankwatch.diagnose.fault import Fault
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.wait_graph import Ranks
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask, GroupInfo, State

_CONNECTING = 5.0
"""A group whose members have all arrived is connected within this time."""


@dataclass(frozen=True, kw_only=True)
class GroupClash(Fault):
    """Different groups that ranks created under one ordinal."""

    groups: Mapping[int, GroupInfo]
    """The group that each rank means by it."""
    is_tie: bool
    same_line: bool
    """The ranks made the same call with other members. Otherwise one side added a call, or left one out."""
    divergence: Divergence


def find(snapshot: Snapshot) -> GroupClash | None:
    """The first clash of names, once a call cannot finish because of one.

    A clash alone proves nothing: ranks that pass lists of their own get away with it if they never need the name.
    """
    unresolved = [
        task
        for state in snapshot.ranks.values()
        for task in (*state.history.unfinished, *state.history.failed)
        if task.group and task.group.ordinal is not None and task.channel and wait_graph.is_settled(state, task)
    ]
    if not unresolved or not _may_clash(snapshot):
        return None
    names = _Names(snapshot)
    clash = min((ordinal for ordinal, meanings in names.meanings.items() if len(meanings) > 1), default=None)
    if clash is None or not (stuck := [task for task in unresolved if _cannot_finish(snapshot, names, task)]):
        return None
    return _fault(snapshot, names, {rank: own[clash] for rank, own in names.declared.items() if clash in own}, stuck)


def _may_clash(snapshot: Snapshot) -> bool:
    """The quick check: whether two groups that differ in anything share an ordinal."""
    lists = {id(state.groups): state.groups for state in snapshot.ranks.values()}
    groups = {id(group): group for own in lists.values() for group in own if group.ordinal is not None}
    keys = {(group.ordinal, group.key) for group in groups.values()}
    return len(keys) > len({ordinal for ordinal, _ in keys})


class _Names:
    """Which members each rank means by each ordinal. A list of members is compared by a number that stands for it."""

    def __init__(self, snapshot: Snapshot) -> None:
        numbers: dict[tuple[int, ...], int] = {}
        self.number: Callable[[tuple[int, ...]], int] = per_object(lambda key: numbers.setdefault(key, len(numbers)))
        self.meanings: dict[int, dict[int, GroupInfo]] = {}
        ordered = per_object(self._ordered)
        self.declared = {rank: ordered(state.groups) for rank, state in snapshot.ranks.items()}
        self.disagreeing = cache(self._disagreeing)
        self.is_name_shared = cache(self._is_name_shared)

    def _ordered(self, groups: tuple[GroupInfo, ...]) -> dict[int, GroupInfo]:
        own = {group.ordinal: group for group in groups if group.ordinal is not None}
        for ordinal, group in own.items():
            self.meanings.setdefault(ordinal, {})[self.number(group.members)] = group
        return own

    def meaning(self, rank: int, ordinal: int | None) -> int | None:
        group = self.declared.get(rank, {}).get(ordinal) if ordinal is not None else None
        return self.number(group.members) if group else None

    def _disagreeing(self, group: GroupInfo, among: Ranks) -> Ranks:
        agreeing = (None, self.number(group.members))
        return frozenset(rank for rank in among if self.meaning(rank, group.ordinal) not in agreeing)

    def _is_name_shared(self, group: GroupInfo) -> bool:
        """Whether ranks take this name for another group, of which they are members."""
        assert group.ordinal is not None
        return any(
            self.meaning(rank, group.ordinal) == number
            for number, other in self.meanings.get(group.ordinal, {}).items()
            if number != self.number(group.members)
            for rank in other.members
        )


def _cannot_finish(snapshot: Snapshot, names: _Names, task: CommTask) -> bool:
    assert task.group
    if wait_graph.count_peers(task, names.disagreeing(task.group, wait_graph.members(snapshot, task))):
        return True
    # Two groups of one name overwrite each other's addresses in the store.
    is_overdue = task.state is State.FAILED or snapshot.ranks[task.rank].steady_for >= _CONNECTING
    if task.flow != "create" or not is_overdue:
        return False
    _, missing, doubtful = wait_graph.arrivals(snapshot, task)
    return not missing and not wait_graph.count_peers(task, doubtful) and names.is_name_shared(task.group)


def _fault(snapshot: Snapshot, names: _Names, groups: dict[int, GroupInfo], stuck: list[CommTask]) -> GroupClash:
    sides: dict[int, list[int]] = {}
    for rank, group in groups.items():
        sides.setdefault(names.number(group.members), []).append(rank)
    blame = by_majority(sides.values(), snapshot.size - len(groups))
    mine = groups[blame.culprits[0]]
    others = (groups[rank] for rank in blame.others or blame.culprits)
    theirs = next(group for group in others if names.number(group.members) != names.number(mine.members))
    same_line = alignment.path(mine.stack) == alignment.path(theirs.stack)
    return GroupClash(
        cause="mismatch" if same_line else "skipped",
        since=min(task.issued_at for task in stuck),
        proven=True,
        culprits=blame.culprits,
        waiting=tuple(sorted({task.rank for task in stuck if task.is_open} - set(blame.culprits))),
        provisional=blame.provisional,
        groups=groups,
        is_tie=blame.is_tie,
        same_line=same_line,
        divergence=divergence.between(snapshot.sources, blame.culprits[0], mine.stack, theirs.stack),
    )
