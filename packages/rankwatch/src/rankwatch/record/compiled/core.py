"""The core's own compiled module, which needs no framework."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from rankwatch.journal import layout, writer
from rankwatch.journal.notes import NotesWriter
from rankwatch.record import labels
from rankwatch.record.compiled.cache import Recipe
from rankwatch.record.ledger import Ledger, SiteOf

_AS_THEY_ARE = (
    "SLOTS CHANNELS SPLITS_SIZE PROGRESS_AT HEADS_AT SLOTS_AT SPLITS_AT BLOCKED BATCHED MAIN_THREAD GAVE_UP OVERFLOWED"
)
_LAYOUT = {
    **{name: getattr(layout, name) for name in _AS_THEY_ARE.split()},
    **{f"{name}_SIZE": getattr(layout, name).size for name in ("PROGRESS", "HEAD", "SLOT", "CHANNEL", "ARGUMENTS")},
    "TAGGED_CHANNELS": writer.TAGGED_CHANNELS,
}

LEDGER = Recipe(
    "rankwatch_ledger",
    tuple(Path(__file__).with_name(name) for name in ("ledger.cpp", "ring.h", "sites.h")),
    ("-std=c++17", *(f"-D{name}={value}" for name, value in _LAYOUT.items())),
)


def ledger(
    module: Any, ring: mmap.mmap, notes: NotesWriter, clock: Callable[[], float], site_of: SiteOf, main_thread: int
) -> Ledger:
    return cast(Ledger, module.Ledger(ring, notes, clock, site_of, main_thread, labels, layout.STATES))
