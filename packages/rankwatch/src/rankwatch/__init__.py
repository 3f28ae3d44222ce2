"""Names the rank, line and cause when a distributed training job hangs."""

from rankwatch.hookspecs import API_VERSION, Adapter, Report, hookimpl
from rankwatch.snapshot import Ending, Head, RankState, Snapshot, ThreadStack
from rankwatch.stack import Frame, Raised
from rankwatch.task import ANY, Call, Channel, CommTask, GroupInfo, State
from rankwatch.verdict import CallRow, Coverage, Detail, Process, Site, Verdict

__all__ = [
    "ANY",
    "API_VERSION",
    "Adapter",
    "Call",
    "CallRow",
    "Channel",
    "CommTask",
    "Coverage",
    "Detail",
    "Ending",
    "Frame",
    "GroupInfo",
    "Head",
    "Process",
    "Raised",
    "RankState",
    "Report",
    "Site",
    "Snapshot",
    "State",
    "ThreadStack",
    "Verdict",
    "hookimpl",
]
