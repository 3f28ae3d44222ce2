"""The life of a group behind its public face: declared, connected at its first use, aborted, closed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from rankwatch.backend import Connection, Declaration, Request, Work
from rankwatch.comm.meeting import Meeting
from rankwatch.comm.task import Part, Task
from rankwatch.comm.watchdog import Watchdog
from rankwatch.errors import CommAborted, GroupClosed, NotAMember
from rankwatch.record.lifetime import never_free
from rankwatch.task import GroupInfo
from rankwatch.text import ranks

if TYPE_CHECKING:
    from rankwatch.comm.world import World

_MOST_UNPOLLED = 64
_LONGEST_ABORT = 60.0


class Link:
    def __init__(self, world: World, name: str, members: tuple[int, ...], timeout: float, abort: bool) -> None:
        self.world = world
        self.name = name
        self.members = members
        self.rank = members.index(world.rank) if world.rank in members else -1
        self.timeout = timeout
        self.abort_on_timeout = abort
        self.connection: Connection | None = None
        self.meeting: Meeting | None = None
        self.pending: dict[Task, None] = {}
        self._blocking: set[Work] = set()
        self.ended = ""
        """How, once it was aborted or closed."""
        self.closed = False
        self.lock = threading.RLock()
        self._ready: Connection | None = None
        """The connection, for as long as a call needs no second thought."""
        self._connecting: Task | None = None
        self._reported: tuple[Task, BaseException] | None = None
        self._watchdog: Watchdog | None = None
        self._aborting: threading.Event | None = None

    def __str__(self) -> str:
        return f"group {self.name} ({ranks(self.members)})"

    @cached_property
    def info(self) -> GroupInfo:
        return GroupInfo(self.name, self.members)

    @property
    def is_world(self) -> bool:
        return self is self.world.link

    @property
    def watchdog(self) -> Watchdog:
        if self._watchdog is None:
            with self.lock:
                self._watchdog = self._watchdog or Watchdog(self)
        return self._watchdog

    def stream(self, device: str) -> int:
        return self.connection.stream(device) if self.connection else 0

    # Calls

    def run(self, requests: Sequence[Request], batch: bool = False) -> Task | None:
        first = requests[0]
        connection = self._ready or self.connect()
        if first.device in connection.lacks:
            return self.world.spare().run(requests, batch)
        tracer = self.world.tracer
        if tracer.follows_tasks:
            return self._follow(requests, tracer.issue(self, connection, requests, batch))
        if batch:
            return self._follow(requests, [(work, None) for work in connection.run_batch(requests)])
        work = connection.run(first)
        if not first.sync or work.on_device:
            return self._follow(requests, [(work, None)])
        # The commonest call gets a Task only if it goes wrong: one would cost as much as all the rest of the API.
        self._blocking.add(work)
        try:
            if not self.ended and work.complete(self.timeout) and not self.ended:
                return None
        except BaseException as error:
            failure: BaseException | None = error
        else:
            failure = None
        finally:
            self._blocking.discard(work)
        raise self._enlist(requests, [(work, None)])._explain(failure)

    def _enlist(self, requests: Sequence[Request], parts: list[Part]) -> Task:
        for request in requests:
            request.input = request.output = None  # a task that is kept must not keep them
        task = Task(self, requests, parts)
        self.pending[task] = None
        if self.ended:  # by another thread, just now
            task._cancel(self.ended)
        for _, trace in parts:
            if trace:
                trace.follow(task)
        return task

    def _follow(self, requests: Sequence[Request], parts: list[Part]) -> Task | None:
        first, work = requests[0], parts[0][0]
        if work.captured:
            return None if first.sync else Task(self, requests, parts)
        task = self._enlist(requests, parts)
        if first.sync and not work.on_device:
            task._block(self.timeout, False)
            return None
        if len(self.pending) > _MOST_UNPOLLED:
            self._prune()
        if not first.sync:
            return task
        task._watch()
        return None

    def _prune(self) -> None:
        """Forget calls that have finished with nobody asking, faster than new ones come."""
        try:
            oldest = list(itertools.islice(self.pending, 2))
        except RuntimeError:
            return  # another thread's call has just begun or ended
        for task in oldest:
            if (task.op == "recv" and not task._ordered_at) or task._is_open():
                self.pending.pop(task, None)
                self.pending[task] = None
            if not task._parts:  # another thread may have finished it just now
                self.pending.pop(task, None)

    def report(self, task: Task, error: BaseException) -> None:
        """Have the next call raise what befell a task that nobody waits for."""
        with self.lock:
            self._reported = self._reported or (task, error)
            self._ready = None

    # Connecting

    def check(self) -> None:
        """Raise if no call can be made."""
        if self.rank < 0:
            raise NotAMember(f"rank {self.world.rank} is not a member of {self}")
        with self.lock:
            reported, self._reported = self._reported, None
        if reported and (reported[0]._is_open() or reported[0]._error):
            raise reported[1]
        if self.ended:
            again = "Call rankwatch.init again" if self.is_world or self.world.link.closed else "Declare it again"
            raise GroupClosed(f"{self} was {self.ended}. {again}, on every member.")

    def connect(self) -> Connection:
        self.check()
        with self.lock:
            if self.connection is None and self._connecting is None:
                self.world.check_alive()
                if self.is_world and (borrowed := self.world.backend.borrow()):
                    self._adopt(borrowed)
                else:
                    work, request = _Connecting(self), Request("connect")
                    self._connecting = Task(self, [request], [(work, self.world.tracer.connecting(self, request))])
                    self.pending[self._connecting] = None
        if self._connecting:
            self._connecting.wait()  # threads that race take turns at it
        with self.lock:
            connection = self.connection
            if not self.ended and not self._reported:
                self._ready = connection
        if connection is None or self.ended:
            raise CommAborted(f"{self} was {self.ended} while it was connecting")
        return connection

    def _adopt(self, connection: Connection) -> None:
        with self.lock:
            if self.ended:
                connection.abort()
                connection.close()
            else:
                self.connection = connection
                self.world.tracer.connected(self)

    # Ending

    def abort(self, reason: str = "aborted") -> None:
        with self.lock:
            if self.ended:
                return
            self.ended, self._ready = reason, None
            self._aborting = threading.Event()
        try:
            self._abort()
        finally:
            self._aborting.set()

    def close(self, *, failed: bool = False, exiting: bool = False) -> None:
        """`failed`: an exception is on its way, so no peer is waited for."""
        with self.lock:
            if self.closed:
                return
            was_aborted = bool(self.ended)
            self.closed, self.ended, self._ready = True, self.ended or "closed", None
        try:
            if self._aborting:  # perhaps on another thread, which needs the connection
                self._aborting.wait(_LONGEST_ABORT)
            self._drain(failed)
        finally:
            owned = self.connection is not None and not self.connection.borrowed
            if not was_aborted and (self.pending or self._blocking or (failed and exiting and owned)):
                self._abort(spares_connection=not (owned or exiting or self._blocking))
            self._release(exiting)

    def disown(self) -> None:
        """In a forked child, where a lock may be held by a thread that is no more."""
        self.lock, self._ready, self._reported = threading.RLock(), None, None
        self.closed, self.ended = True, "left behind by a fork"

    def _drain(self, failed: bool) -> None:
        """Peers need the calls that this rank has left running; but not a receive, or one that it has given up on.

        A blocking call is unfinished only if it was interrupted, or if another thread is stuck in it.
        """
        for task in self.pending.copy():
            if failed or task._ran_out or (not task._ordered_at and (task._requests[0].sync or task.op == "recv")):
                task._is_open()
            else:
                task._block(self.timeout, False)

    def _abort(self, *, spares_connection: bool = False) -> None:
        if self.meeting:
            self.meeting.cancelled.set()
        tasks = self.pending.copy()
        works = [list(task._parts) for task in tasks]  # alive until the backend has let go of their tensors
        for task in tasks:
            task._cancel(self.ended)
        if self.connection and spares_connection:
            never_free(works)  # they are on the user's own group, which closing must not break
        elif self.connection:
            self.connection.abort()
        del works

    def _release(self, exiting: bool) -> None:
        if self._watchdog:
            self._watchdog.stop()
        if self.meeting and not exiting and self.world.backend.is_alive():
            self.meeting.withdraw()
        connection, self.connection = self.connection, None
        if connection:
            with self.world.tracer.closing(self, exiting):
                connection.close()


class _Connecting(Work):
    """It moves only while it is waited for."""

    def __init__(self, link: Link) -> None:
        world = link.world
        self._link = link
        self._meeting = link.meeting = Meeting(world.backend, link.name, link.members, world.rank, world.size)

    def poll(self) -> bool:
        return False

    def wait(self, timeout: float) -> bool:
        if not self._meeting.wait(timeout):
            return False
        link, world = self._link, self._link.world
        group = Declaration(link.name, link.members, link.rank, link.timeout, self._meeting.key, link.is_world)
        made = world.plugins.first("rankwatch_create_group", expect=Connection, backend=world.backend, group=group)
        link._adopt(made or world.backend.connect(group))
        return True
