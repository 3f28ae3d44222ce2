"""Telling plugins of the API's groups and tasks. Where a watcher runs, `recording.py` takes this over."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, TypeVar

from rankwatch.backend import Connection, Request, Work
from rankwatch.record import labels
from rankwatch.task import ANY, Call, CommTask, Label, State
from rankwatch.verdict import Verdict

if TYPE_CHECKING:
    from rankwatch.comm.link import Link
    from rankwatch.comm.task import Part, Task
    from rankwatch.comm.world import World

T = TypeVar("T")


class Trace:
    """Hears what becomes of the calls that one Work stands for."""

    def follow(self, task: Task) -> None: ...
    def polled(self) -> None: ...
    def waiting(self, *, timed: bool) -> None: ...
    def waited(self) -> None: ...
    def ordered(self, stream: int) -> None: ...
    def end(self, state: State) -> None: ...


class Tracer:
    def __init__(self, world: World) -> None:
        self._plugins = world.plugins
        self._counts: dict[object, Iterator[int]] = {}
        self.follows_tasks = any(map(self._plugins.implements, ("rankwatch_task_issued", "rankwatch_task_finished")))

    def starting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def connecting(self, link: Link, request: Request) -> Trace | None:
        return _Observed(self, [self._issued(link, request)]) if self.follows_tasks else None

    def connected(self, link: Link) -> None:
        self._plugins.call("rankwatch_group_created", group=link.info)

    @contextlib.contextmanager
    def closing(self, link: Link, exiting: bool) -> Iterator[None]:
        self._plugins.call("rankwatch_group_destroyed", group=link.info)
        yield

    def stopped(self) -> None:
        """The world is closed."""

    def issue(self, link: Link, connection: Connection, requests: Sequence[Request], batch: bool) -> list[Part]:
        tasks = [self._issued(link, request) for request in requests]
        try:
            works = start(connection, requests, batch)
        except BaseException:
            self.finished(tasks, State.ABORTED)
            raise
        return [(work, _Observed(self, own)) for work, own in share(works, tasks)]

    def asker(self, waited: float) -> Callable[[], Verdict | None] | None:
        """A way to get the watcher's verdict on a wait of that length."""
        return None

    def finished(self, tasks: Sequence[CommTask], state: State) -> None:
        for task in tasks:
            self._plugins.call("rankwatch_task_finished", task=replace(task, state=state, changed_at=time.monotonic()))

    def _issued(self, link: Link, request: Request) -> CommTask:
        task, thread = as_task(link, request, State.ISSUED, labels.current.values), threading.current_thread()
        task = replace(
            task,
            seq=next(self._counts.setdefault(task.channel, itertools.count(1))),
            index=next(self._counts.setdefault(None, itertools.count(1))),
            issued_at=time.monotonic(),
            thread=threading.get_native_id(),
            main_thread=thread is threading.main_thread(),
        )
        self._plugins.call("rankwatch_task_issued", task=task)
        return task


class _Observed(Trace):
    def __init__(self, tracer: Tracer, tasks: Sequence[CommTask]) -> None:
        self._tracer = tracer
        self._tasks = tasks

    def end(self, state: State) -> None:
        tasks, self._tasks = self._tasks, ()
        self._tracer.finished(tasks, state)


def start(connection: Connection, requests: Sequence[Request], batch: bool) -> Sequence[Work]:
    return connection.run_batch(requests) if batch else [connection.run(requests[0])]


def share(works: Sequence[Work], calls: Sequence[T]) -> Iterator[tuple[Work, Sequence[T]]]:
    """Each Work has its own call, or else they all end with the last."""
    for place, work in enumerate(works):
        yield work, calls[place : place + 1] if len(works) == len(calls) else calls if work is works[-1] else ()


def as_call(link: Link, request: Request) -> Call:
    root, peer = (ANY if rank == ANY else link.members[rank] for rank in (request.root, request.peer))
    even = (request.count // len(link.members),) if request.op == "all_to_all" else ()
    splits = (request.send_splits or even, request.recv_splits or even)
    return Call(request.op, request.dtype, request.count, request.reduce_op, root, peer, request.tag, *splits)


def transport(link: Link, request: Request) -> str:
    """Calls pair only with calls on the same transport. Making a group belongs to none."""
    supports = () if request.op == "connect" else link.world.offer.support
    return next((support.transport for support in supports if request.device in ("", support.device)), "")


def as_task(link: Link, request: Request, state: State, labels: Mapping[str, Label]) -> CommTask:
    call, backend = asdict(as_call(link, request)), transport(link, request)
    return CommTask(link.world.rank, group=link.info, state=state, backend=backend, labels=labels, **call)
