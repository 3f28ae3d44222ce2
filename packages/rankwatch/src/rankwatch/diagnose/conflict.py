"""Proof: two ranks made calls that cannot pair at the same place of one channel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from rankwatch import ops
from rankwatch.diagnose import align, delivery, fork, source, wait_graph, wording
from rankwatch.diagnose.sides import TIE, Blame, blame
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.stack import innermost
from rankwatch.task import ANY, Channel, CommTask
from rankwatch.text import ranks
from rankwatch.verdict import Detail, Verdict

RANKWATCH_API = 1

_MOST_NOTES = 3
_ARGUMENTS = {"count": "size", "reduce_op": "reduce op"}
_ADVICE = {
    "count": "Make the size the same on every rank: pad to an agreed size, or exchange sizes first.",
    "dtype": "Give the tensor an explicit dtype, the same on every rank.",
    "reduce_op": "Pass the same reduce op on every rank.",
    "root": "Pass the same root on every rank. `src` and `dst` are global ranks, also on a subgroup.",
}


class _Fault(NamedTuple):
    """One bug can break every group of a kind, and only the earliest fault is worth explaining."""

    since: float
    explain: Callable[[], Verdict]


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    users: dict[Channel, list[RankState]] = {}
    for state in snapshot.ranks.values():
        for channel in {**state.heads, **state.history.counts}:
            users.setdefault(channel, []).append(state)
    odd: list[str] = []
    found = [
        _diagnose(snapshot, channel, states, odd)
        for channel, states in users.items()
        if len(states) > 1 and _comparable(snapshot, channel) and _digests_differ(channel, states)
    ]
    first = min(filter(None, found), key=lambda fault: fault.since, default=None)
    if first:
        return first.explain()
    return Verdict("none", "", notes=tuple(odd[:_MOST_NOTES])) if odd else None


def _comparable(snapshot: Snapshot, channel: Channel) -> bool:
    is_message = channel.destination != ANY
    return channel.group not in snapshot.uncounted and not (
        is_message and wait_graph.takes_any_source(snapshot, channel)
    )


def _digest(state: RankState, channel: Channel, seq: int) -> int | None:
    head = state.heads.get(channel)
    if head and head.seq == seq:
        return head.digest
    task = state.task_at(channel, seq)
    return task.digest if task and wait_graph.settled(state, task) else None


def _digests_differ(channel: Channel, states: list[RankState]) -> bool:
    """The quick check. A digest of 0 belongs to a task that was built without one, and so rules nothing out."""
    counts = sorted(((state.count(channel), state) for state in states), key=itemgetter(0))
    for (seq, slower), (_, faster) in pairwise(counts):
        digest = _digest(slower, channel, seq)
        if seq and (not digest or digest != _digest(faster, channel, seq)):
            return True
    return False


def _places(channel: Channel, states: Sequence[RankState]) -> Iterator[list[CommTask]]:
    by_seq: dict[int, list[CommTask]] = {}
    for state in states:
        for seq, task in state.history.numbered.get(channel, {}).items():
            if wait_graph.settled(state, task):
                by_seq.setdefault(seq, []).append(task)
    return (by_seq[seq] for seq in sorted(by_seq) if len(by_seq[seq]) > 1)


def _diagnose(snapshot: Snapshot, channel: Channel, states: list[RankState], odd: list[str]) -> _Fault | None:
    """It adds a note to `odd` for the first calls that differ harmlessly."""
    earlier: list[CommTask] | None = None
    harmless: list[CommTask] | None = None
    for tasks in _places(channel, states):
        if len({task.digest for task in tasks}) == 1 and tasks[0].digest:
            continue
        if len(set(map(ops.signature, tasks))) > 1:
            if delivery.is_right(snapshot, tasks):
                harmless = harmless or tasks
                continue
            earliest = ops.signature(min(tasks, key=lambda task: task.issued_at))
            since = min(task.issued_at for task in tasks if ops.signature(task) != earliest)
            return _Fault(since, partial(_conflict, snapshot, channel, tasks, since))
        earlier = earlier or (tasks if len({task.digest for task in tasks}) > 1 else None)
    odd += [delivery.note(harmless)] if harmless else []
    may_be_short = channel.destination != ANY and channel.backend in ops.TAKES_SHORT_MESSAGES
    if harmless or may_be_short or any(channel.group in state.lenient for state in states):
        return None  # the digests may differ for no fault
    return _forgotten(snapshot, channel, states, earlier[0].seq if earlier else min(s.count(channel) for s in states))


def _forgotten(snapshot: Snapshot, channel: Channel, states: list[RankState], seq: int) -> _Fault | None:
    """The calls that differed have left the rings, and only the digests remember."""
    sides: dict[int, list[int]] = {}
    for state in states:
        if digest := _digest(state, channel, seq):
            sides.setdefault(digest, []).append(state.rank)
    if len(sides) < 2:
        return None
    culprits = blame(list(sides.values())).culprits
    group = next((group for group in states[0].groups if group.key == channel.group), None)
    since = min((state.tasks[0].issued_at for state in states if state.tasks), default=snapshot.now)
    verdict = Verdict(
        "mismatch",
        f"{ranks(culprits)} made a call on {wording.group_name(group)} that differs from the others'",
        proven=True,
        culprits=culprits,
        since=since,
        details=(Detail(f"It was one of the first {seq:,}, and is no longer in the journals."),),
        advice="Look for a size, dtype, reduce op or root that depends on the rank or on its data.",
    )
    return _Fault(since, lambda: verdict)


def _blame(snapshot: Snapshot, tasks: list[CommTask]) -> Blame:
    sides: dict[str, list[int]] = {}
    for task in tasks:
        sides.setdefault(ops.signature(task), []).append(task.rank)
    absent = len(tasks[0].peers) + 1 - len(tasks)
    verdict = blame(list(sides.values()), absent)
    if verdict.others or not absent:
        return verdict
    # A mismatch can end the job before the rest arrive. The source votes for them, or else the group's past.
    pair = tasks if len(tasks) == 2 else []
    alone = [t.rank for t in pair if any(fork.is_alone(snapshot.sources, t.stack, other.stack) for other in pair)]
    if len(alone) == 1:
        return Blame(tuple(alone), tuple(task.rank for task in tasks if task.rank not in alone), True)
    past = snapshot.ranks[tasks[0].rank].history.numbered[tasks[0].channel]  # type: ignore[index]
    habit = Counter(ops.signature(task) for seq, task in past.items() if seq < tasks[0].seq)
    usual = [signature for signature in sides if habit[signature]]
    if len(usual) != 1 or len(set(map(align.path_numbers(), (task.stack for task in tasks)))) > 1:
        return verdict
    others = sides[usual[0]]
    return Blame(tuple(sorted(set(verdict.culprits) - set(others))), tuple(others), True)


def _conflict(snapshot: Snapshot, channel: Channel, tasks: list[CommTask], since: float) -> Verdict:
    culprits, others, provisional = _blame(snapshot, tasks)
    blamed, cleared = set(culprits), set(others)
    mine = next(task for task in tasks if task.rank in blamed)
    signature = ops.signature(mine)
    differing = [task for task in tasks if ops.signature(task) != signature]
    theirs = next((task for task in differing if task.rank in cleared), differing[0])
    involved = (*culprits, *others)
    held = [task.rank for task in tasks if task.is_open and task.rank in cleared]
    verdict = Verdict(
        "mismatch",
        "",
        proven=True,
        culprits=culprits,
        since=since,
        provisional=provisional,
        waiting=tuple(sorted({*held, *wait_graph.behind(snapshot, involved)})) if held else (),
        heading=wording.heading(mine),
        calls=wording.rows(tasks),
    )
    parting = None
    if not mine.is_message:
        parting = align.first_parting(snapshot.ranks[mine.rank], snapshot.ranks[theirs.rank], channel, mine.seq)
    first, second, shift = parting or (mine, theirs, 0)
    why = fork.explain(snapshot.sources, mine.rank, first.stack, second.stack, shift)
    same_line = align.path(first.stack) == align.path(second.stack)
    if same_line and (left_out := _left_out_in_a_loop(snapshot, first, second, shift)):
        verdict = _skipped(verdict, left_out, first, second, tied=not others)
    elif ops.agreed(mine)["op"] == ops.agreed(theirs)["op"] and (
        mine.is_message or (first is mine and (same_line or why.kind == "branched"))
    ):
        verdict = _mismatch(snapshot, verdict, mine, theirs, tied=not others)
    else:
        verdict = _skipped(verdict, why, first, second, tied=not others)
        if first is not mine:
            note = f"The ranks parted at call {first.seq:,}, where their different calls happened to pair."
            verdict = replace(verdict, details=(Detail(note), *verdict.details))
    return verdict if others else replace(verdict, advice=f"{TIE} {verdict.advice}")


def _left_out_in_a_loop(snapshot: Snapshot, mine: CommTask, theirs: CommTask, shift: int) -> fork.Fork | None:
    """One line that loops over tensors of several sizes, under a condition, looks like a mismatch when it skips one."""
    frame, state = innermost(mine.stack), snapshot.ranks[theirs.rank]
    if frame is None or mine.op != theirs.op:
        return None
    guards = source.guards(snapshot.sources, frame)
    conditions = [guard.frame for guard in guards[-1:] if guard.kind == "condition"]
    deciders = conditions or source.escapes(snapshot.sources, frame)
    skipped = shift < 0 or (not shift and align.usually_follows(state, theirs, mine))
    added = shift > 0 or (not shift and align.usually_follows(state, mine, theirs))
    if not deciders or not (skipped or added) or all(guard.kind != "loop" for guard in guards):
        return None
    return fork.Fork(
        "skipped" if skipped else "added",
        wording.sites((mine.rank, place) for place in (frame, *deciders)),
        (source.excerpt(snapshot.sources, f"Rank {mine.rank} decided otherwise at", frame, deciders),),
        fork.TOGETHER,
    )


def _mismatch(snapshot: Snapshot, verdict: Verdict, mine: CommTask, theirs: CommTask, *, tied: bool) -> Verdict:
    own, other = ops.agreed(mine), ops.agreed(theirs)
    names = [name for name in own if own[name] != other[name] and "" not in (own[name], other[name])]
    what = " and ".join(_ARGUMENTS.get(name, name) for name in names)
    call = "a message" if mine.is_message else mine.op
    who = ranks(verdict.culprits)
    frame = innermost(mine.stack)
    return replace(
        verdict,
        summary=f"{who} disagree on the {what} of {call}" if tied else f"{who} passed another {what} to {call}",
        sites=wording.sites([*wording.lines_of([mine, theirs]), *wording.inside_out(mine.rank, mine.stack)]),
        details=(source.excerpt(snapshot.sources, f"Rank {mine.rank} ran", frame),) if frame else (),
        advice=_ADVICE[names[0]] if names else "",
    )


def _skipped(verdict: Verdict, why: fork.Fork, mine: CommTask, theirs: CommTask, *, tied: bool) -> Verdict:
    who = ranks(verdict.culprits)
    summary = f"{who} {why.verb('collective')}{wording.and_waiting(verdict.waiting, verdict.culprits)}"
    sites, details = why.sites, why.details
    if mine.handling and not theirs.handling:
        details = (Detail(f"Rank {mine.rank} was handling {wording.raised(mine.handling)}"), *details)
        origin = wording.sites([(mine.rank, innermost(mine.handling.stack))])
        sites = tuple(dict.fromkeys((*sites[:1], *origin, *sites[1:])))
    return replace(
        verdict,
        cause="skipped",
        summary=f"{who} made different calls on one group" if tied else summary,
        sites=sites,
        details=details,
        advice=why.advice,
    )
