"""Whom to blame in a cycle of waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from rankwatch.diagnose import alignment, cycles, wait_graph
from rankwatch.diagnose.blame.vote import by_majority
from rankwatch.diagnose.cycles import Wait
from rankwatch.diagnose.wait_graph import NOBODY, Ranks
from rankwatch.snapshot import Snapshot
from rankwatch.task import ANY, CommTask

_RECENT_CALLS = 256

_Transition = tuple[int, int, int]
"""Two successive calls' paths, and the size of the second's group, which tells a line's usual group from another."""


@dataclass(frozen=True)
class Suspects:
    """The part of a cycle in which to look for its culprits."""

    cycle: Mapping[int, Wait]
    tasks: Sequence[CommTask]
    """The call that each suspect waits in."""
    collectives: int
    """How many different collectives that part of the cycle passes through."""
    only_collectives: bool


def blame(snapshot: Snapshot, cycle: Mapping[int, Wait]) -> tuple[int, ...]:
    """The ranks that are out of order, by the first of `HEURISTICS` that names any, or else all suspects."""
    found = suspects(cycle)
    answers = (heuristic(snapshot, found) for heuristic in HEURISTICS)
    return next(filter(None, answers), tuple(task.rank for task in found.tasks))


def suspects(cycle: Mapping[int, Wait]) -> Suspects:
    """Leave out the ranks that are in the cycle only because they wait for its cause."""
    # Ranks that wait for a message may merely be attached to a cycle of collectives.
    inner = cycles.inner_cycle({rank: cycle[rank] for rank in sorted(cycle) if not cycle[rank].task.is_message})
    tasks = [cycle[rank].task for rank in sorted(inner or cycle)]
    collectives = len({(task.channel, task.seq) for task in tasks if not task.is_message})
    if collectives == 1 and not inner:
        # A message concerns two ranks. That others wait in a collective is no vote on it.
        ends = {rank for task in tasks if task.is_message for rank in (task.rank, task.peer)}
        tasks = [task for task in tasks if task.rank in ends]
    return Suspects(cycle, tasks, collectives, only_collectives=bool(inner))


def minority_direction(snapshot: Snapshot, suspects: Suspects) -> tuple[int, ...]:
    """In a cycle of messages, blame the few that send where most receive, or the reverse."""
    if suspects.collectives:
        return ()
    sides: dict[object, list[int]] = {}
    for task in suspects.tasks:
        sides.setdefault(task.op, []).append(task.rank)
    return _outvoted(sides, suspects.tasks)


def awaited_by_several(snapshot: Snapshot, suspects: Suspects) -> tuple[int, ...]:
    """Blame the one rank in the cycle's only collective with which several others wait to exchange a message."""
    peers = (task.peer for task in suspects.tasks if task.is_message)
    awaited = [peer for peer in peers if peer in suspects.cycle and not suspects.cycle[peer].task.is_message]
    return (awaited[0],) if len(awaited) > len(set(awaited)) == suspects.collectives == 1 else ()


def minority_order(snapshot: Snapshot, suspects: Suspects) -> tuple[int, ...]:
    """In a cycle of two collectives, blame the few that made them in the other order."""
    if not suspects.only_collectives or suspects.collectives != 2:
        return ()
    return _outvoted(_by_first_call(snapshot, suspects.tasks), suspects.tasks)


def new_transition(snapshot: Snapshot, suspects: Suspects) -> tuple[int, ...]:
    """Blame the ranks that went from their previous call to this one in a way that has never yet finished."""
    path, in_all = alignment.path_numbers(), _in_all_groups(suspects.tasks)

    def transition(one: CommTask, other: CommTask) -> _Transition:
        return path(one.stack), path(other.stack), len(other.group.members) if other.group else 0

    finished_by: dict[_Transition, set[int]] = defaultdict(set)
    for rank, state in snapshot.ranks.items():
        for one, other in pairwise(state.tasks[-_RECENT_CALLS:]):
            if not other.is_open:
                finished_by[transition(one, other)].add(rank)

    @cache
    def has_precedent(taken: _Transition, members: Ranks) -> bool:
        # A rank outside the group shows what the same lines do on a sibling group.
        return any(rank in in_all or rank not in members for rank in finished_by[taken])

    found = []
    for task in suspects.tasks:
        earlier = (other for other in reversed(snapshot.ranks[task.rank].tasks) if other.index < task.index)
        taken = transition(next(earlier, task), task)
        has_own_precedent = task.peer == ANY and task.rank in finished_by[taken]
        if not has_own_precedent and not has_precedent(taken, wait_graph.members(snapshot, task)):
            found.append(task.rank)
    return tuple(found)


def minority_order_of_crossed_calls(snapshot: Snapshot, suspects: Suspects) -> tuple[int, ...]:
    """As `minority_order`, for the only two of several collectives that wait directly for each other.

    In a mesh, ranks that wait in a third group for one of those two are part of the cycle, but not its cause.
    """
    if not suspects.only_collectives:
        return ()
    place_of = {task.rank: (task.channel, task.seq) for task in suspects.tasks}
    holders = {(place, id(ranks)): ranks for rank, place in place_of.items() for ranks in suspects.cycle[rank].holders}
    edges = {(place, place_of[rank]) for (place, _), ranks in holders.items() for rank in ranks if rank in place_of}
    mutual = {one for one, other in edges if one != other and (other, one) in edges}
    if len(mutual) != 2:
        return ()
    crossed = [task for task in suspects.tasks if place_of[task.rank] in mutual]
    return _outvoted(_by_first_call(snapshot, crossed), crossed)


HEURISTICS = (minority_direction, awaited_by_several, minority_order, new_transition, minority_order_of_crossed_calls)
"""The first that names a rank decides."""


def _outvoted(sides: Mapping[object, list[int]], tasks: Sequence[CommTask]) -> tuple[int, ...]:
    """The tasks' ranks that lose the vote; all of them if only others lose it; none in a tie."""
    if not sides or (vote := by_majority(sides.values())).is_tie:
        return ()
    ranks = tuple(task.rank for task in tasks)
    return tuple(sorted(set(vote.culprits).intersection(ranks))) or ranks


def _by_first_call(snapshot: Snapshot, tasks: Sequence[CommTask]) -> dict[object, list[int]]:
    """The ranks that came to these tasks' two calls, by which of them they made first."""
    places, in_all = {(task.channel, task.seq) for task in tasks}, _in_all_groups(tasks)
    sides: dict[object, list[int]] = {}
    for rank, state in snapshot.ranks.items():
        if rank in in_all and (issued := [own for place in places if (own := state.task_at(*place))]):
            sides.setdefault(min(issued, key=lambda task: task.index).channel, []).append(rank)
    return sides


def _in_all_groups(tasks: Sequence[CommTask]) -> Ranks:
    """The members of every task's group. Only they have a say on the order of those groups."""
    groups = [frozenset(group.members if group else ()) for group in {task.group for task in tasks}]
    return frozenset.intersection(*groups) if groups else NOBODY
