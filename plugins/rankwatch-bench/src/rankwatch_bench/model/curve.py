"""Time against size, for one collective on one set of ranks."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

MOST_RANKS = 2**24
LARGEST_SIZE = 2**60
SHORTEST, LONGEST = 1e-12, 1e9

# Beyond an end, the slope comes from sizes this far apart: between near ones it is mostly noise.
_SPAN = 2
_CLEAR_RISE = 1.2
_FAR = 16
# Of a time, at least this much is put down to latency, and this much to the bytes.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Curve:
    """Time against size, with a latency and a bandwidth between each two sizes, as NCCL changes protocol by size."""

    collective: str
    ranks: int
    ranks_per_host: int | None
    """None where the measurement does not say."""
    points: tuple[tuple[int, float], ...]
    """Bytes and seconds, by rising size. A barrier has one point, at 0 bytes."""
    sources: tuple[str, ...] = ()

    @cached_property
    def least_seconds(self) -> float:
        """The shortest time measured. The first point's often includes a warm-up."""
        return min(seconds for _, seconds in self.points)

    def covers(self, size: float) -> bool:
        """Whether a size lies within those measured."""
        return self.points[0][0] <= size <= self.points[-1][0]

    def lacks_bandwidth_for(self, size: float) -> bool:
        """Whether the sweep ended far below this size, with the time still all latency."""
        largest, last = self.points[-1]
        return 0 < largest * _FAR < size and last < _SPAN * self.least_seconds

    def seconds(self, size: float) -> float:
        """The time for a size: interpolated, or extrapolated beyond either end."""
        (smallest, first), (largest, last) = self.points[0], self.points[-1]
        if not largest or self.covers(size):
            return self._within(size)
        if size < smallest:
            reach = min(smallest * _SPAN, largest)
            slope = (self._within(reach) - first) / (reach - smallest) if reach > smallest else first / smallest
            latency = min(max(first - slope * smallest, first * _LEAST_SHARE), first)
            return latency + (first - latency) * size / smallest
        slope, reach = last / largest, max(largest // _SPAN, smallest)
        if last >= _CLEAR_RISE * self._within(reach):
            slope = min(slope, (last - self._within(reach)) / (largest - reach))
        elif largest >= _SPAN * smallest:
            slope = max(last - self.least_seconds, last * _LEAST_SHARE) / largest
        return last + slope * (size - largest)

    def _within(self, size: float) -> float:
        place = bisect_left(self.points, (size,))
        if place in (0, len(self.points)):
            return self.points[max(place - 1, 0)][1]
        (left, before), (right, after) = self.points[place - 1 : place + 1]
        share = (size - left) / (right - left)
        return before * (1 - share) + after * share
