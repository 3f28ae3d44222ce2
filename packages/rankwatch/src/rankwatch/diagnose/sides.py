"""Choosing the side to blame when ranks disagree."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Blame(NamedTuple):
    culprits: tuple[int, ...]
    others: tuple[int, ...]
    """Empty in a tie, where the culprits are every side."""
    provisional: bool


def blame(sides: Sequence[Collection[int]], absent: int = 0) -> Blame:
    """All but the largest side. `absent` ranks have yet to take one."""
    largest, *rest = sorted(sides, key=len, reverse=True)
    lead = len(largest) - max(map(len, rest), default=0)
    minority = {rank for side in rest for rank in side}
    if not lead or not minority:
        return Blame(tuple(sorted({*largest, *minority})), (), absent > 0)
    return Blame(tuple(sorted(minority)), tuple(sorted(largest)), absent >= lead)


TIE = "The evidence cannot pick a side, so both are named."
