"""Finding the ranks that wait for each other: proven on the host, proven on the device, or by the clock."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.diagnose import waits
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import CommTask, State

STEADY = 1.0
"""Journals are read one after another. If none changed for this long, all their states held at one instant."""
_DEEPEST_QUEUE = 64


class Wait(NamedTuple):
    task: CommTask
    peers: frozenset[int]


def on_the_host(snapshot: Snapshot) -> dict[int, Wait]:
    """The largest set of blocked ranks in which only another of the set could free each."""
    threads = {rank: blocked for rank, state in snapshot.ranks.items() if (blocked := _blocked_threads(state))}
    tasks = [task for own in threads.values() for thread in own for task in thread]
    absent = {id(task): set(waits.missing(snapshot, task)) for task in tasks}
    certain = {id(task) for task in tasks if not waits.doubtful(snapshot, task)}

    def holders(task: CommTask) -> set[int]:
        missing = absent[id(task)]
        if needed := missing & set(waits.needs(task)) & threads.keys():
            return needed
        # Any one of the missing might be enough to let it go.
        return missing if id(task) in certain and missing <= threads.keys() else set()

    def is_stuck(thread: list[CommTask]) -> bool:
        # A device's batch blocks the host only to connect, and nothing tells which of its peers that is for.
        return all(map(holders, thread)) if thread[0].stream else any(map(holders, thread))

    while free := [rank for rank, own in threads.items() if not all(map(is_stuck, own))]:
        for rank in free:
            del threads[rank]
    found = {}
    for rank, own in threads.items():
        stuck = [task for thread in own for task in thread if holders(task)]
        found[rank] = Wait(min(stuck, key=lambda task: task.index), frozenset().union(*map(holders, stuck)))
    return found


def _blocked_threads(state: RankState) -> list[list[CommTask]]:
    if state.steady_for < STEADY or state.free_threads != 0 or state.ending or not state.complete:
        return []
    threads: dict[int, list[CommTask]] = {}
    for task in state.history.unfinished:
        if task.blocked:
            threads.setdefault(task.thread, []).append(task)
    return [] if any(task.timed for own in threads.values() for task in own) else list(threads.values())


def on_the_device(snapshot: Snapshot) -> dict[int, Wait]:
    """Every call has been issued, but each is queued behind one that needs another to start. No host can undo that."""
    stuck: dict[tuple[int, int], CommTask] = {}
    for state in snapshot.ranks.values():
        queued = [task for task in state.history.unfinished if task.stream and task.state is State.STARTED]
        if not state.ending:
            old = (task for task in queued[:_DEEPEST_QUEUE] if state.polled_at - task.issued_at >= STEADY)
            stuck.update(((state.rank, task.index), task) for task in old)
    ahead = {
        key: {(task.rank, earlier.index) for earlier in waits.queued_behind(snapshot.ranks[task.rank], task)}
        for key, task in stuck.items()
    }
    partners = {key: _partners(snapshot, task, waits.needs(task)) for key, task in stuck.items()}

    def holders(key: tuple[int, int]) -> frozenset[int]:
        return frozenset(
            other.rank
            for other in partners[key]
            if any(earlier in stuck for earlier in ahead.get((other.rank, other.index), ()))
        )

    while free := [key for key in stuck if not holders(key) and not any(earlier in stuck for earlier in ahead[key])]:
        for key in free:
            del stuck[key]
    found: dict[int, Wait] = {}
    for key, task in stuck.items():
        if holders(key):
            found.setdefault(task.rank, Wait(task, holders(key)))
    return found


def by_the_clock(snapshot: Snapshot) -> dict[int, Wait]:
    """Ranks that have long waited for nobody but each other."""
    found: dict[int, Wait] = {}
    for task in waits.overdue(snapshot):
        peers = set(waits.missing(snapshot, task))
        for other in _partners(snapshot, task, task.peers):
            if other.is_open and any(waits.queued_behind(snapshot.ranks[other.rank], other)):
                peers.add(other.rank)
        may_give_up = task.timed and not snapshot.timed_out
        if peers and not may_give_up and not any(waits.queued_behind(snapshot.ranks[task.rank], task)):
            first = found.get(task.rank, Wait(task, frozenset()))
            found[task.rank] = Wait(first.task, first.peers | peers)
    return found


def _partners(snapshot: Snapshot, task: CommTask, peers: tuple[int, ...]) -> list[CommTask]:
    present = (snapshot.ranks[peer] for peer in peers if waits.issued(snapshot, task, peer))
    return [other for state in present if (other := state.task_at(task.channel, task.seq))]


def cycle(found: Mapping[int, Wait]) -> set[int]:
    """Ranks that wait for each other and for no one else. Those that merely queue behind them are left out."""
    reach = {}
    for rank in found:
        reached, frontier = set[int](), {rank}
        while frontier := {peer for other in frontier if other in found for peer in found[other].peers} - reached:
            reached |= frontier
        reach[rank] = reached
    closed = (ranks for rank, ranks in reach.items() if all(rank in reach.get(other, ()) for other in ranks))
    return next(closed, set())
