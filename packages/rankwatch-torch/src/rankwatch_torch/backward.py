"""Calls made inside a backward pass, where DDP issues and waits from C++."""

from __future__ import annotations

import threading
from types import FrameType

from rankwatch.record import Recorder, current_frames
from rankwatch_torch import private
from rankwatch_torch.works import Flight, Works


class Backward:
    def __init__(self, recorder: Recorder, works: Works) -> None:
        self._recorder = recorder
        self._works = works
        self._pass: int | None = None
        self._flights: list[Flight] = []

    def caller(self) -> FrameType | None:
        """On a GPU, backward runs on a thread with none of the user's frames. They are on the one that waits for it."""
        if private.backward_pass() is None or threading.get_ident() == threading.main_thread().ident:
            return None
        waiting = [frame for frame in current_frames().values() if private.runs_backward(frame)]
        return waiting[0] if len(waiting) == 1 else None

    def entered(self) -> int | None:
        """DDP waits in a callback that it queues after its last launch. One before it and one after bracket that."""
        current = private.backward_pass()
        if current is not None and current != self._pass:
            flights: list[Flight] = []
            self._works.collect()
            self._pass, self._flights = current, flights
            before = self._recorder.shield(self._before_callbacks)
            private.at_end_of_backward(lambda: before(flights))
        return current

    def launched(self, flight: Flight, backward_pass: int | None) -> None:
        if backward_pass is not None and backward_pass == self._pass and flight.future is not None:
            self._flights.append(flight)

    def _before_callbacks(self, flights: list[Flight]) -> None:
        self._works.collect()
        self._works.unpin()
        # Whoever holds a Work waits through it, and is seen doing so.
        unheld = [flight for flight in flights if flight.work and flight.work() is None]
        flights.clear()
        for flight in unheld:
            self._recorder.waiting(flight.records[0])
        after = self._recorder.shield(self._after_callbacks)
        private.at_end_of_backward(lambda: after(unheld))

    def _after_callbacks(self, flights: list[Flight]) -> None:
        for flight in flights:
            self._recorder.waited(flight.records[0])
            if state := flight.probe():
                self._recorder.finish(flight.records[0], state)
