"""Time against size, for one collective on one set of ranks."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

MOST_RANKS = 2**24
LARGEST_SIZE = 2**60
SHORTEST, LONGEST = 1e-12, 1e9


@dataclass(frozen=True)
class Curve:
    collective: str
    ranks: int
    ranks_per_host: int | None
    """None where the measurement does not say."""
    points: tuple[tuple[int, float], ...]
    """Bytes and seconds, by rising size."""
    sources: tuple[str, ...] = ()

    def seconds(self, size: float) -> float:
        place = min(max(bisect_left(self.points, (size,)), 1), len(self.points) - 1)
        (left, before), (right, after) = self.points[place - 1], self.points[place]
        return before if left == right else max(before + (after - before) * (size - left) / (right - left), 0.0)
