"""What runs inside a rank. It imports the standard library and pluggy only."""

from rankwatch.interrupts import ignoring
from rankwatch.journal.layout import Record
from rankwatch.record.compiled import Recipe
from rankwatch.record.inflight import Batches, InFlight, Streams
from rankwatch.record.patches import Patches, by_name
from rankwatch.record.recorder import After, GroupHandle, Recorder
from rankwatch.record.threads import current_frames, start_chore

__all__ = [
    "After",
    "Batches",
    "GroupHandle",
    "InFlight",
    "Patches",
    "Recipe",
    "Record",
    "Recorder",
    "Streams",
    "by_name",
    "current_frames",
    "ignoring",
    "start_chore",
]
