"""Proof: a rank destroyed a group, or ended in good order, without making a call that another waits for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from rankwatch.diagnose import align, deadlines, died, fork, wait_graph, wording
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.sides import TIE, blame
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Ending, RankState, Snapshot
from rankwatch.task import CommTask, State
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Verdict

RANKWATCH_API = 1

_LOST_PEER = 1.0
"""A call may fail over a rank that is leaving this long before that rank has noted it."""


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    if not any(state.closed or state.ending for state in snapshot.ranks.values()):
        return None
    first_left: dict[object, float | None] = {}
    found = []
    for state in snapshot.ranks.values():
        for task in (*state.history.unfinished, *state.history.failed):
            if (
                _is_needed(task)
                and wait_graph.settled(state, task)
                and (missing := wait_graph.roll(snapshot, task).missing)
            ):
                if (place := (task.channel, task.seq)) not in first_left:
                    first_left[place] = min(_leavers(snapshot, task, missing).values(), default=None)
                if (at := first_left[place]) is not None and not _got_over(state, task, at):
                    found.append((at, task.issued_at, task))
    if not found:
        return None
    since, _, task = min(found, key=lambda entry: entry[:2])
    left = _leavers(snapshot, task, wait_graph.missing(snapshot, task))
    return _verdict(snapshot, task, sorted(left, key=left.__getitem__), since)


def _got_over(state: RankState, task: CommTask, left_at: float) -> bool:
    """Whether a call had timed out before the other rank left, and the job caught that and went on."""
    went_on = any(later.index > task.index and later.op != "destroy" for later in state.tasks[-4:])
    is_earlier = task.changed_at < left_at - (0.0 if went_on else _LOST_PEER)
    return task.state is State.FAILED and is_earlier and not (state.ending and state.ending.abnormal)


def _leavers(snapshot: Snapshot, task: CommTask, missing: Iterable[int]) -> dict[int, float]:
    return {peer: at for peer in missing if (at := _left_at(snapshot, snapshot.ranks[peer], task)) is not None}


def _is_needed(task: CommTask) -> bool:
    """A message may be posted on the off chance, and polled or waited for with a timeout."""
    if not task.is_message:
        return True
    waited = task.blocked or task.holds_stream or task.state is State.FAILED
    return bool(waited) and not task.timed and not wait_graph.is_listener(task)


def _left_at(snapshot: Snapshot, state: RankState, task: CommTask) -> float | None:
    """When a rank left the task's group of its own accord."""
    assert task.group
    at = state.closed.get(task.group.key, state.ending.at if state.ending and not state.ending.abnormal else None)
    if at is None or (state.told_to_end_at is not None and state.told_to_end_at <= at):
        return None
    if any(failed.changed_at <= at for failed in state.history.failed):
        return None
    handling = state.tasks[-1].handling if state.tasks and state.tasks[-1].op == "destroy" else None
    ending = Ending(at, raised=handling, stack=handling.stack) if handling else state.ending
    return None if ending and deadlines.given_up(snapshot, state, ending) else at


def _as_siblings_did(snapshot: Snapshot, task: CommTask) -> set[bool]:
    """Whether this call was made on the groups that other ranks use from the same lines, as in a mesh."""
    before = snapshot.ranks[task.rank].task_at(task.channel, task.seq - 1)
    if before is None or task.group is None or task.is_message:
        return set()
    path, size = align.path_numbers(), len(task.peers)
    is_apart = per_object(frozenset(task.group.members).isdisjoint)
    found = set()
    for state in snapshot.ranks.values():
        for channel, tasks in state.history.numbered.items():
            twin = tasks.get(before.seq)
            if (
                twin
                and twin.group
                and path(twin.stack) == path(before.stack)
                and wait_graph.count_peers(twin, wait_graph.members(snapshot, twin)) == size
            ):
                made = state.count(channel) >= task.seq
                if is_apart(twin.group.members) and (made or channel.group in state.closed):
                    found.add(made)
    return found


def _teardown(state: RankState, task: CommTask) -> CommTask | None:
    closing = (other for other in state.tasks if other.op == "destroy" and other.group)
    return next((other for other in closing if other.group == task.group or other.group.name == "default"), None)  # type: ignore[union-attr]


def _verdict(snapshot: Snapshot, task: CommTask, left: list[int], since: float) -> Verdict:
    leaver = snapshot.ranks[left[0]]
    teardown = _teardown(leaver, task)
    pairs = (snapshot.ranks[peer].task_at(task.channel, task.seq) for peer in task.peers if peer in snapshot.ranks)
    calls = [task, *filter(None, pairs)]
    callers = [call.rank for call in calls]
    culprits, others, provisional = blame([left, callers], len(task.peers) + 1 - len(left) - len(callers))
    if not others and len(seen := _as_siblings_did(snapshot, task)) == 1:
        culprits, others = (tuple(sorted(side)) for side in ((left, callers) if seen.pop() else (callers, left)))

    # One that has caught the exception and lives on has left the group, and has not died.
    is_ending = leaver.ending is not None or (teardown is not None and teardown.is_open)
    if (
        is_ending
        and teardown
        and teardown.handling
        and (teardown.handling.type != "SystemExit" or task.rank not in culprits)
    ):
        ending = Ending(since, raised=teardown.handling, stack=teardown.handling.stack)
        return died.verdict(snapshot, left[:1], leaver, ending, since)
    # Leaving in mid-run needs no vote unless most ranks left; then it is the caller who went on alone.
    if not teardown and leaver.ending and (leaver.rank in culprits or task.flow == "create"):
        exited = died.verdict(snapshot, sorted(left), leaver, leaver.ending, since)
        if not leaver.ending.stack:
            why = fork.explain(snapshot.sources, leaver.rank, (), task.stack)
            exited = replace(exited, sites=why.sites, details=why.details, advice=why.advice)
        return replace(exited, provisional=provisional)
    if task.is_message:
        culprits, others = (leaver.rank,), (task.rank,)

    exit_stack = teardown.stack if teardown else leaver.ending.stack if leaver.ending else ()
    blames_leaver = task.rank not in culprits or not others
    mine, theirs = (leaver, snapshot.ranks[task.rank]) if blames_leaver else (snapshot.ranks[task.rank], leaver)
    stacks = (exit_stack, task.stack) if blames_leaver else (task.stack, exit_stack)
    shift = -1 if blames_leaver else 1
    if not task.is_message and task.channel and (parting := align.first_parting(mine, theirs, task.channel, task.seq)):
        stacks, shift = (parting.mine.stack, parting.theirs.stack), parting.shift
    why = fork.explain(snapshot.sources, mine.rank, *stacks, shift)
    name, group = task.op_name, wording.group_name(task.group)
    if not others:
        summary = f"{ranks(left)} left {group} while {ranks(callers)} went on to {name}"
    elif blames_leaver:
        call = f"its {'send' if task.op == 'recv' else 'recv'}" if task.is_message else name
        summary = f"{ranks(culprits)} left {group} without {call}{wording.and_waiting(callers, culprits)}"
    else:
        summary = f"{ranks(culprits)} called {name} after {ranks(left)} had left {group}"
    return Verdict(
        "skipped",
        summary,
        proven=True,
        culprits=culprits,
        sites=why.sites,
        since=since,
        provisional=provisional,
        waiting=tuple(sorted(call.rank for call in calls if call.is_open)),
        heading=wording.heading(task),
        calls=(
            *wording.rows(calls),
            CallRow(tuple(sorted(left)), teardown.op_name if teardown else "exited", wording.where(exit_stack)),
        ),
        details=why.details,
        advice=why.advice if others else f"{TIE} {why.advice}",
    )
