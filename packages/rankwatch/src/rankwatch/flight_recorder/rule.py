"""Judging the waits in dumps: the rules that go by the clock, in words that claim no more than dumps show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rankwatch.diagnose import deadlock, source, stalled, transport, wait_graph, wording
from rankwatch.diagnose.sides import blame
from rankwatch.flight_recorder.tasks import DumpSnapshot
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import CommTask
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Detail, Verdict

RANKWATCH_API = 1

_RETIRED = "gloo marks a call that timed out as it does one that succeeded, so these waits are inferred."
_LIVE = "`rankwatch run` shows more."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    if not isinstance(snapshot, DumpSnapshot):
        return None
    if unbalanced := _unbalanced(snapshot):
        return unbalanced
    if snapshot.has_conflict:
        return None
    overdue = replace(snapshot, stall_after=wait_graph.MOMENT, timed_out=True)
    firsts = [state.history.unfinished[0] for state in snapshot.ranks.values() if state.history.unfinished]
    for rule in (_not_arrived, _no_dump, _cycle, _transport, _unpaired) if firsts else ():
        if verdict := rule(overdue, firsts):
            notes = (_RETIRED,) if snapshot.doubtful.intersection(verdict.waiting) else ()
            return replace(verdict, proven=False, notes=notes)
    return None


def _by_call(tasks: Iterable[CommTask]) -> list[list[CommTask]]:
    calls: dict[object, list[CommTask]] = {}
    for task in tasks:
        calls.setdefault((task.channel, task.seq), []).append(task)
    return list(calls.values())


def _in_one_call(cause: str, summary: str, tasks: Sequence[CommTask], advice: str) -> Verdict:
    return Verdict(
        cause,
        summary,
        sites=wording.sites(wording.lines_of(tasks)),
        since=min(task.issued_at for task in tasks),
        waiting=tuple(task.rank for task in tasks),
        heading=wording.heading(tasks[0]),
        calls=wording.rows(tasks),
        advice=advice,
    )


def _excerpt(snapshot: Snapshot, title: str, task: CommTask) -> tuple[Detail, ...]:
    frame = innermost(task.stack)
    return (source.excerpt(snapshot.sources, title, frame),) if frame else ()


def _not_arrived(snapshot: Snapshot, firsts: list[CommTask]) -> Verdict | None:
    found = stalled.rankwatch_diagnose(snapshot)
    if found is None:
        return None
    late, waiting = found.culprits, found.waiting
    tasks = [task for task in firsts if task.rank in waiting]
    if len(late) > len(waiting) and tasks and not tasks[0].is_message:
        advice = "Look for a condition or a number of steps that depends on the rank. Or else the others all stalled."
        verdict = _in_one_call("skipped", f"{ranks(waiting)} made a call that {ranks(late)} never made", tasks, advice)
        return replace(verdict, culprits=waiting, details=_excerpt(snapshot, f"Rank {tasks[0].rank} ran", tasks[0]))
    last = snapshot.ranks[late[0]].tasks[-1:]
    return replace(
        found,
        summary=f"{ranks(late, 'has', 'have')} not made the next call{wording.and_waiting(waiting, late)}",
        details=_excerpt(snapshot, f"Rank {late[0]}'s last call was at", last[0]) if last else (),
        advice=f"Read rank {late[0]}'s log: it is busy, has ended, or is in a call that dumps leave out. {_LIVE}",
    )


def _no_dump(snapshot: Snapshot, firsts: list[CommTask]) -> Verdict | None:
    """A call that every member with a dump is in, so that only the others can hold it up."""
    if len(snapshot.ranks) == snapshot.size:
        return None
    suspects = []
    for tasks in _by_call(firsts):
        absent = {peer for peer in tasks[0].peers if peer not in snapshot.ranks}
        if absent and not wait_graph.missing(snapshot, tasks[0]):
            suspects.append((absent, tasks))
    if not suspects:
        return None
    # One rank that holds up several groups is in all of them.
    culprits = set.intersection(*(absent for absent, _ in suspects)) or {r for absent, _ in suspects for r in absent}
    tasks = max((tasks for _, tasks in suspects), key=len)
    if len(culprits) > len(snapshot.ranks):
        summary = f"{ranks((task.rank for task in tasks), 'waits', 'wait')} in {tasks[0].op_name}; no one can be named"
        return _in_one_call("unknown", summary, tasks, f"Collect the dumps of {ranks(culprits)}.")
    waiting = tuple(task.rank for task in firsts)
    summary = f"{ranks(culprits)} left no usable dump{wording.and_waiting(waiting, culprits)}"
    advice = "A rank that crashed, was killed or is frozen writes no dump. Read its log, and check its host."
    verdict = _in_one_call("died", summary, tasks, advice)
    return replace(
        verdict,
        culprits=tuple(sorted(culprits)),
        waiting=waiting,
        calls=(*verdict.calls, CallRow(tuple(sorted(culprits)), "no dump")),
        details=_excerpt(snapshot, f"Rank {tasks[0].rank} waits at", tasks[0]),
    )


def _cycle(snapshot: Snapshot, firsts: list[CommTask]) -> Verdict | None:
    return deadlock.rankwatch_diagnose(snapshot)


def _transport(snapshot: Snapshot, firsts: list[CommTask]) -> Verdict | None:
    found = transport.rankwatch_diagnose(snapshot)
    return found and replace(found, summary=f"{found.summary.partition(', and it ')[0]}, and it has not finished")


def _unpaired(snapshot: Snapshot, firsts: list[CommTask]) -> Verdict | None:
    """Waits that end at a group whose members no dump gives. It may have just one, so another wait must be certain."""
    assert isinstance(snapshot, DumpSnapshot)
    if all(not task.peers and task.rank in snapshot.doubtful for task in firsts):
        return None
    who = tuple(task.rank for task in firsts)
    advice = f"gloo's dumps do not list a group's members, and some of these groups appear in one dump only. {_LIVE}"
    verdict = _in_one_call("unknown", f"{ranks(who, 'waits', 'wait')}; no one can be named", firsts, advice)
    verdict = replace(verdict, heading="", calls=wording.rows(firsts, with_group=True))
    # If every rank waits, each for another, they form a cycle. A group that has had calls shows all who have dumps.
    if len(who) == snapshot.size > 1 and all(task.peers or task.seq == 1 for task in firsts):
        culprits = blame([[task.rank for task in tasks] for tasks in _by_call(firsts)]).culprits
        summary = f"{ranks(who)} wait for each other, in different groups"
        summary += f"; {ranks(culprits, 'is', 'are')} out of order" if culprits != who else ""
        advice = f"Ranks that share several groups must use them in the same order. {advice}"
        return replace(verdict, cause="deadlock", summary=summary, culprits=culprits, advice=advice)
    return verdict


def _unbalanced(snapshot: DumpSnapshot) -> Verdict | None:
    """Proof: dumps hold no splits, but all that an all_to_all's members send must be received."""
    for tasks in _by_call(task for state in snapshot.ranks.values() for task in state.tasks if task.op == "all_to_all"):
        surplus = {task.rank: task.count - snapshot.received[task.rank, task.index] for task in tasks}
        if len(tasks) <= len(tasks[0].peers) or not (total := sum(surplus.values())):
            continue
        uneven = [task for task in tasks if surplus[task.rank]]
        named = uneven if len(uneven) == 1 else tasks
        summary = f"{ranks((task.rank for task in named), 'disagrees with the others', 'disagree')} on the splits"
        advice = "Exchange the split sizes just before the call, and change no tensor in between."
        detail = Detail(
            f"Together the ranks send {abs(total):,} elements {'more' if total > 0 else 'fewer'} than they expect."
        )
        return replace(
            _in_one_call("mismatch", f"{summary} of all_to_all", tasks, advice),
            proven=True,
            culprits=tuple(task.rank for task in named),
            details=(detail, *_excerpt(snapshot, f"Rank {named[0].rank} ran", named[0])),
        )
    return None
