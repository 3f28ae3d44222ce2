"""Words for groups that were created in different orders."""

from __future__ import annotations

from dataclasses import replace

from rankwatch.diagnose import wording
from rankwatch.diagnose.messages import compose, divergence
from rankwatch.diagnose.rules.creation_order import GroupClash
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask
from rankwatch.text import ranks
from rankwatch.verdict import CallId, Verdict

_ADVICE = "Every rank must call new_group for every group, in one order and with the same ranks, member or not."


def describe(fault: GroupClash, snapshot: Snapshot) -> Verdict:
    """The verdict on one name that stands for two groups."""
    culprit = fault.culprits[0]
    mine = fault.groups[culprit]
    if fault.is_tie:
        action = "created different groups"
    elif fault.same_line:
        action = "passed other ranks to new_group"
    else:
        action = divergence.action(fault.divergence, "new_group call")
    own_line = compose.excerpt(snapshot, f"Rank {culprit} ran", mine.stack) if fault.same_line else ()
    calls = (CommTask(rank, "new_group", group, stack=group.stack) for rank, group in fault.groups.items())
    verdict = compose.verdict(
        fault,
        f"{ranks(fault.culprits)} {action}, so one name stands for two groups",
        sites=divergence.sites(fault.divergence),
        calls=wording.rows(calls),
        details=own_line or divergence.details(fault.divergence, snapshot),
        advice=compose.noting_a_tie(_ADVICE, fault.is_tie),
    )
    return replace(verdict, heading=f"new_group, call {mine.ordinal}", call_id=CallId(seq=mine.ordinal or 0))
