"""How many of some equal calls ran on each group, given how many each rank made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TypeVar

Party = TypeVar("Party", bound=Hashable)
Meeting = tuple[Party, ...]
"""Those that take part in one call."""

_MOST_TRIES = 2000

_Bounds = dict[Meeting[Party], tuple[int, int]]


def solve(calls: Mapping[Party, Counter[tuple[Meeting[Party], ...]]]) -> list[dict[Meeting[Party], int]] | None:
    """No answer, the only one, or two of several. None where the search is given up.

    `calls` counts each party's calls by the meetings that they may belong to.
    """
    totals = {party: sum(own.values()) for party, own in calls.items()}
    possible: dict[Meeting[Party], Counter[Party]] = {}
    certain: Counter[Meeting[Party]] = Counter()
    meetings: dict[Party, list[Meeting[Party]]] = {}
    for party, own in calls.items():
        meetings[party] = list(dict.fromkeys(meeting for options in own for meeting in options))
        for options, count in own.items():
            for meeting in options:
                possible.setdefault(meeting, Counter())[party] += count
            if len(options) == 1:
                certain[options[0]] = max(certain[options[0]], count)
    stack = [{meeting: (certain[meeting], min(may[party] for party in meeting)) for meeting, may in possible.items()}]
    found = []
    for _ in range(_MOST_TRIES):
        if _narrow(bounds := stack.pop(), meetings, totals):
            if not (meeting := next((m for m, (least, most) in bounds.items() if least < most), ())):
                found.append({meeting: least for meeting, (least, _) in bounds.items() if least})
            else:
                least, most = bounds[meeting]
                middle = (least + most) // 2
                stack += ({**bounds, meeting: (least, middle)}, {**bounds, meeting: (middle + 1, most)})
        if len(found) == 2 or not stack:
            return found
    return None


def _narrow(
    bounds: _Bounds[Party], meetings: Mapping[Party, list[Meeting[Party]]], totals: Mapping[Party, int]
) -> bool:
    """A party's meetings add up to its calls. False if they cannot."""
    unsettled = dict.fromkeys(meetings)
    while unsettled:
        party, _ = unsettled.popitem()
        least_sum, most_sum = map(sum, zip(*map(bounds.__getitem__, meetings[party]), strict=True))
        for meeting in meetings[party]:
            least, most = bounds[meeting]
            narrower = max(least, totals[party] - most_sum + most), min(most, totals[party] - least_sum + least)
            if narrower[0] > narrower[1]:
                return False
            if narrower != bounds[meeting]:
                bounds[meeting] = narrower
                unsettled.update(dict.fromkeys(filter(meetings.__contains__, meeting)))
    return True
