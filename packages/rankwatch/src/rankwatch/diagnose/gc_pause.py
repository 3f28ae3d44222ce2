"""Keeping Python's cycle collector out of work that touches every rank."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Switch the cycle collector off for a block or a function.

    Each full collection walks all tasks of all ranks, which doubles the time that a large job takes to judge.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
