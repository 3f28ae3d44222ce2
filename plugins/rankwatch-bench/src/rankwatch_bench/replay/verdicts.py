"""Showing the core's rules where a rehearsal has stopped, as if it were a job."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePath

from rankwatch import ANY, CommTask, GroupInfo, State, Verdict, tools
from rankwatch.snapshot import Head, RankState, Snapshot
from rankwatch.task import Channel
from rankwatch.text import ranks
from rankwatch.verdict import CallRow
from rankwatch_bench.replay.rehearsal import Lane, Place, Rehearsal
from rankwatch_bench.replay.trace import WORLD, TracedGroup

_BACKEND = "replay"
_LONG = 3600.0
_MOST_OPEN = 64
"""Of a rank's unfinished calls, the rules see so many of the first, and the one that it waits for."""


def judge(rehearsal: Rehearsal) -> Verdict:
    unfinished: dict[int, list[Place]] = defaultdict(list)
    for place in rehearsal.open.values():
        for rank in place.arrivals:
            if len(unfinished[rank]) < _MOST_OPEN or place.is_at_odds or place is rehearsal.blocked.get(rank):
                unfinished[rank].append(place)
    states = {trace.rank: _state(rehearsal, trace.rank, unfinished[trace.rank]) for trace in rehearsal.traces}
    verdict = tools.judge(Snapshot(len(states), states, now=rehearsal.clock + _LONG, stall_after=2 * _LONG))
    if rehearsal.open and not verdict.is_fault:
        place = next(iter(rehearsal.open.values()))
        summary = f"the call of {ranks(place.arrivals)} pairs with none in the other traces"
        rows = tuple(CallRow((rank,), _task(rehearsal, rank, place).spelled) for rank in place.arrivals)
        verdict = replace(verdict, cause="unknown", summary=summary, calls=rows)
    rows = tuple(replace(row, where=_where(rehearsal, row, unfinished)) for row in verdict.calls)
    return replace(verdict, calls=rows, processes=(), since=None, final=True, provisional=False)


def _where(rehearsal: Rehearsal, row: CallRow, unfinished: dict[int, list[Place]]) -> str:
    rank, trace = row.ranks[0], rehearsal.traces[row.ranks[0]]
    places = [place for place in unfinished[rank] if row.call.startswith(_task(rehearsal, rank, place).spelled)]
    places = places or [place for place in unfinished[rank] if place.is_at_odds]
    if not places:
        return f"{PurePath(trace.source).name}, at its end"
    place = min(places, key=lambda place: (not place.is_at_odds, place.arrivals[rank]))
    return f"{PurePath(trace.source).name}, node {trace.nodes[place.arrivals[rank][0]]}"


def _state(rehearsal: Rehearsal, rank: int, unfinished: list[Place]) -> RankState:
    tasks = sorted((_task(rehearsal, rank, place) for place in unfinished), key=lambda task: task.index)
    heads = {_channel(lane): Head(count, 0) for lane, count in rehearsal.counts[rank].items()}
    closed = {}
    if rank not in rehearsal.blocked:  # its trace is at an end, so it has left every group
        end, world = rehearsal.clock + 1.0, _info(TracedGroup(WORLD, tuple(range(len(rehearsal.traces)))))
        closed = {_info(place.lane.group).key: end for place in rehearsal.open.values()}
        index = rehearsal.made[rank] + 1
        tasks.append(CommTask(rank, "destroy", world, backend="rankwatch", index=index, issued_at=end, changed_at=end))
    return RankState(rank, tuple(tasks), heads, closed=closed, steady_for=_LONG, free_threads=0, polled_at=_LONG)


def _task(rehearsal: Rehearsal, rank: int, place: Place) -> CommTask:
    call, (index, at) = rehearsal.call(rank, place), place.arrivals[rank]
    even = (call.count // len(call.members),) if call.op == "all_to_all" else ()
    is_blocked = rehearsal.blocked.get(rank, place) is place
    # A reduce op that one trace has lost differs from none.
    reduce_op = call.reduce_op if all(rehearsal.call(other, place).reduce_op for other in place.arrivals) else ""
    root, peer = (ANY if member == ANY else call.members[member] for member in (call.root, call.peer))
    return CommTask(
        rank,
        call.op,
        _info(place.lane.group),
        place.seq,
        State.STARTED,
        _BACKEND,
        call.dtype,
        call.count,
        reduce_op,
        root,
        peer,
        call.tag,
        call.send_splits or even,
        call.recv_splits or even,
        index=index + 1,
        issued_at=at,
        awaited_at=at if is_blocked else None,
        changed_at=at,
        blocked=is_blocked,
    )


def _channel(lane: Lane) -> Channel:
    return Channel(_info(lane.group).key, _BACKEND, lane.source, lane.destination, lane.tag)


@functools.lru_cache(maxsize=4096)
def _info(group: TracedGroup) -> GroupInfo:
    return GroupInfo(group.name, group.members, description=group.label)
