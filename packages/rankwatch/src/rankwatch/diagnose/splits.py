"""Proof: in an all_to_all, one rank sends another a part that it does not expect."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import ne
from typing import NamedTuple

from rankwatch import ops
from rankwatch.diagnose import source, wait_graph, wording
from rankwatch.diagnose.sides import TIE
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import Channel, CommTask
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Verdict

RANKWATCH_API = 1


class _End(NamedTuple):
    """One rank's parts: one for all members, one for each, or none where they are not known."""

    task: CommTask
    position: int
    gives: tuple[object, ...]
    takes: tuple[object, ...]


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    places: dict[tuple[Channel, int], list[CommTask]] = {}
    for state in snapshot.ranks.values():
        for task in state.history.with_splits:
            if task.channel and task.channel.group not in snapshot.uncounted and wait_graph.settled(state, task):
                places.setdefault((task.channel, task.seq), []).append(task)
    for tasks in sorted(places.values(), key=lambda tasks: tasks[0].issued_at):
        if not _are_even(tasks) and any(_at_odds(ends := _ends(tasks))):
            return _verdict(snapshot, ends)
    return None


def _are_even(tasks: list[CommTask]) -> bool:
    dtype, part = tasks[0].dtype, tasks[0].send_splits
    return len(part) == 1 and all(
        task.dtype == dtype and task.send_splits == part == task.recv_splits for task in tasks
    )


def _ends(tasks: list[CommTask]) -> list[_End]:
    assert tasks[0].group
    positions = {rank: position for position, rank in enumerate(tasks[0].group.members)}
    dtypes = {task.dtype for task in tasks}

    def parts(task: CommTask, splits: tuple[int, ...]) -> tuple[object, ...]:
        if len(splits) not in (1, len(positions)):
            return ()
        if len(dtypes) == 1:
            return splits
        if len(dtypes.difference(ops.BYTES)) <= 1:
            return tuple(count * ops.width(task.dtype) if count > 0 else count for count in splits)
        return tuple((count, task.dtype) if count > 0 else count for count in splits)

    return [
        _End(task, positions[task.rank], parts(task, task.send_splits), parts(task, task.recv_splits))
        for task in tasks
        if task.rank in positions
    ]


def _at_odds(ends: Sequence[_End]) -> Iterator[CommTask]:
    """Each that gives another what it does not take. This counts in place of trying each pair, which is too slow."""
    even = [end for end in ends if len(end.takes) == 1]
    uneven = sorted((end for end in ends if len(end.takes) > 1), key=lambda end: end.position)
    from_each = list(zip(*(end.takes for end in uneven), strict=True))
    from_all = tuple(end.takes[0] for end in even)
    tally, positions = Counter(from_all), [end.position for end in (*uneven, *even)]
    for end in ends:
        gives, expected = end.gives, from_each[end.position] if uneven else ()
        if len(gives) == 1:
            wrong = len(expected) - expected.count(gives[0]) + len(even) - tally[gives[0]]
        elif gives and gives != expected:
            wrong = sum(map(ne, map(gives.__getitem__, positions), expected + from_all))
        else:
            continue
        if wrong and wrong > _disagree(end, end):  # what a rank keeps for itself concerns no other
            yield end.task


def _disagree(giver: _End, taker: _End) -> bool:
    gives, takes = giver.gives, taker.takes
    return bool(gives and takes) and gives[taker.position % len(gives)] != takes[giver.position % len(takes)]


def _culprits(ends: list[_End], pair: tuple[CommTask, CommTask]) -> set[int]:
    """Those that are part of every disagreement, or else of any."""
    common = {task.rank for task in pair if not any(_at_odds([end for end in ends if end.task is not task]))}
    if common:
        return common
    turned = [_End(task, position, takes, gives) for task, position, gives, takes in ends]
    return {task.rank for task in (*_at_odds(ends), *_at_odds(turned))}


def _since(ends: list[_End]) -> float:
    """When the first two that disagree had both made the call."""
    ends = sorted(ends, key=lambda end: end.task.issued_at)
    return ends[bisect_left(range(len(ends)), True, key=lambda last: any(_at_odds(ends[: last + 1])))].task.issued_at


def _verdict(snapshot: Snapshot, ends: list[_End]) -> Verdict:
    tasks, sender = [end.task for end in ends], next(_at_odds(ends))
    giver = next(end for end in ends if end.task is sender)
    receiver = next(end.task for end in ends if end is not giver and _disagree(giver, end))
    blamed = _culprits(ends, (sender, receiver))
    culprits = tuple(sorted(blamed))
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
        since=_since(ends),
        provisional=not alone and len(tasks) <= len(sender.peers),
        waiting=tuple(sorted(task.rank for task in tasks if task.is_open and task.rank not in blamed)),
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
