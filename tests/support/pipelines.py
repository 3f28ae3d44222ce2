"""What the pipeline jobs of both frameworks share."""

import functools
import json
import os
from pathlib import Path

from rankwatch import RankState, Snapshot
from rankwatch.journal.reader import JournalReader
from rankwatch.record import attach
from rankwatch_pipeline.explain.positions import position


def tell(**fields):
    os.write(1, f"@{json.dumps(fields)}\n".encode())


@functools.cache
def _own_reader():
    stem = Path(attach.recorder.files.stem)
    return JournalReader(stem.parent, stem.name)


def own_position(rank):
    """As a watcher reads it from this rank's journal."""
    _own_reader().read()
    at = position(Snapshot(rank + 1, {rank: RankState(rank, bookmark=_own_reader().bookmark(0))}), rank)
    return [at.state, at.kind, at.stage, at.microbatch, None if at.step is None else at.cells[at.step]]
