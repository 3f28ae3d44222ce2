"""Showing the core's rules where a simulation has stopped, as if it were a job."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePath

from rankwatch import ANY, CallRow, Channel, CommTask, GroupInfo, Head, RankState, Snapshot, State, Verdict, tools
from rankwatch.text import ranks
from rankwatch_bench.replay.simulation import SharedCall, Simulation, TracedChannel
from rankwatch_bench.replay.trace import WORLD, TracedGroup

_BACKEND = "replay"
_LONG = 3600.0
_MOST_OPEN = 64
"""Of a rank's unfinished calls, the rules see so many of the first, and the one that it waits for."""


def judge(simulation: Simulation) -> Verdict:
    """The rules' verdict on the state in which a simulation has stopped."""
    unfinished: dict[int, list[SharedCall]] = defaultdict(list)
    for shared in simulation.open.values():
        for rank in shared.arrivals:
            if len(unfinished[rank]) < _MOST_OPEN or shared.is_mismatched or shared is simulation.blocked.get(rank):
                unfinished[rank].append(shared)
    states = {trace.rank: _state(simulation, trace.rank, unfinished[trace.rank]) for trace in simulation.traces}
    verdict = tools.judge(Snapshot(len(states), states, now=simulation.clock + _LONG, stall_after=2 * _LONG))
    if simulation.open and not verdict.is_fault:
        shared = next(iter(simulation.open.values()))
        summary = f"the call of {ranks(shared.arrivals)} pairs with none in the other traces"
        rows = tuple(CallRow((rank,), _task(simulation, rank, shared).spelled) for rank in shared.arrivals)
        verdict = replace(verdict, cause="unknown", summary=summary, calls=rows)
    rows = tuple(replace(row, where=_where(simulation, row, unfinished)) for row in verdict.calls)
    return replace(verdict, calls=rows, processes=(), since=None, final=True, provisional=False)


def _where(simulation: Simulation, row: CallRow, unfinished: dict[int, list[SharedCall]]) -> str:
    rank, trace = row.ranks[0], simulation.traces[row.ranks[0]]
    calls = [shared for shared in unfinished[rank] if row.call.startswith(_task(simulation, rank, shared).spelled)]
    calls = calls or [shared for shared in unfinished[rank] if shared.is_mismatched]
    if not calls:
        return f"{PurePath(trace.source).name}, at its end"
    shared = min(calls, key=lambda shared: (not shared.is_mismatched, shared.arrivals[rank]))
    return f"{PurePath(trace.source).name}, node {trace.nodes[shared.arrivals[rank][0]]}"


def _state(simulation: Simulation, rank: int, unfinished: list[SharedCall]) -> RankState:
    tasks = sorted((_task(simulation, rank, shared) for shared in unfinished), key=lambda task: task.index)
    heads = {_channel(channel): Head(count, 0) for channel, count in simulation.counts[rank].items()}
    closed = {}
    if rank not in simulation.blocked:  # its trace is at an end, so it has left every group
        end, world = simulation.clock + 1.0, _info(TracedGroup(WORLD, tuple(range(len(simulation.traces)))))
        closed = {_info(shared.channel.group).key: end for shared in simulation.open.values()}
        index = simulation.made[rank] + 1
        tasks.append(CommTask(rank, "destroy", world, backend="rankwatch", index=index, issued_at=end, changed_at=end))
    return RankState(rank, tuple(tasks), heads, closed=closed, steady_for=_LONG, free_threads=0, polled_at=_LONG)


def _task(simulation: Simulation, rank: int, shared: SharedCall) -> CommTask:
    call, (index, at) = simulation.call(rank, shared), shared.arrivals[rank]
    even = (call.count // len(call.members),) if call.op == "all_to_all" else ()
    is_blocked = simulation.blocked.get(rank, shared) is shared
    # A reduce op that one trace has lost differs from none.
    reduce_op = call.reduce_op if all(simulation.call(other, shared).reduce_op for other in shared.arrivals) else ""
    root, peer = (ANY if member == ANY else call.members[member] for member in (call.root, call.peer))
    return CommTask(
        rank,
        call.op,
        _info(shared.channel.group),
        shared.seq,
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


def _channel(channel: TracedChannel) -> Channel:
    return Channel(_info(channel.group).key, _BACKEND, channel.source, channel.destination, channel.tag)


@functools.lru_cache(maxsize=4096)
def _info(group: TracedGroup) -> GroupInfo:
    return GroupInfo(group.name, group.members, description=group.label)
