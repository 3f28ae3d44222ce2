"""What runs inside a rank. It imports the standard library and pluggy only."""

from rankwatch.interrupts import ignoring, raised_by_signal_handler
from rankwatch.journal.layout import Record
from rankwatch.record.compiled import Recipe, with_task_writer
from rankwatch.record.groups import GroupHandle
from rankwatch.record.guard import After
from rankwatch.record.inflight import Batches, InFlight
from rankwatch.record.lifetime import ProcessBound, never_free
from rankwatch.record.patches import Patches, by_name
from rankwatch.record.recorder import Probe, Recorder
from rankwatch.record.streams import Streams
from rankwatch.record.threads import current_frames

__all__ = [
    "After",
    "Batches",
    "GroupHandle",
    "InFlight",
    "Patches",
    "Probe",
    "ProcessBound",
    "Recipe",
    "Record",
    "Recorder",
    "Streams",
    "by_name",
    "current_frames",
    "ignoring",
    "never_free",
    "raised_by_signal_handler",
    "with_task_writer",
]
