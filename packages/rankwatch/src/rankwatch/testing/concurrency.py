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
from rankwatch.testing.stage import PATIENCE, Stage, eventually
from rankwatch.testing.values import Trial, claimed_dtypes, started, use, waiting_trials

_MOMENT = 0.05
"""Enough for another thread to have begun its wait."""
_IN_FLIGHT = 80
"""More than the core leaves unpolled."""
_LARGE = (20_001,)
_REPEATS = 8

Step = tuple[Trial, Callable[..., Task | None]]


def overlapping_calls_are_waited_for_in_any_order(stage: Stage) -> None:
    group = stage.group()
    kinds = _connected_for(stage, group, (*COLLECTIVES, "barrier", "send", "batch"))
    trials = [replace(kinds[seed % len(kinds)], seed=seed) for seed in range(_IN_FLIGHT)]
    trials += (replace(kind, shape=_LARGE, uneven=kind.op == "all_to_all") for kind in kinds)
    random.Random(0).shuffle(trials)
    calls = [trial.prepare() for trial in trials]
    tasks = [(trial, call(async_op=True)) for trial, call in zip(trials, calls, strict=True)]
    random.Random(group.rank).shuffle(tasks)
    for place, (trial, task) in enumerate(tasks):
        if task and place % 3:
            task.wait(PATIENCE if place % 3 == 1 else None)
        elif task:
            stage.require(eventually(task.poll), f"polling {trial} never showed its end")
        stage.failures += trial.errors()


def closing_finishes_the_calls_in_flight(stage: Stage) -> None:
    group = stage.group()
    kinds = _connected_for(stage, group, (*COLLECTIVES, "barrier"))
    trials = [replace(kind, seed=seed) for seed in (1, 2) for kind in kinds]
    tasks = [started(call) for call in [trial.prepare() for trial in trials]]
    group.close()
    for trial, task in zip(trials, tasks, strict=True):
        stage.require(task.poll(), f"{trial} had not finished when its group was closed")
        stage.failures += trial.errors()


def the_groups_timeout_ends_the_wait_for_each_overlapping_call(stage: Stage) -> None:
    group = use(stage, stage.group())
    stage.meet()
    if group.rank == 0 and stage.device == "cpu":  # on a device, such a wait only orders a stream
        tasks = [(trial, started(trial.prepare())) for trial in waiting_trials(stage, group)]
        group.timeout = _MOMENT
        for trial, task in tasks:
            with stage.raises(CommTimeout, f"a wait for {trial}, which no other member makes,"):
                task.wait()


def threads_use_groups_of_their_own(stage: Stage) -> None:
    """Each rank starts them in another order, and each thread connects its group."""
    groups = [stage.group(name) for name in "abc"]
    threads = [
        _steps([replace(trial, seed=seed) for trial in _trials(stage, group, (*COLLECTIVES, "barrier"))])
        for seed, group in enumerate(groups)
    ]
    first = stage.world.rank % len(threads)
    _run_threads(stage, threads[first:] + threads[:first])


def threads_share_a_group(stage: Stage) -> None:
    """Their collectives are all equal, so that any order pairs them. Each thread's messages are its own."""
    group = stage.group()
    kinds = _trials(stage, group, COLLECTIVES)[:1]
    collectives = [_steps([replace(kind) for kind in kinds * _REPEATS]) for _ in range(3)]
    if stage.device in group.backend.connects_whole_group:  # messages share one queue there, so their order matters
        _run_threads(stage, collectives)
        return
    _run_threads(stage, collectives + _ring(stage, group, (1, 2, 3) if stage.support.tags else (0,)))
    if batches := _connected_for(stage, group, ("batch",)):
        steps = _steps([replace(batches[0], seed=seed) for seed in range(_REPEATS)])
        _run_threads(stage, [steps, *_ring(stage, group, (1,) if stage.support.tags else (0,), backwards=True)])


def several_threads_wait_for_one_task(stage: Stage) -> None:
    for trial in waiting_trials(stage, use(stage, stage.group())):
        call = trial.prepare()
        if trial.group.rank:
            stage.meet()
            call()
        else:
            task = started(call)
            with ThreadPoolExecutor(3) as pool:
                waits = [pool.submit(task.wait, PATIENCE) for _ in range(2)]
                with stage.raises(CommTimeout, f"a short wait for {trial} beside long ones"):
                    task.wait(_MOMENT)
                stage.require(not task.poll(), f"{trial} finished before the other members had called it")
                waits.append(pool.submit(task.wait))
                if stage.device != "cpu" and trial.op != "barrier":
                    stage.require(eventually(waits[-1].done, PATIENCE / 3), f"ordering a stream after {trial} blocked")
                stage.meet()
                for wait in waits:
                    wait.result()
        stage.failures += trial.errors()


def abort_frees_a_thread_that_is_closing(stage: Stage) -> None:
    group = use(stage, stage.group())
    trial = waiting_trials(stage, group)[0]
    stage.meet()
    if group.rank == 0 and stage.support.aborts and trial.op != "recv":
        task = started(trial.prepare())
        with ThreadPoolExecutor(2) as pool:
            closes = [pool.submit(group.close) for _ in range(2)]
            eventually(lambda: not group.connected)
            time.sleep(_MOMENT)
            stage.require(not any(close.done() for close in closes), f"close returned with {trial} unfinished")
            group.abort()
            stage.require(eventually(lambda: all(close.done() for close in closes), PATIENCE / 3), "close waited on")
            for close in closes:
                close.result()
        with stage.raises(CommAborted, "polling the aborted call"):
            task.poll()


