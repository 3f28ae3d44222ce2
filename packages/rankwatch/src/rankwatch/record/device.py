"""What every adapter needs for calls on a GPU's streams."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from rankwatch.backend import Work
from rankwatch.interrupts import ignoring
from rankwatch.record.cuda import RELAXED_CAPTURE
from rankwatch.record.cuda import stream_id as stream_id
from rankwatch.record.lifetime import ProcessBound as ProcessBound
from rankwatch.task import State

FOREIGN_STREAM = 1
"""Stands for the streams of a device whose completions cannot be seen."""

_NO_CHANGE = contextlib.nullcontext()


def only_device(device: Any) -> contextlib.AbstractContextManager[object]:
    """`StreamApi.on_device` for a framework whose process has one GPU, which is always current."""
    return _NO_CHANGE


class Mark(ProcessBound, ABC):
    """A point on a stream."""

    @abstractmethod
    def query(self) -> bool:
        """Whether the stream has got there. Any thread calls it, and must not open a context on another device."""

    @abstractmethod
    def hold_up_current_stream(self) -> None:
        """Make the current stream's later work wait for it."""

    def passed(self) -> State | None:
        """A probe for `Recorder.started`."""
        with ignoring(RuntimeError, OSError), relaxed_capture():
            return State.FINISHED if self.query() else None
        return State.UNOBSERVED  # its own device has faulted. FAILED would pass it off as a peer's victim


class Ordered(ProcessBound, Work):
    """A call that has ended once a stream has passed a mark."""

    on_device = True

    def __init__(self, mark: Mark) -> None:
        self._mark = mark

    def poll(self) -> bool:
        state = self._mark.passed()
        if state is State.UNOBSERVED:
            raise RuntimeError("the device has faulted, so this call's result is lost")
        return state is not None

    def order(self) -> Work:
        self._mark.hold_up_current_stream()
        return self


class Captured(ProcessBound, Work):
    """A call in a CUDA graph. `handle` is the framework's, or None for a call on the current stream."""

    on_device = captured = True

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def poll(self) -> bool:
        return True

    def order(self) -> Work:
        if self._handle is not None:
            self._handle.wait()
        return self


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """For a query that must not break another thread's capture of a graph. It needs only the driver."""
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchange() -> Callable[[object], object]:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD).cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return lambda _mode: None
