"""Words for a fault of the transport."""

from __future__ import annotations

from rankwatch.diagnose import wording
from rankwatch.diagnose.messages import compose
from rankwatch.diagnose.rules.transport import TransportFault
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask, State
from rankwatch.text import names, ranks
from rankwatch.verdict import Detail, Verdict


def describe(fault: TransportFault, snapshot: Snapshot) -> Verdict:
    """The verdict on a call that all members have started in vain."""
    task, calls = fault.task, fault.calls
    where = f" on {names('host', fault.hosts)}" if len(fault.hosts) > 1 else ""
    details = []
    if done := [call.rank for call in calls if call.state is State.FINISHED]:
        details.append(Detail(f"It finished on {ranks(done)}."))
    if fault.error:
        details.append(Detail(str(fault.error)))
    return compose.verdict(
        fault,
        f"{ranks(call.rank for call in calls)}{where} all started {task.op_name}, and {_outcome(fault)}",
        about=task,
        sites=wording.sites(wording.lines_of(calls)),
        calls=wording.rows(calls),
        details=details,
        advice=_advice(task),
        hosts=fault.hosts,
    )


def _outcome(fault: TransportFault) -> str:
    if fault.task.state is State.FAILED:
        return "it failed"
    return "it has not finished" + ("" if fault.waited is None else f" in {wording.seconds(fault.waited)}")


def _advice(task: CommTask) -> str:
    if not task.stream:
        return "Check the network between these hosts: links, firewalls, and the interface that the backend chose."
    advice = "Check the GPUs and their links (nvidia-smi, dmesg, NCCL_DEBUG=INFO)."
    return advice if task.started_at and not task.batched else f"{advice} A kernel that hangs looks the same."
