"""Telling apart groups of the same members, such as a job's world and the group of its checkpoints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from operator import lt

from msgspec.structs import replace

from rankwatch.text import ranks
from rankwatch_bench.replay.lost_groups.candidates import Candidates, Match, Signature, signature
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedGroup

_MOST_GROUPS = 8


def separate(
    traces: Sequence[Trace], chosen: Sequence[Sequence[Match]], candidates: Candidates
) -> list[dict[int, TracedGroup]]:
    """For each rank, by their index, the collectives that are not on the first group of their members.

    Calls that know their group keep it, unless some of them must pair with calls that do not.
    """
    found: list[dict[int, TracedGroup]] = [{} for _ in traces]
    indices: dict[Match, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for trace, matches in zip(traces, chosen, strict=True):
        for index, (call, match) in enumerate(zip(trace.calls, matches, strict=True)):
            if call.op not in MESSAGES and len(candidates.groups[match]) > 1:
                indices[match][trace.rank].append(index)
    for match, made in indices.items():
        members = [traces[rank] for rank, _ in match]
        lost = [[index for index in made[t.rank] if not t.calls[index].group] for t in members]
        slots = _distribute(
            [[signature(t.calls[index]) for index in own] for t, own in zip(members, lost, strict=True)]
        )
        if slots is None:
            continue
        used = set()
        for trace in members:
            for index in made[trace.rank]:
                if group := trace.calls[index].group:
                    found[trace.rank][index] = group
                    used.add(group)
        free = list(islice(_unused(candidates.groups[match], used), _MOST_GROUPS))
        for trace, own, own_slots in zip(members, lost, slots, strict=True):
            found[trace.rank].update(zip(own, map(free.__getitem__, own_slots), strict=True))
            if moved := sum(map(bool, own_slots)):
                who = ranks(rank for rank, _ in match)
                trace.notes[f"the order differs among {who}, so another of their groups is assumed"] += moved
    return found


def _unused(alike: Sequence[TracedGroup], used: set[TracedGroup]) -> Iterator[TracedGroup]:
    """Roots and splits were read with the members in the first's order."""
    first = alike[0]
    listed = (replace(group, members=first.members) for group in alike if group not in used)
    return chain(listed, (TracedGroup(f"lost {number} of {first.name}", first.members) for number in count(1)))


def _distribute(made: Sequence[Sequence[Signature]]) -> list[list[int]] | None:
    """A group's number for each call, so that all ranks make a group's calls in one order. Equal calls pair in turn."""
    if any(Counter(own) != Counter(made[0]) for own in made):
        return None
    places: list[dict[Signature, list[int]]] = [defaultdict(list) for _ in made]
    for own, by_signature in zip(made, places, strict=True):
        for place in reversed(range(len(own))):
            by_signature[own[place]].append(place)
    slots = [[0] * len(own) for own in made]
    ends = [[-1] * len(made)] * _MOST_GROUPS
    for key in made[0]:
        at = [by_signature[key].pop() for by_signature in places]
        slot = next((slot for slot, end in enumerate(ends) if all(map(lt, end, at))), None)
        if slot is None:
            return None
        ends[slot] = at
        for own_slots, place in zip(slots, at, strict=True):
            own_slots[place] = slot
    return slots
