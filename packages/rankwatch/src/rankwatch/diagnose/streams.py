"""What a rank's device is doing: which of its open tasks it can run, and which wait behind those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import CommTask, State

_FRESH = 5.0

Tasks = tuple[CommTask, ...]


class DeviceQueue(NamedTuple):
    """A rank's open tasks on its device."""

    front: Tasks
    """Those that wait for no other task."""
    ahead: Mapping[int, Tasks]
    """For the index of each of the rest, the tasks of the front that must end first."""
    launches: Mapping[int, list[CommTask]]


def is_polled(snapshot: Snapshot, state: RankState) -> bool:
    """Whether it still looks at its device. An open task of a rank that does not may have finished long ago."""
    return snapshot.now - state.polled_at < max(_FRESH, snapshot.stall_after / 4)


def recorded(state: RankState) -> DeviceQueue:
    """The queue by the waits that were recorded. Only this can prove anything."""
    return _queue(state, assume=False)


def observed(snapshot: Snapshot, state: RankState) -> DeviceQueue:
    """The same, but a task that its stream has not reached is taken to be behind the earlier ones that run.

    A wait that native code makes between two streams is not recorded, and shows in no other way.
    """
    return _queue(state, assume=is_polled(snapshot, state))


def ahead(snapshot: Snapshot, state: RankState, task: CommTask) -> Tasks:
    """The tasks that the device is at, and that must end before it starts this one."""
    return observed(snapshot, state).ahead.get(task.index, ()) if task.stream else ()


def launch_of(state: RankState, task: CommTask) -> list[CommTask]:
    """The open tasks that end together with this one, and itself."""
    return recorded(state).launches.get(task.launch or task.index, [task]) if task.batched else [task]


def is_behind_a_kernel(snapshot: Snapshot, state: RankState, task: CommTask) -> bool:
    """Whether work of the rank's own, and no call, keeps the device from this task."""
    if not (task.stream and task.is_open and is_polled(snapshot, state)) or is_connecting(task):
        return False
    return all(first.queued for first in ahead(snapshot, state, task) or (task,))


def not_reached(snapshot: Snapshot, state: RankState) -> CommTask | None:
    """The first call that a rank's host has made, and that its device is kept from by work of its own."""
    return next((task for task in observed(snapshot, state).front if is_behind_a_kernel(snapshot, state, task)), None)


def is_connecting(task: CommTask) -> bool:
    """Whether a task blocks the host until its peers arrive, as the first call of a channel does on NCCL."""
    return task.blocked and task.seq == 1 and task.op != "barrier" and (task.state is State.ISSUED or task.batched)


def _queue(state: RankState, *, assume: bool) -> DeviceQueue:
    history = state.history
    if (found := history.derived.get((_queue, assume))) is None:
        found = history.derived[_queue, assume] = _order(history.unfinished, assume)
    queue: DeviceQueue = found
    return queue


def _order(unfinished: Tasks, assume: bool) -> DeviceQueue:
    launches: dict[int, list[CommTask]] = {}
    for task in unfinished:
        if task.stream and task.is_open:
            launches.setdefault(task.launch or task.index, []).append(task)
    front: list[CommTask] = []
    ahead: dict[int, Tasks] = {}
    ends_after: dict[int, Tasks] = {}
    for index, tasks in launches.items():
        chains = [ends_after[earlier] for earlier in tasks[0].after if earlier in ends_after]
        if assume and not chains and tasks[0].queued:
            chains = [tuple(task for task in front if not task.queued and task.awaited_at is not None)]
        first = chains[0] if len(chains) == 1 else tuple({t.index: t for chain in chains for t in chain}.values())
        ends_after[index] = first or tuple(tasks)
        if first:
            ahead.update((task.index, first) for task in tasks)
        else:
            front += tasks
    return DeviceQueue(tuple(front), ahead, launches)
