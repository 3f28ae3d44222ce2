"""A running job at a glance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Line(NamedTuple):
    rank: int
    host: str
    status: str
    call: str
    where: str
    waited: float | None
    idle: float
    """Since its journal last changed."""


@dataclass(frozen=True)
class Overview:
    size: int
    lines: Sequence[Line]
    watchers: int
    verdict: str = ""
    notes: Sequence[str] = ()
    has_ended: bool = False
    period: float = 1.0
    """How often it is worth taking again."""
