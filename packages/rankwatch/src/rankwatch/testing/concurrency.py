"""Overlapping calls, threads and signal handlers, on whichever ops the backend has."""

from __future__ import annotations

import contextlib
import functools
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rankwatch.backend import COLLECTIVES
from rankwatch.comm.group import Group
from rankwatch.comm.handle import Task
from rankwatch.errors import CommAborted, CommError, CommTimeout, GroupClosed
from rankwatch.testing.context import TIMEOUT, CheckContext, eventually
from rankwatch.testing.values import CheckedCall, claimed_dtypes, exercise, started, waiting_calls

_MOMENT = 0.05
"""Enough for another thread to have begun its wait."""
_IN_FLIGHT = 80
"""More than the core leaves unpolled."""
_LARGE = (20_001,)
_REPEATS = 8

Step = tuple[CheckedCall, Callable[..., Task | None]]


def overlapping_calls_are_waited_for_in_any_order(context: CheckContext) -> None:
    """Check many unfinished calls on one group, which each rank waits for in its own order."""
    group = context.group()
    kinds = _connected_for(context, group, (*COLLECTIVES, "barrier", "send", "batch"))
    checked_calls = [replace(kinds[seed % len(kinds)], seed=seed) for seed in range(_IN_FLIGHT)]
    checked_calls += (replace(kind, shape=_LARGE, uneven=kind.op == "all_to_all") for kind in kinds)
    random.Random(0).shuffle(checked_calls)
    calls = [checked.prepare() for checked in checked_calls]
    tasks = [(checked, call(async_op=True)) for checked, call in zip(checked_calls, calls, strict=True)]
    random.Random(group.rank).shuffle(tasks)
    for place, (checked, task) in enumerate(tasks):
        if task and place % 3:
            task.wait(TIMEOUT if place % 3 == 1 else None)
        elif task:
            context.require(eventually(task.poll), f"polling {checked} never showed its end")
        context.failures += checked.errors()


def closing_finishes_the_calls_in_flight(context: CheckContext) -> None:
    """Check that `close` waits for asynchronous collectives."""
    group = context.group()
    kinds = _connected_for(context, group, (*COLLECTIVES, "barrier"))
    checked_calls = [replace(kind, seed=seed) for seed in (1, 2) for kind in kinds]
    tasks = [started(call) for call in [checked.prepare() for checked in checked_calls]]
    group.close()
    for checked, task in zip(checked_calls, tasks, strict=True):
        context.require(task.poll(), f"{checked} had not finished when its group was closed")
        context.failures += checked.errors()


def the_groups_timeout_ends_the_wait_for_each_overlapping_call(context: CheckContext) -> None:
    """Check that every unfinished call times out, and not only the first."""
    group = exercise(context, context.group())
    context.barrier()
    if group.rank == 0 and context.device == "cpu":  # on a device, such a wait only orders a stream
        tasks = [(checked, started(checked.prepare())) for checked in waiting_calls(context, group)]
        group.timeout = _MOMENT
        for checked, task in tasks:
            with context.raises(CommTimeout, f"a wait for {checked}, which no other member makes,"):
                task.wait()


def threads_use_groups_of_their_own(context: CheckContext) -> None:
    """Check threads that each connect and use a group. Each rank starts them in another order."""
    groups = [context.group(name) for name in "abc"]
    threads = [
        _steps([replace(checked, seed=seed) for checked in _one_of_each(context, group, (*COLLECTIVES, "barrier"))])
        for seed, group in enumerate(groups)
    ]
    first = context.world.rank % len(threads)
    _run_threads(context, threads[first:] + threads[:first])


def threads_share_a_group(context: CheckContext) -> None:
    """Check threads on one group. Their collectives are equal, so any order pairs them; their messages differ."""
    group = context.group()
    kinds = _one_of_each(context, group, COLLECTIVES)[:1]
    collectives = [_steps([replace(kind) for kind in kinds * _REPEATS]) for _ in range(3)]
    if context.device in group.backend.connects_whole_group:  # messages share one queue there, so their order matters
        _run_threads(context, collectives)
        return
    _run_threads(context, collectives + _ring(context, group, (1, 2, 3) if context.support.tags else (0,)))
    if batches := _connected_for(context, group, ("batch",)):
        steps = _steps([replace(batches[0], seed=seed) for seed in range(_REPEATS)])
        _run_threads(context, [steps, *_ring(context, group, (1,) if context.support.tags else (0,), backwards=True)])


