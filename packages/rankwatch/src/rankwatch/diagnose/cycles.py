"""Finding the ranks that wait for each other: proven on the host, or by the clock."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rankwatch.diagnose import graphs, streams, wait_graph
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.wait_graph import NOBODY, Ranks
from rankwatch.frameworks import MESSAGES_WITHOUT_CALLBACKS
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import CommTask

STEADY = 1.0
"""Journals are read one after another. If none changed for this long, all their states held at one instant."""


class Wait(NamedTuple):
    """A rank's blocked task, and the ranks that it waits for."""

    task: CommTask
    holders: tuple[Ranks, ...]
    """It waits for the ranks of these sets, itself apart. Ranks at one place share theirs."""


class _Blocked(NamedTuple):
    task: CommTask
    needed: Ranks
    """The missing ranks that it cannot do without."""
    enough: Ranks
    """All that are missing, if that is certain. Any one of them might be enough to let it go."""


def on_the_host(snapshot: Snapshot) -> dict[int, Wait]:
    """The largest set of blocked ranks in which only another of the set could free each."""
    threads = {
        rank: [[_blocked(snapshot, task) for task in thread] for thread in (*blocked, *zip(with_callbacks(state)))]
        for rank, state in snapshot.ranks.items()
        if (blocked := blocked_threads(state))
    }
    # Each set of ranks, by its id: how many of them may still be stuck, and who waits for it.
    left: dict[int, int] = {}
    waiters: dict[int, list[int]] = {}
    sets_with: dict[int, list[Ranks]] = {rank: [] for rank in threads}
    for rank, own in threads.items():
        for ranks in (ranks for thread in own for call in thread for ranks in call[1:] if ranks):
            if id(ranks) not in left:
                inside = [other for other in ranks if other in threads]
                left[id(ranks)], waiters[id(ranks)] = len(inside), []
                for other in inside:
                    sets_with[other].append(ranks)
            waiters[id(ranks)].append(rank)

    def holders(call: _Blocked) -> Ranks:
        if call.needed and left[id(call.needed)]:
            return call.needed
        return call.enough if call.enough and left[id(call.enough)] == len(call.enough) else NOBODY

    def is_stuck(thread: list[_Blocked]) -> bool:
        # A device's batch blocks the host only to connect, and nothing tells which of its peers that is for.
        on_device = [call for call in thread if call.task.stream]
        on_host = (call for call in thread if not call.task.stream)
        return any(map(holders, on_host)) or (bool(on_device) and all(map(holders, on_device)))

    unsure = list(threads)
    while unsure:
        if (rank := unsure.pop()) in threads and not all(map(is_stuck, threads[rank])):
            del threads[rank]
            for ranks in sets_with[rank]:
                left[id(ranks)] -= 1
                if left[id(ranks)] in (0, len(ranks) - 1):
                    unsure += waiters[id(ranks)]

    @per_object
    def still_stuck(ranks: Ranks) -> Ranks:
        return ranks if left[id(ranks)] == len(ranks) else frozenset(rank for rank in ranks if rank in threads)

    found = {}
    for rank, own in threads.items():
        stuck = [call for thread in own for call in thread if call.task.blocked and holders(call)]
        first = min((call.task for call in stuck), key=lambda task: task.index)
        found[rank] = Wait(first, tuple(still_stuck(holders(call)) for call in stuck))
    return found


def _blocked(snapshot: Snapshot, task: CommTask) -> _Blocked:
    _, missing, doubtful = wait_graph.arrivals(snapshot, task)
    return _Blocked(task, wait_graph.needed(task, missing), NOBODY if doubtful else missing)


def blocked_threads(state: RankState) -> list[list[CommTask]]:
    """The tasks that each thread is blocked on, if only their peers can free any thread of the rank."""
    if state.steady_for < STEADY or state.free_threads != 0 or state.ending or not state.complete:
        return []
    threads: dict[int, list[CommTask]] = {}
    for task in state.history.unfinished:
        if task.blocked:
            threads.setdefault(task.thread, []).append(task)
    may_move = any(any(task.timed for task in own) or all(map(_may_wait_for_room, own)) for own in threads.values())
    return [] if may_move else list(threads.values())


def with_callbacks(state: RankState) -> list[CommTask]:
    """The tasks whose end may run a callback, which can make a call."""
    unseen = (task for task in state.history.unfinished if task.awaited_at is not None and not task.blocked)
    on_host = (task for task in unseen if not task.stream)
    return [task for task in on_host if not (task.is_message and task.backend in MESSAGES_WITHOUT_CALLBACKS)]


def _may_wait_for_room(task: CommTask) -> bool:
    """A stream that is far behind blocks the host in any call, whoever its peers are."""
    return task.queued and task.op != "barrier" and not streams.is_connecting(task)


def by_the_clock(snapshot: Snapshot) -> dict[int, Wait]:
    """Ranks that have long waited for nobody but each other."""
    found: dict[int, Wait] = {}
    for task in wait_graph.overdue(snapshot):
        state, may_give_up = snapshot.ranks[task.rank], task.timed and not snapshot.timed_out
        is_running = streams.is_connecting(task) or not streams.ahead(snapshot, state, task)
        if is_running and not may_give_up and not streams.not_reached(snapshot, state):
            add(found, task, (wait_graph.arrivals(snapshot, task).missing, wait_graph.not_started(snapshot, task)))
    return found


def add(found: dict[int, Wait], task: CommTask, holders: Iterable[Ranks]) -> None:
    """Note that a task waits for these sets of ranks. A rank is shown at the first task that waits for any."""
    if sets := tuple(filter(None, holders)):
        first = found.get(task.rank, Wait(task, ()))
        found[task.rank] = Wait(first.task, first.holders + sets)


def cycle(found: Mapping[int, Wait]) -> set[int]:
    """The first ranks that wait for each other and for no one else. Those that queue behind them are left out."""
    edges = _edges(found)
    closed = []
    for nodes in graphs.components(edges):
        if len(nodes) > 1 and all(map(set(nodes).issuperset, map(edges.__getitem__, nodes))):
            closed.append(nodes)
    return _first(found, closed)


def inner_cycle(found: Mapping[int, Wait]) -> set[int]:
    """The same as `cycle`, but a wait counts only if it leads to a cycle among these ranks."""
    edges = _edges(found)
    closed, leading = [], set[int]()
    for nodes in graphs.components(edges):
        if any(not leading.isdisjoint(edges.get(node, ())) for node in nodes):
            leading.update(nodes)
        elif sum(node >= 0 for node in nodes) > 1:
            leading.update(nodes)
            closed.append(nodes)
    return _first(found, closed)


def _edges(found: Mapping[int, Wait]) -> dict[int, Iterable[int]]:
    """Each set of holders is a node too, a negative one: m ranks that wait for n make m + n edges."""
    edges: dict[int, Iterable[int]] = {rank: [-id(ranks) for ranks in wait.holders] for rank, wait in found.items()}
    return edges | {-id(ranks): ranks for wait in found.values() for ranks in wait.holders}


def _first(found: Mapping[int, Wait], components: list[list[int]]) -> set[int]:
    component_of = {node: nodes for nodes in components for node in nodes}
    first = next((component_of[rank] for rank in found if rank in component_of), [])
    return {node for node in first if node >= 0}
