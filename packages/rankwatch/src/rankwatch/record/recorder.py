"""The recorder: what an adapter tells about each call, on its way to the journal."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, ParamSpec, TypeVar

from rankwatch.interrupts import is_the_jobs
from rankwatch.journal.layout import BATCHED, TIMED, Record
from rankwatch.record import cuda
from rankwatch.record.compiled import Recipe
from rankwatch.record.groups import GroupHandle, GroupTable
from rankwatch.record.guard import After, Guard
from rankwatch.record.hooks import HookCaller, Hooks
from rankwatch.record.journal import Journal
from rankwatch.record.lifetime import never_free
from rankwatch.record.monitor import Monitor
from rankwatch.record.process import ProcessFiles
from rankwatch.task import Call, State

P = ParamSpec("P")
T = TypeVar("T")

Probe = Callable[[], State | None]
"""Says, without blocking, how a task has ended, or None while it runs. Called on the monitor's thread."""

_SURELY_MADE = 0.05
"""A call that a signal handler cuts short after this long had reached the backend."""


class Recorder:
    """Records one process's calls. An adapter uses it from functions that `around` or `shield` has wrapped.

    record = recorder.begin(group, "gloo", Call("barrier"))
    ...  # the framework's call
    recorder.finish(record)

    `folder` is the watcher's spool. With None it writes nothing, starts no thread, and only tells the plugins.
    """

    def __init__(
        self, folder: str | None, plugins: HookCaller | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.guard = Guard(self._stop_recording, self._end_interrupted_waits)
        self.hooks = Hooks(plugins, lambda record: self.journal.task_of(record))
        self.journal: Journal = Journal(folder, clock, self.guard, self.hooks.is_comm_error)
        self.monitor = Monitor(self._poll, self.guard)
        self.groups = GroupTable(self.journal, self.monitor, self.hooks)
        self.is_observed = self.hooks.observe_tasks
        """Whether a plugin observes each task."""
        self.claims: dict[int, list[Record]] = {}
        """What `claim` collects, by thread. An adapter says no more of a call that it begins on such a thread."""
        self._probes: dict[Record, Probe] = {}

    @property
    def files(self) -> ProcessFiles | None:
        """The process's files in the spool, once it has any."""
        return self.journal.files

    # Safety

    def shield(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Make a function harmless: if it fails, recording stops with one warning and it returns None."""
        return self.guard.shield(function)

    def around(self, before: Callable[..., After | None]) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """A decorator that shows each call to `before`, and its outcome to what `before` returns. Both are shielded."""
        return self.guard.around(before)

    def warn(self, message: str) -> None:
        """Print a warning, unless another process of the job has printed the same one."""
        self.journal.warn(message)

    def load(self, recipe: Recipe, later: Callable[[ModuleType], None] | None = None) -> Any:
        """A compiled module, or else None. Then the watcher builds it, and `later` gets it on the monitor's thread."""
        return self.journal.load(recipe, later)

    # Worlds and groups

    def join(self, rendezvous: object, rank: int, size: int) -> None:
        """Enter a world. `rendezvous` is any value whose repr is the same on all of its ranks."""
        self.groups.join(rendezvous, rank, size)

    def leave(self, *, failed: bool = False) -> None:
        """Leave the world and close its groups. `failed` says that joining did not succeed."""
        self.groups.leave(failed=failed)

    def declare(
        self,
        name: str,
        members: Iterable[int],
        *,
        ordinal: int | None = None,
        description: str = "",
        held: bool = False,
    ) -> GroupHandle:
        """Note a group of the current world. Ranks that are no members declare ordered groups too.

        A `held` group belongs to no adapter's framework, and keeps the process in its world when that leaves.
        """
        return self.groups.declare(name, members, ordinal, description, held)

    # Plans

    def follow(self, topic: str, plan: str | None, ranks: Iterable[int] = ()) -> None:
        """Say which plan the next marks belong to, or None for no plan. A text that was given before costs no space.

        recorder.follow("epochs", "load, train, save", ranks=range(8))
        recorder.mark(epoch, 1)
        """
        self.journal.follow(topic, plan, tuple(ranks))

    def mark(self, *place: int) -> None:
        """Move this process's one bookmark. A place is up to eight numbers of 32 bits. To move counts as progress."""
        if bookmarks := self.journal.bookmarks:
            bookmarks.mark(place)

    # Tasks

    @contextlib.contextmanager
    def claim(self) -> Iterator[list[Record]]:
        """Collect the records that this thread begins. The collectives API takes them from there."""
        thread = threading.get_ident()
        outer, self.claims[thread] = self.claims.get(thread), []
        try:
            yield self.claims[thread]
        finally:
            if outer is None:
                self.claims.pop(thread, None)
            else:
                self.claims[thread] = outer

    def begin(
        self,
        group: GroupHandle | None,
        backend: str,
        call: Call,
        *,
        numbered: bool = True,
        stream: int = 0,
        batched: bool = False,
        timed: bool = False,
        on_behalf_of: FrameType | None = None,
        shared: bool | None = False,
        first: Record | None = None,
    ) -> Record:
        """Record a call before it is made. The thread counts as blocked in it until the next word on it.

        On a device, `stream` is the one that it is issued from, and `first` the task with which it is launched. Single
        messages run on a communicator of their two ranks, or, if `shared`, on the group's, as a batch does. `shared` is
        None for a launch on several communicators.
        """
        journal = self.journal
        if journal.new_module:
            journal.switch_writer(journal.new_module)
        if stream and cuda.device_of(stream) >= 0:
            journal.follow_device()
        assert journal.writer and journal.world is not None
        flags = (BATCHED if batched else 0) | (TIMED if timed else 0)
        encoded = journal.encode(group.number if group else 0, backend, call, numbered, shared)
        record = journal.writer.begin(encoded, flags, stream, on_behalf_of, first)
        if self.claims and threading.get_ident() in self.claims and call.op != "connect":
            self.claims[threading.get_ident()].append(record)
        if self.is_observed:
            self.hooks.task_issued(record)
        return record

    def started(self, record: Record, probe: Probe | None, *, waits_seen: bool, fence: int = 0) -> None:
        """Say that the call has returned, and that its task runs on.

        Without a probe or events its completion is unobserved. Unless `waits_seen`, the rank is taken to wait for it
        from now on. `fence` is the stream whose later work runs after it.
        """
        # A forked child has no writer, and may still wait on its parent's task.
        if writer := self.journal.writer:
            if probe and self.journal.files:  # first, as a signal handler may raise at any line
                self._probes[record] = probe
            was_open = writer.start(record, probe is not None, waits_seen, fence)
            if was_open and self.is_observed and not record.is_open:
                self.hooks.task_finished(record)

    def expect_unseen_wait(self, record: Record) -> None:
        """Say that the caller has taken a handle on the task, such as a future, whose waits cannot be seen."""
        if writer := self.journal.writer:
            writer.expect_unseen_wait(record)

    def waiting(self, record: Record, *, timed: bool = False) -> None:
        """Say that this thread is about to wait for the task."""
        if writer := self.journal.writer:
            writer.waiting(record, TIMED if timed else 0)

    def waited(self, record: Record, *, fence: int = 0) -> None:
        """End a wait that does not show the task's end. `fence` is a stream that it has ordered after the task."""
        if writer := self.journal.writer:
            writer.waited(record, fence)

    def finish(self, record: Record, state: State = State.FINISHED) -> None:
        """End a task."""
        self._probes.pop(record, None)
        if (writer := self.journal.writer) and writer.finish(record, state) and self.is_observed:
            self.hooks.task_finished(record)

    def fail(self, record: Record, error: BaseException) -> None:
        """End a task whose call or wait has raised. A call that raises over its own arguments has sent nothing."""
        journal = self.journal
        assert journal.writer
        if self.hooks.is_comm_error(error):
            was_launched = record.stream and record.state is State.STARTED
            self.finish(record, State.FAILED)
            if was_launched:  # the failure aborts its communicator
                journal.writer.end_group(record.group, State.FAILED)
        elif is_the_jobs(error):
            self._cut_short(record)
        elif record.state is State.ISSUED:
            with journal.lock:
                if not journal.writer.retract(record):
                    journal.announce().uncounted(record.group)
            self.finish(record, State.ABORTED)
        else:
            self.finish(record, State.UNOBSERVED)

    def settle(self, record: Record, error: BaseException | None) -> None:
        """End a task that is over when its call is. `error` is what that raised, or None."""
        if error is None:
            self.finish(record)
        else:
            self.fail(record, error)

    def _cut_short(self, record: Record) -> None:
        """End a task whose call may not have been made. Then its group's numbers are in doubt."""
        is_in_doubt = record.state is State.ISSUED and self.journal.clock() - record.issued_at < _SURELY_MADE
        if is_in_doubt and (group := self.groups.by_number(record.group)):
            self.groups.stop_counting(group)
        self.finish(record, State.UNOBSERVED)

    def _end_interrupted_waits(self) -> None:
        for record, thread in self.journal.writer.waits() if self.journal.writer else ():
            if thread == threading.get_ident():
                (self._cut_short if record.state is State.ISSUED else self.waited)(record)

    def _stop_recording(self, error: BaseException | None) -> None:
        self._probes.clear()
        self.journal.abandon(error)

    def _poll(self) -> None:
        self.journal.poll_device()
        for record, probe in self._probes.copy().items():
            if not record.is_open:  # another thread ended it just as it started
                self._probes.pop(record, None)
            elif record.state is not State.ISSUED and (state := probe()):
                self.finish(record, state)
        self.hooks.poll()
        self.journal.heartbeat()


def stop_at_exit(recorder: Recorder) -> None:
    """End all polling, as the process is about to. What the recorder still holds is never freed."""
    recorder.journal.is_final = True
    recorder.monitor.stop()
    if recorder.journal.writer:
        recorder.journal.writer.stop()
    never_free(recorder)


def reset_after_fork(recorder: Recorder) -> None:
    """Start afresh in a child. That of a rank is a worker, and that of anything else may be about to become a rank."""
    journal, parts = recorder.journal, (recorder.hooks, recorder.monitor, recorder.groups, recorder.journal)
    # The parent's calls in flight, and the adapters that hold their Works.
    never_free([{**vars(part)} for part in (recorder, *parts)])
    inherited, is_worker, journal.files = journal.files, recorder.groups.joined, None

    def reset() -> None:
        recorder._probes = {}
        recorder.claims.clear()
        for part in parts:
            part.reset()
        if inherited:
            inherited.disown(keep_signal=is_worker)
            if not is_worker:
                journal.announce()

    recorder.shield(reset)()