def several_threads_wait_for_one_task(context: CheckContext) -> None:
    """Check short and long waits for one task at once."""
    for checked in waiting_calls(context, exercise(context, context.group())):
        call = checked.prepare()
        if checked.group.rank:
            context.barrier()
            call()
        else:
            task = started(call)
            with ThreadPoolExecutor(3) as pool:
                waits = [pool.submit(task.wait, TIMEOUT) for _ in range(2)]
                with context.raises(CommTimeout, f"a short wait for {checked} beside long ones"):
                    task.wait(_MOMENT)
                context.require(not task.poll(), f"{checked} finished before the other members had called it")
                waits.append(pool.submit(task.wait))
                if context.device != "cpu" and checked.op != "barrier":
                    context.require(
                        eventually(waits[-1].done, TIMEOUT / 3), f"ordering a stream after {checked} blocked"
                    )
                context.barrier()
                for wait in waits:
                    wait.result()
        context.failures += checked.errors()


def abort_frees_a_thread_that_is_closing(context: CheckContext) -> None:
    """Check that an abort ends a `close` which waits for a peer."""
    group = exercise(context, context.group())
    checked = waiting_calls(context, group)[0]
    context.barrier()
    if group.rank == 0 and context.support.aborts and checked.op != "recv":
        task = started(checked.prepare())
        with ThreadPoolExecutor(2) as pool:
            closes = [pool.submit(group.close) for _ in range(2)]
            eventually(lambda: not group.connected)
            time.sleep(_MOMENT)
            context.require(not any(close.done() for close in closes), f"close returned with {checked} unfinished")
            group.abort()
            context.require(eventually(lambda: all(close.done() for close in closes), TIMEOUT / 3), "close waited on")
            for close in closes:
                close.result()
        with context.raises(CommAborted, "polling the aborted call"):
            task.poll()


def closing_ends_other_threads_calls(context: CheckContext) -> None:
    """Check a `close` during other threads' calls.

    In a group of one calls end at once, so a thread is as likely to be starting one as waiting.
    """
    group = context.group(str(context.world.rank), [context.world.rank])
    kinds = _connected_for(context, group, (*COLLECTIVES, "barrier"))[:1]

    def repeat(call: Callable[..., Task | None]) -> None:
        with contextlib.suppress(GroupClosed, CommError):
            while True:
                started(call).wait(TIMEOUT)

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(repeat, replace(kind).prepare()) for kind in kinds * 3]
        time.sleep(_MOMENT)
        group.close()
        for loop in loops:
            loop.result()


def a_signal_handlers_exception_leaves_the_call_unharmed(context: CheckContext) -> None:
    """Check that a handler's exception comes out of a wait unchanged, and that the call runs on."""
    group = context.group()
    if group.rank == 0:
        _interrupt(context, "connecting", group.connect)
    context.barrier()
    for checked in waiting_calls(context, exercise(context, group)):
        call = checked.prepare()
        if task := started(call) if group.rank == 0 else None:
            _interrupt(context, f"a wait for {checked}", functools.partial(task.wait, TIMEOUT))
            context.require(not task.poll(), f"{checked} finished before the other members had called it")
        context.barrier()
        if task := task or call(async_op=True):
            task.wait(TIMEOUT)
        context.failures += checked.errors()


def a_call_that_ends_in_an_interrupted_wait_is_finished(context: CheckContext) -> None:
    """Check a wait that blocks outside Python, where the handler runs only once the call has ended."""
    for checked in waiting_calls(context, exercise(context, context.group())):
        call = checked.prepare()
        context.barrier()
        if checked.group.rank:
            time.sleep(_MOMENT)
            call()
        else:
            task = started(call)
            with contextlib.suppress(KeyboardInterrupt), _alarm(KeyboardInterrupt()):
                task.wait()
                time.sleep(TIMEOUT)
            task.wait(TIMEOUT)
        context.failures += checked.errors()


