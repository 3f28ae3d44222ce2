"""Choosing whom to blame in a cycle of waits. Where nothing singles a rank out, all of them are named."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise

from rankwatch.diagnose import align, cycles, wait_graph
from rankwatch.diagnose.cycles import Wait
from rankwatch.diagnose.sides import blame
from rankwatch.diagnose.wait_graph import NOBODY, Ranks
from rankwatch.snapshot import Snapshot
from rankwatch.task import ANY, CommTask

_HABIT = 256

_Step = tuple[int, int, int]
"""Two calls' paths, and the size of the second's group, which tells a line's usual group or a sibling from another."""


def out_of_order(snapshot: Snapshot, cycle: Mapping[int, Wait]) -> tuple[int, ...]:
    in_collectives = {rank for rank, wait in cycle.items() if not wait.task.is_message}
    # Ranks that wait for a message may merely hang on to a cycle of collectives.
    inner = cycles.inner_cycle({rank: cycle[rank] for rank in sorted(in_collectives)})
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
        sides = _by_first_call(snapshot, tasks)
    if outvoted := _outvoted(sides, members):
        return outvoted
    if odd := _out_of_habit(snapshot, tasks):
        return odd
    # In a mesh, ranks that wait in a third group for one of two crossed calls are part of the cycle, but not its cause.
    crossed = _crossed(cycle, tasks) if inner else []
    return _outvoted(_by_first_call(snapshot, crossed), [task.rank for task in crossed]) or members


def _outvoted(sides: Mapping[object, list[int]], members: Sequence[int]) -> tuple[int, ...]:
    if not sides or not (by_count := blame(list(sides.values()))).others:
        return ()
    return tuple(sorted(set(by_count.culprits).intersection(members))) or tuple(members)


def _by_first_call(snapshot: Snapshot, tasks: Sequence[CommTask]) -> dict[object, list[int]]:
    """The ranks that came to these tasks' two calls, by which of them they made first."""
    places, in_all = {(task.channel, task.seq) for task in tasks}, _in_all(tasks)
    sides: dict[object, list[int]] = {}
    for rank, state in snapshot.ranks.items():
        if rank in in_all and (issued := [own for place in places if (own := state.task_at(*place))]):
            sides.setdefault(min(issued, key=lambda task: task.index).channel, []).append(rank)
    return sides


def _crossed(cycle: Mapping[int, Wait], tasks: Sequence[CommTask]) -> list[CommTask]:
    """The tasks at two calls that wait directly for each other, if there is just one such pair."""
    place_of = {task.rank: (task.channel, task.seq) for task in tasks}
    holders = {(place, id(ranks)): ranks for rank, place in place_of.items() for ranks in cycle[rank].holders}
    edges = {(place, place_of[rank]) for (place, _), ranks in holders.items() for rank in ranks if rank in place_of}
    mutual = {one for one, other in edges if one != other and (other, one) in edges}
    return [task for task in tasks if place_of[task.rank] in mutual] if len(mutual) == 2 else []


def _in_all(tasks: Sequence[CommTask]) -> Ranks:
    """Only a member of both of two groups has a say on their order."""
    groups = [frozenset(group.members if group else ()) for group in {task.group for task in tasks}]
    return frozenset.intersection(*groups) if groups else NOBODY


def _out_of_habit(snapshot: Snapshot, tasks: Sequence[CommTask]) -> tuple[int, ...]:
    """The ranks that came to their call by a step which has never yet ended well."""
    line, in_all = align.path_numbers(), _in_all(tasks)

    def step(one: CommTask, other: CommTask) -> _Step:
        return line(one.stack), line(other.stack), len(other.group.members) if other.group else 0

    taken_by: dict[_Step, set[int]] = defaultdict(set)
    for rank, state in snapshot.ranks.items():
        for one, other in pairwise(state.tasks[-_HABIT:]):
            if not other.is_open:
                taken_by[step(one, other)].add(rank)

    @cache
    def has_witness(taken: _Step, members: Ranks) -> bool:
        # A rank outside the group shows what the same lines do on a sibling group.
        return any(rank in in_all or rank not in members for rank in taken_by[taken])

    odd = []
    for task in tasks:
        previous = next(
            (other for other in reversed(snapshot.ranks[task.rank].tasks) if other.index < task.index), task
        )
        taken = step(previous, task)
        own_habit = task.peer == ANY and task.rank in taken_by[taken]
        if not own_habit and not has_witness(taken, wait_graph.members(snapshot, task)):
            odd.append(task.rank)
    return tuple(odd)
