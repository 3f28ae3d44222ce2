"""The recorder: what an adapter tells about each call, on its way to the journal."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any, ParamSpec, TypeVar

from rankwatch import ops
from rankwatch.errors import CommError
from rankwatch.frameworks import device_error
from rankwatch.interrupts import ignoring, is_the_jobs
from rankwatch.journal import files, layout, spool
from rankwatch.journal import writer as rings
from rankwatch.journal.layout import EncodedCall, Record
from rankwatch.journal.notes import Join, NotesWriter, Plan
from rankwatch.plugins import Plugins
from rankwatch.record import compiled, cuda, threads
from rankwatch.record.bookmarks import Bookmarks
from rankwatch.record.lifetime import never_free
from rankwatch.record.monitor import Monitor
from rankwatch.record.process import ProcessFiles, digest
from rankwatch.record.sites import Sites, message_of, stack_of
from rankwatch.record.writer import SiteOf, TaskWriter
from rankwatch.redaction import mask
from rankwatch.task import Call, CommTask, GroupInfo, State

P = ParamSpec("P")
T = TypeVar("T")

Probe = Callable[[], State | None]
"""Says, without blocking, how a task has ended, or None while it runs. Called on the monitor's thread."""

After = Callable[[Any, BaseException | None], None]
"""Takes a call's result, or else the exception that it raised."""

_MOST_ENCODED = 1024
_SURELY_MADE = 0.05
"""A call that a signal handler cuts short after this long had reached the backend."""
_NOT_RESUMABLE = ("join", "enter", "leave", "declare", "close", "_switch_writer")


@dataclass(frozen=True)
class GroupHandle:
    number: int
    world: int
    info: GroupInfo
    rank: int
    """This process's global rank."""


