"""From a call's return to its end: who waits for it, and when it has finished."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from rankwatch import State
from rankwatch.record import After, Patches, Record, Recorder
from rankwatch_torch import calls, private, streams
from rankwatch_torch.private import c10d

_MOST_OUTPUTS = 1024
_MOST_ON_ONE_BUFFER = 16
_FOR_EVER = (None, 0, timedelta())
_is_open = operator.attrgetter("is_open")


@dataclass(eq=False)
class Flight:
    """The tasks that end together: one call's, a batch's or a graph's. It never holds their Work."""

    records: list[Record]
    device: torch.device | None = None
    """None where waiting blocks the host."""
    future: Any = None
    mark: streams.Mark | None = None
    work: weakref.ref[Any] | None = None

    @property
    def is_open(self) -> bool:
        return any(map(_is_open, self.records))

    def probe(self) -> State | None:
        future = self.future
        if future is None or not future.done():
            return self.mark.passed() if self.mark else None
        if not self.device:
            self.future = None  # gloo's holds the outputs
        try:
            value = future.value()
        except Exception:
            return State.FAILED
        return State.FAILED if self.device and int(value) else State.FINISHED


class Works:
    def __init__(self, recorder: Recorder) -> None:
        self.collect: Callable[[], None] = lambda: None
        """Has the compiled kernel hand over the calls that it still follows."""
        self._recorder = recorder
        self._flights: dict[int, Flight] = {}
        self._by_output: dict[int, list[Flight]] = {}
        self._dropped: deque[Flight] = deque()
        # The caller gets the very object that we unboxed only if it is still alive then. So it is pinned, until
        # that thread's next call or wait, or for two ticks.
        self._pins: dict[int, object] = {}
        self._old_pins: dict[int, object] = {}
        self._futureless: set[tuple[str, str]] = set()
        self._get_future: Callable[[Any], Any] = c10d.Work.get_future

    def install(self, patches: Patches) -> None:
        observers: dict[str, Callable[..., After | None]] = {
            "wait": self._wait,
            "get_future": self._look,
            "is_completed": self._look,
        }
        for name, observe in observers.items():
            patches.wrap(c10d.Work, name, functools.partial(self._method, name, self._recorder.shield(observe)))
        self._recorder.each_tick.append(self._tidy)
        self._recorder.on_change.append(self._let_go_if_stopped)

    def launched(self, flight: Flight, work: Any, outputs: Iterable[int] = (), thread: int = 0) -> None:
        """`work` is None for a synchronous NCCL call, which is ordered on the current stream.

        With `thread`, it is an earlier call of that thread, which must not take the pin of a later one.
        """
        if not thread:
            self.unpin()
        fence = 0
        if work is not None:
            flight.future = self._future(flight, work)
            key = id(work)
            flight.work = weakref.ref(work, lambda _: self._forget(key))
            self._flights[key], self._pins[-thread or threading.get_ident()] = flight, work
            for address in filter(None, outputs):
                earlier = self._by_output.get(address, [])[-_MOST_ON_ONE_BUFFER:]
                self._by_output[address] = [one for one in earlier if one is not flight and one.is_open] + [flight]
        elif flight.device:
            flight.mark = streams.Mark(flight.device)
            fence = flight.mark.stream
        for record in flight.records:
            if work is None and not flight.device:
                self._recorder.finish(record)
            else:
                self._recorder.started(record, flight.probe, waits_seen=work is not None, fence=fence)

    def unpin(self) -> None:
        thread = threading.get_ident()
        for pins in filter(None, (self._pins, self._old_pins)):
            pins.pop(thread, None)
            pins.pop(-thread, None)

    def wait_for_output(self, _keys: object, tensor: torch.Tensor) -> After | None:
        """A functional collective is waited for through its output."""
        self.collect()
        with private.plain_tensors():
            address = next(iter(calls.addresses(tensor)), 0)
        return self._wait_for(self._by_output.pop(address, []), timed=False)

    def _wait(self, work: Any, timeout: object = None, *_args: object, **_kwargs: object) -> After | None:
        self.collect()
        flight = self._flights.get(id(work))
        return self._wait_for([flight], timed=timeout not in _FOR_EVER) if flight else None

    def _wait_for(self, flights: list[Flight], *, timed: bool) -> After:
        self.unpin()
        for flight in flights:
            for record in flight.records:
                self._recorder.waiting(record, timed=timed)

        def after(_result: object, error: BaseException | None) -> None:
            for flight in flights:
                self._waited(flight, error, timed)

        return after

    def _waited(self, flight: Flight, error: BaseException | None, timed: bool) -> None:
        fence = 0
        if flight.device and error is None and flight.is_open and not streams.capturing():
            flight.mark, fence = flight.mark or streams.Mark(flight.device), streams.current(flight.device)
        for record in flight.records:
            if error is not None and not timed:
                self._recorder.fail(record, error)
            elif error is None and not flight.device:
                self._recorder.finish(record)
            else:
                self._recorder.waited(record, fence=fence)
        if not flight.is_open:
            flight.future = None

    def _look(self, work: Any) -> None:
        self.collect()
        if flight := self._flights.get(id(work)):
            for record in flight.records:
                self._recorder.expect_unseen_wait(record)

    def _future(self, flight: Flight, work: Any) -> Any:
        kind = (flight.records[0].backend, flight.records[0].call.op)
        if kind not in self._futureless:
            with contextlib.suppress(RuntimeError):
                if flight.device:  # NCCL's ordinary future is complete as soon as the call is queued
                    return work.get_future_result() if streams.reports_results() else None
                return self._get_future(work)
            self._futureless.add(kind)
        return None

    def _forget(self, key: int) -> None:
        """Called by the garbage collector, at any point of any thread, so the rest is left to the monitor."""
        flight = self._flights.pop(key, None)
        if flight and flight.is_open:
            self._dropped.append(flight)

    def _tidy(self) -> None:
        self._old_pins, self._pins = self._pins, {}
        self.collect()
        while self._dropped:
            flight = self._dropped.popleft()
            for record in flight.records:
                self._recorder.expect_unseen_wait(record)
                if flight.future is None and flight.mark is None and not record.blocked:
                    self._recorder.finish(record, State.UNOBSERVED)
        for place, (address, flights) in enumerate(reversed(self._by_output.copy().items())):
            # A task whose end cannot be seen stays for the wait that may still come.
            over = all(record.is_over for flight in flights for record in flight.records)
            if (over or place >= _MOST_OUTPUTS) and self._by_output.get(address) is flights:
                self._by_output.pop(address, None)

    def _let_go_if_stopped(self) -> None:
        """No tick follows, and Works and futures hold tensors."""
        if not self._recorder.enabled:
            for held in (self._flights, self._by_output, self._dropped, self._pins, self._old_pins):
                held.clear()

    def _method(self, name: str, before: Callable[..., After | None], original: Callable[..., Any]) -> Any:
        conclude = self._recorder.conclude

        def method(work: Any, *args: object, **kwargs: object) -> Any:
            after = before(work, *args, **kwargs)
            try:
                result = original(work, *args, **kwargs)
            except BaseException as error:
                conclude(after, None, error)
                raise
            conclude(after, result, None)
            return result

        # For a Work subclassed in Python, pybind calls us back without end unless the calling frame has the
        # method's name and the object as its first argument. That is why `Recorder.around` does not serve.
        method.__code__ = method.__code__.replace(co_name=name)
        return method
