"""What runs inside a rank. It imports the standard library and pluggy only."""

from rankwatch.journal.layout import Record
from rankwatch.record.patches import Patches
from rankwatch.record.recorder import GroupHandle, Recorder

__all__ = ["GroupHandle", "Patches", "Record", "Recorder"]
