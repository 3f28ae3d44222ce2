"""Words for lost nodes."""

from __future__ import annotations

from rankwatch.diagnose import wording
from rankwatch.diagnose.messages import compose
from rankwatch.diagnose.rules.lost_node import LostNodes
from rankwatch.snapshot import Snapshot
from rankwatch.text import names, ranks
from rankwatch.verdict import CallRow, Verdict

_ADVICE = "Look at the node, not the code: a reboot, a preemption, the out-of-memory killer, its power or its network."


def describe(fault: LostNodes, snapshot: Snapshot) -> Verdict:
    """The verdict on nodes that have gone with their ranks."""
    gone, tasks, nodes, is_one = fault.culprits, fault.needed_by, names("node", fault.hosts), len(fault.hosts) == 1
    if fault.is_host_up:
        loss = f"{nodes} lost {ranks(gone)} and {'its' if len(gone) == 1 else 'their'} watcher"
    else:
        loss = f"{nodes} ({ranks(gone)}) {'was' if is_one else 'were'} lost"
    first_call = [task for task in tasks if (task.channel, task.seq) == (tasks[0].channel, tasks[0].seq)]
    return compose.verdict(
        fault,
        f"{loss}; {ranks(task.rank for task in tasks)} still needed {'it' if is_one else 'them'}",
        about=tasks[0],
        sites=wording.sites(wording.lines_of(first_call)),
        calls=[*wording.rows(first_call), CallRow(gone, "silent", nodes)],
        advice=_ADVICE,
        hosts=fault.hosts,
    )
