"""Laziness, timeouts and closing, on whichever op the backend has."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rankwatch.errors import CommAborted, CommTimeout, GroupClosed, GroupConflict, InvalidArgument
from rankwatch.testing import concurrency
from rankwatch.testing.context import TIMEOUT, CheckContext, eventually
from rankwatch.testing.values import claimed_dtypes, exercise, started, waiting_calls

_SHORT = 0.3


def declaring_is_free(context: CheckContext) -> None:
    """Check that a thousand unused groups take no descriptor and no thread."""
    before = _resources()
    groups = [context.world.subgroup(range(context.world.size), f"unused-{number}") for number in range(1000)]
    context.require(_resources() == before, f"declaring groups took descriptors and threads: {before}, {_resources()}")
    context.require(
        not any(group.connected for group in (context.world, *groups)), "a group is connected before its use"
    )
    for group in groups:
        group.close()


def members_alone_connect(context: CheckContext) -> None:
    """Check that a pair connects without rank 0, which hosts many a store. The others declare nothing."""
    if context.world.rank in (1, 2):
        exercise(context, pair := context.group("pair", [1, 2]))
        context.require(pair.connected and pair.native is not None, "the first use did not connect the group")
        context.require(not context.world.connected, "a subgroup connected the world")


def overlapping_groups_in_any_order(context: CheckContext) -> None:
    """Check that three pairs connect though their members declare them in different orders."""
    rank = context.world.rank
    pairs = [pair for pair in ([0, 1], [1, 2], [0, 2]) if rank in pair]
    groups = {str(pair): context.group(str(pair), pair) for pair in (pairs[::-1] if rank % 2 else pairs)}
    for pair in pairs:
        exercise(context, groups[str(pair)])


def racing_threads_connect_once(context: CheckContext) -> None:
    """Check that threads which first use a group at once get one native group."""
    groups = [context.group(name) for name in "ab"]
    with ThreadPoolExecutor(6) as pool:
        order = [groups[(number + context.world.rank) % 2] for number in range(6)]
        natives = list(pool.map(lambda group: group.native, order))
    context.require(len(set(map(id, natives))) == 2, "threads got different native groups for one group")
    for group in groups:
        exercise(context, group)


def the_world_connects_at_its_first_use(context: CheckContext) -> None:
    """Check that a call on the world connects it."""
    exercise(context, context.world)
    context.require(context.world.connected, "the first use did not connect the world")


def one_name_with_two_lists_is_an_error(context: CheckContext) -> None:
    """Check that members who disagree on a group get GroupConflict."""
    if context.world.rank < 3:
        with context.raises(GroupConflict, "connecting a group whose members disagree"):
            context.group("same", [0, 1] if context.world.rank == 0 else [0, 1, 2]).connect()


def connecting_times_out_and_can_be_tried_again(context: CheckContext) -> None:
    """Check that a member who timed out alone connects once the others come."""
    group = context.group()
    if group.rank == 0:
        group.timeout = _SHORT
        with context.raises(CommTimeout, "connecting alone"):
            group.connect()
        group.timeout = TIMEOUT
    context.barrier()
    exercise(context, group)


def a_wait_times_out_and_leaves_the_task_unharmed(context: CheckContext) -> None:
    """Check that a call gives the right result after a wait for it has run out."""
    for checked in waiting_calls(context, exercise(context, context.group())):
        call = checked.prepare()
        task = started(call) if checked.group.rank == 0 else None
        if task:
            context.require(not task.poll(), f"{checked} finished before the other members had called it")
            with context.raises(CommTimeout, f"a short wait for {checked}") as caught:
                task.wait(timeout=_SHORT)
            context.require(all(getattr(error, "task", None) is task for error in caught), "CommTimeout lacks its task")
        context.barrier()
        if task := task or call(async_op=True):
            context.require(eventually(task.poll), f"polling {checked} never showed its end")
            task.wait()
        context.failures += checked.errors()


def the_groups_timeout_aborts_by_choice(context: CheckContext) -> None:
    """Check that `abort_on_timeout` ends the call and the group."""
    group = exercise(context, context.group())
    call = waiting_calls(context, group)[0].prepare()
    if group.rank == 0 and context.support.aborts:
        group.timeout, group.abort_on_timeout = _SHORT, True
        with context.raises(CommTimeout, "a call that no other member makes"):
            call()
            # On a device it returns at once, and a later call raises.
            eventually(lambda: not group.connected, TIMEOUT)
            call()
        with context.raises(GroupClosed, "a call on the aborted group"):
            call()


def abort_frees_a_waiting_thread(context: CheckContext) -> None:
    """Check that an abort from one thread ends another's wait."""
    group = exercise(context, context.group())
    call = waiting_calls(context, group)[-1].prepare()
    if group.rank == 0 and context.support.aborts:
        task, start = started(call), time.monotonic()
        timer = threading.Timer(_SHORT, task.abort)
        timer.start()
        with context.raises(CommAborted, "a wait for an aborted task"):
            task.wait(timeout=TIMEOUT)
        timer.join()
        context.require(time.monotonic() - start < TIMEOUT, "the wait ran to its timeout though the task was aborted")


def closing_frees_threads_and_descriptors(context: CheckContext) -> None:
    """Check that groups which are used and closed leave nothing behind."""
    exercise(context, context.group("first")).close()  # a library may keep what it has made once
    context.barrier()
    before = _resources()
    for _ in range(3):
        group = exercise(context, context.group("again"))
        context.barrier()
        group.close()
    freed = eventually(lambda: all(now <= then for now, then in zip(_resources(), before, strict=True)), 10)
    context.require(freed, f"descriptors and threads grew from {before} to {_resources()}")
    with context.raises(GroupClosed, "a call on a closed group"):
        exercise(context, group)


def foreign_objects_are_refused(context: CheckContext) -> None:
    """Check that `describe` refuses a list, and knows what `allocate` gives."""
    backend, dtype = context.world.backend, claimed_dtypes(context)[0]
    with context.raises(InvalidArgument, "describing a list"):
        backend.describe([1.0, 2.0])
    tensor = backend.allocate(5, dtype, context.device)
    device, name, shape = backend.describe(tensor)
    context.require(
        (device, name, tuple(shape)) == (context.device, dtype, (5,)), f"5 {dtype} are {device, name, shape}"
    )
    context.require(not backend.to_numpy(tensor).any(), "allocate did not give zeros")


def _resources() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


BEHAVIOURS: dict[str, Callable[[CheckContext], None]] = {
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
