"""Something is wrong and the evidence names no one. The facts say what is missing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from rankwatch.diagnose import deadlines, streams, wait_graph
from rankwatch.diagnose.fault import Fault
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.wait_graph import Ranks
from rankwatch.snapshot import Ending, RankState, Snapshot
from rankwatch.task import ANY, CommTask

Gap = Literal["members", "unseen", "incomplete", "any_source", "uncounted"]
"""What the evidence lacks: a call's members, some ranks, parts of their journals, a message's sender, or some calls."""


@dataclass(frozen=True, kw_only=True)
class NoRanks(Fault):
    """A job in which no rank was seen."""


@dataclass(frozen=True, kw_only=True)
class UnexplainedWait(Fault):
    """An overdue call for which the journals cannot say who is missing."""

    tasks: Sequence[CommTask]
    """The waiting ranks' tasks, oldest first."""
    task: CommTask
    """The one whose peers show no sign of progress."""
    waited: float
    gap: Gap
    gap_ranks: Sequence[int]
    """The ranks that are unseen, or whose journals are incomplete."""


@dataclass(frozen=True, kw_only=True)
class OnlyVictims(Fault):
    """A job whose first rank to end did so over a call, with no culprit in sight."""

    rank: int
    ending: Ending
    gave_up: bool
    """It ended a wait of its own accord. Otherwise its backend reported an error."""
    task: CommTask | None
    absent: Sequence[int]
    """The ranks that had not made that call."""
    unseen: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class AllWaiting(Fault):
    """A job in which every rank's device has long been inside a call. It hangs, whatever the other rules can say."""

    tasks: Sequence[CommTask]
    waited: float


def find(snapshot: Snapshot) -> NoRanks | UnexplainedWait | OnlyVictims | AllWaiting | None:
    """Signs of a fault that do not show its cause."""
    if not snapshot.ranks:
        return NoRanks(cause="unknown", since=None)
    overdue = wait_graph.overdue(snapshot)
    return _unexplained_wait(snapshot, overdue) or _only_victims(snapshot) or _all_waiting(snapshot, overdue)


def _unexplained_wait(snapshot: Snapshot, overdue: list[CommTask]) -> UnexplainedWait | None:
    everyone, active_among = frozenset(snapshot.ranks), per_object(partial(_active, snapshot))
    for task in overdue:
        doubtful = wait_graph.arrivals(snapshot, task).doubtful if task.channel else everyone
        if task.channel and not wait_graph.count_peers(task, doubtful):
            continue
        if not _any_progresses(snapshot, task, active_among(doubtful)):
            tasks = [other for other in overdue if (other.channel, other.seq) == (task.channel, task.seq)]
            gap, gap_ranks = _gap(snapshot, task)
            return UnexplainedWait(
                cause="unknown",
                since=task.awaited_at,
                waiting=tuple(sorted(other.rank for other in tasks)),
                tasks=tasks,
                task=task,
                waited=wait_graph.waited_for(snapshot, task),
                gap=gap,
                gap_ranks=gap_ranks,
            )
    return None


def _all_waiting(snapshot: Snapshot, overdue: list[CommTask]) -> AllWaiting | None:
    first = {task.rank: task for task in reversed(overdue) if task.stream and wait_graph.holds_up(task)}
    idle = (wait_graph.idle_for(snapshot, state) >= 2 * snapshot.stall_after for state in snapshot.ranks.values())
    is_computing = (streams.not_reached(snapshot, state) for state in snapshot.ranks.values())
    if len(first) < snapshot.size or not all(idle) or any(is_computing):
        return None
    return AllWaiting(
        cause="unknown",
        since=overdue[0].awaited_at,
        waiting=tuple(sorted(first)),
        tasks=list(first.values()),
        waited=min(wait_graph.waited_for(snapshot, task) for task in first.values()),
    )


def _active(snapshot: Snapshot, among: Ranks) -> dict[str, list[int]]:
    """For each group, those of these ranks that have used it within `stall_after`."""
    active: dict[str, list[int]] = {}
    for state in filter(None, map(snapshot.ranks.get, among)):
        for group, at in state.history.active.items():
            if snapshot.now - at < snapshot.stall_after:
                active.setdefault(group, []).append(state.rank)
    return active


def _any_progresses(snapshot: Snapshot, task: CommTask, active: dict[str, list[int]]) -> bool:
    ignored = wait_graph.background_groups(snapshot, task) if active else []
    alone = [task.rank] if task.channel and task.peer == ANY else []  # it is no peer of its own
    return any(group not in ignored and who != alone for group, who in active.items())


def _gap(snapshot: Snapshot, task: CommTask) -> tuple[Gap, list[int]]:
    doubtful = wait_graph.doubtful(snapshot, task)
    if task.channel is None:
        return "members", []
    if unseen := [peer for peer in doubtful if peer not in snapshot.ranks]:
        return "unseen", unseen
    if cut := [peer for peer in doubtful if not snapshot.ranks[peer].complete or snapshot.ranks[peer].overflowed]:
        return "incomplete", cut
    if task.is_message and (task.peer == ANY or wait_graph.takes_any_source(snapshot, task.channel)):
        return "any_source", []
    return "uncounted", []


def _failed(snapshot: Snapshot, state: RankState) -> tuple[CommTask, ...]:
    """Its tasks that failed, or the one that it gave up on."""
    task = state.ending and deadlines.given_up(snapshot, state, state.ending)
    return state.history.failed or ((task,) if task else ())


def _only_victims(snapshot: Snapshot) -> OnlyVictims | None:
    told = (state.told_to_end_at for state in snapshot.ranks.values())
    first_told = min((at for at in told if at is not None), default=math.inf)
    victims = [
        (state, ending)
        for state in snapshot.ranks.values()
        if (ending := state.ending) and ending.abnormal and ending.at < first_told
        if ending.signal == "SIGABRT" or (ending.raised and ending.raised.from_comm) or _failed(snapshot, state)
    ]
    if not victims:
        return None
    state, ending = min(victims, key=lambda victim: (victim[1].at, victim[0].rank))
    task = next(iter((*_failed(snapshot, state), *state.history.unfinished)), None)
    return OnlyVictims(
        cause="unknown",
        since=ending.at,
        rank=state.rank,
        ending=ending,
        gave_up=deadlines.given_up(snapshot, state, ending) is not None,
        task=task,
        absent=wait_graph.missing(snapshot, task) if task else (),
        unseen=frozenset(range(snapshot.size)).difference(snapshot.ranks),
    )
