"""Telling the recorder of the API's groups and calls. An adapter may begin a call's record; the rest is done here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from rankwatch.backend import Connection, Request, Work
from rankwatch.comm.registry import LoadedBackend
from rankwatch.journal import questions
from rankwatch.record import GroupHandle, InFlight, Record, Recorder
from rankwatch.task import ANY, API, Call, GroupInfo, State
from rankwatch.verdict import Verdict

_GROUP_HOOKS = ("rankwatch_group_created", "rankwatch_group_destroyed")


class RecordedWork:
    """The records of the calls that one Work stands for. Its task tells it of each poll and wait, and of the end."""

    def __init__(self, recorder: Recorder, records: list[Record], *, sync_on_device: bool, pollable: bool) -> None:
        self._calls = InFlight(recorder, records)
        self._safely = recorder.guard.safely
        self._pollable = pollable
        self.poll_task: Callable[[], object] | None = None
        """How the recorder's monitor polls the task, which then reports its own end."""

        def start(record: Record) -> None:
            recorder.started(record, self._probe, waits_seen=not sync_on_device, fence=record.stream * sync_on_device)

        for record in records:
            self._safely(start, record)

    def polled(self) -> None:
        """The job has polled it, and may be waiting for it in a loop."""
        self._pollable = True
        self._safely(InFlight.expect_unseen_wait, self._calls)

    def waiting(self, *, timed: bool) -> None:
        """This thread is about to wait for it. `timed` says that the job chose the timeout."""
        self._pollable = True
        self._safely(lambda calls: calls.waiting(timed=timed), self._calls)

    def waited(self, *, fence: int = 0) -> None:
        """The wait is over and the calls run on. `fence` is a stream that now waits for them."""
        self._safely(lambda calls: calls.waited(fence=fence), self._calls)

    def finish(self, state: State) -> None:
        """The calls have ended."""
        self.poll_task = None
        self._safely(self._calls.finish, state)

    def _probe(self) -> None:
        poll_task = self.poll_task
        if poll_task and self._pollable:
            poll_task()


Part = tuple[Work, RecordedWork | None]
"""One of a task's Works, with its records unless nobody observes it."""


