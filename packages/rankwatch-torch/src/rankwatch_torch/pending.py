"""c10d's Works behind the API's one: each kind ends, and shows that it has, in its own way."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from rankwatch import CommError, CommTimeout
from rankwatch.backend import Request, Work
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.record.device import Ordered, relaxed_capture
from rankwatch.record.lifetime import ProcessBound
from rankwatch.threads import Latch, start_thread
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
        if raised_by_signal_handler(error):
            raise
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
                if raised_by_signal_handler(error):
                    raise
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

    __slots__ = (
        "_ended",
        "_error",
        "_group",
        "_has_helper",
        "_helpers",
        "_is_message",
        "_times_out",
        "_was_waited_for",
        "_work",
    )

    def __init__(self, work: Any, group: Any, helpers: set[threading.Thread], request: Request) -> None:
        self._work = work
        self._group = group
        self._helpers = helpers
        self._is_message = request.peer >= 0
        self._times_out = self._is_message or request.sync  # a reduce_scatter takes its timeout only at its start
        self._was_waited_for = False
        self._has_helper = False
        self._ended: Latch | None = None
        self._error: RuntimeError | None = None

    def poll(self) -> bool:
        return self.wait(0.0)

    def wait(self, timeout: float) -> bool:
        if self._ended is None:
            if self._ended_in_a_wait():
                return True
            self._ended = Latch()
        if not self._has_helper:
            self._helpers.add(start_thread(functools.partial(self._wait_for_ever, self._ended), "waiting for gloo"))
            self._has_helper = True
            timeout = max(timeout, 0.001)  # time to find that it had ended already
        if not self._ended.wait(timeout):
            return False
        if self._error:
            raise CommError(f"the call failed: {self._error}") from self._error
        return True

    def complete(self, timeout: float) -> bool:
        if self._ended or not self._times_out:
            return self.wait(timeout)
        if self._was_waited_for and self._ended_in_a_wait():
            return True
        self._was_waited_for = True
        try:
            self._work.wait(duration(timeout))
        except RuntimeError as error:
            if raised_by_signal_handler(error):
                raise
            raise (CommTimeout if "Timed out waiting" in str(error) else CommError)(
                f"the call failed: {error}"
            ) from error
        return True

    def _ended_in_a_wait(self) -> bool:
        """A signal handler that raises hides how gloo's wait ended, and a second wait for a message would never end."""
        if not (self._was_waited_for and self._is_message and self._work.is_completed()):
            return False
        if not self._work.is_success():
            raise CommError("the call failed during a wait that was interrupted")
        return True

    def _wait_for_ever(self, ended: Latch) -> None:
        if not ended.claim():
            return  # an interrupted wait had started a thread already
        try:
            with torch.inference_mode():  # a reduce_scatter writes its output here, and that may be such a tensor
                self._work.wait(NEVER)
        except RuntimeError as error:
            self._error = error.with_traceback(None)
        finally:
            ended.set()
        # Here, as freeing a Thread runs a weak reference's callback, which would swallow a signal handler's exception.
        self._helpers.difference_update([helper for helper in self._helpers.copy() if not helper.is_alive()])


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
