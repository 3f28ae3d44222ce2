"""Finding cycles of waits that pass through devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rankwatch.diagnose import cycles, graphs, streams, wait_graph
from rankwatch.diagnose.cycles import STEADY, Wait
from rankwatch.diagnose.memo import per_snapshot
from rankwatch.diagnose.wait_graph import NOBODY, Ranks
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import Channel, CommTask, State

_Place = tuple[Channel | None, int]


class _TaskEnd(NamedTuple):
    """The end of a task."""

    rank: int
    task: int


class _TaskStarts(NamedTuple):
    """The start of these ranks' tasks at one place."""

    channel: Channel | None
    seq: int
    ranks: Ranks


_Node = _TaskEnd | _TaskStarts | Ranks
"""A set of ranks stands for their next calls."""


def proven(snapshot: Snapshot) -> dict[int, Wait]:
    """Tasks that can never end: each needs one that another keeps waiting, on its stream or on its host."""
    tasks = {
        _TaskEnd(rank, task.index): task
        for rank, state in snapshot.ranks.items()
        for task in (streams.recorded(state).front if not state.ending else ())
        if task.state is State.STARTED and not task.queued
        if state.polled_at - (task.started_at or task.issued_at) >= STEADY
    }
    if not tasks:
        return {}
    blocked = {rank: _blocks_the_host(state) for rank, state in snapshot.ranks.items()}
    tasks |= {_TaskEnd(rank, task.index): task for rank, own in blocked.items() for task in own}

    def needs(task: CommTask) -> tuple[_TaskStarts, Ranks]:
        present, missing, _ = wait_graph.arrivals(snapshot, task)
        must_start = wait_graph.needed(task, present) if task.stream and not streams.is_connecting(task) else NOBODY
        return _TaskStarts(task.channel, task.seq, must_start), wait_graph.needed(task, missing)

    def ahead(rank: int, task: CommTask | None) -> Iterator[_TaskEnd]:
        first = streams.recorded(snapshot.ranks[rank]).ahead.get(task.index, ()) if task else ()
        return filter(tasks.__contains__, (_TaskEnd(rank, one.index) for one in first))

    def ahead_of_place(rank: int, place: _TaskStarts) -> Iterator[_TaskEnd]:
        return ahead(rank, snapshot.ranks[rank].task_at(place.channel, place.seq))

    def in_the_way(rank: int) -> Iterator[_TaskEnd]:
        return (_TaskEnd(rank, task.index) for task in blocked[rank])

    def awaited(node: _Node) -> Iterator[_Node]:
        if isinstance(node, _TaskEnd):
            yield from needs(tasks[node])
            yield from () if streams.is_connecting(tasks[node]) else ahead(node.rank, tasks[node])
        elif isinstance(node, _TaskStarts):
            yield from (end for rank in node.ranks for end in ahead_of_place(rank, node))
        else:
            yield from (end for rank in node for end in in_the_way(rank))

    never_comes = graphs.leads_to_a_cycle(awaited)

    @cache
    def holders(node: _TaskStarts | Ranks) -> Ranks:
        if isinstance(node, _TaskStarts):
            return frozenset(rank for rank in node.ranks if any(map(never_comes, ahead_of_place(rank, node))))
        return frozenset(rank for rank in node if any(map(never_comes, in_the_way(rank))))

    found: dict[int, Wait] = {}
    for end, task in sorted(tasks.items()):
        if never_comes(end) and (streams.is_connecting(task) or not any(map(never_comes, ahead(end.rank, task)))):
            sets = (holders(node) for node in needs(task))
            cycles.add(found, task, (ranks for ranks in sets if wait_graph.count_peers(task, ranks)))
    return found


def _blocks_the_host(state: RankState) -> list[CommTask]:
    """The tasks that must each end, or connect, before the rank makes another call."""
    threads = cycles.blocked_threads(state)
    is_alone = len(threads) == 1 and not cycles.with_callbacks(state)
    return [task for task in threads[0] if not task.batched] if is_alone else []


@per_snapshot
def out_of_order(snapshot: Snapshot) -> dict[int, Wait]:
    """Calls that every member has long started, and that the members made in different orders.

    No recorded wait keeps them apart. But a graph orders its calls unseen, and NCCL's kernels compete for the device.
    """
    queues = {}
    for rank in {task.rank for task in wait_graph.overdue(snapshot) if task.stream}:
        state = snapshot.ranks[rank]
        running = [task for task in streams.observed(snapshot, state).front if not task.queued and task.channel]
        if streams.is_polled(snapshot, state) and not any(
            wait_graph.arrivals(snapshot, task).missing for task in running
        ):
            queues[rank] = running
    before: dict[_Place, set[_Place]] = defaultdict(set)
    for earlier, later in (pair for queue in queues.values() for pair in pairwise(queue)):
        if not (earlier.is_message and later.is_message and later.launch):  # a batch's messages run side by side
            before[later.channel, later.seq].add((earlier.channel, earlier.seq))
    is_stuck = graphs.leads_to_a_cycle(lambda place: before.get(place, ()))
    stuck = (
        next((task for task in queues[rank] if is_stuck((task.channel, task.seq))), None) for rank in sorted(queues)
    )
    first = {task.rank: task for task in stuck if task}

    @cache
    def elsewhere(channel: Channel | None, seq: int, present: Ranks) -> Ranks:
        return frozenset(r for r in present if r in first and (first[r].channel, first[r].seq) != (channel, seq))

    found: dict[int, Wait] = {}
    for task in first.values():
        cycles.add(found, task, [elsewhere(task.channel, task.seq, wait_graph.arrivals(snapshot, task).present)])
    return found
