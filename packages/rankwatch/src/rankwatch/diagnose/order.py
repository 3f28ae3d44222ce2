"""Choosing whom to blame in a cycle of waits. Where nothing singles a rank out, all of them are named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from rankwatch.diagnose import align, cycles
from rankwatch.diagnose.cycles import Wait
from rankwatch.diagnose.sides import blame
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask

_HABIT = 256


def out_of_order(snapshot: Snapshot, cycle: Mapping[int, Wait]) -> tuple[int, ...]:
    in_collectives = {rank for rank, wait in cycle.items() if not wait.task.is_message}
    # Ranks that wait for a message may merely hang on to a cycle of collectives.
    inner = cycles.cycle(_among(cycle, in_collectives))
    tasks = [cycle[rank].task for rank in sorted(inner or cycle)]
    members = tuple(task.rank for task in tasks)
    collectives = {(task.channel, task.seq) for task in tasks if not task.is_message}
    sides: dict[object, list[int]] = {}
    if not collectives:
        for task in tasks:
            sides.setdefault(task.op, []).append(task.rank)
    elif not inner:
        # A message concerns two ranks. That others wait in a collective is no vote on it.
        ends = {rank for task in tasks if task.is_message for rank in (task.rank, task.peer)}
        awaited = [task.peer for task in tasks if task.is_message and task.peer in in_collectives]
        if len(awaited) > len(set(awaited)) == len(collectives) == 1:
            return (awaited[0],)
        tasks = [task for task in tasks if task.rank in ends or len(collectives) > 1]
        members = tuple(task.rank for task in tasks)
    elif len(collectives) == 2:
        for rank, state in snapshot.ranks.items():
            issued = [own for place in collectives if (own := state.task_at(*place))]
            if issued and _is_in_all(rank, tasks):
                sides.setdefault(min(issued, key=lambda task: task.index).channel, []).append(rank)
    if sides and (by_count := blame(list(sides.values()))).others:
        return tuple(rank for rank in by_count.culprits if rank in members) or members
    return _out_of_habit(snapshot, tasks) or members


def _among(cycle: Mapping[int, Wait], ranks: set[int]) -> dict[int, Wait]:
    while free := {rank for rank in ranks if not cycle[rank].peers & ranks}:
        ranks = ranks - free
    return {rank: Wait(cycle[rank].task, cycle[rank].peers & ranks) for rank in ranks}


def _is_in_all(rank: int, tasks: Sequence[CommTask]) -> bool:
    """Only a member of both of two groups has a say on their order."""
    return all(task.group and rank in task.group.members for task in tasks)


def _out_of_habit(snapshot: Snapshot, tasks: Sequence[CommTask]) -> tuple[int, ...]:
    """The ranks that came to their call by a step which has never yet ended well."""
    pasts = {
        rank: {_step(*pair) for pair in pairwise(state.tasks[-_HABIT:]) if not pair[1].is_open}
        for rank, state in snapshot.ranks.items()
    }
    odd = []
    for task in tasks:
        previous = next(
            (other for other in reversed(snapshot.ranks[task.rank].tasks) if other.index < task.index), task
        )
        # A rank outside the group shows what the same lines do on a sibling group.
        witnesses = (rank for rank in pasts if _is_in_all(rank, tasks) or rank not in task.peers)
        step = _step(previous, task)
        if not any(step in pasts[rank] for rank in witnesses):
            odd.append(task.rank)
    return tuple(odd)


def _step(one: CommTask, other: CommTask) -> object:
    """The size of the group tells a line's usual group, or a sibling of it, from another."""
    return align.path(one.stack), align.path(other.stack), len(other.group.members) if other.group else 0
