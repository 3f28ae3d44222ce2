"""From a call's start to its end. gloo's are over when they return; NCCL's run on, on a stream."""

from __future__ import annotations

from typing import Any

from rankwatch import ANY, Call
from rankwatch.record import After, GroupHandle, InFlight, Patches, Record, Recorder
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_paddle import private, streams
from rankwatch_paddle.record.groups import Known

_ON_THE_HOST = ("gloo", "mpi")


class Flights:
    """Records Paddle's calls, and follows those on a device through the core."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._by_task: dict[Any, InFlight] = {}

    def install(self, patches: Patches) -> None:
        for name, observe in (("wait", self._wait), ("synchronize", self._wait), ("is_completed", self._look)):
            patches.wrap(private.core.task, name, self._recorder.around(observe))
        streams.install(self._recorder, patches)
        self._recorder.monitor.each_tick(self._tidy)

    def begin(
        self, known: Known, handle: GroupHandle | None, call: Call, batch: InFlight | None = None
    ) -> Record | None:
        backend = known.backend
        if not self._recorder.groups.joined or (known.handle and not handle):
            return None
        if backend != "nccl":
            stream = 0 if backend in _ON_THE_HOST else FOREIGN_STREAM
        elif streams.capturing():  # it sends nothing now, and its replays will not be seen
            if handle:
                self._recorder.groups.stop_counting(handle)
            return None
        else:
            stream = streams.current()
            if batch and call.peer != ANY:
                backend = "nccl+batch"  # single messages have communicators of their own
        # A rank outside the group is for Paddle to refuse, and a message to oneself has both ends on one channel.
        is_sound = call.op not in ("send", "recv") or (handle is not None and call.peer not in (ANY, handle.rank))
        first, batched = batch.first if batch else None, batch is not None
        record = self._recorder.begin(
            handle, backend, call, numbered=is_sound, stream=stream, batched=batched, shared=batched, first=first
        )
        if batch:
            batch.first = first or record
        return record

    def launched(self, record: Record, task: Any) -> None:
        """`task` is None for a call that the current stream waits for."""
        if not record.stream:
            self._recorder.finish(record)
        elif not record.backend.startswith("nccl"):
            self._recorder.started(record, None, waits_seen=True)
        else:
            flight, is_sync = InFlight(self._recorder, [record]), task is None or task.is_sync()
            if is_sync:  # Paddle's own event serves where its CUDA runtime is linked statically
                flight.launched(None if record.is_followed else streams.Mark().passed, fence=record.stream)
            else:
                flight.launched(streams.TaskEnd(task).passed)
            if not is_sync or record.call.op == "barrier":
                self._by_task[task] = flight

    def _wait(self, task: Any, /, *_args: object, **_kwargs: object) -> After | None:
        """Paddle ignores a wait's timeout."""
        flight = self._by_task.get(task)
        if flight is None:
            return None
        blocks = flight.records[0].call.op == "barrier" or streams.waits_block()
        return flight.wait(stream=streams.current(), blocks=blocks)

    def _look(self, task: Any, /) -> None:
        if flight := self._by_task.get(task):
            flight.expect_unseen_wait()

    def _tidy(self) -> None:
        for task, flight in self._by_task.copy().items():
            if not flight.is_open:
                del self._by_task[task]
