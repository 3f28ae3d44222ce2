"""Telling from the summaries alone that two nodes' calls differ, though the job runs on."""

from __future__ import annotations

from collections.abc import Container, Iterable

from rankwatch.watch.cluster.messages import Part


def disagreement(parts: Iterable[Part], examined: Container[bytes]) -> tuple[bytes, tuple[int, ...]] | None:
    """A channel with two digests at one sequence number, and a few ranks of each side, the larger side's more."""
    channels: dict[bytes, list[tuple[int, ...]]] = {}
    for part in parts:
        for channel, marks in part.marks.items():
            if marks and channel not in examined:
                channels.setdefault(channel, []).append(marks)
    for channel, reports in channels.items():
        places: dict[int, dict[int, list[int]]] = {}
        for rank, *pairs in reports if len({marks[1:] for marks in reports}) > 1 else ():
            for seq, digest in zip(pairs[::2], pairs[1::2], strict=False):
                places.setdefault(seq, {}).setdefault(digest, []).append(rank)
        split = [sorted(sides.values(), key=len, reverse=True) for sides in places.values() if len(sides) > 1]
        if split:
            most, *others = max(split, key=lambda sides: len(sides[0]))
            return channel, (*[rank for side in others for rank in side][:2], *most[:3])
    return None
