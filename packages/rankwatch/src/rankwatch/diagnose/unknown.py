"""Something is wrong and the evidence names no one. The verdict says what is missing."""

from __future__ import annotations

import math
from functools import partial

from rankwatch.diagnose import deadlines, streams, wait_graph, wording
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.wait_graph import Ranks
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import ANY, CommTask
from rankwatch.text import ranks, shorten
from rankwatch.verdict import Detail, Verdict

RANKWATCH_API = 1


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    if not snapshot.ranks:
        advice = "A rank is a process that calls rankwatch.init, or joins a world of an adapted framework."
        return Verdict("unknown", "no rank was seen", advice=advice)
    overdue = wait_graph.overdue(snapshot)
    everyone, movers_among = frozenset(snapshot.ranks), per_object(partial(_movers, snapshot))
    for task in overdue:
        doubtful = wait_graph.roll(snapshot, task).doubtful if task.channel else everyone
        if task.channel and not wait_graph.count_peers(task, doubtful):
            continue
        if not _any_moves(snapshot, task, movers_among(doubtful)):
            tasks = [other for other in overdue if (other.channel, other.seq) == (task.channel, task.seq)]
            waiting = tuple(sorted(other.rank for other in tasks))
            duration = wording.seconds(wait_graph.waited_for(snapshot, task))
            return Verdict(
                "unknown",
                f"{ranks(waiting, 'has', 'have')} waited {duration} in {task.op_name}; no one can be named",
                sites=wording.sites(wording.lines_of(tasks)),
                since=task.awaited_at,
                waiting=waiting,
                heading=wording.heading(task),
                calls=wording.rows(tasks),
                advice=_gap(snapshot, task),
            )
    return _victims_only(snapshot) or _all_wait(snapshot, overdue)


def _all_wait(snapshot: Snapshot, overdue: list[CommTask]) -> Verdict | None:
    """Every rank's device has long been inside a call, so the job hangs, whatever the other rules can say."""
    first = {task.rank: task for task in reversed(overdue) if task.stream and wait_graph.holds_up(task)}
    idle = (wait_graph.idle_for(snapshot, state) >= 2 * snapshot.stall_after for state in snapshot.ranks.values())
    is_computing = (streams.not_reached(snapshot, state) for state in snapshot.ranks.values())
    if len(first) < snapshot.size or not all(idle) or any(is_computing):
        return None
    tasks = list(first.values())
    duration = wording.seconds(min(wait_graph.waited_for(snapshot, task) for task in tasks))
    return Verdict(
        "unknown",
        f"all ranks have waited {duration}; no one can be named",
        sites=wording.sites(wording.lines_of(tasks)),
        since=overdue[0].awaited_at,
        waiting=tuple(sorted(first)),
        calls=wording.rows(tasks, with_group=True),
        advice="No recorded wait explains it. Compare the order of these calls on each rank's streams.",
    )


def _movers(snapshot: Snapshot, among: Ranks) -> dict[str, list[int]]:
    """For each group, those of these ranks that have used it within `stall_after`."""
    movers: dict[str, list[int]] = {}
    for state in filter(None, map(snapshot.ranks.get, among)):
        for group, at in state.history.active.items():
            if snapshot.now - at < snapshot.stall_after:
                movers.setdefault(group, []).append(state.rank)
    return movers


def _any_moves(snapshot: Snapshot, task: CommTask, movers: dict[str, list[int]]) -> bool:
    ignored = wait_graph.background(snapshot, task) if movers else []
    alone = [task.rank] if task.channel and task.peer == ANY else []  # it is no peer of its own
    return any(group not in ignored and who != alone for group, who in movers.items())


def _gap(snapshot: Snapshot, task: CommTask) -> str:
    doubtful = wait_graph.doubtful(snapshot, task)
    if task.channel is None:
        return "The members of this call are not known, or it waits for calls that were left unfinished."
    if unseen := [peer for peer in doubtful if peer not in snapshot.ranks]:
        return f"{ranks(unseen, 'was', 'were').capitalize()} not seen: on another host, or not started."
    if cut := [peer for peer in doubtful if not snapshot.ranks[peer].complete or snapshot.ranks[peer].overflowed]:
        return f"The journal of {ranks(cut)} is incomplete."
    if task.is_message and (task.peer == ANY or wait_graph.takes_any_source(snapshot, task.channel)):
        return "Receives from any source leave open which message pairs with which."
    return "This group carries calls that rankwatch cannot count."


def _failed(snapshot: Snapshot, state: RankState) -> tuple[CommTask, ...]:
    """Its tasks that failed, or the one that it gave up on."""
    task = state.ending and deadlines.given_up(snapshot, state, state.ending)
    return state.history.failed or ((task,) if task else ())


def _victims_only(snapshot: Snapshot) -> Verdict | None:
    told = (state.told_to_end_at for state in snapshot.ranks.values())
    first_told = min((at for at in told if at is not None), default=math.inf)
    victims = [
        (ending.at, state.rank, ending.raised, ending.stack)
        for state in snapshot.ranks.values()
        if (ending := state.ending) and ending.abnormal and ending.at < first_told
        if ending.signal == "SIGABRT" or (ending.raised and ending.raised.from_comm) or _failed(snapshot, state)
    ]
    if not victims:
        return None
    since, rank, raised, stack = min(victims, key=lambda victim: victim[:2])
    state = snapshot.ranks[rank]
    tasks = (*_failed(snapshot, state), *state.history.unfinished)[:1]
    deed = (
        "gave up waiting"
        if state.ending and deadlines.given_up(snapshot, state, state.ending)
        else "ended on a communication error"
    )
    absent = [peer for task in tasks for peer in wait_graph.missing(snapshot, task)]
    unseen = set(range(snapshot.size)) - set(snapshot.ranks)
    advice = f"{ranks(unseen, 'was', 'were').capitalize()} not seen; look there." if unseen else "Read its error."
    return Verdict(
        "unknown",
        f"rank {rank} {deed}, and no one can be named",
        sites=wording.sites([*wording.lines_of(tasks), *wording.inside_out(rank, stack)]),
        since=since,
        calls=wording.rows(tasks),
        details=(Detail(shorten(str(raised), 400)),) if raised else (),
        advice=f"{ranks(absent).capitalize()} had not made that call. {advice}" if absent else advice,
    )
