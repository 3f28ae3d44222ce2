"""How many of some equal calls ran on each group, given how many each rank made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TypeVar

P = TypeVar("P", bound=Hashable)
"""A participant."""
Match = tuple[P, ...]
"""Those that take part in one call."""

_MOST_TRIES = 2000

_Bounds = dict[Match[P], tuple[int, int]]


def solve(
    calls: Mapping[P, Counter[tuple[Match[P], ...]]],
) -> list[dict[Match[P], int]] | None:
    """How many calls each match had: no answer, the only one, or two of several. None where the search is given up.

    `calls` counts each participant's calls by the matches that they may belong to.
    """
    totals = {participant: sum(own.values()) for participant, own in calls.items()}
    possible: dict[Match[P], Counter[P]] = {}
    certain: Counter[Match[P]] = Counter()
    matches: dict[P, list[Match[P]]] = {}
    for participant, own in calls.items():
        matches[participant] = list(dict.fromkeys(match for choices in own for match in choices))
        for choices, count in own.items():
            for match in choices:
                possible.setdefault(match, Counter())[participant] += count
            if len(choices) == 1:
                certain[choices[0]] = max(certain[choices[0]], count)
    stack = [
        {match: (certain[match], min(may[participant] for participant in match)) for match, may in possible.items()}
    ]
    found = []
    for _ in range(_MOST_TRIES):
        if _narrow(bounds := stack.pop(), matches, totals):
            if not (match := next((m for m, (least, most) in bounds.items() if least < most), ())):
                found.append({match: least for match, (least, _) in bounds.items() if least})
            else:
                least, most = bounds[match]
                middle = (least + most) // 2
                stack += ({**bounds, match: (least, middle)}, {**bounds, match: (middle + 1, most)})
        if len(found) == 2 or not stack:
            return found
    return None


def _narrow(
    bounds: _Bounds[P],
    matches: Mapping[P, list[Match[P]]],
    totals: Mapping[P, int],
) -> bool:
    """A participant's matches add up to its calls. False if they cannot."""
    unsettled = dict.fromkeys(matches)
    while unsettled:
        participant, _ = unsettled.popitem()
        least_sum, most_sum = map(sum, zip(*map(bounds.__getitem__, matches[participant]), strict=True))
        for match in matches[participant]:
            least, most = bounds[match]
            narrower = (
                max(least, totals[participant] - most_sum + most),
                min(most, totals[participant] - least_sum + least),
            )
            if narrower[0] > narrower[1]:
                return False
            if narrower != bounds[match]:
                bounds[match] = narrower
                unsettled.update(dict.fromkeys(filter(matches.__contains__, match)))
    return True
