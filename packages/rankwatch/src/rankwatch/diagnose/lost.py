"""A node's watcher fell silent, and its ranks have answered no call since. Silence alone blames no one."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from rankwatch.diagnose import wait_graph, wording
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import SilentNode, Snapshot
from rankwatch.task import CommTask, State
from rankwatch.text import names, ranks
from rankwatch.verdict import CallRow, Verdict

RANKWATCH_API = 1

_LAST_WORD = 3.0
"""A node may run on for this long after the last report that was seen."""
_ADVICE = "Look at the node, not the code: a reboot, a preemption, the out-of-memory killer, its power or its network."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    if not snapshot.silent:
        return None
    lost = _not_heard_from(snapshot)
    gone = {rank for node in lost for rank in node.ranks}
    since = min((node.since for node in lost), default=0.0)
    histories = [state.history for state in snapshot.ranks.values()]
    failed = [history.failed[0] for history in histories if history.failed and not history.has_recovered]
    if not gone or any(task.changed_at < since - _LAST_WORD for task in failed):
        return None  # a job that had failed before takes its watchers with it
    hung = [task for task in wait_graph.overdue(snapshot) if (task.awaited_at or since) > since - snapshot.stall_after]
    tasks = _needing([*failed, *hung], gone)
    if not tasks:
        return None
    hosts = sorted({node.host for node in lost})
    if any(state.host in hosts for state in snapshot.ranks.values()):
        deed = f"{names('node', hosts)} lost {ranks(gone)} and {'its' if len(gone) == 1 else 'their'} watcher"
    else:
        deed = f"{names('node', hosts)} ({ranks(gone)}) {'was' if len(hosts) == 1 else 'were'} lost"
    first = [task for task in tasks if (task.channel, task.seq) == (tasks[0].channel, tasks[0].seq)]
    waiting = [rank for rank, state in snapshot.ranks.items() if wait_graph.waits(snapshot, state, 0.0)]
    return Verdict(
        "died",
        f"{deed}; {ranks(task.rank for task in tasks)} still needed {'it' if len(hosts) == 1 else 'them'}",
        culprits=tuple(sorted(gone)),
        sites=wording.sites(wording.lines_of(first)),
        since=since,
        waiting=tuple(waiting),
        heading=wording.heading(tasks[0]),
        calls=(*wording.rows(first), CallRow(tuple(sorted(gone)), "silent", names("node", hosts))),
        advice=_ADVICE,
        hosts=tuple(hosts),
    )


def _not_heard_from(snapshot: Snapshot) -> list[SilentNode]:
    """A call that has gone through since shows that only the watcher was lost."""
    earliest = min(node.since for node in snapshot.silent) + _LAST_WORD
    groups: dict[str, tuple[float, Collection[int]]] = {}
    answered: dict[int, float] = {}
    for state in snapshot.ranks.values():
        for task in state.tasks:
            if task.issued_at > earliest and task.state is State.FINISHED and task.group:
                if task.op == "recv":
                    answered[task.peer] = max(task.issued_at, answered.get(task.peer, earliest))
                elif task.flow == "all" and task.issued_at > groups.get(task.group.key, (earliest,))[0]:
                    groups[task.group.key] = (task.issued_at, task.group.members)
    for at, members in groups.values():
        answered.update({member: max(at, answered.get(member, at)) for member in members})
    return [
        node
        for node in snapshot.silent
        if all(answered.get(rank, node.since) <= node.since + _LAST_WORD for rank in node.ranks)
    ]


def _needing(tasks: Iterable[CommTask], gone: set[int]) -> list[CommTask]:
    needs: dict[str, bool] = {}
    found = []
    for task in tasks:
        if task.group and task.group.key not in needs:
            needs[task.group.key] = not gone.isdisjoint(task.group.members)
        if task.group and task.channel and (task.peer in gone if task.is_message else needs[task.group.key]):
            found.append(task)
    return found
