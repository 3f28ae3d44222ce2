"""c10d's Works behind the API's one: each kind ends, and shows that it has, in its own way."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from rankwatch import CommError, CommTimeout
from rankwatch.backend import Work
from rankwatch.record import start_chore
from rankwatch.record.device import Ordered, relaxed_capture
from rankwatch.record.lifetime import ProcessBound
from rankwatch_torch import streams

NEVER = timedelta(days=400)
"""For gloo, whose own timeouts break the group."""
_SLICE = 0.5
"""Between two of these, Python sees Ctrl-C."""


@functools.lru_cache(maxsize=64)
def duration(seconds: float) -> timedelta:
    """To c10d, less than a millisecond means for ever."""
    return timedelta(seconds=max(seconds, 0.001))


_WHOLE_SLICE = duration(_SLICE)


@contextlib.contextmanager
def nccl_errors() -> Iterator[None]:
    try:
        yield
    except torch.distributed.DistError as error:
        raise CommError(f"the call failed: {error}") from error


class OnHost(Work):
    """A collective on gloo."""

    __slots__ = ("_group", "_work")

    def __init__(self, work: Any, group: Any) -> None:
        self._work = work
        self._group = group

    def poll(self) -> bool:
        return bool(self._work.is_completed()) and self.wait(_SLICE)

    def wait(self, timeout: float) -> bool:
        start, left = time.monotonic(), timeout
        while True:
            try:
                self._work.wait(_WHOLE_SLICE if left >= _SLICE else duration(left))
            except RuntimeError as error:
                if not str(error).startswith("Operation timed out!"):
                    raise CommError(f"the call failed: {error}") from error
                if (left := timeout - (time.monotonic() - start)) <= 0:
                    return False
            else:
                return True

    complete = wait


class Blind(Work):
    """A message or a reduce_scatter on gloo. It ends only inside a wait, and a wait that runs out breaks the group.

    So a thread does the waiting for whoever polls it, or sets a timeout of their own.
    """

    __slots__ = ("_error", "_group", "_helper", "_helpers", "_work")

    def __init__(self, work: Any, group: Any, helpers: weakref.WeakSet[threading.Thread]) -> None:
        self._work = work
        self._group = group
        self._helpers = helpers
        self._helper: threading.Thread | None = None
        self._error: RuntimeError | None = None

    def poll(self) -> bool:
        return self.wait(0.0)

    def wait(self, timeout: float) -> bool:
        if self._helper is None:
            self._helper = start_chore(self._wait_for_ever, "waiting for gloo")
            self._helpers.add(self._helper)
            timeout = max(timeout, 0.001)  # time to find that it had ended already
        self._helper.join(timeout)
        if self._helper.is_alive():
            return False
        if self._error:
            raise CommError(f"the call failed: {self._error}") from self._error
        return True

    def complete(self, timeout: float) -> bool:
        if self._helper:
            return self.wait(timeout)
        try:
            self._work.wait(duration(timeout))
        except RuntimeError as error:
            raise (CommTimeout if "Timed out waiting" in str(error) else CommError)(
                f"the call failed: {error}"
            ) from error
        return True

    def _wait_for_ever(self) -> None:
        try:
            with torch.inference_mode():  # a reduce_scatter writes its output here, and that may be such a tensor
                self._work.wait(NEVER)
        except RuntimeError as error:
            self._error = error.with_traceback(None)


class OnDevice(ProcessBound, Work):
    """A call on NCCL's stream. `work` is None for one that is on the current stream already."""

    on_device = True

    def __init__(self, work: Any, device: torch.device) -> None:
        self._work = work
        self._device = device

    def poll(self) -> bool:
        with relaxed_capture(), torch.cuda.device(self._device), nccl_errors():
            return bool(self._work.is_completed() and self._work.wait())  # which raises if it failed

    def order(self) -> Work:
        if self._work is not None:
            with nccl_errors():
                self._work.wait()
        # NCCL's Work would keep its tensors alive, and an event does not.
        return self if streams.capturing() else Ordered(streams.Mark(self._device))


class Synchronized(OnDevice):
    """NCCL's barrier, which is for the host to wait for."""

    on_device = False
