"""Follows launches on a device by CUDA events. Its twin is `compiled/events.h`, which polls without the GIL."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rankwatch.journal.layout import SLOTS, Launch, Record
from rankwatch.record import cuda
from rankwatch.task import State

_STRIDES = (64, 8, 1)
_LEAST_WAIT = 20e-6
_MOST_HIDDEN = 0.001


class Writer(Protocol):
    """What the tracker tells of what it sees."""

    def finish(self, record: Record, state: State, /) -> bool:
        """End a task."""

    def reached(self, record: Record, seconds_ago: float | None, /) -> None:
        """Note that its stream has got to a task."""


@dataclass(slots=True, eq=False)
class _FollowedLaunch:
    launch: Launch
    records: list[Record]
    device: int
    timed: bool
    """Its events keep the time, which makes them dearer."""
    start: int = 0
    before_wait: int = 0
    end: int = 0

    @property
    def is_open(self) -> bool:
        return any(record.is_open for record in self.records)


class EventTracker:
    """Puts an event before each launch, and one after it on the first stream that waits for it.

    Events come from a pool and are never destroyed, so nothing here calls CUDA in a forked child or at exit.
    """

    def __init__(self, runtime: cuda.Runtime, writer: Writer) -> None:
        self.error: cuda.CudaError | None = None
        """The first that a call of its own met. No call follows it."""
        self.pauses = 0
        self.polling = threading.RLock()
        self._runtime = runtime
        self._writer = writer
        self._queues: dict[int, deque[_FollowedLaunch]] = {}
        self._by_index: dict[int, _FollowedLaunch] = {}
        self._latest: dict[int, int] = {}
        self._pools: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._any_event: tuple[int, int] | None = None

    # On the job's threads

    def add(self, record: Record, timed: bool) -> bool:
        """Follow a new task, and say whether that is possible. An event can be made only on the current device."""
        launch, device = record.launch, cuda.device_of(record.stream)
        assert launch
        if followed := self._by_index.get(launch.index):
            followed.records.append(record)
        elif launch.index == record.index and device >= 0 and self._is_current(device):
            followed = self._by_index[launch.index] = _FollowedLaunch(launch, [record], device, timed)
            self._queues.setdefault(launch.communicator or -launch.index, deque()).append(followed)
            if launch.communicator:
                self._latest[launch.communicator] = launch.index
        return followed is not None

    def mark_start(self, launch: Launch, stream: int) -> None:
        """Put the event that comes before a launch."""
        if (followed := self._by_index.get(launch.index)) and not followed.start:
            followed.start = self._place(followed, stream)

    def mark_wait(self, launch: Launch, stream: int) -> None:
        """A stream is about to wait. Of calls that overlap, as gradient buckets do, only the last is measured."""
        followed = self._by_index.get(launch.index)
        is_last = self._latest.get(launch.communicator, launch.index) == launch.index
        if followed and is_last and followed.timed and not followed.end and self._is_current(followed.device):
            followed.before_wait = followed.before_wait or self._place(followed, stream)

    def mark_end(self, launch: Launch, stream: int, *, is_sync: bool) -> None:
        """Put the event that comes after a launch, on a stream that waits for it."""
        followed = self._by_index.get(launch.index)
        if (
            followed
            and not followed.end
            and cuda.device_of(stream) == followed.device
            and self._is_current(followed.device)
        ):
            followed.before_wait = followed.start if is_sync else followed.before_wait
            followed.end = self._place(followed, stream)

    def check_device(self) -> None:
        """Learn whether the device has faulted, as a failed call does not say whose fault it was."""
        if self._any_event and not self.pauses and self._is_current(self._any_event[0]):
            self._guarded(self._query_any)

    def end_group(self, group: int, state: State) -> None:
        """End the tasks that have started on a group."""
        for followed in self._by_index.copy().values():
            for record in followed.records:
                if record.group == group and record.state is State.STARTED:
                    self._writer.finish(record, state)

    def _is_current(self, device: int) -> bool:
        return self._guarded(self._runtime.current_device, -1) == device

    def _place(self, followed: _FollowedLaunch, stream: int) -> int:
        def place() -> int:
            pool = self._pools[followed.device, followed.timed]
            try:
                event = pool.pop()
            except IndexError:
                event = self._runtime.create_event(timed=followed.timed)
            self._runtime.record(event, stream)
            self._any_event = (followed.device, event)
            return event

        return self._guarded(place)

    def _guarded(self, action: Callable[[], int | None], otherwise: int = 0) -> int:
        try:
            return otherwise if self.error else action() or 0
        except cuda.CudaError as error:
            self.error = error.with_traceback(None)
            return otherwise

    # On the polling thread

    def poll(self, *, may_set_device: bool = True) -> None:
        """Query the events, and end the launches that they show to be over."""
        with self.polling:
            for key, queue in self._queues.copy().items():
                if queue and not self.pauses and (may_set_device or self._is_current(queue[0].device)):
                    self._guarded(lambda queue=queue: self._poll(queue, may_set_device))  # type: ignore[misc]
                is_lost = self.error is not None and self.error.code not in cuda.STICKY
                while queue and (is_lost or len(queue) > SLOTS or not queue[0].is_open):
                    if not self._retire(queue, State.UNOBSERVED):
                        break
                if key < 0 and not queue:
                    del self._queues[key]

    def _query_any(self) -> None:
        assert self._any_event
        with self._runtime.relaxed_capture():
            self._runtime.has_passed(self._any_event[1])

    def _poll(self, queue: deque[_FollowedLaunch], may_set_device: bool) -> None:
        launches = list(queue.copy())
        if may_set_device:
            self._runtime.set_device(launches[0].device)
        with self._runtime.relaxed_capture():
            ended = self._count_ended(launches)
            for followed in launches[:ended]:
                if not self._retire(queue, State.FINISHED, self._seconds(followed)):
                    return
            for followed in launches[ended : ended + 1]:  # the later ones cannot start before it ends
                if followed.start and not followed.records[-1].started_at and self._runtime.has_passed(followed.start):
                    for record in followed.records:
                        self._writer.reached(record, None)
            if ended < len(launches) and (event := launches[-1].start):
                self._runtime.has_passed(event)  # which fails if the device has faulted

    def _count_ended(self, launches: list[_FollowedLaunch]) -> int:
        """A communicator runs its launches in order, so a few queries tell of all."""
        count = 0
        for stride in _STRIDES:
            for place in range(count + stride - 1, len(launches), stride):
                followed = launches[place]
                if followed.records[0].state is State.FINISHED or (
                    followed.end and self._runtime.has_passed(followed.end)
                ):
                    count = place + 1
                elif followed.end:
                    break
        return count

    def _seconds(self, followed: _FollowedLaunch) -> float | None:
        """How long the call ran. One that had ended before its stream waited for it did so at an unknown time."""
        if not (followed.timed and followed.start and followed.before_wait and followed.end):
            return None
        whole = self._runtime.seconds(followed.start, followed.end)
        if whole is None or followed.before_wait == followed.start:
            return whole
        waited = self._runtime.seconds(followed.before_wait, followed.end) or 0.0
        return whole if waited >= _LEAST_WAIT or whole - waited < _MOST_HIDDEN else None

    def _retire(self, queue: deque[_FollowedLaunch], state: State, seconds: float | None = None) -> bool:
        followed = queue[0]
        if any(record.state is State.ISSUED for record in followed.records):
            return False
        queue.popleft()
        del self._by_index[followed.launch.index]
        for record in followed.records:
            if record.is_open:
                self._writer.finish(record, state)
            if state is State.FINISHED:
                self._writer.reached(record, seconds)
        self._pools[followed.device, followed.timed] += {followed.start, followed.before_wait, followed.end} - {0}
        return True
