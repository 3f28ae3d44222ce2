"""The calls in a run folder's journals."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

from rankwatch import ANY, Channel, CommTask, RankState, Snapshot, State, tools
from rankwatch.backend import OPS, REDUCE_OPS, REDUCING
from rankwatch.text import ranks
from rankwatch_bench.collectives import WIDTHS
from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay.trace import MESSAGES, FaultyTraces, Trace, TracedCall, TracedGroup, shared

_RENAMED = {"monitored_barrier": "barrier"}


def read_all(path: Path) -> list[Trace]:
    """Every rank's trace. It raises FaultyTraces if the run had a fault."""
    try:
        verdict, snapshot = tools.examine(path)
    except tools.UnreadableError as error:
        hint = ". For execution traces, pass --trace-type et" * any(path.glob("*rank*.json*"))
        raise BadInput(f"--trace-path: {error}{hint}") from error
    if verdict.is_fault and snapshot.ranks:
        raise FaultyTraces(verdict)
    if missing := set(range(snapshot.size)) - set(snapshot.ranks):
        raise BadInput(f"{path} has no journal of {ranks(missing)}, of the job's {snapshot.size}")
    spans = _spans(snapshot)
    traces = [_trace(path, snapshot.ranks[rank], spans, snapshot.size) for rank in range(snapshot.size)]
    for trace in traces if verdict.attempt not in ("", "1") else ():
        trace.note(f"these are the calls of attempt {verdict.attempt}; those of earlier worlds are left out", bool)
    return traces


def _spans(snapshot: Snapshot) -> dict[Channel, range]:
    """The numbers of each channel's calls that all of its ranks still hold. A journal keeps only the latest."""
    spans: dict[Channel, range] = {}
    for state in snapshot.ranks.values():
        for channel in {**state.heads, **state.history.counts}:
            held = state.history.numbered.get(channel, {})
            stop = start = state.count(channel) + 1
            while start - 1 in held and _is_whole(held[start - 1]):
                start -= 1
            known = spans.get(channel, range(start, stop))
            spans[channel] = range(max(start, known.start), min(stop, known.stop))
    for channel in spans:
        group, backend, source, destination, tag = channel
        if destination == ANY:
            continue
        if Channel(group, backend, ANY, destination, tag) in spans:
            if spans[channel].start > 1:
                raise BadInput(f"rank {destination}'s receives from any rank cannot be paired: a journal has wrapped")
            spans[channel] = range(1, 1 << 62)
        elif not all(snapshot.ranks[rank].count(channel) for rank in (source, destination)):
            spans[channel] = range(0)
    return spans


def _is_whole(task: CommTask) -> bool:
    return task.op != "all_to_all" or bool(task.send_splits and task.recv_splits)


def _trace(path: Path, state: RankState, spans: Mapping[Channel, range], world: int) -> Trace:
    trace = Trace(state.rank, f"{path}, rank {state.rank}", world=world)
    made = [task for task in state.tasks if _RENAMED.get(task.op, task.op) in OPS and task.state is not State.ABORTED]
    tasks = [task for task in made if task.channel and task.seq in spans.get(task.channel, ())]
    tasks.sort(key=lambda task: task.index)
    starts = list(accumulate((task.issued_at for task in tasks), max))
    for place, task in enumerate(tasks):
        waited_at = min(task.awaited_at or math.inf, math.inf if task.is_open else task.changed_at)
        wait = bisect_right(starts, waited_at) - place - 1 if waited_at < math.inf else 0
        trace.calls.append(_call(task, max(wait, 0), trace))
        trace.nodes.append(task.index)
    if tasks and sum(head.seq for head in state.heads.values()) > len(state.tasks):
        trace.notes["the run folder holds only the job's latest calls"] += len(tasks)
    if unpaired := len(made) - len(tasks):
        trace.notes["what the peers' journals do not hold is left out"] += unpaired
    if opaque := sum(task.flow == "local" and task.op != "destroy" for task in state.tasks):
        trace.notes["traffic whose arguments rankwatch cannot see is left out"] += opaque
    return trace


def _call(task: CommTask, wait: int, trace: Trace) -> TracedCall:
    assert task.group
    op, members = _RENAMED.get(task.op, task.op), task.group.members
    name = task.group.name + f" #{task.group.generation}" * bool(task.group.generation)
    group = TracedGroup(name, members, task.group.description)
    if op == "barrier":
        return shared(TracedCall(op, group=group, wait=wait))
    dtype = task.dtype if task.dtype in WIDTHS else "uint8"
    if task.dtype and dtype != task.dtype:
        trace.notes[f"{task.dtype} runs as {dtype}"] += 1
    count = task.count
    if op in ("all_gather", "reduce_scatter") and count % len(members):
        count += -count % len(members)
        trace.notes[f"an uneven {op} runs as an even one"] += 1
    send, recv = (
        splits * len(members) if len(splits) == 1 else splits for splits in (task.send_splits, task.recv_splits)
    )
    root, peer = (members.index(rank) if rank in members else ANY for rank in (task.root, task.peer))
    reduce_op = task.reduce_op if op in REDUCING and task.reduce_op in REDUCE_OPS else ""
    tag = task.tag if op in MESSAGES else 0
    return shared(TracedCall(op, dtype, count, group, reduce_op, root, peer, tag, send, recv, len(members), wait=wait))
