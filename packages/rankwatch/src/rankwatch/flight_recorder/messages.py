"""Words for the faults that are found in dumps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rankwatch.diagnose import wording
from rankwatch.diagnose.fault import Fault
from rankwatch.diagnose.messages import compose, deadlock, split_mismatch, stalled, transport
from rankwatch.diagnose.rules.deadlock import Deadlock
from rankwatch.diagnose.rules.stalled import DeviceStall, HostStall
from rankwatch.diagnose.rules.transport import TransportFault
from rankwatch.flight_recorder.faults import DumpFault, ExtraCall, MissingDumps, UnbalancedAllToAll, UnknownMembers
from rankwatch.flight_recorder.tasks import DumpSnapshot
from rankwatch.snapshot import Snapshot
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Detail, Verdict

_RETIRED = "gloo marks a call that timed out as it does one that succeeded, so these waits are inferred."
_LIVE = "`rankwatch run` shows more."


def describe(fault: Fault, snapshot: DumpSnapshot) -> Verdict:
    """The verdict on a fault that `faults.find` has returned."""
    verdict = _verdict(fault, snapshot)
    is_inferred = not fault.proven and not snapshot.retired.isdisjoint(fault.waiting)
    return replace(verdict, notes=(_RETIRED,)) if is_inferred else verdict


def _verdict(fault: Fault, snapshot: Snapshot) -> Verdict:
    match fault:
        case UnbalancedAllToAll():
            return _unbalanced(fault, snapshot)
        case HostStall() | DeviceStall():
            return _not_arrived(fault, snapshot)
        case ExtraCall():
            return _extra_call(fault, snapshot)
        case MissingDumps():
            return _missing_dumps(fault, snapshot)
        case Deadlock():
            return deadlock.describe(fault, snapshot)
        case TransportFault():
            return transport.describe(fault, snapshot)
        case UnknownMembers():
            return _unknown_members(fault)
    raise TypeError(f"dumps cannot show {type(fault).__name__}")


def _in_one_call(
    fault: DumpFault, summary: str, advice: str, details: Iterable[Detail] = (), rows: Iterable[CallRow] = ()
) -> Verdict:
    return compose.verdict(
        fault,
        summary,
        about=fault.tasks[0],
        sites=wording.sites(wording.lines_of(fault.tasks)),
        calls=[*wording.rows(fault.tasks), *rows],
        details=details,
        advice=advice,
    )


def _unbalanced(fault: UnbalancedAllToAll, snapshot: Snapshot) -> Verdict:
    mine = next(task for task in fault.tasks if task.rank == fault.culprits[0])
    amount = f"{abs(fault.surplus):,} elements {'more' if fault.surplus > 0 else 'fewer'}"
    details = [
        Detail(f"Together the ranks send {amount} than they expect."),
        *compose.excerpt(snapshot, f"Rank {mine.rank} ran", mine.stack),
    ]
    summary = f"{ranks(fault.culprits, 'disagrees with the others', 'disagree')} on the splits of all_to_all"
    return _in_one_call(fault, summary, split_mismatch.ADVICE, details)


def _not_arrived(fault: HostStall | DeviceStall, snapshot: Snapshot) -> Verdict:
    late, rank, tasks = fault.culprits, fault.state.rank, fault.state.tasks
    return replace(
        stalled.describe(fault, snapshot),
        summary=f"{ranks(late, 'has', 'have')} not made the next call{wording.and_waiting(fault.waiting, late)}",
        details=compose.excerpt(snapshot, f"Rank {rank}'s last call was at", tasks[-1].stack if tasks else ()),
        advice=f"Read rank {rank}'s log: it is busy, has ended, or is in a call that dumps leave out. {_LIVE}",
    )


def _extra_call(fault: ExtraCall, snapshot: Snapshot) -> Verdict:
    first = fault.tasks[0]
    return _in_one_call(
        fault,
        f"{ranks(fault.culprits)} made a call that {ranks(fault.absent)} never made",
        "Look for a condition or a number of steps that depends on the rank. Or else the others all stalled.",
        compose.excerpt(snapshot, f"Rank {first.rank} ran", first.stack),
    )


def _missing_dumps(fault: MissingDumps, snapshot: Snapshot) -> Verdict:
    first = fault.tasks[0]
    if not fault.culprits:
        summary = f"{ranks(fault.waiting, 'waits', 'wait')} in {first.op_name}; no one can be named"
        return _in_one_call(fault, summary, f"Collect the dumps of {ranks(fault.absent)}.")
    return _in_one_call(
        fault,
        f"{ranks(fault.absent)} left no usable dump{wording.and_waiting(fault.waiting, fault.absent)}",
        "A rank that crashed, was killed or is frozen writes no dump. Read its log, and check its host.",
        compose.excerpt(snapshot, f"Rank {first.rank} waits at", first.stack),
        [CallRow(fault.absent, "no dump")],
    )


def _unknown_members(fault: UnknownMembers) -> Verdict:
    summary = f"{ranks(fault.waiting, 'waits', 'wait')}; no one can be named"
    advice = f"gloo's dumps do not list a group's members, and some of these groups appear in one dump only. {_LIVE}"
    if fault.cause == "deadlock":
        summary = f"{ranks(fault.waiting)} wait for each other, in different groups"
        summary += f"; {ranks(fault.culprits, 'is', 'are')} out of order" if fault.culprits != fault.waiting else ""
        advice = f"{deadlock.GROUP_ORDER} {advice}"
    sites, calls = wording.sites(wording.lines_of(fault.tasks)), wording.rows(fault.tasks, with_group=True)
    return compose.verdict(fault, summary, sites=sites, calls=calls, advice=advice)
