"""Finds ranks whose calls pair although they are at different steps, as after a resume from two checkpoints."""

from collections import Counter

from rankwatch import CallRow, CommTask, Snapshot, Verdict, hookimpl

RANKWATCH_API = 1


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    paired: dict[object, list[CommTask]] = {}
    for state in snapshot.ranks.values():
        for task in state.tasks:
            if task.op == "all_reduce" and task.seq and "step" in task.labels:
                paired.setdefault((task.channel, task.seq), []).append(task)
    for tasks in paired.values():
        steps = Counter(task.labels["step"] for task in tasks)
        # Journals are read at different instants, so wait until every member's call is there.
        if len(steps) > 1 and len(tasks) == len(tasks[0].peers) + 1:
            usual, count = steps.most_common(1)[0]
            culprits = tuple(task.rank for task in tasks if task.labels["step"] != usual or 2 * count <= len(tasks))
            rows = tuple(CallRow((task.rank,), task.spelled, labels=task.labels) for task in tasks)
            return Verdict("drift", f"ranks are at different steps: {list(steps)}", culprits=culprits, calls=rows)
    return None
