"""A group's life cycle: declared, connected at its first use, aborted, closed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from rankwatch.backend import Connection, Declaration, Request, Work
from rankwatch.comm.handle import Task
from rankwatch.comm.recording import Part, WorldRecording
from rankwatch.comm.registry import LoadedBackend
from rankwatch.comm.rendezvous import Rendezvous
from rankwatch.comm.timeouts import TimeoutThread
from rankwatch.errors import CommAborted, GroupClosed, NotAMember
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.record.lifetime import never_free
from rankwatch.task import GroupInfo
from rankwatch.text import ranks
from rankwatch.threads import Latch, StartLocks

_MOST_UNPOLLED = 64
_LONGEST_ABORT = 60.0
_LONGEST_START = 1.0
"""A call that takes longer to start is waiting for a peer."""


class GroupOwner(Protocol):
    """What a group needs of its world."""

    loaded: LoadedBackend
    recording: WorldRecording
    default: LazyGroup
    """The group of all ranks."""

    def spare(self) -> LazyGroup:
        """All ranks again, for the devices that the job's own default group cannot serve."""


class LazyGroup:
    """A group that connects at its first use, and tracks its unfinished calls. `Group` is its public interface."""

    def __init__(self, world: GroupOwner, name: str, members: tuple[int, ...], timeout: float, abort: bool) -> None:
        self._world = world
        self.loaded = world.loaded
        self.name = name
        self.members = members
        rank = world.loaded.place.rank
        self.rank = members.index(rank) if rank in members else -1
        self.timeout = timeout
        self.abort_on_timeout = abort
        self.connection: Connection | None = None
        self.rendezvous: Rendezvous | None = None
        self.pending: dict[Task, None] = {}
        self._blocking: set[Work] = set()
        self.ended = ""
        """How, once it was aborted or closed."""
        self.closed = False
        self.lock = threading.RLock()
        self.closing = threading.RLock()
        """Held for the whole of `close`."""
        self._starting = StartLocks()
        self._drained = False
        self._ready: Connection | None = None
        """The connection, for as long as a call may use it without further checks."""
        self._connecting: Task | None = None
        self._reported: tuple[Task, BaseException] | None = None
        self._timeout_thread: TimeoutThread | None = None
        self._aborting: Latch | None = None

    def __str__(self) -> str:
        return f"group {self.name} ({ranks(self.members)})"

    @cached_property
    def info(self) -> GroupInfo:
        """The group's name and members."""
        return GroupInfo(self.name, self.members)

    @property
    def is_world(self) -> bool:
        """Whether it is the group that `rankwatch.init` returns."""
        return self is self._world.default

    @property
    def recording(self) -> WorldRecording:
        """What records its calls. That changes if the job attaches a watcher."""
        return self._world.recording

    def start_timeout_thread(self) -> None:
        """Keep the time from now on for the calls that only a stream waits for."""
        if self._timeout_thread is None:
            with self.lock:
                self._timeout_thread = self._timeout_thread or TimeoutThread(self)
        self._timeout_thread.start()

    def stream(self, device: str) -> int:
        """The recorder's number for the device's current stream."""
        return self.connection.stream(device) if self.connection else 0

    # Calls

    def run(self, requests: Sequence[Request], batch: bool = False) -> Task | None:
        """Start a call or a batch, connecting first if need be. Return its task, unless it is synchronous."""
        first = requests[0]
        connection = self._ready or self.connect()
        if first.device in connection.lacks:
            return self._world.spare().run(requests, batch)
        if batch:
            work = self._starting.batch(self._start, connection, requests, True)
        elif first.peer >= 0:
            work = self._starting.message(first.peer, self._start, connection, requests, False)
        else:
            with self._starting.collectives:
                work = self._start(connection, requests, False)
        if isinstance(work, Task):
            return self._follow(work, first.sync)
        try:
            if not self.ended and work.complete(self.timeout) and not self.ended:
                return None
        except BaseException as error:
            failure: BaseException | None = error
        else:
            failure = None
        finally:
            self._blocking.discard(work)
        raise self._track(requests, [(work, None)])._explain(failure)

    def _start(self, connection: Connection, requests: Sequence[Request], batch: bool) -> Task | Work:
        """Start a call, and note it where `abort` and `close` find it. The caller holds its start lock."""
        if self.ended:  # by another thread, just now
            raise self._ended_error()
        recording = self._world.recording
        parts: list[Part]
        if recording.records_calls:
            parts = recording.run(self.info, connection, requests, batch)
        elif batch:
            parts = [(work, None) for work in connection.run_batch(requests)]
        else:
            work = connection.run(requests[0])
            if requests[0].sync and not work.on_device:
                # The commonest call gets a Task only if it goes wrong: one would cost as much as the rest of the API.
                self._blocking.add(work)
                return work
            parts = [(work, None)]
        return Task(self, requests, parts) if parts[0][0].captured else self._track(requests, parts)

    def _track(self, requests: Sequence[Request], parts: list[Part]) -> Task:
        for request in requests:
            request.input = request.output = None  # a task that is kept must not keep them
        task = Task(self, requests, parts)
        self.pending[task] = None
        if self.ended:  # by another thread, just now
            task._cancel(self.ended)
        for _, recorded in parts:
            if recorded:
                recorded.poll_task = task._is_open
        return task

    def _follow(self, task: Task, sync: bool) -> Task | None:
        work = task._first_work
        if work and work.captured:
            return None if sync else task
        if sync and not (work and work.on_device):
            task._block(self.timeout, False)
            return None
        if len(self.pending) > _MOST_UNPOLLED:
            self._prune()
        if not sync:
            return task
        task._start_timing()
        return None

    def _prune(self) -> None:
        """Forget calls that have finished with nobody asking, faster than new ones come."""
        try:
            oldest = list(itertools.islice(self.pending, 2))
        except RuntimeError as error:
            if raised_by_signal_handler(error):
                raise
            return  # another thread's call has just begun or ended
        for task in oldest:
            if (task.op == "recv" and not task._ordered_at) or task._is_open():
                with self.lock:
                    if not self.ended:  # or `abort` and `close` might look while it is missing
                        self.pending.pop(task, None)
                        self.pending[task] = None
            if not task._parts:  # another thread may have finished it just now
                self.pending.pop(task, None)

    def report(self, task: Task, error: BaseException) -> None:
        """Have the next call raise the error of a task that nobody waits for."""
        with self.lock:
            self._reported = self._reported or (task, error)
            self._ready = None

    # Connecting

    def check(self) -> None:
        """Raise if no call can be made."""
        if self.rank < 0:
            raise NotAMember(f"rank {self.loaded.place.rank} is not a member of {self}")
        with self.lock:
            reported, self._reported = self._reported, None
        if reported and (reported[0]._is_certainly_open() or reported[0]._error):
            raise reported[1]
        if self.ended:
            raise self._ended_error()

    def _ended_error(self) -> GroupClosed:
        again = "Call rankwatch.init again" if self.is_world or self._world.default.closed else "Declare it again"
        return GroupClosed(f"{self} was {self.ended}. {again}, on every member.")

    def connect(self) -> Connection:
        """The connection. The first caller makes it, once every member has arrived."""
        self.check()
        with self.lock:
            if self.connection is None and self._connecting is None:
                self.loaded.check_alive()
                if self.is_world and (borrowed := self.loaded.backend.borrow()):
                    self._adopt(borrowed)
                else:
                    part = (_Connecting(self), self.recording.connecting(self.info))
                    self._connecting = Task(self, [Request("connect")], [part])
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
                self.recording.connected(self.info, connection)

    # Ending

    def abort(self, reason: str = "aborted") -> None:
        """End the unfinished calls without waiting for a peer. It also ends the wait of another thread's `close`."""
        with self.lock:
            if self._aborting or self._drained:
                return
            self.ended, self._ready = self.ended or reason, None
            self._aborting = Latch()
        try:
            self._abort()
        finally:
            self._aborting.set()

    def close(self, *, failed: bool = False, exiting: bool = False) -> None:
        """Finish or abort the unfinished calls, and free the connection. A second caller waits for the first.

        `failed` says that an exception is on its way, so that no peer is waited for.
        """
        with self.closing:
            with self.lock:
                if self.closed:
                    return
                self.closed, self.ended, self._ready = True, self.ended or "closed", None
            is_idle = True
            try:
                is_idle = self._starting.wait_until_free(_LONGEST_START)
                self._drain(failed)
            finally:
                self._finish_closing(failed, exiting, is_blocked=not is_idle)

    def _finish_closing(self, failed: bool, exiting: bool, is_blocked: bool) -> None:
        with self.lock:
            self._drained = True
        is_blocked = is_blocked or bool(self._blocking)
        owned = self.connection is not None and not self.connection.borrowed
        if self._aborting:  # perhaps on another thread, which needs the connection
            self._aborting.wait(_LONGEST_ABORT)
        elif self.pending or is_blocked or (failed and exiting and owned):
            self._abort(spares_connection=not (owned or exiting or is_blocked))
        self._release(exiting)

    def disown(self) -> None:
        """Make it unusable in a forked child, where a lock may be held by a thread that no longer exists."""
        self.lock, self.closing, self._ready, self._reported = threading.RLock(), threading.RLock(), None, None
        self.closed, self._drained, self.ended = True, True, "left behind by a fork"

    def _drain(self, failed: bool) -> None:
        """Peers need the calls that this rank has left running; but not a receive, or one that it has given up on.

        A blocking call is unfinished only if it was interrupted, or if another thread is stuck in it.
        """
        for task in self.pending.copy():
            if self._aborting:
                return
            if failed or task._ran_out or (not task._ordered_at and (task._requests[0].sync or task.op == "recv")):
                task._is_open()
                continue
            try:
                task._block(self.timeout, False)
            except CommAborted as error:
                if error is not task._error:
                    raise

    def _abort(self, *, spares_connection: bool = False) -> None:
        if self.rendezvous:
            self.rendezvous.cancelled.set()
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
        if self._timeout_thread:
            self._timeout_thread.stop()
        if self.rendezvous and not exiting and self.loaded.backend.is_alive():
            self.rendezvous.withdraw()
        connection, self.connection = self.connection, None
        if connection:
            with self.recording.closing(self.info, exiting):
                connection.close()


class _Connecting(Work):
    """The connecting of a group, as a call. It moves only while it is waited for."""

    def __init__(self, group: LazyGroup) -> None:
        backend, place = group.loaded.backend, group.loaded.place
        self._group = group
        self._rendezvous = group.rendezvous = Rendezvous(backend, group.name, group.members, place.rank, place.size)

    def poll(self) -> bool:
        return False

    def wait(self, timeout: float) -> bool:
        group, backend, plugins = self._group, self._group.loaded.backend, self._group.loaded.plugins
        if group.connection:  # the last wait was interrupted at its very end
            return True
        if not self._rendezvous.wait(timeout):
            return False
        key = self._rendezvous.key
        declaration = Declaration(group.name, group.members, group.rank, group.timeout, key, group.is_world)
        made = plugins.call("rankwatch_create_group", expect=Connection, backend=backend, group=declaration)
        group._adopt(made[0] if made else backend.connect(declaration))
        return True
