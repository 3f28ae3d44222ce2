"""Whom to blame when some ranks have left a group and others have made another call on it."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.diagnose import alignment, wait_graph
from rankwatch.diagnose.blame.vote import Blame, by_majority
from rankwatch.diagnose.memo import per_object
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask


def blame(snapshot: Snapshot, task: CommTask, left: Sequence[int], callers: Sequence[int]) -> Blame:
    """Blame the minority, and in a tie the side that sibling groups contradict."""
    vote = by_majority([left, callers], len(task.peers) + 1 - len(left) - len(callers))
    if not vote.is_tie or (is_expected := made_on_sibling_groups(snapshot, task)) is None:
        return vote
    culprits, others = (left, callers) if is_expected else (callers, left)
    return Blame(tuple(sorted(culprits)), tuple(sorted(others)), vote.provisional)


def made_on_sibling_groups(snapshot: Snapshot, task: CommTask) -> bool | None:
    """Whether this call was made on the groups that other ranks use from the same lines, as in a mesh.

    None where there are no such groups, or they disagree.
    """
    before = snapshot.ranks[task.rank].task_at(task.channel, task.seq - 1)
    if before is None or task.group is None or task.is_message:
        return None
    path, size = alignment.path_numbers(), len(task.peers)
    is_disjoint = per_object(frozenset(task.group.members).isdisjoint)
    answers = set()
    for state in snapshot.ranks.values():
        for channel, tasks in state.history.numbered.items():
            sibling = tasks.get(before.seq)
            if (
                sibling
                and sibling.group
                and path(sibling.stack) == path(before.stack)
                and wait_graph.count_peers(sibling, wait_graph.members(snapshot, sibling)) == size
            ):
                made = state.count(channel) >= task.seq
                if is_disjoint(sibling.group.members) and (made or channel.group in state.closed):
                    answers.add(made)
    return answers.pop() if len(answers) == 1 else None
