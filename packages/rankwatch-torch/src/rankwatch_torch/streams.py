"""CUDA's streams, events and devices."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch

from rankwatch.record import device as devices
from rankwatch_torch import private

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_NO_CHANGE = contextlib.nullcontext()


def is_nccl(backend: str) -> bool:
    """Whether a backend is NCCL. ROCm's RCCL goes by the same name, and forks of NCCL by a longer one."""
    return "nccl" in backend


def waits_block() -> bool:
    """Whether `wait()` blocks the host. NCCL then has no watchdog thread, and so completes no Work's result."""
    return any(os.environ.get(name, "0").lower() not in ("0", "n", "no", "f", "false") for name in _BLOCKING_WAIT)


def current(device: torch.device | None = None) -> int:
    """The recorder's number for the device's current stream."""
    return number_by_id(*private.current_stream(-1 if device is None or device.index is None else device.index))


def number(stream: Any) -> int:
    """The recorder's number for a stream, or with None for the current one."""
    return current() if stream is None else number_by_id(stream.stream_id, stream.device_index)


@functools.lru_cache(maxsize=4096)
def number_by_id(stream_id: int, device: int) -> int:
    """The recorder's number for the stream with that id of torch's."""
    return devices.stream_id(private.stream_handle(stream_id, device), device)


def on_device(device: Any) -> contextlib.AbstractContextManager[object]:
    """A context in which that device is current. It opens no CUDA context on leaving."""
    return _NO_CHANGE if device.index == private.current_device() else torch.cuda.device(device)


def graph_classes() -> list[type]:
    """This release's classes of CUDA graphs."""
    return list(filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))))


def capturing() -> bool:
    """Whether the current stream is being captured into a graph."""
    return bool(torch.cuda.is_current_stream_capturing())


def default_device() -> torch.device:
    """The current GPU."""
    return torch.device("cuda", torch.cuda.current_device())


class Mark(devices.Mark):
    """A point on a device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._event.record(torch.cuda.current_stream(device))

    def query(self) -> bool:
        with torch.cuda.device(self._device):
            return bool(self._event.query())

    def hold_up_current_stream(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)
