"""Words for an all_to_all whose members disagree."""

from __future__ import annotations

from rankwatch.diagnose import wording
from rankwatch.diagnose.messages import compose
from rankwatch.diagnose.rules.split_mismatch import SplitMismatch
from rankwatch.snapshot import Snapshot
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Verdict

ADVICE = "Exchange the split sizes just before the call, and change no tensor in between."


def describe(fault: SplitMismatch, snapshot: Snapshot) -> Verdict:
    """The verdict on a part that one rank sends and another does not expect."""
    sender, receiver = fault.sender, fault.receiver
    sent, expected = sender.elements_to(receiver.rank), receiver.elements_from(sender.rank)
    mine = sender if sender.rank in fault.culprits else receiver
    who = ranks(fault.culprits, "disagrees with the others", "disagree")
    rows = (
        (sender, f"sends {sender.dtype}[{sent}] to {receiver.rank}"),
        (receiver, f"expects {receiver.dtype}[{expected}] from {sender.rank}"),
    )
    return compose.verdict(
        fault,
        f"{who} on the {'dtype' if sent == expected else 'splits'} of all_to_all",
        about=sender,
        sites=wording.sites([*wording.lines_of([mine, sender, receiver]), *wording.inside_out(mine.rank, mine.stack)]),
        calls=(CallRow((task.rank,), text, wording.where(task.stack), task.labels) for task, text in rows),
        details=compose.excerpt(snapshot, f"Rank {mine.rank} ran", mine.stack),
        advice=compose.noting_a_tie(ADVICE, len(fault.culprits) != 1),
    )
