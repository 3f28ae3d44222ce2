"""CUDA streams and events, which are all that shows whether a synchronous NCCL call has finished."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any

import torch

from rankwatch import State

_RELAXED_CAPTURE = 2
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def is_nccl(backend: str) -> bool:
    """ROCm's RCCL goes by the same name, and forks of NCCL by a longer one."""
    return "nccl" in backend


def reports_results() -> bool:
    """Results come from NCCL's watchdog thread, which blocking waits switch off."""
    return all(os.environ.get(name, "0").lower() in ("0", "n", "no", "f", "false") for name in _BLOCKING_WAIT)


def current(device: torch.device) -> int:
    """A number for the device's current stream, never 0."""
    return int(torch.cuda.current_stream(device).cuda_stream) + (device.index or 0) + 1


def capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


class Mark:
    """A point on a device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._event.record(torch.cuda.current_stream(device))

    def passed(self) -> State | None:
        """For the monitor's thread only, which is paused while a graph is captured."""
        _allow_queries_during_capture()
        try:
            with torch.cuda.device(self._device):  # or else this thread would open a context on device 0
                return State.FINISHED if self._event.query() else None
        except RuntimeError:
            return State.UNOBSERVED  # its own device has faulted. FAILED would pass it off as a peer's victim


@functools.cache
def _allow_queries_during_capture() -> None:
    """A capture that native code begins does not pause the monitor, whose queries would invalidate it."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
