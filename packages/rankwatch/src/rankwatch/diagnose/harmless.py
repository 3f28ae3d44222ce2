"""Calls whose arguments differ, and which the backend still completes with the right data."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch import ops
from rankwatch.snapshot import Snapshot
from rankwatch.task import CommTask


def delivers_right_data(snapshot: Snapshot, tasks: Sequence[CommTask]) -> bool:
    """Whether the ranks' differing calls at one place of a channel still move the data that each expects."""
    kinds = {(agreed["op"], agreed.get("root")) for agreed in map(ops.agreed, tasks)}
    sizes = ops.comparable_sizes([(task.dtype, task.count) for task in tasks])
    if len(kinds) > 1 or sizes is None or not ops.only_copies(tasks[0].op):
        return False
    if len(set(sizes)) == 1:
        return True
    sent = [size for task, size in zip(tasks, sizes, strict=True) if _is_sender(task)]
    room = {size for task, size in zip(tasks, sizes, strict=True) if not _is_sender(task)}
    if tasks[0].backend not in ops.TAKES_SHORT_MESSAGES or len(sent) != 1 or len(room) != 1 or sent[0] > min(room):
        return False
    return tasks[0].is_message or all(_reuses_a_buffer(snapshot, task) for task in tasks if not _is_sender(task))


def _is_sender(task: CommTask) -> bool:
    return task.op == "send" or (task.op == "broadcast" and task.root == task.rank)


def _reuses_a_buffer(snapshot: Snapshot, task: CommTask) -> bool:
    """Whether it has received this size from the root before, or may have before its journal begins."""
    earlier = snapshot.ranks[task.rank].history.numbered[task.channel]  # type: ignore[index]
    same = (one for seq, one in earlier.items() if seq < task.seq and (one.op, one.root) == (task.op, task.root))
    return any(one.count == task.count for one in same) or 1 not in earlier
