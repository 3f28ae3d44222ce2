"""From the start of a framework's call to its return, alone or in a batch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from rankwatch.journal.layout import Record
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch.record.guard import After
from rankwatch.record.inflight import Batches, InFlight
from rankwatch.record.recorder import Probe, Recorder
from rankwatch.record.tracking.graphs import Graphs
from rankwatch.record.tracking.groups import CONNECT
from rankwatch.record.tracking.plans import CallPlan, StreamApi
from rankwatch.record.tracking.works import TrackedCall, Works
from rankwatch.task import Call, State

Returned = Callable[[CallPlan, Record, Any, Sequence[int]], None]
"""Takes a call that has returned: its plan, its record, its Work or None, and the addresses of its outputs."""


class ReturnedCall(NamedTuple):
    """A call of a batch that is yet to be launched."""

    plan: CallPlan
    record: Record
    work: Any
    outputs: Sequence[int]


class MutedThreads(set[int]):
    """The idents of the threads whose calls send nothing for now, as while NCCL only estimates their time."""

    def start(self, *_args: object) -> After:
        """Observes the framework's function that begins such a stretch."""
        return lambda _result, error: None if error else self.add(threading.get_ident())

    def end(self, *_args: object) -> None:
        """Observes the one that ends it."""
        self.discard(threading.get_ident())


class CallTracker:
    """Records each call by its plan, and hands one that has returned to `returned`, unless it is in a batch."""

    def __init__(self, recorder: Recorder, streams: StreamApi, graphs: Graphs, returned: Returned) -> None:
        self.batches = Batches(recorder)
        self.works = Works(recorder, streams)
        self._recorder = recorder
        self._streams = streams
        self._graphs = graphs
        self._returned = returned
        self._in_batch: dict[int, list[ReturnedCall]] = {}
        recorder.journal.on_change(self._let_go_if_stopped)

    @property
    def is_idle(self) -> bool:
        """Whether no batch is open, and no wait for a call on the host is yet to come."""
        return not self.batches.any_is_open and not self.works.has_open_call_on_host

    def issue(self, plan: CallPlan, batch: InFlight | None = None, caller: FrameType | None = None) -> Record | None:
        """Record a call that is about to be made, and leave the rest to the adapter. One that is captured gets None."""
        begin, handle = self._recorder.begin, plan.group.handle
        if not plan.is_on_nccl:
            stream = 0 if plan.is_on_host else FOREIGN_STREAM
            return begin(
                handle,
                plan.backend,
                plan.call,
                numbered=plan.numbered,
                stream=stream,
                timed=plan.is_timed,
                on_behalf_of=caller,
            )
        with self._streams.on_device(plan.device):
            if self._streams.capturing():
                self._graphs.capture(plan)
                return None
            record = begin(
                handle,
                plan.backend,
                plan.call,
                numbered=plan.numbered,
                stream=self._streams.current(plan.device),
                batched=batch is not None,
                on_behalf_of=caller,
                shared=plan.shared,
                first=batch.first if batch else None,
            )
        if batch:
            batch.first = batch.first or record
        return record

    def begin(
        self,
        plan: CallPlan,
        work_in: Callable[[Any], Any] | None = None,
        outputs: Sequence[int] = (),
        caller: FrameType | None = None,
    ) -> After | None:
        """Record a call that is about to be made. What it returns takes the outcome.

        `work_in` finds the Work in a result that is not one itself. `caller` is the frame of another thread, for which
        this one works.
        """
        recorder, batch = self._recorder, self.batches.current() if plan.is_on_nccl else None
        record, connect = self.issue(plan, batch, caller), None
        if record is None:
            return None
        if plan.connects and plan.take_first_use():
            connect = recorder.begin(plan.handle, CONNECT, Call("connect"), on_behalf_of=caller)
        is_claimed = recorder.claims and threading.get_ident() in recorder.claims

        def after(result: Any, error: BaseException | None) -> None:
            if connect:
                has_failed = error is not None and recorder.hooks.is_comm_error(error)
                recorder.finish(connect, State.FAILED if has_failed else State.FINISHED)
            if is_claimed:
                return
            if error is not None:
                recorder.fail(record, error)
                return
            work = work_in(result) if work_in else result
            if batch is None:
                self._returned(plan, record, work, outputs)
            else:
                call = ReturnedCall(plan, record, work, outputs)
                self._in_batch.setdefault(threading.get_ident(), []).append(call)
                self.batches.add(batch, record)

        return after

    def end_batch(self, launched: Callable[[list[ReturnedCall], Any], None]) -> After | None:
        """The framework is about to end this thread's batch. If that launches it, `launched` gets it and the result."""
        batch = self.batches.end()
        if batch is None:
            return None
        calls = self._in_batch.pop(threading.get_ident())
        return lambda result, error: launched(calls, result) if error is None else batch.fail(error)

    def launch_together(
        self, calls: list[ReturnedCall], work: Any, probe: Probe | None, *, is_synchronous: bool
    ) -> None:
        """Follow a batch that has been launched, and whose calls end together. `work` is the batch's own, or None."""
        batch = TrackedCall(self._recorder, [one.record for one in calls], plan=calls[0].plan, probe=probe)
        outputs = [address for one in calls for address in one.outputs]
        self.works.launched(batch, work, outputs, is_synchronous=is_synchronous)

    def whole_batch(self, launched: Callable[[list[ReturnedCall], Any], None]) -> After:
        """The framework is about to open a batch, make its calls and launch it, all in one function."""
        self.batches.start()(None, None)

        def after(result: object, error: BaseException | None) -> None:
            if end := self.end_batch(launched):
                end(result, error)

        return after

    def _let_go_if_stopped(self) -> None:
        """The end of an open batch will not be seen, and its Works hold tensors."""
        if not self._recorder.guard.enabled:
            self._in_batch.clear()
