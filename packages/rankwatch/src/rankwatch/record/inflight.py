"""Calls between their return and their end: what every adapter tells the recorder of them."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from rankwatch.journal.layout import Record
from rankwatch.record.guard import After
from rankwatch.record.recorder import Probe, Recorder
from rankwatch.task import State


@dataclass(eq=False)
class InFlight:
    """The tasks that start and end together: one call's, a batch's or a graph's.

    calls = InFlight(recorder, [recorder.begin(group, "nccl", call, stream=stream)])
    ...  # the framework's call
    calls.launched(fence=stream)
    """

    recorder: Recorder
    records: list[Record] = field(default_factory=list)
    first: Record | None = None
    """Of a batch, the task that was begun first. It is not among `records` if the collectives API has claimed it."""

    @property
    def is_open(self) -> bool:
        """Whether any of them has yet to end."""
        return any(record.is_open for record in self.records)

    def launched(self, probe: Probe | None = None, *, fence: int = 0) -> None:
        """The backend has taken them. `fence` is the stream of a synchronous call, whose later work runs after it.

        A device spins in a collective until it ends, and its host may wait for the whole device, unseen. So one whose
        end will be seen counts as waited for at once. A message may be posted long before it is needed.
        """
        for record in self.records:
            is_awaited = fence or (probe and record.stream and record.call.op not in ("send", "recv"))
            self.recorder.started(record, probe, waits_seen=not is_awaited, fence=fence)

    def wait(self, *, stream: int = 0, blocks: bool = True, timed: bool = False) -> After:
        """A thread is about to wait for them, or to make `stream` do so. What it returns takes the outcome.

        On the host they have ended once the wait has. On a device only events and probes show that.
        """
        recorder, records = self.recorder, self.records
        for record in records:
            if stream and recorder.journal.writer:
                recorder.journal.writer.ordering(record, stream)
            if blocks:
                recorder.waiting(record, timed=timed)

        def after(_result: object, error: BaseException | None) -> None:
            for record in records:
                # On a device, a wait that runs out aborts the communicator.
                if error is not None and (record.stream or not timed):
                    recorder.fail(record, error)
                elif error is None and not record.stream:
                    recorder.finish(record)
                else:
                    recorder.waited(record, fence=stream)

        return after

    def waiting(self, *, timed: bool = False) -> None:
        """This thread is about to wait for them. Unlike `wait`, it leaves the outcome to the caller."""
        for record in self.records:
            self.recorder.waiting(record, timed=timed)

    def waited(self, *, fence: int = 0) -> None:
        """A wait is over, and does not show that they are. `fence` is a stream that it has ordered after them."""
        for record in self.records:
            self.recorder.waited(record, fence=fence)

    def finish(self, state: State = State.FINISHED) -> None:
        """They have ended."""
        for record in self.records:
            self.recorder.finish(record, state)

    def expect_unseen_wait(self) -> None:
        """The caller has taken a handle on them whose waits cannot be seen."""
        for record in self.records:
            self.recorder.expect_unseen_wait(record)

    def fail(self, error: BaseException) -> None:
        """Their launch, or a wait for them, has raised."""
        for record in self.records:
            self.recorder.fail(record, error)


class Batches:
    """The batch that each thread has open. NCCL launches it at its outermost end, whichever groups its calls are on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: dict[int, tuple[InFlight, int]] = {}

    @property
    def any_is_open(self) -> bool:
        """Whether any thread has one open."""
        return bool(self._open)

    def current(self) -> InFlight | None:
        """The one that this thread has open."""
        found = self._open.get(threading.get_ident()) if self._open else None
        return found[0] if found else None

    def start(self, *_args: object, **_kwargs: object) -> After:
        """An observer of the framework's function that opens one."""

        def after(_result: object, error: BaseException | None) -> None:
            if error is None:
                batch, depth = self._open.get(threading.get_ident()) or (InFlight(self._recorder), 0)
                self._open[threading.get_ident()] = (batch, depth + 1)

        return after

    def add(self, batch: InFlight, record: Record) -> None:
        """A call of the batch has returned."""
        batch.records.append(record)
        self._recorder.started(record, None if record.is_followed else _not_yet, waits_seen=True)

    def end(self) -> InFlight | None:
        """The batch that is about to be launched. That blocks the host while NCCL connects to peers that are new."""
        batch, depth = self._open.pop(threading.get_ident(), (None, 1))
        if batch and depth > 1:
            self._open[threading.get_ident()] = (batch, depth - 1)
        elif batch and batch.records:
            batch.waiting()
            return batch
        return None


def _not_yet() -> None:
    """A probe that keeps a task open until its batch is launched."""
