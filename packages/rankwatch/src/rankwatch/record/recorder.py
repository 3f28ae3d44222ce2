"""The recorder: what an adapter tells about each call, on its way to the journal."""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from rankwatch.errors import CommError
from rankwatch.journal import layout, spool, writer
from rankwatch.journal.layout import Form, Record
from rankwatch.journal.notes import Join, Plan
from rankwatch.plugins import Plugins, raised_by_signal_handler
from rankwatch.record import compiled, threads
from rankwatch.record.bookmarks import Bookmarks
from rankwatch.record.ledger import Ledger
from rankwatch.record.monitor import Monitor
from rankwatch.record.process import ProcessFiles, digest
from rankwatch.record.sites import Sites, stack_of
from rankwatch.task import Call, CommTask, GroupInfo, State

P = ParamSpec("P")
T = TypeVar("T")

Probe = Callable[[], State | None]
"""Says, without blocking, how a task has ended, or None while it runs. Called on the monitor's thread."""

After = Callable[[Any, BaseException | None], None]
"""Takes a call's result, or else the exception that it raised."""

_MOST_FORMS = 1024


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
        """For an adapter that keeps forms: the world, a group or the ledger is no longer what it was."""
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
        self._lock = threading.RLock()  # reentrant: a signal handler may make a call in the middle of another
        self.ledger: Ledger | None = None
        self._ring: mmap.mmap | None = None
        self._bookmarks: Bookmarks | None = None
        self._forms: dict[object, Form] = {}
        self._world: int | None = None
        self._groups: dict[int, GroupHandle] = {}
        self.place: tuple[int, int] | None = None
        """Its rank and the size of its world."""
        self._default: GroupHandle | None = None
        self._held: set[int] = set()
        self.claims.clear()
        self._uncounted: set[int] = set()
        self._generations: Counter[str] = Counter()
        self._probes: dict[Record, Probe] = {}
        self._ticked_at_revision = 0
        self._changed()

    def _changed(self) -> None:
        self._forms = {}
        for forget in self.on_change:
            forget()

    # Safety

    def shield(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Make a function harmless: if it raises, recording stops with one warning and it returns None."""

        @functools.wraps(function)
        def shielded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if not self.enabled:
                return None
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                theirs = not isinstance(error, Exception) or raised_by_signal_handler(error)
                # Either way the journal may now miss a call, and must no longer be believed.
                self.give_up(None if theirs else error)
                if theirs:
                    raise
                return None

        return shielded

    def around(self, before: Callable[..., After | None]) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """A decorator that shows each call to `before`, and its outcome to what `before` returns. Both are shielded."""
        shielded = self.shield(before)

        def decorate(original: Callable[..., T]) -> Callable[..., T]:
            def wrapper(*args: object, **kwargs: object) -> T:
                after = shielded(*args, **kwargs)
                try:
                    result = original(*args, **kwargs)
                except BaseException as error:
                    self.conclude(after, None, error)
                    raise
                if after:
                    self.conclude(after, result, None)
                return result

            return wrapper

        return decorate

    def give_up(self, error: BaseException | None = None) -> None:
        self.enabled = False
        self._probes.clear()
        self._changed()
        if self.ledger:
            with self._lock:
                self.ledger.give_up()
        if isinstance(error, OSError):
            self.warn(f"cannot write a journal in {self._folder} ({error.strerror or error}); the job runs unwatched")
        elif error is not None:
            self.warn(f"recording stopped on {type(error).__name__}: {error}; the job runs on unwatched")

    def warn(self, message: str) -> None:
        spool.warn_once(self._folder, message)

    def is_comm_error(self, error: BaseException) -> bool:
        return isinstance(error, CommError) or any(self._plugins.call("rankwatch_is_comm_error", error=error))

    # The process

    @property
    def issued(self) -> int:
        return self.ledger.issued if self.ledger else 0

    @property
    def last_call(self) -> int:
        """The index of the last call that was no teardown."""
        return self.ledger.last_call if self.ledger else 0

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
        files, worker = self.files, self.joined
        self._reset()
        if files:
            files.disown(keep_signal=worker)
            if not worker:
                self.announce()

    # Worlds and groups

    def join(self, rendezvous: object, rank: int, size: int) -> None:
        """Enter a world. `rendezvous` is any value whose repr is the same on all of its ranks."""
        files = self.announce()
        for prepare in self.before_join:
            prepare()
        with self._lock:
            self.ledger = self.ledger or self._open_ledger(files)
            self.monitor.start()
            self._generations.clear()
            join = Join(digest(rendezvous), rank, size, self._clock(), self.monitor.native_id)
            self._world, self.place = files.notes.join(join), (rank, size)
        self._changed()

    def _open_ledger(self, files: ProcessFiles) -> Ledger:
        self._ring = writer.create(files.stem + spool.RING)
        self._bookmarks = Bookmarks(self._ring, files.notes, self._clock)
        main_thread = threading.main_thread().ident or 0
        parts = (self._ring, files.notes, self._clock, self.shield(self._sites.here), main_thread)
        if module := self.load(compiled.LEDGER):
            return compiled.ledger(module, *parts)
        return Ledger(*parts, self._lock)

    def load(self, recipe: compiled.Recipe) -> Any:
        """A compiled module, or else None, and then the watcher builds it for later jobs."""
        loaded = [compiled.load_or_request(one, self._folder) for one in (compiled.LEDGER, recipe)]
        return loaded[0] and loaded[1]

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
            info = GroupInfo(name, members, ordinal, self._generations[first], description, stack_of(sys._getframe()))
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
        assert self.ledger
        with self._lock:
            closing = [group for group in groups if self._groups.pop(group.number, None)]
            self.announce().notes.close([group.number for group in closing], self._clock(), self.ledger.issued)
            self.ledger.publish()
        self._changed()
        for group in closing:
            if group.rank in group.info.members:
                self._plugins.call("rankwatch_group_destroyed", group=group.info)

    def stop_counting(self, group: GroupHandle) -> None:
        """Admit that a group carries calls which cannot be seen."""
        with self._lock:
            if self.ledger and group.number not in self._uncounted:
                self._uncounted.add(group.number)
                self.announce().notes.uncounted(group.number)
                self.ledger.publish()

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
    ) -> Record:
        """Record a call before it is made. The thread counts as blocked in it until the next word on it."""
        assert self.ledger
        flags = (layout.BATCHED if batched else 0) | (layout.TIMED if timed else 0)
        record = self.ledger.begin(self.form(group, backend, call, numbered), flags, stream, on_behalf_of)
        if self.is_claimed:
            self.claims[threading.get_ident()].append(record)
        if self.is_observed:
            self._plugins.call("rankwatch_task_issued", task=self._task(record))
        return record

    def form(self, group: GroupHandle | None, backend: str, call: Call, numbered: bool) -> Form:
        """What the ledger needs of a call. A loop makes the same few again and again."""
        assert self._world is not None and self.place
        number, forms = group.number if group else 0, self._forms
        key = (
            number, backend, numbered, call.op, call.dtype, call.count, call.reduce_op, call.root, call.peer, call.tag
        )  # fmt: skip
        form = None if call.send_splits else forms.get(key)
        if form is None:
            form = layout.form(
                self._world,
                self.place[0],
                number,
                backend,
                Call(*key[3:], call.send_splits, call.recv_splits),
                numbered,
            )
            if len(forms) >= _MOST_FORMS:
                forms.clear()
            if not call.send_splits:  # which are as long as the group, and seldom the same twice
                forms[key] = form
        return form

    def started(self, record: Record, probe: Probe | None, *, waits_seen: bool, fence: int = 0) -> None:
        """The call has returned, and its task runs on.

        Without a probe its completion is unobserved. Unless `waits_seen`, the rank is taken to wait for it from
        now on. `fence` is the stream whose later work runs after it.
        """
        # A forked child has no ledger, and may still wait on its parent's task.
        if self.ledger and self.ledger.start(record, probe is not None, waits_seen, fence):
            if probe:
                self._probes[record] = probe
            elif self.is_observed:
                self._tell_finished(record)

    def expect_unseen_wait(self, record: Record) -> None:
        """The caller has taken a handle on the task, such as a future, whose waits cannot be seen."""
        if self.ledger:
            self.ledger.expect_unseen_wait(record)

    def waiting(self, record: Record, *, timed: bool = False) -> None:
        """This thread is about to wait for the task."""
        if self.ledger:
            self.ledger.waiting(record, layout.TIMED if timed else 0)

    def waited(self, record: Record, *, fence: int = 0) -> None:
        """The wait is over, and does not show that the task is."""
        if self.ledger:
            self.ledger.waited(record, fence)

    def finish(self, record: Record, state: State = State.FINISHED) -> None:
        self._probes.pop(record, None)
        if self.ledger and self.ledger.finish(record, state) and self.is_observed:
            self._tell_finished(record)

    def fail(self, record: Record, error: BaseException) -> None:
        """The call or a wait for it raised. A call that raises over its own arguments has sent nothing."""
        assert self.ledger
        if self.is_comm_error(error):
            self.finish(record, State.FAILED)
        elif record.state is State.ISSUED and isinstance(error, Exception) and not raised_by_signal_handler(error):
            with self._lock:
                if not self.ledger.retract(record):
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
        ledger = self.ledger
        assert ledger and self._ring and self.files
        for chore in self.each_tick:
            chore()
        for record, probe in self._probes.copy().items():
            if not record.is_open:  # another thread ended it just as it started
                self._probes.pop(record, None)
            elif state := probe():
                self.finish(record, state)
        if still := ledger.revision == self._ticked_at_revision and ledger.waits():
            self._note_wait_sites(ledger)
        with self._lock:  # the revision first: a count that is newer than its revision is never believed
            revision, waiting = ledger.revision, {thread for _, thread in ledger.waits()}
        writer.pulse(self._ring, self._clock(), revision, threads.free_threads(waiting) if still else -1)
        self._ticked_at_revision = revision
        self.files.answer()
        if spool.watcher_was_killed(self._folder):
            self.warn(f"the watcher is gone; the job runs on. If it hangs: rankwatch analyze {self._folder}")

    def _note_wait_sites(self, ledger: Ledger) -> None:
        """Here, so that the waits that end soon cost no walk of the stack."""
        for record, thread in ledger.waits():
            is_new = record.state is not State.ISSUED and not record.wait_site
            if is_new and (site := self._sites.of(threads.current_frames().get(thread))):
                ledger.note_wait_site(record, site)

    def _task(self, record: Record) -> CommTask:
        fields = layout.SLOT.unpack(record.pack())
        assert fields and self._ring
        return self.announce().notes.tables.task(fields, memoryview(self._ring)[layout.SPLITS_AT :])

    def _tell_finished(self, record: Record) -> None:
        self._plugins.call("rankwatch_task_finished", task=self._task(record))
