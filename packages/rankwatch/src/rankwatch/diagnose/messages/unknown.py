"""Words for a fault that no one can be named for."""

from __future__ import annotations

from rankwatch.diagnose import wording
from rankwatch.diagnose.messages import compose
from rankwatch.diagnose.rules.unknown import AllWaiting, Gap, NoRanks, OnlyVictims, UnexplainedWait
from rankwatch.snapshot import Snapshot
from rankwatch.text import ranks, shorten
from rankwatch.verdict import Detail, Verdict

_GAPS: dict[Gap, str] = {
    "members": "The members of this call are not known, or it waits for calls that were left unfinished.",
    "any_source": "Receives from any source leave open which message pairs with which.",
    "uncounted": "This group carries calls that rankwatch cannot count.",
}


def describe(fault: NoRanks | UnexplainedWait | OnlyVictims | AllWaiting, snapshot: Snapshot) -> Verdict:
    """The verdict that says what is wrong, and what evidence is missing."""
    if isinstance(fault, NoRanks):
        advice = "A rank is a process that calls rankwatch.init, or joins a world of an adapted framework."
        return compose.verdict(fault, "no rank was seen", advice=advice)
    if isinstance(fault, UnexplainedWait):
        return _unexplained_wait(fault)
    return _only_victims(fault) if isinstance(fault, OnlyVictims) else _all_waiting(fault)


def _unexplained_wait(fault: UnexplainedWait) -> Verdict:
    who = ranks(fault.waiting, "has", "have")
    return compose.verdict(
        fault,
        f"{who} waited {wording.seconds(fault.waited)} in {fault.task.op_name}; no one can be named",
        about=fault.task,
        sites=wording.sites(wording.lines_of(fault.tasks)),
        calls=wording.rows(fault.tasks),
        advice=_gap(fault),
    )


def _gap(fault: UnexplainedWait) -> str:
    if fault.gap == "unseen":
        return f"{ranks(fault.gap_ranks, 'was', 'were').capitalize()} not seen: on another host, or not started."
    if fault.gap == "incomplete":
        return f"The journal of {ranks(fault.gap_ranks)} is incomplete."
    return _GAPS[fault.gap]


def _only_victims(fault: OnlyVictims) -> Verdict:
    tasks, raised = [fault.task] if fault.task else [], fault.ending.raised
    action = "gave up waiting" if fault.gave_up else "ended on a communication error"
    advice = "Read its error."
    if fault.unseen:
        advice = f"{ranks(fault.unseen, 'was', 'were').capitalize()} not seen; look there."
    return compose.verdict(
        fault,
        f"rank {fault.rank} {action}, and no one can be named",
        sites=wording.sites([*wording.lines_of(tasks), *wording.inside_out(fault.rank, fault.ending.stack)]),
        calls=wording.rows(tasks),
        details=[Detail(shorten(str(raised), 400))] if raised else (),
        advice=f"{ranks(fault.absent).capitalize()} had not made that call. {advice}" if fault.absent else advice,
    )


def _all_waiting(fault: AllWaiting) -> Verdict:
    return compose.verdict(
        fault,
        f"all ranks have waited {wording.seconds(fault.waited)}; no one can be named",
        sites=wording.sites(wording.lines_of(fault.tasks)),
        calls=wording.rows(fault.tasks, with_group=True),
        advice="No recorded wait explains it. Compare the order of these calls on each rank's streams.",
    )
