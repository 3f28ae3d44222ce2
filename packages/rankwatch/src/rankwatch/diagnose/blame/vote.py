"""Blaming the minority."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Blame:
    """Ranks that disagree, divided into the culprits and the others."""

    culprits: tuple[int, ...]
    others: tuple[int, ...]
    """Empty in a tie, where the culprits are every side."""
    provisional: bool = False
    """Ranks that have yet to take a side may change it."""

    @property
    def is_tie(self) -> bool:
        """Whether no side could be cleared."""
        return not self.others


def by_majority(sides: Iterable[Collection[int]], absent: int = 0) -> Blame:
    """Blame all but the largest side. `absent` ranks have yet to take one."""
    largest, *rest = sorted(sides, key=len, reverse=True)
    lead = len(largest) - max(map(len, rest), default=0)
    minority = {rank for side in rest for rank in side}
    if not lead or not minority:
        return Blame(tuple(sorted({*largest, *minority})), (), absent > 0)
    return Blame(tuple(sorted(minority)), tuple(sorted(largest)), absent >= lead)
