"""Laziness, timeouts and closing, on whichever op the backend has."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rankwatch.errors import CommAborted, CommTimeout, GroupClosed, GroupConflict, InvalidArgument
from rankwatch.testing import concurrency
from rankwatch.testing.stage import PATIENCE, Stage, eventually
from rankwatch.testing.values import claimed_dtypes, started, use, waiting_trials

_SHORT = 0.3


def declaring_is_free(stage: Stage) -> None:
    before = _resources()
    groups = [stage.world.subgroup(range(stage.world.size), f"unused-{number}") for number in range(1000)]
    stage.require(_resources() == before, f"declaring groups took descriptors and threads: {before}, {_resources()}")
    stage.require(not any(group.connected for group in (stage.world, *groups)), "a group is connected before its use")
    for group in groups:
        group.close()


def members_alone_connect(stage: Stage) -> None:
    """Without rank 0, which hosts many a store. The others declare nothing."""
    if stage.world.rank in (1, 2):
        use(stage, pair := stage.group("pair", [1, 2]))
        stage.require(pair.connected and pair.native is not None, "the first use did not connect the group")
        stage.require(not stage.world.connected, "a subgroup connected the world")


def overlapping_groups_in_any_order(stage: Stage) -> None:
    rank = stage.world.rank
    pairs = [pair for pair in ([0, 1], [1, 2], [0, 2]) if rank in pair]
    groups = {str(pair): stage.group(str(pair), pair) for pair in (pairs[::-1] if rank % 2 else pairs)}
    for pair in pairs:
        use(stage, groups[str(pair)])


def racing_threads_connect_once(stage: Stage) -> None:
    groups = [stage.group(name) for name in "ab"]
    with ThreadPoolExecutor(6) as pool:
        order = [groups[(number + stage.world.rank) % 2] for number in range(6)]
        natives = list(pool.map(lambda group: group.native, order))
    stage.require(len(set(map(id, natives))) == 2, "threads got different native groups for one group")
    for group in groups:
        use(stage, group)


def the_world_connects_at_its_first_use(stage: Stage) -> None:
    use(stage, stage.world)
    stage.require(stage.world.connected, "the first use did not connect the world")


def one_name_with_two_lists_is_an_error(stage: Stage) -> None:
    if stage.world.rank < 3:
        with stage.raises(GroupConflict, "connecting a group whose members disagree"):
            stage.group("same", [0, 1] if stage.world.rank == 0 else [0, 1, 2]).connect()


def connecting_times_out_and_can_be_tried_again(stage: Stage) -> None:
    group = stage.group()
    if group.rank == 0:
        group.timeout = _SHORT
        with stage.raises(CommTimeout, "connecting alone"):
            group.connect()
        group.timeout = PATIENCE
    stage.meet()
    use(stage, group)


def a_wait_times_out_and_leaves_the_task_unharmed(stage: Stage) -> None:
    for trial in waiting_trials(stage, use(stage, stage.group())):
        call = trial.prepare()
        task = started(call) if trial.group.rank == 0 else None
        if task:
            stage.require(not task.poll(), f"{trial} finished before the other members had called it")
            with stage.raises(CommTimeout, f"a short wait for {trial}") as caught:
                task.wait(timeout=_SHORT)
            stage.require(all(getattr(error, "task", None) is task for error in caught), "CommTimeout lacks its task")
        stage.meet()
        if task := task or call(async_op=True):
            stage.require(eventually(task.poll), f"polling {trial} never showed its end")
            task.wait()
        stage.failures += trial.errors()


def the_groups_timeout_aborts_by_choice(stage: Stage) -> None:
    group = use(stage, stage.group())
    call = waiting_trials(stage, group)[0].prepare()
    if group.rank == 0 and stage.support.aborts:
        group.timeout, group.abort_on_timeout = _SHORT, True
        with stage.raises(CommTimeout, "a call that no other member makes"):
            call()
            # On a device it returns at once, and a later call raises.
            eventually(lambda: not group.connected, PATIENCE)
            call()
        with stage.raises(GroupClosed, "a call on the aborted group"):
            call()


def abort_frees_a_waiting_thread(stage: Stage) -> None:
    group = use(stage, stage.group())
    call = waiting_trials(stage, group)[-1].prepare()
    if group.rank == 0 and stage.support.aborts:
        task, start = started(call), time.monotonic()
        timer = threading.Timer(_SHORT, task.abort)
        timer.start()
        with stage.raises(CommAborted, "a wait for an aborted task"):
            task.wait(timeout=PATIENCE)
        timer.join()
        stage.require(time.monotonic() - start < PATIENCE, "the wait ran to its timeout though the task was aborted")


def closing_frees_threads_and_descriptors(stage: Stage) -> None:
    use(stage, stage.group("first")).close()  # a library may keep what it has made once
    stage.meet()
    before = _resources()
    for _ in range(3):
        group = use(stage, stage.group("again"))
        stage.meet()
        group.close()
    freed = eventually(lambda: all(now <= then for now, then in zip(_resources(), before, strict=True)), 10)
    stage.require(freed, f"descriptors and threads grew from {before} to {_resources()}")
    with stage.raises(GroupClosed, "a call on a closed group"):
        use(stage, group)


def foreign_objects_are_refused(stage: Stage) -> None:
    backend, dtype = stage.world.backend, claimed_dtypes(stage)[0]
    with stage.raises(InvalidArgument, "describing a list"):
        backend.describe([1.0, 2.0])
    tensor = backend.allocate(5, dtype, stage.device)
    device, name, shape = backend.describe(tensor)
    stage.require((device, name, tuple(shape)) == (stage.device, dtype, (5,)), f"5 {dtype} are {device, name, shape}")
    stage.require(not backend.to_numpy(tensor).any(), "allocate did not give zeros")


def _resources() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


BEHAVIOURS: dict[str, Callable[[Stage], None]] = {
    check.__name__: check
    for check in (
        declaring_is_free,
        members_alone_connect,
        overlapping_groups_in_any_order,
        racing_threads_connect_once,
        the_world_connects_at_its_first_use,
        one_name_with_two_lists_is_an_error,
        connecting_times_out_and_can_be_tried_again,
        a_wait_times_out_and_leaves_the_task_unharmed,
        the_groups_timeout_aborts_by_choice,
        abort_frees_a_waiting_thread,
        closing_frees_threads_and_descriptors,
        foreign_objects_are_refused,
        *concurrency.CHECKS,
    )
}
