"""From the groups that the ranks name to one list of the job's groups, and calls in terms of those."""

from __future__ import annotations

import functools
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from msgspec.structs import replace

from rankwatch import ANY
from rankwatch.text import numbers, ranks
from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay.lost_groups import inference
from rankwatch_bench.replay.lost_groups.candidates import Assumption
from rankwatch_bench.replay.trace import MESSAGES, WORLD, Trace, TracedCall, TracedGroup

Members = tuple[int, ...]


def check_world(traces: Sequence[Trace], path: Path) -> None:
    """Raise BadInput unless there is a trace of each rank of one world."""
    stated = {trace.world: trace for trace in traces if trace.world}
    if len(stated) > 1:
        (size, one), (other_size, other), *_ = stated.items()
        raise BadInput(f"{one.source} is of a job of {size} ranks, and {other.source} of one of {other_size}")
    calls = {call for trace in traces for call in set(trace.calls)}
    groups = {*(group for trace in traces for group in trace.groups), *filter(None, (call.group for call in calls))}
    shown = max(
        [max(call.size - 1, call.root, call.peer, call.position) for call in calls]
        + [max(group.members) for group in groups if group.members],
        default=0,
    )
    size = next(iter(stated), max(shown, traces[-1].rank) + 1)
    if traces[-1].rank >= size:
        raise BadInput(f"{traces[-1].source} is named for rank {traces[-1].rank}, but the job had {ranks(range(size))}")
    if missing := set(range(size)) - {trace.rank for trace in traces}:
        at_least = "" if stated else "at least "
        raise BadInput(f"{path} has no trace of {ranks(missing)}, and the job had {at_least}{size} ranks")


def settle(traces: Sequence[Trace], declared: Sequence[Members], assumptions: Sequence[Assumption]) -> str:
    """Give each call a group with ascending members, and a peer. Return any doubt about that."""
    world = TracedGroup(WORLD, tuple(range(len(traces))))
    assumed = [assumption.members for assumption in assumptions if assumption.members]
    for flag, given in (("--group", declared), ("--assume-group", assumed)):
        if members := next((members for members in given if members[-1] >= len(traces)), None):
            raise BadInput(f"{flag} {numbers(members)}: the traces are of {ranks(world.members)}")
    known = _name(traces, world)
    unknown = set(assumed) - {tuple(sorted(group.members)) for group in known}
    known += (TracedGroup(numbers(members), members) for members in sorted({*declared, *unknown}))
    for trace in traces:
        _drop_messages_to_itself(trace)
    doubt = inference.infer(traces, known, assumptions)
    for trace in traces:
        trace.rewrite(functools.partial(_in_order, trace))
    return doubt


def _name(traces: Sequence[Trace], world: TracedGroup) -> list[TracedGroup]:
    """Fill in the members of groups that calls only name: from the rank's list, or else as all who use that name."""
    known = {(WORLD, world.members): world}
    users: dict[str, set[int]] = defaultdict(set)
    listed: list[dict[str, TracedGroup]] = []
    for trace in traces:
        used = dict.fromkeys(call.group for call in dict.fromkeys(trace.calls) if call.group)
        listed.append({WORLD: world})
        for group in (*trace.groups, *used):
            if trace.rank in group.members and max(group.members) < len(traces):
                listed[-1].setdefault(group.name, known.setdefault((group.name, group.members), group))
        for group in used:
            users[group.name].add(trace.rank)

    def named(trace: Trace, call: TracedCall) -> TracedCall:
        if call.group is None:
            return call
        name, group = call.group.name, listed[trace.rank].get(call.group.name)
        if call.group.members and trace.rank in call.group.members:
            group = known.get((name, call.group.members), group)
        if group is None:
            members = tuple(sorted(users[name]))
            if call.group.members or not call.fits(trace.rank, members):
                return _unlisted(trace, call)
            group = known.setdefault((name, members), TracedGroup(name, members, call.group.description))
            trace.notes[f"group {name:.40} is not listed, and is taken to be its callers, {ranks(members)}"] += counts[
                call
            ]
        if not call.but(position=ANY).fits(trace.rank, group.members):
            raise BadInput(f"{trace.name(call)} has arguments that do not fit its group of {ranks(group.members)}")
        return call.but(group=group, position=ANY)

    for trace in traces:
        counts = Counter(trace.calls)
        trace.rewrite(functools.partial(named, trace))
    return list(known.values())


def _unlisted(trace: Trace, call: TracedCall) -> TracedCall:
    if call.members:
        raise BadInput(
            f"{trace.name(call)} is on a group of {ranks(call.members)}, and the file is named for rank {trace.rank}"
        )
    return call.but(group=None)


def _drop_messages_to_itself(trace: Trace) -> None:
    """NCCL allows them, and they cross no link. Waits stay where they were among the rest."""
    own = {
        c for c in set(trace.calls) if c.op in MESSAGES and c.peer != ANY and c.members[c.peer :][:1] == (trace.rank,)
    }
    if own:
        trace.note("a message to its own rank is left out", own.__contains__)
        before = [0, *accumulate(call not in own for call in trace.calls)]
        kept = [(place, call) for place, call in enumerate(trace.calls) if call not in own]
        trace.calls = [call.but(wait=before[place + 1 + call.wait] - before[place + 1]) for place, call in kept]
        trace.nodes = array("q", (trace.nodes[place] for place, _ in kept))


def _in_order(trace: Trace, call: TracedCall) -> TracedCall:
    """A framework's group may have its members in any order, and rankwatch's has them ascending."""
    assert call.group
    members, size = call.members, len(call.members)
    order = sorted(range(size), key=members.__getitem__)
    root, peer = (rank if rank == ANY else order.index(rank) for rank in (call.root, call.peer))
    send, recv = (tuple(splits[place] for place in order if splits) for splits in (call.send_splits, call.recv_splits))
    count = call.count * size if call.op == "all_gather" and not call.size else call.count
    if call.op in ("all_gather", "reduce_scatter") and count % size:
        raise BadInput(f"{trace.name(call)} has {count:,} elements, which do not divide among {size} ranks")
    if send and send[position := sorted(members).index(trace.rank)] != recv[position]:
        raise BadInput(
            f"{trace.name(call)} gives its own rank {send[position]:,} elements, and takes {recv[position]:,}"
        )
    if len({*send, *recv}) == 1:
        send = recv = ()
    group = call.group if order == sorted(order) else replace(call.group, members=tuple(sorted(members)))
    return call.but(
        count=count, group=group, root=root, peer=peer, send_splits=send, recv_splits=recv, size=size, position=ANY
    )
