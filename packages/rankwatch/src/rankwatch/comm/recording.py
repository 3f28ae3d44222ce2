"""The API's groups and tasks in the journal. An adapter may begin a call's record; the rest of it is written here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rankwatch.backend import Connection, Request
from rankwatch.comm import tracing
from rankwatch.comm.tracing import Trace, Tracer
from rankwatch.journal import questions
from rankwatch.record import GroupHandle, Record, Recorder
from rankwatch.task import API, Call, State
from rankwatch.verdict import Verdict

if TYPE_CHECKING:
    from rankwatch.comm.link import Link
    from rankwatch.comm.task import Part, Task
    from rankwatch.comm.world import World


class RecordingTracer(Tracer):
    """Everything that it asks of the recorder is shielded."""

    def __init__(self, world: World, recorder: Recorder) -> None:
        super().__init__(world)
        self.follows_tasks = True
        self._world = world
        self._recorder = recorder
        self._instrumented = world.backend.instrumented
        # A handle outlives attempts to connect that fail, of which the members may have made different numbers.
        self._handles: dict[tuple[str, tuple[int, ...]], GroupHandle] = {}
        self._begin_all = recorder.shield(self._begin_unshielded)
        recorder.shield(self._join)()

    def _join(self) -> None:
        world, recorder = self._world, self._recorder
        place = (world.place.rendezvous, world.rank, world.size)
        if self._instrumented:
            self._handles[world.link.name, world.link.members] = recorder.enter(*place)
        elif not recorder.joined:
            recorder.join(*place)
        if recorder.place != (world.rank, world.size):
            recorder.warn(f"the {world.offer.name} backend numbers the ranks its own way; its calls are not watched")
            self.follows_tasks = False
        else:
            self._handle(world.link)
            for link in world.links:
                if link.connection:
                    self.connected(link)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._instrumented else self._as_a_task(self._world.link, Call("init")):
            yield

    def connecting(self, link: Link, request: Request) -> Trace | None:
        record = self._recorder.shield(self._begin)(link, "", Call("connect"))
        return _Recorded(self._recorder, [record], sync_on_device=False, pollable=False) if record else None

    def connected(self, link: Link) -> None:
        def bind() -> None:
            if self._instrumented and link.connection and not link.is_world and (handle := self._handle(link)):
                self._recorder.natives[link.connection.native] = handle

        self._recorder.shield(bind)()

    @contextlib.contextmanager
    def closing(self, link: Link, exiting: bool) -> Iterator[None]:
        if exiting or (link.is_world and self._instrumented):  # the exit says more; the adapter sees its own world end
            yield
        else:
            with self._as_a_task(link, Call("destroy"), numbered=False):
                self._recorder.shield(self._close)([(link.name, link.members)])
                yield

    def stopped(self) -> None:
        world = (self._world.link.name, self._world.link.members)
        self._recorder.shield(self._close)([key for key in self._handles if key != world or not self._instrumented])

    def issue(self, link: Link, connection: Connection, requests: Sequence[Request], batch: bool) -> list[Part]:
        recorder = self._recorder
        with recorder.claim() as records:
            if not self._instrumented or connection.channel(requests[0], batch):
                self._begin_all(link, connection, requests, batch)
            try:
                works = tracing.start(connection, requests, batch)
            except BaseException as error:
                for record in reversed(records):
                    recorder.shield(recorder.fail)(record, error)
                raise
        if works[0].captured and records:  # its replays will not be seen
            recorder.shield(self._stop_counting)(link, records)
        # Polling a message on the host may cost a thread, and no rule needs to see it end.
        pollable = works[0].on_device or requests[0].op not in ("send", "recv")
        fenced = requests[0].sync and works[0].on_device
        return [(work, _Recorded(recorder, own, fenced, pollable)) for work, own in tracing.share(works, records)]

    def asker(self, waited: float) -> Callable[[], Verdict | None] | None:
        files = self._recorder.files
        return functools.partial(questions.ask, files.stem, waited) if files and self.follows_tasks else None

    def _handle(self, link: Link) -> GroupHandle | None:
        key, recorder = (link.name, link.members), self._recorder
        if key not in self._handles and self.follows_tasks and recorder.joined:
            self._handles[key] = recorder.declare(*key, description=link.name, held=not self._instrumented)
        handle = self._handles.get(key)
        return handle if handle and recorder.is_open(handle) else None

    def _begin(self, link: Link, transport: str, call: Call, numbered: bool = True) -> Record | None:
        handle = self._handle(link)
        return self._recorder.begin(handle, transport, call, numbered=numbered) if handle else None

    def _begin_unshielded(self, link: Link, connection: Connection, requests: Sequence[Request], batch: bool) -> None:
        if handle := self._handle(link):
            first = None
            for request in requests:
                call, stream = tracing.as_call(link, request), connection.stream(request.device)
                channel = connection.channel(request, batch) or tracing.transport(link, request)
                record = self._recorder.begin(
                    handle, channel, call, stream=stream, batched=batch, shared=batch, first=first
                )
                first = first or record

    @contextlib.contextmanager
    def _as_a_task(self, link: Link, call: Call, numbered: bool = True) -> Iterator[None]:
        recorder = self._recorder
        record = recorder.shield(self._begin)(link, API, call, numbered)
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            if record:
                recorder.shield(recorder.settle)(record, failure)

    def _close(self, keys: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        if handles := [self._handles.pop(key) for key in keys if key in self._handles]:
            self._recorder.close(*handles)

    def _stop_counting(self, link: Link, records: Sequence[Record]) -> None:
        if handle := self._handle(link):
            self._recorder.stop_counting(handle)
        for record in records:
            self._recorder.finish(record, State.UNOBSERVED)


class _Recorded(Trace):
    def __init__(self, recorder: Recorder, records: Sequence[Record], sync_on_device: bool, pollable: bool) -> None:
        self._recorder = recorder
        self._records = records
        self._pollable = pollable
        self._task: Task | None = None

        def start(record: Record) -> None:
            recorder.started(record, self._probe, waits_seen=not sync_on_device, fence=record.stream * sync_on_device)

        self._each(start)

    def follow(self, task: Task) -> None:
        self._task = task

    def polled(self) -> None:
        self._pollable = True
        self._each(self._recorder.expect_unseen_wait)

    def waiting(self, *, timed: bool) -> None:
        self._pollable = True
        self._each(lambda record: self._recorder.waiting(record, timed=timed))

    def waited(self) -> None:
        self._each(self._recorder.waited)

    def ordered(self, stream: int) -> None:
        self._each(lambda record: self._recorder.waited(record, fence=stream))

    def end(self, state: State) -> None:
        self._task = None
        self._each(lambda record: self._recorder.finish(record, state))

    def _probe(self) -> None:
        """A task that is found to have ended says so itself."""
        task = self._task
        if task and self._pollable:
            task._is_open()

    def _each(self, action: Callable[[Record], None]) -> None:
        for record in self._records:
            self._recorder.safely(action, record)
