"""Words for calls that cannot pair."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch import ops
from rankwatch.diagnose import wording
from rankwatch.diagnose.divergence import Divergence
from rankwatch.diagnose.messages import compose, divergence
from rankwatch.diagnose.rules.call_mismatch import CallMismatch, DigestMismatch, HarmlessDifferences
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import CommTask
from rankwatch.text import ranks
from rankwatch.verdict import Detail, Verdict

_MOST_NOTES = 3
_ARGUMENTS = {"count": "size", "reduce_op": "reduce op"}
_ADVICE = {
    "count": "Make the size the same on every rank: pad to an agreed size, or exchange sizes first.",
    "dtype": "Give the tensor an explicit dtype, the same on every rank.",
    "reduce_op": "Pass the same reduce op on every rank.",
    "root": "Pass the same root on every rank. `src` and `dst` are global ranks, also on a subgroup.",
}


def describe(facts: CallMismatch | DigestMismatch | HarmlessDifferences, snapshot: Snapshot) -> Verdict:
    """The verdict on calls that differ. Harmless ones give notes, and no fault."""
    if isinstance(facts, HarmlessDifferences):
        return Verdict("none", "", notes=tuple(map(_note, facts.places[:_MOST_NOTES])))
    if isinstance(facts, DigestMismatch):
        return _digests(facts)
    return _other_call(facts, facts.divergence, snapshot) if facts.divergence else _other_arguments(facts, snapshot)


def _note(tasks: Sequence[CommTask]) -> str:
    first = tasks[0]
    other = next(task for task in tasks if ops.signature(task) != ops.signature(first))
    calls = (f"rank {task.rank}'s {task.spelled} at {wording.where(task.stack)}" for task in (first, other))
    return f"{' pairs with '.join(calls)}; the data arrives whole"


def _digests(fault: DigestMismatch) -> Verdict:
    return compose.verdict(
        fault,
        f"{ranks(fault.culprits)} made a call on {wording.group_name(fault.group)} that differs from the others'",
        details=[Detail(f"It was one of the first {fault.seq:,}, and is no longer in the journals.")],
        advice="Look for a size, dtype, reduce op or root that depends on the rank or on its data.",
    )


def _other_arguments(fault: CallMismatch, snapshot: Snapshot) -> Verdict:
    mine, who = fault.mine, ranks(fault.culprits)
    own, other = ops.agreed(mine), ops.agreed(fault.theirs)
    names = [name for name in own if own[name] != other[name] and "" not in (own[name], other[name])]
    what = " and ".join(_ARGUMENTS.get(name, name) for name in names)
    call = "a message" if mine.is_message else mine.op
    return compose.verdict(
        fault,
        f"{who} disagree on the {what} of {call}" if fault.is_tie else f"{who} passed another {what} to {call}",
        about=mine,
        sites=wording.sites([*wording.lines_of([mine, fault.theirs]), *wording.inside_out(mine.rank, mine.stack)]),
        calls=wording.rows(fault.tasks),
        details=compose.excerpt(snapshot, f"Rank {mine.rank} ran", mine.stack),
        advice=compose.noting_a_tie(_ADVICE[names[0]] if names else "", fault.is_tie),
    )


def _other_call(fault: CallMismatch, diverged: Divergence, snapshot: Snapshot) -> Verdict:
    mine, theirs, _ = fault.point
    if fault.is_tie:
        action = "made different calls on one group"
    else:
        action = divergence.action(diverged, "collective") + wording.and_waiting(fault.waiting, fault.culprits)
    sites, details = divergence.sites(diverged), []
    if mine is not fault.mine and not diverged.is_one_line:
        details.append(Detail(f"The ranks parted at call {mine.seq:,}, where their different calls happened to pair."))
    if mine.handling and not theirs.handling:
        details.append(Detail(f"Rank {mine.rank} was handling {wording.raised(mine.handling)}"))
        origin = wording.sites([(mine.rank, innermost(mine.handling.stack))])
        sites = tuple(dict.fromkeys((*sites[:1], *origin, *sites[1:])))
    return compose.verdict(
        fault,
        f"{ranks(fault.culprits)} {action}",
        about=fault.mine,
        sites=sites,
        calls=wording.rows(fault.tasks),
        details=[*details, *divergence.details(diverged, snapshot)],
        advice=compose.noting_a_tie(divergence.ADVICE[diverged.reason], fault.is_tie),
    )
