"""CUDA streams and events, which are all that shows whether a synchronous NCCL call has finished."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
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


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class Mark:
    """A point on a device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._event.record(torch.cuda.current_stream(device))

    def passed(self) -> State | None:
        try:
            with polling(self._device):
                return State.FINISHED if self._event.query() else None
        except RuntimeError:
            return State.UNOBSERVED  # its own device has faulted. FAILED would pass it off as a peer's victim

    def hold_up_current_stream(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)


@contextlib.contextmanager
def polling(device: torch.device) -> Iterator[None]:
    """For a query from any thread, which must neither open a context on device 0 nor break another thread's capture."""
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        with torch.cuda.device(device):
            yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_exchange() -> Callable[[object], object]:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD).cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return lambda _mode: None