def _one_of_each(context: CheckContext, group: Group, ops: Sequence[str]) -> list[CheckedCall]:
    """One for each of these ops that the backend has."""
    support, found = context.support, []
    for op in ops:
        needed = (op, "send", "recv") if op in ("send", "batch") else (op,)
        kinds = (
            (dtype, reduce_op)
            for dtype in ([""] if op == "barrier" else claimed_dtypes(context))
            for reduce_op in (support.reductions if "reduce" in op else ("",))
        )
        claimed = [kind for kind in kinds if not any(support.lack(one, *kind) for one in needed)]
        found += [CheckedCall(group, context.device, op, *kind) for kind in claimed[:1]]
    return found


def _connected_for(context: CheckContext, group: Group, ops: Sequence[str]) -> list[CheckedCall]:
    """As `_one_of_each`, after running each once: on a device, the first call of a kind may block the host."""
    group.connect(context.device if context.device in group.backend.connects_whole_group else None)
    checked_calls = _one_of_each(context, group, ops)
    _run_steps(context, _steps([replace(checked) for checked in checked_calls]))
    return checked_calls


def _steps(checked_calls: Sequence[CheckedCall]) -> list[Step]:
    return [(checked, checked.prepare()) for checked in checked_calls]


def _ring(context: CheckContext, group: Group, tags: Sequence[int], *, backwards: bool = False) -> list[list[Step]]:
    """For each tag, a thread that sends to the next rank and one that receives from the previous."""
    rank, ahead = group.rank, -1 if backwards else 1
    threads = []
    for kind in _one_of_each(context, group, ("send",)):
        for tag in tags:
            for ends in ((rank, (rank + ahead) % group.size), ((rank - ahead) % group.size, rank)):
                checked_calls = [replace(kind, tag=tag, seed=seed) for seed in range(_REPEATS)]
                threads.append([(checked, checked.message(*ends)) for checked in checked_calls])
    return threads


def _run_steps(context: CheckContext, steps: Sequence[Step]) -> None:
    """Threads share a device's current stream, where synchronous calls would wait for each other."""
    for place, (checked, call) in enumerate(steps):
        if task := call(async_op=context.device != "cpu" or place % 2 == 1):
            task.wait(TIMEOUT)
        context.failures.extend(checked.errors())


def _run_threads(context: CheckContext, threads: Sequence[Sequence[Step]]) -> None:
    with ThreadPoolExecutor(len(threads)) as pool:
        list(pool.map(functools.partial(_run_steps, context), threads))


def _interrupt(context: CheckContext, what: str, wait: Callable[[], object]) -> None:
    for kind in (TimeoutError, RuntimeError, KeyboardInterrupt):
        raised = kind("the job's own")
        try:
            with _alarm(raised):
                wait()
        except BaseException as error:
            context.require(error is raised, f"{what} turned a signal handler's {kind.__name__} into {error!r}")
        else:
            context.failures.append(f"{what} swallowed a signal handler's {kind.__name__}")


@contextlib.contextmanager
def _alarm(error: BaseException) -> Iterator[None]:
    def handler(*_: object) -> None:
        raise error

    before = signal.signal(signal.SIGALRM, handler)
    timer = threading.Timer(_MOMENT / 2, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM))
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGALRM, before)


CHECKS = (
    overlapping_calls_are_waited_for_in_any_order,
    closing_finishes_the_calls_in_flight,
    the_groups_timeout_ends_the_wait_for_each_overlapping_call,
    threads_use_groups_of_their_own,
    threads_share_a_group,
    several_threads_wait_for_one_task,
    abort_frees_a_thread_that_is_closing,
    closing_ends_other_threads_calls,
    a_signal_handlers_exception_leaves_the_call_unharmed,
    a_call_that_ends_in_an_interrupted_wait_is_finished,
)
