"""The core's own compiled module, which needs no framework."""

from __future__ import annotations

import dataclasses
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from rankwatch import task
from rankwatch.journal import layout, writer
from rankwatch.journal.notes import NotesWriter
from rankwatch.record import cuda, labels
from rankwatch.record.compiled.cache import Recipe
from rankwatch.record.writer import SiteOf, TaskWriter

_SHARED = {
    layout: "SLOTS CHANNELS SPLITS_SIZE MOST_AFTER FARTHEST PROGRESS_AT DEVICE_AT HEADS_AT SLOTS_AT SPLITS_AT"
    " BLOCKED TIMED BATCHED MAIN_THREAD HOLDS_STREAM QUEUED MEASURED GAVE_UP OVERFLOWED",
    writer: "TAGGED_CHANNELS",
    cuda: "NOT_READY DISABLE_TIMING RELAXED_CAPTURE DEVICE_SHIFT",
    task: "SAMPLED_FIRST SAMPLED_RUN SAMPLE_PERIOD",
}
_BLOCKS = ("PROGRESS", "DEVICE", "HEAD", "SLOT", "CHANNEL", "ARGUMENTS")
_CONSTANTS = {
    **{name: getattr(module, name) for module, names in _SHARED.items() for name in names.split()},
    **{f"{name}_SIZE": getattr(layout, name).size for name in _BLOCKS},
}
_NUMBERS = "".join(f"constexpr long {name} = {value};" for name, value in _CONSTANTS.items())

_FOLDER = Path(__file__).parent
_HEADERS = tuple(
    _FOLDER / f"{name}.h"
    for name in ("writer", "events", "task", "order", "pool", "ring", "sites", "cuda", "constants")
)
_FLAGS = ("-pthread", f"-DRANKWATCH_CONSTANTS={_NUMBERS}constexpr int STICKY[] = {{{str(sorted(cuda.STICKY))[1:-1]}}};")

CORE = Recipe("rankwatch_writer", (_FOLDER / "module.cpp", _FOLDER / "terminate.h", *_HEADERS), ("-std=c++17", *_FLAGS))


def with_task_writer(recipe: Recipe) -> Recipe:
    """The recipe, with all that its source needs to `#include "writer.h"` and write tasks by itself."""
    sources, flags = (*recipe.sources, *_HEADERS), (*_FLAGS, *recipe.flags)
    return dataclasses.replace(recipe, sources=sources, flags=flags, paths=(*recipe.paths, f"-iquote{_FOLDER}"))


def task_writer(
    module: Any,
    ring: mmap.mmap,
    notes: NotesWriter,
    clock: Callable[[], float],
    site_of: SiteOf,
    main_thread: int,
    resume: tuple[int, int, int] = (0, 0, 0),
) -> TaskWriter:
    """The compiled twin of a TaskWriter. `resume` is what `hand_over` gives."""
    native_clock = None if clock is time.monotonic else clock
    made = module.TaskWriter(
        ring, notes, native_clock, site_of, main_thread, labels, labels.changes, layout.STATES, resume
    )
    return cast(TaskWriter, made)
