"""Finding the ranks that wait for each other: proven on the host, proven on the device, or by the clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, compress, pairwise
from typing import NamedTuple

from rankwatch.diagnose import graphs, waits
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.waits import NOBODY, Ranks
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import Channel, CommTask, State

STEADY = 1.0
"""Journals are read one after another. If none changed for this long, all their states held at one instant."""
_DEEPEST_QUEUE = 64


_Place = tuple[Channel | None, int]
_Queued = tuple[int, int]
"""A rank and the index of its task, which waits for the tasks before it on the device."""
_Meeting = tuple[Channel | None, int, Ranks]
"""A place, which waits for these ranks' tasks there to start."""


class Wait(NamedTuple):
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
        rank: [[_blocked(snapshot, task) for task in thread] for thread in blocked]
        for rank, state in snapshot.ranks.items()
        if (blocked := _blocked_threads(state))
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
        return all(map(holders, thread)) if thread[0].task.stream else any(map(holders, thread))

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
        stuck = [call for thread in own for call in thread if holders(call)]
        first = min((call.task for call in stuck), key=lambda task: task.index)
        found[rank] = Wait(first, tuple(still_stuck(holders(call)) for call in stuck))
    return found


def _blocked(snapshot: Snapshot, task: CommTask) -> _Blocked:
    _, missing, doubtful = waits.roll(snapshot, task)
    return _Blocked(task, waits.needed(task, missing), NOBODY if doubtful else missing)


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
    suspects = {(task.rank, task.index): task for task in _out_of_line(snapshot)}

    def meeting(task: CommTask) -> _Meeting:
        return task.channel, task.seq, waits.needed(task, waits.roll(snapshot, task).present)

    def attending(channel: Channel | None, seq: int, ranks: Ranks) -> Iterator[_Queued]:
        calls = (snapshot.ranks[rank].task_at(channel, seq) for rank in ranks)
        return (key for call in calls if call and (key := (call.rank, call.index)) in suspects)

    def awaited(node: _Queued | _Meeting) -> Iterator[_Queued | _Meeting]:
        if len(node) == 3:
            yield from attending(*node)
            return
        for earlier in waits.queued_behind(snapshot.ranks[node[0]], suspects[node]):
            if (key := (earlier.rank, earlier.index)) in suspects:
                yield meeting(earlier)
                yield key

    never_starts = graphs.leads_to_a_cycle(awaited)

    @cache
    def holders(place: _Meeting) -> Ranks:
        return frozenset(key[0] for key in attending(*place) if never_starts(key))

    found: dict[int, Wait] = {}
    for task in suspects.values():
        if task.rank not in found and waits.count_peers(task, ranks := holders(meeting(task))):
            found[task.rank] = Wait(task, (ranks,))
    return found


def _out_of_line(snapshot: Snapshot) -> list[CommTask]:
    """The quick check: the tasks that would never run if each rank ran its own strictly in the order of issue."""
    queues, started = [], State.STARTED
    for state in snapshot.ranks.values():
        if not state.ending:
            queued = [task for task in state.history.unfinished if task.stream and task.state is started]
            queues.append([task for task in queued[:_DEEPEST_QUEUE] if state.polled_at - task.issued_at >= STEADY])
    numbers: dict[_Place, int] = {}
    places = [[numbers.setdefault((task.channel, task.seq), len(numbers)) for task in queue] for queue in queues]
    before: dict[int, list[int]] = defaultdict(list)
    for earlier, later in set(chain.from_iterable(map(pairwise, places))):
        before[later].append(earlier)
    stuck = set(filter(graphs.leads_to_a_cycle(lambda place: before.get(place, ())), before))
    return list(compress(chain(*queues), map(stuck.__contains__, chain(*places)))) if stuck else []


def by_the_clock(snapshot: Snapshot) -> dict[int, Wait]:
    """Ranks that have long waited for nobody but each other."""

    @cache
    def queued(channel: Channel | None, seq: int, present: Ranks) -> Ranks:
        states = (snapshot.ranks[rank] for rank in present)
        return frozenset(
            state.rank
            for state in states
            if (call := state.task_at(channel, seq)) and call.is_open and any(waits.queued_behind(state, call))
        )

    found: dict[int, Wait] = {}
    for task in waits.overdue(snapshot):
        may_give_up = task.timed and not snapshot.timed_out
        if not may_give_up and not any(waits.queued_behind(snapshot.ranks[task.rank], task)):
            present, missing, _ = waits.roll(snapshot, task)
            if holders := tuple(filter(None, (missing, queued(task.channel, task.seq, present)))):
                first = found.get(task.rank, Wait(task, ()))
                found[task.rank] = Wait(first.task, first.holders + holders)
    return found


def cycle(found: Mapping[int, Wait]) -> set[int]:
    """Ranks that wait for each other and for no one else. Those that merely queue behind them are left out."""
    edges = _edges(found)
    closed = []
    for nodes in graphs.components(edges):
        if len(nodes) > 1 and all(map(set(nodes).issuperset, map(edges.__getitem__, nodes))):
            closed.append(nodes)
    return _first(found, closed)


def inner_cycle(found: Mapping[int, Wait]) -> set[int]:
    """As `cycle`, but a wait counts only if it leads to a cycle among these ranks."""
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