class Recorder:
    """One per process. An adapter wraps its own functions in `shield` and calls the rest from inside them.

    record = recorder.begin(group, "gloo", Call("barrier"))
    ...  # the framework's call
    recorder.finish(record)
    """

    def __init__(self, folder: str, plugins: Plugins, clock: Callable[[], float] = time.monotonic) -> None:
        self.enabled = True
        self.exited = False
        """The process has said why it ends. What is torn down after that would only blur it."""
        self.each_tick: list[Callable[[], None]] = []
        """An adapter's chores for the monitor's thread, run before the probes."""
        self.before_join: list[Callable[[], None]] = []
        """What an adapter puts off until the process is a rank."""
        self.on_change: list[Callable[[], None]] = []
        """For an adapter that keeps encoded calls: the world, a group or the writer is no longer what it was."""
        self.claims: dict[int, list[Record]] = {}
        self.natives: weakref.WeakKeyDictionary[Any, GroupHandle] = weakref.WeakKeyDictionary()
        """The framework's groups that the collectives API has made and declared."""
        self._folder = folder
        self._plugins = plugins
        self._clock = clock
        self.is_observed = plugins.implements("rankwatch_task_issued") or plugins.implements("rankwatch_task_finished")
        self.conclude = self.shield(lambda after, result, error: after and after(result, error))
        self.safely = self.shield(lambda action, argument: action(argument))
        self._reset()

    def _reset(self) -> None:
        self.files: ProcessFiles | None = None
        self.monitor = Monitor(self.shield(self.tick))
        self._modules = compiled.Modules(self._folder)
        self._built: ModuleType | None = None
        self._follows_device = self._has_warned_of_cuda = False
        self._untold: dict[Record, bool] = {}
        self._lock = threading.RLock()  # reentrant: a signal handler may make a call in the middle of another
        self.writer: TaskWriter | None = None
        self._ring: mmap.mmap | None = None
        self._bookmarks: Bookmarks | None = None
        self._encoded: dict[object, EncodedCall] = {}
        self._world: int | None = None
        self._groups: dict[int, GroupHandle] = {}
        self.place: tuple[int, int] | None = None
        """Its rank and the size of its world."""
        self._default: GroupHandle | None = None
        self._held: set[int] = set()
        self.claims.clear()
        self._uncounted: set[int] = set()
        self._lenient: set[int] = set()
        self._generations: Counter[str] = Counter()
        self._probes: dict[Record, Probe] = {}
        self._ticked_at_revision = 0
        self._changed()

    def _changed(self) -> None:
        self._encoded = {}
        for forget in self.on_change:
            forget()

    def stop(self) -> None:
        """End all polling, as the process is about to. What is still held is never freed."""
        self.exited = True
        self.monitor.stop()
        if self.writer:
            self.writer.stop()
        never_free(self)

    # Safety

    def shield(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Make a function harmless: if it fails, recording stops with one warning and it returns None."""

        @functools.wraps(function)
        def shielded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if not self.enabled:
                return None
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                if self.recover(error):
                    raise
                self.give_up(error)  # the journal may now miss a call, and must no longer be believed
                return None

        return shielded

    def recover(self, error: BaseException) -> bool:
        """Say whether an exception is the job's, from a signal handler. If so, end the waits that it has cut short."""
        if not is_the_jobs(error):
            return False
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(code.co_name in _NOT_RESUMABLE and code.co_filename == __file__ for code in codes) and self.enabled:
            self.give_up(error)
        with ignoring(Exception):
            for record, thread in self.writer.waits() if self.writer and self.enabled else ():
                if thread == threading.get_ident():
                    (self._cut_short if record.state is State.ISSUED else self.waited)(record)
        return True

    def _cut_short(self, record: Record) -> None:
        """End a task whose call may not have been made. Then its group's numbers are in doubt."""
        is_in_doubt = record.state is State.ISSUED and self._clock() - record.issued_at < _SURELY_MADE
        if is_in_doubt and (group := self._groups.get(record.group)):
            self.stop_counting(group)
        self.finish(record, State.UNOBSERVED)

    def around(self, before: Callable[..., After | None]) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """A decorator that shows each call to `before`, and its outcome to what `before` returns. Both are shielded."""
        shielded = self.shield(before)

        def decorate(original: Callable[..., T]) -> Callable[..., T]:
            def wrapper(*args: object, **kwargs: object) -> T:
                after = None
                try:
                    after = shielded(*args, **kwargs)
                    result = original(*args, **kwargs)
                    pending, after = after, None
                    if pending:
                        self.conclude(pending, result, None)
                    return result
                except BaseException as error:
                    self.conclude(after, None, error)
                    self.recover(error)
                    raise

            return wrapper

        return decorate

    def give_up(self, error: BaseException | None = None) -> None:
        self.enabled = False
        self._probes.clear()
        self._changed()
        if self.writer:
            with self._lock:
                self.writer.give_up()
            self.writer.stop()
        if not files.exists(self._folder):
            return  # the watcher has ended in good order
        if isinstance(error, OSError) and error.errno:
            self.warn(f"cannot write a journal in {self._folder} ({error.strerror or error}); the job runs unwatched")
        elif error is not None:
            self.warn(f"recording stopped on {type(error).__name__}: {error}; the job runs on unwatched")

    def warn(self, message: str) -> None:
        spool.warn_once(self._folder, message)

    def is_comm_error(self, error: BaseException) -> bool:
        """Whether it reports a lost peer or a timeout. NCCL reports a fault of the rank's own GPU in the same way."""
        if device_error(message_of(error)):
            return False
        return isinstance(error, CommError) or any(self._plugins.call("rankwatch_is_comm_error", error=error))

    # The process

    @property
    def issued(self) -> int:
        return self.writer.issued if self.writer else 0

    @property
    def last_call(self) -> int:
        """The index of the last call that was no teardown."""
        return self.writer.last_call if self.writer else 0

    @property
    def joined(self) -> bool:
        return self._world is not None

    def announce(self) -> ProcessFiles:
        """Make this process known before it joins a world, so that one which never does has a name and a stack."""
        if self.files is None:
            self.files = ProcessFiles(self._folder)
            self._sites = Sites(self.files.notes, self.is_comm_error, self._lock)
        return self.files

    def forked(self) -> None:
        """The child of a rank is a worker. The child of anything else may be about to become a rank."""
        inherited, worker = self.files, self.joined
        self._reset()
        if inherited:
            inherited.disown(keep_signal=worker)
            if not worker:
                self.announce()

    # Worlds and groups

    def join(self, rendezvous: object, rank: int, size: int) -> None:
        """Enter a world. `rendezvous` is any value whose repr is the same on all of its ranks."""
        own = self.announce()
        for prepare in self.before_join:
            prepare()
        with self._lock:
            self.writer = self.writer or self._open_writer(own)
            self.monitor.start()
            self._generations.clear()
            join = Join(digest(rendezvous), rank, size, self._clock(), self.monitor.native_id)
            self._world, self.place = own.notes.join(join), (rank, size)
        self._changed()

    def _open_writer(self, own: ProcessFiles) -> TaskWriter:
        self._ring = rings.create(own.stem + spool.RING)
        self._bookmarks = Bookmarks(self._ring, own.notes, self._clock)
        module = self._modules.load(compiled.CORE, functools.partial(setattr, self, "_built"))
        parts = self._writer_parts()
        return compiled.task_writer(module, *parts) if module else TaskWriter(*parts, self._lock)

    def _writer_parts(self) -> tuple[mmap.mmap, NotesWriter, Callable[[], float], SiteOf, int]:
        assert self._ring
        main_thread = threading.main_thread().ident or 0
        return self._ring, self.announce().notes, self._clock, self.shield(self._sites.here), main_thread

    def _switch_writer(self, module: ModuleType) -> None:
        """Go on with the compiled writer, which has been built since the job began, if no task is open."""
        current = self.writer
        if isinstance(current, TaskWriter) and (
            successor := current.hand_over(lambda resume: compiled.task_writer(module, *self._writer_parts(), resume))
        ):
            self.writer, self._built, self._follows_device = successor, None, False
            self._changed()

    def is_ready_for_compiled_calls(self) -> bool:
        """Whether an adapter can switch to its compiled module: the writer is compiled, and no thread is in a call."""
        return self.writer is not None and not isinstance(self.writer, TaskWriter) and not self.writer.waits()

    def load(self, recipe: compiled.Recipe, later: Callable[[ModuleType], None] | None = None) -> Any:
        """A compiled module, or else None. Then the watcher builds it, and `later` gets it on the monitor's thread."""
        core, module = self._modules.load(compiled.CORE), self._modules.load(recipe, later)
        if module and not core and later:
            later(module)
        return core and module

    def enter(self, rendezvous: object, rank: int, size: int) -> GroupHandle:
        """The default group of a world that this process joins, unless the API or an adapter has done so."""
        if self.place != (rank, size):
            for number in self._held & self._groups.keys():
                self.stop_counting(self._groups[number])
            self._held.clear()
            self.leave()
            self.join(rendezvous, rank, size)
        if self._default is None or not self.is_open(self._default):
            self._default = self.declare("default", range(size))
        return self._default

    def leave(self, *, failed: bool = False) -> None:
        """Leave the world and close its groups. `failed` says that joining did not succeed."""
        if self._held & self._groups.keys():
            self.close(*(group for group in self._groups.values() if group.number not in self._held))
        elif self._world is not None:
            if not failed:
                self.close(*self._groups.values())
            with self._lock:
                self.announce().notes.leave(self._world, self._clock(), failed)
                self._groups.clear()
                self._world = self.place = None
            self._changed()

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
        assert self._world is not None
        members = tuple(members)
        notes = self.announce().notes
        with self._lock:
            first = GroupInfo(name, members).key
            info = GroupInfo(
                name, members, ordinal, self._generations[first], mask(description), stack_of(sys._getframe())
            )
            self._generations[first] += 1
            handle = GroupHandle(notes.group(self._world, info), self._world, info, notes.tables.ranks[self._world])
            self._groups[handle.number] = handle
            if held:
                self._held.add(handle.number)
        if handle.rank in members:
            self._plugins.call("rankwatch_group_created", group=info)
        return handle

    def is_open(self, group: GroupHandle) -> bool:
        return self._groups.get(group.number) is group

    def close(self, *groups: GroupHandle) -> None:
        """Promise that this rank makes no further call on these groups."""
        assert self.writer
        with self._lock:
            closing = [group for group in groups if self._groups.pop(group.number, None)]
            self.announce().notes.close([group.number for group in closing], self._clock(), self.writer.issued)
            self.writer.publish()
        self._changed()
        for group in closing:
            if group.rank in group.info.members:
                self._plugins.call("rankwatch_group_destroyed", group=group.info)

    def stop_counting(self, group: GroupHandle) -> None:
        """Admit that a group carries calls which cannot be seen."""
        with self._lock:
            if self.writer and group.number not in self._uncounted:
                self._uncounted.add(group.number)
                self.announce().notes.uncounted(group.number)
                self.writer.publish()

    # Plans

    def follow(self, topic: str, plan: str | None, ranks: Iterable[int] = ()) -> None:
        """Say which plan the next marks belong to, or None for no plan. A text that was given before costs no space.

        recorder.follow("epochs", "load, train, save", ranks=range(8))
        recorder.mark(epoch, 1)
        """
        if self._bookmarks:
            with self._lock:
                world = self._world
                self._bookmarks.follow(None if plan is None or world is None else Plan(world, topic, plan, (*ranks,)))

    def mark(self, *place: int) -> None:
        """Move this process's one bookmark. A place is up to eight numbers of 32 bits. To move counts as progress."""
        if self._bookmarks:
            self._bookmarks.mark(place)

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

    @property
    def is_claimed(self) -> bool:
        """Whether an adapter should say no more of the call that it has just begun."""
        return bool(self.claims) and threading.get_ident() in self.claims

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
        if self._built:
            self._switch_writer(self._built)
        if stream and cuda.device_of(stream) >= 0:
            self.follow_device()
        assert self.writer
        flags = (layout.BATCHED if batched else 0) | (layout.TIMED if timed else 0)
        encoded = self.encode(group, backend, call, numbered, shared)
        record = self.writer.begin(encoded, flags, stream, on_behalf_of, first)
        if self.is_claimed and call.op != "connect":
            self.claims[threading.get_ident()].append(record)
        if self.is_observed:
            self._untold[record] = True
            self._plugins.call("rankwatch_task_issued", task=self._task(record))
        return record

    def encode(
        self, group: GroupHandle | None, backend: str, call: Call, numbered: bool, shared: bool | None
    ) -> EncodedCall:
        """What the writer needs of a call. A loop makes the same few again and again."""
        assert self._world is not None and self.place
        number, known = group.number if group else 0, self._encoded
        arguments = (call.op, call.dtype, call.count, call.reduce_op, call.root, call.peer, call.tag)
        key = (number, backend, numbered, shared, *arguments)
        encoded = None if call.send_splits else known.get(key)
        if encoded is None:
            copy = Call(*arguments, call.send_splits, call.recv_splits)
            encoded = layout.encode(self._world, self.place[0], number, backend, copy, numbered, shared)
            if number not in self._lenient and ops.may_differ(call.op, call.dtype, backend):
                with self._lock:
                    self.announce().notes.lenient(number)
                self._lenient.add(number)
            if len(known) >= _MOST_ENCODED:
                known.clear()
            if not call.send_splits:  # which are as long as the group, and seldom the same twice
                known[key] = encoded
        return encoded

    def follow_device(self) -> None:
        """Have the writer follow calls on CUDA's streams by events, from now on."""
        if not self._follows_device and self.writer:
            if runtime := cuda.runtime():
                self.writer.use_runtime(runtime)
                self.writer.note_terminate(os.fsencode(self.announce().stem + spool.DUMP))
            self._follows_device = True

    def started(self, record: Record, probe: Probe | None, *, waits_seen: bool, fence: int = 0) -> None:
        """The call has returned, and its task runs on.

        Without a probe or events its completion is unobserved. Unless `waits_seen`, the rank is taken to wait for it
        from now on. `fence` is the stream whose later work runs after it.
        """
        # A forked child has no writer, and may still wait on its parent's task.
        if self.writer:
            if probe:  # first, as a signal handler may raise at any line
                self._probes[record] = probe
            was_open = self.writer.start(record, probe is not None, waits_seen, fence)
            if was_open and self.is_observed and not record.is_open:
                self._tell_finished(record)

    def expect_unseen_wait(self, record: Record) -> None:
        """The caller has taken a handle on the task, such as a future, whose waits cannot be seen."""
        if self.writer:
            self.writer.expect_unseen_wait(record)

    def waiting(self, record: Record, *, timed: bool = False) -> None:
        """This thread is about to wait for the task."""
        if self.writer:
            self.writer.waiting(record, layout.TIMED if timed else 0)

    def waited(self, record: Record, *, fence: int = 0) -> None:
        """The wait is over, and does not show that the task is. `fence` is a stream that it has ordered after it."""
        if self.writer:
            self.writer.waited(record, fence)

    def finish(self, record: Record, state: State = State.FINISHED) -> None:
        self._probes.pop(record, None)
        if self.writer and self.writer.finish(record, state) and self.is_observed:
            self._tell_finished(record)

    def fail(self, record: Record, error: BaseException) -> None:
        """The call or a wait for it raised. A call that raises over its own arguments has sent nothing."""
        assert self.writer
        if self.is_comm_error(error):
            was_launched = record.stream and record.state is State.STARTED
            self.finish(record, State.FAILED)
            if was_launched:  # the failure aborts its communicator
                self.writer.end_group(record.group, State.FAILED)
        elif is_the_jobs(error):
            self._cut_short(record)
        elif record.state is State.ISSUED:
            with self._lock:
                if not self.writer.retract(record):
                    self.announce().notes.uncounted(record.group)
            self.finish(record, State.ABORTED)
        else:
            self.finish(record, State.UNOBSERVED)

    def settle(self, record: Record, error: BaseException | None) -> None:
        """End a task that is over when its call is."""
        if error is None:
            self.finish(record)
        else:
            self.fail(record, error)

    def tick(self) -> None:
        """Poll the open tasks; and, if nothing has moved since the last tick, count the threads that could."""
        writer = self.writer
        assert writer and self._ring and self.files
        for chore in self.each_tick:
            chore()
        self._poll_device(writer)
        for record, probe in self._probes.copy().items():
            if not record.is_open:  # another thread ended it just as it started
                self._probes.pop(record, None)
            elif record.state is not State.ISSUED and (state := probe()):
                self.finish(record, state)
        for record in [record for record in self._untold.copy() if not record.is_open]:
            self._tell_finished(record)
        self._modules.poll()
        if still := writer.revision == self._ticked_at_revision and writer.waits():
            self._note_wait_sites(writer)
        with self._lock:  # the revision first: a count that is newer than its revision is never believed
            revision, waiting = writer.revision, {thread for _, thread in writer.waits()}
        rings.pulse(self._ring, self._clock(), revision, threads.free_threads(waiting) if still else -1)
        self._ticked_at_revision = revision
        self.files.keep_descriptors()
        self.files.answer()
        if spool.watcher_was_killed(self._folder):
            self.warn(f"the watcher is gone; the job runs on. If it hangs: rankwatch analyze {self._folder}")

    def _poll_device(self, writer: TaskWriter) -> None:
        """An error of a device that has faulted is the job's, and is about to reach it."""
        if (error := writer.poll()) and error[1] not in cuda.STICKY and not self._has_warned_of_cuda:
            self._has_warned_of_cuda = True
            self.warn(
                "cuda{} failed with error {}; calls on the GPU are still compared, but not followed".format(*error)
            )

    def _note_wait_sites(self, writer: TaskWriter) -> None:
        """Here, so that the waits that end soon cost no walk of the stack."""
        for record, thread in writer.waits():
            is_new = record.state is not State.ISSUED and not record.wait_site
            if is_new and (site := self._sites.of(threads.current_frames().get(thread))):
                writer.note_wait_site(record, site)

    def _task(self, record: Record) -> CommTask:
        fields = layout.SLOT.unpack(record.pack())
        assert fields and self._ring
        return self.announce().notes.tables.task(fields, memoryview(self._ring)[layout.SPLITS_AT :])

    def _tell_finished(self, record: Record) -> None:
        if self._untold.pop(record, False):
            self._plugins.call("rankwatch_task_finished", task=self._task(record))
