"""Names the rank, line and cause when a distributed training job hangs."""

from rankwatch.comm.group import Group, Recv, Send
from rankwatch.comm.task import Task
from rankwatch.comm.world import init
from rankwatch.errors import (
    BackendNotFound,
    CommAborted,
    CommError,
    CommTimeout,
    GroupClosed,
    GroupConflict,
    InvalidArgument,
    LaunchError,
    NotAMember,
    RankwatchError,
    Unsupported,
)
from rankwatch.exchange import Exchange
from rankwatch.hookspecs import API_VERSION, Adapter, Dump, Report, hookimpl
from rankwatch.record.inside import attach
from rankwatch.record.labels import label
from rankwatch.snapshot import Ending, Head, RankState, SilentNode, Snapshot, ThreadStack, Timings
from rankwatch.stack import Frame, Raised
from rankwatch.task import ANY, Call, Channel, CommTask, GroupInfo, State
from rankwatch.verdict import CallRow, Coverage, Detail, Process, Site, Straggler, Verdict

__all__ = [
    "ANY",
    "API_VERSION",
    "Adapter",
    "BackendNotFound",
    "Call",
    "CallRow",
    "Channel",
    "CommAborted",
    "CommError",
    "CommTask",
    "CommTimeout",
    "Coverage",
    "Detail",
    "Dump",
    "Ending",
    "Exchange",
    "Frame",
    "Group",
    "GroupClosed",
    "GroupConflict",
    "GroupInfo",
    "Head",
    "InvalidArgument",
    "LaunchError",
    "NotAMember",
    "Process",
    "Raised",
    "RankState",
    "RankwatchError",
    "Recv",
    "Report",
    "Send",
    "SilentNode",
    "Site",
    "Snapshot",
    "State",
    "Straggler",
    "Task",
    "ThreadStack",
    "Timings",
    "Unsupported",
    "Verdict",
    "attach",
    "hookimpl",
    "init",
    "label",
]
