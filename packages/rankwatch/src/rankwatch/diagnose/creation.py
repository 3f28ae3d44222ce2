"""Proof: ranks created their groups in different orders, so that one name stands for two groups."""

from __future__ import annotations

from rankwatch.diagnose import align, fork, source, waits, wording
from rankwatch.diagnose.sides import TIE, blame
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot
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
        if task.group and task.group.ordinal is not None and task.channel and waits.settled(state, task)
    ]
    if not in_trouble:
        return None
    declared = {rank: _ordered(state) for rank, state in snapshot.ranks.items()}
    stuck = [task for task in in_trouble if _is_lost(snapshot, declared, task)]
    if not stuck:
        return None
    for ordinal in sorted({ordinal for groups in declared.values() for ordinal in groups}):
        groups = {rank: own[ordinal] for rank, own in declared.items() if ordinal in own}
        if len({group.members for group in groups.values()}) > 1:
            return _verdict(snapshot, groups, stuck)
    return None


def _ordered(state: RankState) -> dict[int, GroupInfo]:
    return {group.ordinal: group for group in state.groups if group.ordinal is not None}


def _is_lost(snapshot: Snapshot, declared: dict[int, dict[int, GroupInfo]], task: CommTask) -> bool:
    assert task.group and task.group.ordinal is not None
    rivals = {
        rank: group
        for rank, own in declared.items()
        if (group := own.get(task.group.ordinal)) and group.members != task.group.members
    }
    if any(peer in rivals for peer in task.peers):
        return True
    # Two groups of one name overwrite each other's addresses in the store.
    connecting = task.flow == "create" and not waits.missing(snapshot, task) and not waits.doubtful(snapshot, task)
    hopeless = task.state is State.FAILED or snapshot.ranks[task.rank].steady_for >= _CONNECTING
    return connecting and hopeless and any(rank in group.members for rank, group in rivals.items())


def _verdict(snapshot: Snapshot, groups: dict[int, GroupInfo], stuck: list[CommTask]) -> Verdict:
    sides: dict[tuple[int, ...], list[int]] = {}
    for rank, group in groups.items():
        sides.setdefault(group.members, []).append(rank)
    culprits, others, provisional = blame(list(sides.values()), snapshot.size - len(groups))
    rank, mine = culprits[0], groups[culprits[0]]
    theirs = next(groups[other] for other in others or culprits if groups[other].members != mine.members)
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
