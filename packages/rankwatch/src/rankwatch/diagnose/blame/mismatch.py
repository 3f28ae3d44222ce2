"""Whom to blame for calls that differ at one place of a channel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rankwatch import ops
from rankwatch.diagnose import alignment, divergence
from rankwatch.diagnose.blame.vote import Blame, by_majority
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask


def blame(snapshot: Snapshot, tasks: Sequence[CommTask]) -> Blame:
    """Blame the minority. A mismatch can end the job before all have voted, so `HEURISTICS` break such a tie."""
    absent = len(tasks[0].peers) + 1 - len(tasks)
    vote = by_majority(_sides(tasks).values(), absent)
    if not vote.is_tie or not absent:
        return vote
    return next(filter(None, (heuristic(snapshot, tasks) for heuristic in HEURISTICS)), vote)


def under_a_one_rank_condition(snapshot: Snapshot, tasks: Sequence[CommTask]) -> Blame | None:
    """Of two ranks, blame the one whose call is under a condition such as `rank == 0`: the rest cannot follow it."""
    if len(tasks) != 2:
        return None
    alone = [
        task.rank
        for task in tasks
        if any(divergence.is_for_one_rank(snapshot.sources, task.stack, other.stack) for other in tasks)
    ]
    if len(alone) != 1:
        return None
    return Blame(tuple(alone), tuple(task.rank for task in tasks if task.rank not in alone), provisional=True)


def unlike_earlier_calls(snapshot: Snapshot, tasks: Sequence[CommTask]) -> Blame | None:
    """Where all called from one line, clear the only side whose arguments the channel has seen before."""
    first, sides = tasks[0], _sides(tasks)
    assert first.channel
    past = snapshot.ranks[first.rank].history.numbered[first.channel]
    seen = Counter(ops.signature(task) for seq, task in past.items() if seq < first.seq)
    usual = [ranks for signature, ranks in sides.items() if seen[signature]]
    if len(usual) != 1 or len(set(map(alignment.path_numbers(), (task.stack for task in tasks)))) > 1:
        return None
    return Blame(tuple(sorted({task.rank for task in tasks} - set(usual[0]))), tuple(usual[0]), provisional=True)


HEURISTICS = (under_a_one_rank_condition, unlike_earlier_calls)
"""The first that answers decides."""


def _sides(tasks: Sequence[CommTask]) -> dict[str, list[int]]:
    sides: dict[str, list[int]] = {}
    for task in tasks:
        sides.setdefault(ops.signature(task), []).append(task.rank)
    return sides
