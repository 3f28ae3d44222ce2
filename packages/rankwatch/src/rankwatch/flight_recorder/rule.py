"""The `rankwatch_diagnose` hook for snapshots of dumps."""

from __future__ import annotations

from rankwatch.flight_recorder import faults, messages
from rankwatch.flight_recorder.tasks import DumpSnapshot
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.verdict import Verdict

RANKWATCH_API = 1


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    """The verdict on the waits in dumps. Calls that differ are left to the built-in rules."""
    if isinstance(snapshot, DumpSnapshot) and (fault := faults.find(snapshot)):
        return messages.describe(fault, snapshot)
    return None