def closing_ends_other_threads_calls(stage: Stage) -> None:
    """In a group of one, whose calls end at once, so that a thread is as likely to be starting one as waiting."""
    group = stage.group(str(stage.world.rank), [stage.world.rank])
    kinds = _connected_for(stage, group, (*COLLECTIVES, "barrier"))[:1]

    def repeat(call: Callable[..., Task | None]) -> None:
        with contextlib.suppress(GroupClosed, CommError):
            while True:
                started(call).wait(PATIENCE)

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(repeat, replace(kind).prepare()) for kind in kinds * 3]
        time.sleep(_MOMENT)
        group.close()
        for loop in loops:
            loop.result()


def a_signal_handlers_exception_leaves_the_call_unharmed(stage: Stage) -> None:
    group = stage.group()
    if group.rank == 0:
        _interrupt(stage, "connecting", group.connect)
    stage.meet()
    for trial in waiting_trials(stage, use(stage, group)):
        call = trial.prepare()
        if task := started(call) if group.rank == 0 else None:
            _interrupt(stage, f"a wait for {trial}", functools.partial(task.wait, PATIENCE))
            stage.require(not task.poll(), f"{trial} finished before the other members had called it")
        stage.meet()
        if task := task or call(async_op=True):
            task.wait(PATIENCE)
        stage.failures += trial.errors()


def a_call_that_ends_in_an_interrupted_wait_is_finished(stage: Stage) -> None:
    """Where a wait blocks outside Python, the handler runs only once the call has ended."""
    for trial in waiting_trials(stage, use(stage, stage.group())):
        call = trial.prepare()
        stage.meet()
        if trial.group.rank:
            time.sleep(_MOMENT)
            call()
        else:
            task = started(call)
            with contextlib.suppress(KeyboardInterrupt), _alarm(KeyboardInterrupt()):
                task.wait()
                time.sleep(PATIENCE)
            task.wait(PATIENCE)
        stage.failures += trial.errors()


def _trials(stage: Stage, group: Group, ops: Sequence[str]) -> list[Trial]:
    """One for each of these ops that the backend has."""
    support, found = stage.support, []
    for op in ops:
        needed = (op, "send", "recv") if op in ("send", "batch") else (op,)
        kinds = (
            (dtype, reduce_op)
            for dtype in ([""] if op == "barrier" else claimed_dtypes(stage))
            for reduce_op in (support.reductions if "reduce" in op else ("",))
        )
        claimed = [kind for kind in kinds if not any(support.lack(one, *kind) for one in needed)]
        found += [Trial(group, stage.device, op, *kind) for kind in claimed[:1]]
    return found


def _connected_for(stage: Stage, group: Group, ops: Sequence[str]) -> list[Trial]:
    """As `_trials`, after running each once: on a device, the first call of a kind may block the host."""
    group.connect(stage.device if stage.device in group.backend.connects_whole_group else None)
    trials = _trials(stage, group, ops)
    _run_steps(stage, _steps([replace(trial) for trial in trials]))
    return trials


def _steps(trials: Sequence[Trial]) -> list[Step]:
    return [(trial, trial.prepare()) for trial in trials]


def _ring(stage: Stage, group: Group, tags: Sequence[int], *, backwards: bool = False) -> list[list[Step]]:
    """For each tag, a thread that sends to the next rank and one that receives from the previous."""
    rank, ahead = group.rank, -1 if backwards else 1
    threads = []
    for kind in _trials(stage, group, ("send",)):
        for tag in tags:
            for ends in ((rank, (rank + ahead) % group.size), ((rank - ahead) % group.size, rank)):
                trials = [replace(kind, tag=tag, seed=seed) for seed in range(_REPEATS)]
                threads.append([(trial, trial.message(*ends)) for trial in trials])
    return threads


def _run_steps(stage: Stage, steps: Sequence[Step]) -> None:
    """Threads share a device's current stream, where synchronous calls would wait for each other."""
    for place, (trial, call) in enumerate(steps):
        if task := call(async_op=stage.device != "cpu" or place % 2 == 1):
            task.wait(PATIENCE)
        stage.failures.extend(trial.errors())


def _run_threads(stage: Stage, threads: Sequence[Sequence[Step]]) -> None:
    with ThreadPoolExecutor(len(threads)) as pool:
        list(pool.map(functools.partial(_run_steps, stage), threads))


def _interrupt(stage: Stage, what: str, wait: Callable[[], object]) -> None:
    for kind in (TimeoutError, RuntimeError, KeyboardInterrupt):
        raised = kind("the job's own")
        try:
            with _alarm(raised):
                wait()
        except BaseException as error:
            stage.require(error is raised, f"{what} turned a signal handler's {kind.__name__} into {error!r}")
        else:
            stage.failures.append(f"{what} swallowed a signal handler's {kind.__name__}")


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
