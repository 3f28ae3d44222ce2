"""Something is wrong and the evidence names no one. The verdict says what is missing."""

from __future__ import annotations

from rankwatch.diagnose import waits, wording
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.task import ANY, CommTask
from rankwatch.text import ranks, shorten
from rankwatch.verdict import Detail, Verdict

RANKWATCH_API = 1


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    if not snapshot.ranks:
        advice = "A rank is a process that calls rankwatch.init, or joins a world of an adapted framework."
        return Verdict("unknown", "no rank was seen", advice=advice)
    overdue = waits.overdue(snapshot)
    for task in overdue:
        if gap := _gap(snapshot, task):
            tasks = [other for other in overdue if (other.channel, other.seq) == (task.channel, task.seq)]
            waiting = tuple(sorted(other.rank for other in tasks))
            duration = wording.seconds(waits.waited_for(snapshot, task))
            return Verdict(
                "unknown",
                f"{ranks(waiting, 'has', 'have')} waited {duration} in {task.op_name}; no one can be named",
                sites=wording.sites(wording.lines_of(tasks)),
                since=task.awaited_at,
                waiting=waiting,
                heading=wording.heading(task),
                calls=wording.rows(tasks),
                advice=gap,
            )
    return _victims_only(snapshot)


def _gap(snapshot: Snapshot, task: CommTask) -> str:
    doubtful = waits.doubtful(snapshot, task)
    seen = [snapshot.ranks[peer] for peer in doubtful or snapshot.ranks if peer in snapshot.ranks]
    ignored = waits.background(snapshot, task)
    if any(waits.idle_for(snapshot, state, ignored) < snapshot.stall_after for state in seen):
        return ""
    if task.channel is None:
        return "The members of this call are not known, or it waits for calls that were left unfinished."
    if unseen := [peer for peer in doubtful if peer not in snapshot.ranks]:
        return f"{ranks(unseen, 'was', 'were').capitalize()} not seen: on another host, or not started."
    if partial := [state.rank for state in seen if doubtful and (not state.complete or state.overflowed)]:
        return f"The journal of {ranks(partial)} is incomplete."
    if task.is_message and doubtful and (task.peer == ANY or waits.takes_any_source(snapshot, task.channel)):
        return "Receives from any source leave open which message pairs with which."
    return "This group carries calls that rankwatch cannot count." if doubtful else ""


def _victims_only(snapshot: Snapshot) -> Verdict | None:
    victims = [
        (ending.at, state.rank, ending.raised, ending.stack)
        for state in snapshot.ranks.values()
        if (ending := state.ending) and ending.abnormal
        if all(other.told_to_end_at is None or other.told_to_end_at > ending.at for other in snapshot.ranks.values())
        if ending.signal == "SIGABRT" or (ending.raised and ending.raised.from_comm) or state.history.failed
    ]
    if not victims:
        return None
    since, rank, raised, stack = min(victims, key=lambda victim: victim[:2])
    state = snapshot.ranks[rank]
    tasks = (*state.history.failed, *state.history.unfinished)[:1]
    absent = [peer for task in tasks for peer in waits.missing(snapshot, task)]
    unseen = set(range(snapshot.size)) - set(snapshot.ranks)
    advice = f"{ranks(unseen, 'was', 'were').capitalize()} not seen; look there." if unseen else "Read its error."
    return Verdict(
        "unknown",
        f"rank {rank} ended on a communication error, and no one can be named",
        sites=wording.sites([*wording.lines_of(tasks), *wording.inside_out(rank, stack)]),
        since=since,
        calls=wording.rows(tasks),
        details=(Detail(shorten(str(raised), 400)),) if raised else (),
        advice=f"{ranks(absent).capitalize()} had not made that call. {advice}" if absent else advice,
    )
