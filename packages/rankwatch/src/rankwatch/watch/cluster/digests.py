"""Telling from the heartbeats alone that two nodes' calls differ, though the job runs on."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable

from rankwatch.snapshot import Snapshot
from rankwatch.task import ANY, State
from rankwatch.watch.cluster.messages import Part

_MOST_CHANNELS = 256


def of(snapshot: Snapshot) -> dict[bytes, tuple[int, ...]]:
    """Return the digests of each channel that reaches other nodes, as `Part.digests` holds them.

    They are taken at round sequence numbers, of which two nodes share one though they report at different instants.
    """
    found: dict[bytes, tuple[int, ...]] = {}
    for state in snapshot.ranks.values():
        for channel, tasks in state.history.numbered.items():
            last = tasks[state.history.counts[channel]]
            others = (last.peer,) if last.is_message else last.group.members if last.group else ()
            if channel.group in snapshot.uncounted or all(other in snapshot.ranks or other == ANY for other in others):
                continue
            key = hashlib.blake2b(ascii(tuple(channel)).encode(), digest_size=8).digest()
            if key not in found and len(found) < _MOST_CHANNELS:
                top = last.seq - (last.state is State.ISSUED)
                chosen = (tasks.get(seq) for seq in {top >> bits << bits for bits in range(12)})
                pairs = ((task.seq, task.digest) for task in chosen if task and task.state is not State.ISSUED)
                found[key] = (state.rank, *(number for pair in pairs for number in pair))
    return found


def disagreement(parts: Iterable[Part], examined: Container[bytes]) -> tuple[bytes, tuple[int, ...]] | None:
    """Return a channel with two digests at one sequence number, and a few ranks of each side, or None."""
    channels: dict[bytes, list[tuple[int, ...]]] = {}
    for part in parts:
        for channel, digests in part.digests.items():
            if digests and channel not in examined:
                channels.setdefault(channel, []).append(digests)
    for channel, reports in channels.items():
        places: dict[int, dict[int, list[int]]] = {}
        for rank, *pairs in reports if len({digests[1:] for digests in reports}) > 1 else ():
            for seq, digest in zip(pairs[::2], pairs[1::2], strict=False):
                places.setdefault(seq, {}).setdefault(digest, []).append(rank)
        split = [sorted(sides.values(), key=len, reverse=True) for sides in places.values() if len(sides) > 1]
        if split:
            most, *others = max(split, key=lambda sides: len(sides[0]))
            return channel, (*[rank for side in others for rank in side][:2], *most[:3])
    return None
