"""Proof: ranks created their groups in different orders, so that one name stands for two groups."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from rankwatch.diagnose import align, fork, source, wait_graph, wording
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.sides import TIE, blame
from rankwatch.diagnose.wait_graph import Ranks
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import CommTask, GroupInfo, State
from rankwatch.text import ranks
from rankwatch.verdict import Verdict

RANKWATCH_API = 1

_CONNECTING = 5.0
_ADVICE = "Every rank must call new_group for every group, in one order and with the same ranks, member or not."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    """A clash alone proves nothing: ranks that pass lists of their own get away with it if they never need the name."""
    in_trouble = [
        task
        for state in snapshot.ranks.values()
        for task in (*state.history.unfinished, *state.history.failed)
        if task.group and task.group.ordinal is not None and task.channel and wait_graph.settled(state, task)
    ]
    if not in_trouble or not _may_clash(snapshot):
        return None
    names = _Names(snapshot)
    clash = min((ordinal for ordinal, meanings in names.meanings.items() if len(meanings) > 1), default=None)
    if clash is None or not (stuck := [task for task in in_trouble if _is_lost(snapshot, names, task)]):
        return None
    return _verdict(snapshot, names, {rank: own[clash] for rank, own in names.declared.items() if clash in own}, stuck)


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
        self.dissenters = cache(self._dissenters)
        self.has_namesake = cache(self._has_namesake)

    def _ordered(self, groups: tuple[GroupInfo, ...]) -> dict[int, GroupInfo]:
        own = {group.ordinal: group for group in groups if group.ordinal is not None}
        for ordinal, group in own.items():
            self.meanings.setdefault(ordinal, {})[self.number(group.members)] = group
        return own

    def meaning(self, rank: int, ordinal: int | None) -> int | None:
        group = self.declared.get(rank, {}).get(ordinal) if ordinal is not None else None
        return self.number(group.members) if group else None

    def _dissenters(self, group: GroupInfo, among: Ranks) -> Ranks:
        agreeing = (None, self.number(group.members))
        return frozenset(rank for rank in among if self.meaning(rank, group.ordinal) not in agreeing)

    def _has_namesake(self, group: GroupInfo) -> bool:
        """Whether ranks take this name for another group, of which they are members."""
        assert group.ordinal is not None
        return any(
            self.meaning(rank, group.ordinal) == number
            for number, other in self.meanings.get(group.ordinal, {}).items()
            if number != self.number(group.members)
            for rank in other.members
        )


def _is_lost(snapshot: Snapshot, names: _Names, task: CommTask) -> bool:
    assert task.group
    if wait_graph.count_peers(task, names.dissenters(task.group, wait_graph.members(snapshot, task))):
        return True
    # Two groups of one name overwrite each other's addresses in the store.
    hopeless = task.state is State.FAILED or snapshot.ranks[task.rank].steady_for >= _CONNECTING
    if task.flow != "create" or not hopeless:
        return False
    _, missing, doubtful = wait_graph.roll(snapshot, task)
    return not missing and not wait_graph.count_peers(task, doubtful) and names.has_namesake(task.group)


def _verdict(snapshot: Snapshot, names: _Names, groups: dict[int, GroupInfo], stuck: list[CommTask]) -> Verdict:
    sides: dict[int, list[int]] = {}
    for rank, group in groups.items():
        sides.setdefault(names.number(group.members), []).append(rank)
    culprits, others, provisional = blame(list(sides.values()), snapshot.size - len(groups))
    rank, mine = culprits[0], groups[culprits[0]]
    rivals = (groups[other] for other in others or culprits)
    theirs = next(group for group in rivals if names.number(group.members) != names.number(mine.members))
    why = fork.explain(snapshot.sources, rank, mine.stack, theirs.stack)
    frame = innermost(mine.stack)
    same_line = align.path(mine.stack) == align.path(theirs.stack)
    deed = "passed other ranks to new_group" if same_line else why.verb("new_group call")
    return Verdict(
        "mismatch" if same_line else "skipped",
        f"{ranks(culprits)} {deed if others else 'created different groups'}, so one name stands for two groups",
        proven=True,
        culprits=culprits,
        sites=why.sites,
        since=min(task.issued_at for task in stuck),
        provisional=provisional,
        waiting=tuple(sorted({task.rank for task in stuck if task.is_open} - set(culprits))),
        heading=f"new_group, call {mine.ordinal}",
        calls=wording.rows(CommTask(rank, "new_group", group, stack=group.stack) for rank, group in groups.items()),
        details=(source.excerpt(snapshot.sources, f"Rank {rank} ran", frame),) if same_line and frame else why.details,
        advice=_ADVICE if others else f"{TIE} {_ADVICE}",
    )
