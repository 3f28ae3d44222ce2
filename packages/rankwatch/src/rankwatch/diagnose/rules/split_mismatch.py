"""Proof: in an all_to_all, one rank sends another a part that it does not expect."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import ne
from typing import NamedTuple

from rankwatch import ops
from rankwatch.diagnose import wait_graph
from rankwatch.diagnose.fault import Fault
from rankwatch.snapshot import Snapshot
from rankwatch.task import Channel, CommTask


@dataclass(frozen=True, kw_only=True)
class SplitMismatch(Fault):
    """An all_to_all whose members disagree, with the first two that do."""

    sender: CommTask
    receiver: CommTask


class _Splits(NamedTuple):
    """One rank's parts: one for all members, one for each, or none where they are not known."""

    task: CommTask
    position: int
    sends: tuple[object, ...]
    expects: tuple[object, ...]


def find(snapshot: Snapshot) -> SplitMismatch | None:
    """The earliest all_to_all whose members disagree."""
    places: dict[tuple[Channel, int], list[CommTask]] = {}
    for state in snapshot.ranks.values():
        for task in state.history.with_splits:
            if task.channel and task.channel.group not in snapshot.uncounted and wait_graph.is_settled(state, task):
                places.setdefault((task.channel, task.seq), []).append(task)
    for tasks in sorted(places.values(), key=lambda tasks: tasks[0].issued_at):
        if not _are_even(tasks) and any(_wrong_senders(members := _splits(tasks))):
            return _fault(members)
    return None


def _are_even(tasks: list[CommTask]) -> bool:
    dtype, part = tasks[0].dtype, tasks[0].send_splits
    return len(part) == 1 and all(
        task.dtype == dtype and task.send_splits == part == task.recv_splits for task in tasks
    )


def _splits(tasks: list[CommTask]) -> list[_Splits]:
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
        _Splits(task, positions[task.rank], parts(task, task.send_splits), parts(task, task.recv_splits))
        for task in tasks
        if task.rank in positions
    ]


def _wrong_senders(members: Sequence[_Splits]) -> Iterator[CommTask]:
    """Each task that sends another what it does not expect. It counts, as trying each pair is too slow."""
    even = [one for one in members if len(one.expects) == 1]
    uneven = sorted((one for one in members if len(one.expects) > 1), key=lambda one: one.position)
    from_each = list(zip(*(one.expects for one in uneven), strict=True))
    from_all = tuple(one.expects[0] for one in even)
    tally, positions = Counter(from_all), [one.position for one in (*uneven, *even)]
    for one in members:
        sends, expected = one.sends, from_each[one.position] if uneven else ()
        if len(sends) == 1:
            wrong = len(expected) - expected.count(sends[0]) + len(even) - tally[sends[0]]
        elif sends and sends != expected:
            wrong = sum(map(ne, map(sends.__getitem__, positions), expected + from_all))
        else:
            continue
        if wrong and wrong > _disagree(one, one):  # what a rank keeps for itself concerns no other
            yield one.task


def _disagree(source: _Splits, target: _Splits) -> bool:
    sends, expects = source.sends, target.expects
    return bool(sends and expects) and sends[target.position % len(sends)] != expects[source.position % len(expects)]


def _culprits(members: list[_Splits], pair: tuple[CommTask, CommTask]) -> set[int]:
    """Those that are part of every disagreement, or else of any."""
    common = {task.rank for task in pair if not any(_wrong_senders([one for one in members if one.task is not task]))}
    if common:
        return common
    turned = [_Splits(task, position, expects, sends) for task, position, sends, expects in members]
    return {task.rank for task in (*_wrong_senders(members), *_wrong_senders(turned))}


def _since(members: list[_Splits]) -> float:
    """When the first two that disagree had both made the call."""
    members = sorted(members, key=lambda one: one.task.issued_at)
    return members[
        bisect_left(range(len(members)), True, key=lambda last: any(_wrong_senders(members[: last + 1])))
    ].task.issued_at


def _fault(members: list[_Splits]) -> SplitMismatch:
    tasks, sender = [one.task for one in members], next(_wrong_senders(members))
    source = next(one for one in members if one.task is sender)
    receiver = next(one.task for one in members if one is not source and _disagree(source, one))
    blamed = _culprits(members, (sender, receiver))
    return SplitMismatch(
        cause="mismatch",
        since=_since(members),
        proven=True,
        culprits=tuple(sorted(blamed)),
        waiting=tuple(sorted(task.rank for task in tasks if task.is_open and task.rank not in blamed)),
        provisional=len(blamed) != 1 and len(tasks) <= len(sender.peers),
        sender=sender,
        receiver=receiver,
    )
