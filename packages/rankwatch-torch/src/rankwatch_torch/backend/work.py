"""c10d's Works behind the API's one: each kind ends, and shows that it has, in its own way."""

from __future__ import annotations

import functools
import threading
import time
from datetime import timedelta
from typing import Any

import torch

from rankwatch import CommError, CommTimeout
from rankwatch.backend import BlockingWork, Request, Work, as_comm_error, raised_by_signal_handler
from rankwatch.record.device import Captured, Ordered, ProcessBound, relaxed_capture
from rankwatch_torch import streams

NEVER = timedelta(days=400)
"""For gloo, whose own timeouts break the group."""
_SLICE = 0.5
"""Between two of these, Python sees Ctrl-C."""


@functools.lru_cache(maxsize=64)
def duration(seconds: float) -> timedelta:
    """A timeout for c10d, to which less than a millisecond means for ever."""
    return timedelta(seconds=max(seconds, 0.001))


_WHOLE_SLICE = duration(_SLICE)
nccl_errors = functools.partial(as_comm_error, torch.distributed.DistError)


class GlooWork(Work):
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


class GlooBlockingWork(BlockingWork):
    """A message or a reduce_scatter on gloo. It ends only inside a wait, and a wait that runs out breaks the group."""

    __slots__ = ("_group", "_is_message", "_times_out", "_was_waited_for", "_work")

    def __init__(self, work: Any, group: Any, threads: set[threading.Thread], request: Request) -> None:
        super().__init__(threads)
        self._work = work
        self._group = group
        self._is_message = request.peer >= 0
        self._times_out = self._is_message or request.sync  # a reduce_scatter takes its timeout only at its start
        self._was_waited_for = False

    def block(self) -> None:
        with torch.inference_mode():  # a reduce_scatter writes its output here, and that may be such a tensor
            self._work.wait(NEVER)

    def complete(self, timeout: float) -> bool:
        if self.on_thread or not self._times_out:
            return self.wait(timeout)
        if self._was_waited_for and self.has_ended():
            return True
        self._was_waited_for = True
        try:
            self._work.wait(duration(timeout))
        except RuntimeError as error:
            if raised_by_signal_handler(error):
                raise
            kind = CommTimeout if "Timed out waiting" in str(error) else CommError
            raise kind(f"the call failed: {error}") from error
        return True

    def has_ended(self) -> bool:
        # A signal handler that raises hides how gloo's wait ended, and a second wait for a message would never end.
        if not (self._was_waited_for and self._is_message and self._work.is_completed()):
            return False
        if not self._work.is_success():
            raise CommError("the call failed during a wait that was interrupted")
        return True


class NcclWork(ProcessBound, Work):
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


class NcclBarrierWork(NcclWork):
    """NCCL's barrier, which is for the host to wait for."""

    on_device = False


def nccl_work(work: Any, device: torch.device, sync: bool) -> Work:
    """The Work of a call that NCCL has taken. The current stream waits for a synchronous one."""
    queued = Captured(work) if streams.capturing() else NcclWork(work, device)
    return queued.order() if sync else queued
