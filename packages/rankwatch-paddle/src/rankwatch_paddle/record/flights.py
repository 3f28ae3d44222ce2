"""From a call's start to its end. gloo's are over when they return; NCCL's run on, on a stream."""

from __future__ import annotations

from typing import Any

from rankwatch import ANY, Call
from rankwatch.record import After, GroupHandle, Patches, Record, Recorder
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_paddle import private, streams
from rankwatch_paddle.record.groups import Known

_ON_THE_HOST = ("gloo", "mpi")


class Flights:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._by_task: dict[Any, Record] = {}

    def install(self, patches: Patches) -> None:
        for name, observe in (("wait", self._wait), ("synchronize", self._wait), ("is_completed", self._look)):
            patches.wrap(private.core.task, name, self._recorder.around(observe))
        self._recorder.each_tick.append(self._tidy)

    def begin(self, known: Known, handle: GroupHandle | None, call: Call, *, batched: bool = False) -> Record | None:
        backend = known.backend
        if not self._recorder.joined or (known.handle and not handle):
            return None
        if backend != "nccl":
            stream = 0 if backend in _ON_THE_HOST else FOREIGN_STREAM
        elif streams.capturing():  # it sends nothing now, and its replays will not be seen
            if handle:
                self._recorder.stop_counting(handle)
            return None
        else:
            stream = streams.current()
            if batched and call.peer != ANY:
                backend = "nccl+batch"  # single messages have communicators of their own
        # A rank outside the group is for Paddle to refuse, and a message to oneself has both ends on one channel.
        is_sound = call.op not in ("send", "recv") or (handle is not None and call.peer not in (ANY, handle.rank))
        return self._recorder.begin(handle, backend, call, numbered=is_sound, stream=stream, batched=batched)

    def launched(self, record: Record, task: Any) -> None:
        """`task` is None for a call that the current stream waits for."""
        if not record.stream:
            self._recorder.finish(record)
        elif not record.backend.startswith("nccl"):
            self._recorder.started(record, None, waits_seen=True)
        else:
            is_sync = task is None or task.is_sync()
            end = streams.Mark() if is_sync else streams.TaskEnd(task)
            self._recorder.started(record, end.passed, waits_seen=not is_sync, fence=record.stream * is_sync)
            if not is_sync or record.call.op == "barrier":  # whose wait blocks the host
                self._by_task[task] = record

    def _wait(self, task: Any, /, *_args: object, **_kwargs: object) -> After | None:
        """Paddle ignores a wait's timeout."""
        record = self._by_task.get(task)
        if record is None:
            return None
        self._recorder.waiting(record)

        def after(_result: object, error: BaseException | None) -> None:
            if error is None:
                self._recorder.waited(record, fence=streams.current())
            else:
                self._recorder.fail(record, error)

        return after

    def _look(self, task: Any, /) -> None:
        if record := self._by_task.get(task):
            self._recorder.expect_unseen_wait(record)

    def _tidy(self) -> None:
        for task, record in self._by_task.copy().items():
            if not record.is_open:
                del self._by_task[task]