class WorldRecording:
    """Records one world's groups and calls. All that it asks of the recorder is shielded.

    Where no watcher runs, the recorder writes no journal and only calls the plugins' hooks.
    """

    def __init__(self, loaded: LoadedBackend, world: GroupInfo, watched: Recorder | None) -> None:
        self._loaded = loaded
        self._world = world
        self._is_watched = watched is not None
        self._recorder = recorder = watched or Recorder(None, loaded.plugins)
        self._instrumented = self._is_watched and loaded.backend.instrumented
        # A handle outlives attempts to connect that fail, of which the members may have made different numbers.
        self._handles: dict[GroupInfo, GroupHandle] = {}
        self._begin_all = recorder.shield(self._begin_unshielded)
        self.records_calls = self._is_watched or recorder.is_observed
        """If not, the API need not come here for each call."""
        self._records_groups = self.records_calls or any(map(loaded.plugins.implements, _GROUP_HOOKS))
        if self._records_groups:
            recorder.shield(self._join)()

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Record the start of the backend, unless its adapter will record the framework's own."""
        return contextlib.nullcontext() if self._instrumented else self._as_a_task(self._world, Call("init"))

    def connecting(self, group: GroupInfo) -> RecordedWork | None:
        """Record that a group begins to connect."""
        record = self._recorder.shield(self._begin)(group, "", Call("connect"))
        return RecordedWork(self._recorder, [record], sync_on_device=False, pollable=False) if record else None

    def connected(self, group: GroupInfo, connection: Connection) -> None:
        """Have the adapter record the calls on the native group as this group's."""

        def bind() -> None:
            if self._instrumented and group != self._world and (handle := self._handle(group)):
                self._recorder.groups.bind(connection.native, handle)

        self._recorder.shield(bind)()

    @contextlib.contextmanager
    def closing(self, group: GroupInfo, exiting: bool) -> Iterator[None]:
        """Record that a group is closed. A journal learns more from the exit, and an adapter sees its own world end."""
        if (exiting and self._is_watched) or (group == self._world and self._instrumented):
            yield
        else:
            with self._as_a_task(group, Call("destroy"), numbered=False):
                self._recorder.shield(self._close)([group])
                yield

    def stopped(self) -> None:
        """Record that the world is closed, and with it the groups that never connected."""
        groups = [group for group in self._handles if group != self._world or not self._instrumented]
        self._recorder.shield(self._close)(groups)

    def run(self, group: GroupInfo, connection: Connection, requests: Sequence[Request], batch: bool) -> list[Part]:
        """Start a call or a batch on its connection, and record it."""
        recorder = self._recorder
        with recorder.claim() as records:
            if not self._instrumented or connection.channel(requests[0], batch):
                self._begin_all(group, connection, requests, batch)
            try:
                works = connection.run_batch(requests) if batch else [connection.run(requests[0])]
            except BaseException as error:
                for record in reversed(records):
                    recorder.shield(recorder.fail)(record, error)
                raise
        if works[0].captured and records:  # its replays will not be seen
            recorder.shield(self._stop_counting)(group, records)
        # Polling a message on the host may cost a thread, and no rule needs to see it end.
        pollable = works[0].on_device or requests[0].op not in ("send", "recv")
        sync_on_device = requests[0].sync and works[0].on_device
        return [
            (work, RecordedWork(recorder, own, sync_on_device=sync_on_device, pollable=pollable))
            for work, own in _pair(works, records)
        ]

    def verdict_source(self, waited: float) -> Callable[[], Verdict | None] | None:
        """A function that asks the watcher for its verdict on a wait of that length. None where no watcher can say."""
        files = self._recorder.files
        return functools.partial(questions.ask, files.stem, waited) if files and self.records_calls else None

    def _join(self) -> None:
        place, recorder = self._loaded.place, self._recorder
        if self._instrumented:
            self._handles[self._world] = recorder.groups.enter(place.rendezvous, place.rank, place.size)
        elif not recorder.groups.joined:
            recorder.join(place.rendezvous, place.rank, place.size)
        if recorder.groups.place == (place.rank, place.size):
            self._handle(self._world)
        else:
            name = self._loaded.offer.name
            recorder.warn(f"the {name} backend numbers the ranks its own way; its calls are not watched")
            self.records_calls = self._records_groups = False

    def _handle(self, group: GroupInfo) -> GroupHandle | None:
        recorder, handle = self._recorder, self._handles.get(group)
        if handle is None and self._records_groups and recorder.groups.joined:
            handle = recorder.declare(group.name, group.members, description=group.name, held=not self._instrumented)
            self._handles[group] = handle
        return handle if handle and recorder.groups.is_open(handle) else None

    def _begin(self, group: GroupInfo, transport: str, call: Call, numbered: bool = True) -> Record | None:
        handle = self._handle(group)
        return self._recorder.begin(handle, transport, call, numbered=numbered) if handle else None

    def _begin_unshielded(
        self, group: GroupInfo, connection: Connection, requests: Sequence[Request], batch: bool
    ) -> None:
        if handle := self._handle(group):
            first = None
            for request in requests:
                call, stream = as_call(request, group.members), connection.stream(request.device)
                channel = connection.channel(request, batch) or self._loaded.transport(request)
                record = self._recorder.begin(
                    handle, channel, call, stream=stream, batched=batch, shared=batch, first=first
                )
                first = first or record

    @contextlib.contextmanager
    def _as_a_task(self, group: GroupInfo, call: Call, numbered: bool = True) -> Iterator[None]:
        recorder = self._recorder
        record = recorder.shield(self._begin)(group, API, call, numbered)
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            if record:
                recorder.shield(recorder.settle)(record, failure)

    def _close(self, groups: Sequence[GroupInfo]) -> None:
        if handles := [self._handles.pop(group) for group in groups if group in self._handles]:
            self._recorder.groups.close(*handles)

    def _stop_counting(self, group: GroupInfo, records: list[Record]) -> None:
        if handle := self._handle(group):
            self._recorder.groups.stop_counting(handle)
        InFlight(self._recorder, records).finish(State.UNOBSERVED)


def as_call(request: Request, members: Sequence[int]) -> Call:
    """A request as it is recorded: with global ranks, and with the splits of an even all_to_all."""
    root, peer = (ANY if rank == ANY else members[rank] for rank in (request.root, request.peer))
    even = (request.count // len(members),) if request.op == "all_to_all" else ()
    splits = (request.send_splits or even, request.recv_splits or even)
    return Call(request.op, request.dtype, request.count, request.reduce_op, root, peer, request.tag, *splits)


def _pair(works: Sequence[Work], records: list[Record]) -> Iterator[tuple[Work, list[Record]]]:
    """Each Work has its own record, or else they all end with the last."""
    for place, work in enumerate(works):
        yield work, records[place : place + 1] if len(works) == len(records) else records if work is works[-1] else []
