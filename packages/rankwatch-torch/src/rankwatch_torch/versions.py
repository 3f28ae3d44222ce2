"""The releases of torch that the adapter supports. It imports no torch."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

OLDEST, NEWEST = (2, 8), (2, 16)


def parse(version: object) -> tuple[int, ...]:
    """`(2, 9)` for "2.9.0a0+50eac811a6.nv25.09"."""
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def imported() -> tuple[int, ...]:
    return parse(sys.modules["torch"].__version__)


def check(warn: Callable[[str], None]) -> bool:
    """Say whether the imported torch can be recorded, and warn if it is not supported."""
    known = "rankwatch supports torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    version = sys.modules["torch"].__version__
    if imported() < OLDEST:
        warn(f"torch {version} is too old ({known}); the job runs unwatched")
    elif imported() > NEWEST:
        warn(f"torch {version} is too new ({known}); it is watched as {NEWEST[0]}.{NEWEST[1]} would be")
    return imported() >= OLDEST
