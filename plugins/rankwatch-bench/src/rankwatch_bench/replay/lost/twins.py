"""Telling apart groups of the same members, such as a job's world and the group of its checkpoints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from operator import lt

from msgspec.structs import replace

from rankwatch.text import ranks
from rankwatch_bench.replay.lost.options import Meeting, Options, Signature, signature
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedGroup

_MOST_LANES = 8


def separate(
    traces: Sequence[Trace], chosen: Sequence[Sequence[Meeting]], options: Options
) -> list[dict[int, TracedGroup]]:
    """For each rank, by their index, the collectives that are not on the first group of their members.

    Calls that know their group keep it, unless some of them must pair with calls that do not.
    """
    found: list[dict[int, TracedGroup]] = [{} for _ in traces]
    indices: dict[Meeting, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for trace, meetings in zip(traces, chosen, strict=True):
        for index, (call, meeting) in enumerate(zip(trace.calls, meetings, strict=True)):
            if call.op not in MESSAGES and len(options.groups[meeting]) > 1:
                indices[meeting][trace.rank].append(index)
    for meeting, made in indices.items():
        members = [traces[rank] for rank, _ in meeting]
        lost = [[index for index in made[t.rank] if not t.calls[index].group] for t in members]
        lanes = _deal([[signature(t.calls[index]) for index in own] for t, own in zip(members, lost, strict=True)])
        if lanes is None:
            continue
        used = set()
        for trace in members:
            for index in made[trace.rank]:
                if group := trace.calls[index].group:
                    found[trace.rank][index] = group
                    used.add(group)
        free = list(islice(_unused(options.groups[meeting], used), _MOST_LANES))
        for trace, own, own_lanes in zip(members, lost, lanes, strict=True):
            found[trace.rank].update(zip(own, map(free.__getitem__, own_lanes), strict=True))
            if moved := sum(map(bool, own_lanes)):
                who = ranks(rank for rank, _ in meeting)
                trace.notes[f"the order differs among {who}, so another of their groups is assumed"] += moved
    return found


def _unused(twins: Sequence[TracedGroup], used: set[TracedGroup]) -> Iterator[TracedGroup]:
    """Roots and splits were read with the members in the first's order."""
    first = twins[0]
    listed = (replace(group, members=first.members) for group in twins if group not in used)
    return chain(listed, (TracedGroup(f"lost {number} of {first.name}", first.members) for number in count(1)))


def _deal(made: Sequence[Sequence[Signature]]) -> list[list[int]] | None:
    """A lane for each call, so that all ranks make a lane's calls in one order. Equal calls pair by their order."""
    if any(Counter(own) != Counter(made[0]) for own in made):
        return None
    places: list[dict[Signature, list[int]]] = [defaultdict(list) for _ in made]
    for own, by_signature in zip(made, places, strict=True):
        for place in reversed(range(len(own))):
            by_signature[own[place]].append(place)
    lanes = [[0] * len(own) for own in made]
    ends = [[-1] * len(made)] * _MOST_LANES
    for key in made[0]:
        at = [by_signature[key].pop() for by_signature in places]
        lane = next((lane for lane, end in enumerate(ends) if all(map(lt, end, at))), None)
        if lane is None:
            return None
        ends[lane] = at
        for own_lanes, place in zip(lanes, at, strict=True):
            own_lanes[place] = lane
    return lanes
