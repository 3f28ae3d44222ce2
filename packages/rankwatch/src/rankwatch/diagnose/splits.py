"""Proof: in an all_to_all, one rank sends another a part that it does not expect."""

from __future__ import annotations

from rankwatch.diagnose import source, waits, wording
from rankwatch.diagnose.sides import TIE
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import Channel, CommTask
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Verdict

RANKWATCH_API = 1


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    places: dict[tuple[Channel, int], list[CommTask]] = {}
    for state in snapshot.ranks.values():
        for task in state.history.with_splits:
            if task.channel and task.channel.group not in snapshot.uncounted and waits.settled(state, task):
                places.setdefault((task.channel, task.seq), []).append(task)
    for tasks in sorted(places.values(), key=lambda tasks: tasks[0].issued_at):
        if len({(task.dtype, task.send_splits, task.recv_splits) for task in tasks}) == 1 and _is_even(tasks[0]):
            continue
        if pairs := [(one, other) for one in tasks for other in tasks if _disagree(one, other)]:
            return _verdict(snapshot, tasks, pairs)
    return None


def _is_even(task: CommTask) -> bool:
    return len(task.send_splits) == 1 and task.send_splits == task.recv_splits


def _disagree(sender: CommTask, receiver: CommTask) -> bool:
    sent, expected = sender.elements_to(receiver.rank), receiver.elements_from(sender.rank)
    if sender is receiver or sent is None or expected is None:
        return False
    return sent != expected or (sent > 0 and sender.dtype != receiver.dtype)


def _verdict(snapshot: Snapshot, tasks: list[CommTask], pairs: list[tuple[CommTask, CommTask]]) -> Verdict:
    ends = [{sender.rank, receiver.rank} for sender, receiver in pairs]
    common = set.intersection(*ends)
    culprits = tuple(sorted(common or set.union(*ends)))
    sender, receiver = pairs[0]
    sent, expected = sender.elements_to(receiver.rank), receiver.elements_from(sender.rank)
    mine = sender if sender.rank in culprits else receiver
    frame = innermost(mine.stack)
    what = "dtype" if sent == expected else "splits"
    alone = len(culprits) == 1
    advice = "Exchange the split sizes just before the call, and change no tensor in between."
    return Verdict(
        "mismatch",
        f"{ranks(culprits)} {'disagrees with the others' if alone else 'disagree'} on the {what} of all_to_all",
        proven=True,
        culprits=culprits,
        sites=wording.sites([*wording.lines_of([mine, sender, receiver]), *wording.inside_out(mine.rank, mine.stack)]),
        since=min(max(one.issued_at, other.issued_at) for one, other in pairs),
        provisional=not alone and len(tasks) <= len(sender.peers),
        waiting=tuple(sorted(task.rank for task in tasks if task.is_open and task.rank not in culprits)),
        heading=wording.heading(sender),
        calls=tuple(
            CallRow((task.rank,), text, wording.where(task.stack), task.labels)
            for task, text in (
                (sender, f"sends {sender.dtype}[{sent}] to {receiver.rank}"),
                (receiver, f"expects {receiver.dtype}[{expected}] from {sender.rank}"),
            )
        ),
        details=(source.excerpt(snapshot.sources, f"Rank {mine.rank} ran", frame),) if frame else (),
        advice=advice if alone else f"{TIE} {advice}",
    )
