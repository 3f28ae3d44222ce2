"""Paddle's streams and events. A process has one GPU."""

from __future__ import annotations

import os
from typing import Any

import paddle

from rankwatch.backend import Device
from rankwatch.record import device
from rankwatch_paddle import private


def _current_stream() -> Any:
    try:
        return paddle.device.current_stream()
    except TypeError:  # the job has made the CPU its default device, and passes GPU tensors all the same
        return paddle.device.current_stream("gpu")


def current() -> int:
    """A number for the current stream, never 0."""
    return int(_current_stream().stream_base.cuda_stream) + 1


def capturing() -> bool:
    return bool(private.core.is_cuda_graph_capturing())


class Mark(device.Mark):
    """A point on the current stream."""

    def __init__(self) -> None:
        stream = _current_stream()
        self._device = stream.device.get_device_id()
        _enter(self._device)
        self._event = paddle.device.Event()
        self._event.record(stream)

    def query(self) -> bool:
        _enter(self._device)
        return bool(self._event.query())

    def hold_up_current_stream(self) -> None:
        _current_stream().wait_event(self._event)


class TaskEnd(device.Mark):
    """The end of an asynchronous call, on its communicator's stream. Paddle's task holds no tensor."""

    def __init__(self, task: Any) -> None:
        self._device = _current_stream().device.get_device_id()
        self._task = task

    def query(self) -> bool:
        _enter(self._device)
        return bool(private.unrecorded(private.core.task, "is_completed")(self._task))

    def hold_up_current_stream(self) -> None:
        private.unrecorded(private.core.task, "wait")(self._task)


class Gpu(Device):
    def __init__(self, local_rank: int) -> None:
        # Paddle's launcher sets it, and `init_parallel_env` goes by it.
        os.environ.setdefault("FLAGS_selected_gpus", str(local_rank % paddle.device.cuda.device_count()))
        self._index = paddle.distributed.ParallelEnv().device_id
        paddle.device.set_device(f"gpu:{self._index}")
        self.name = f"cuda:{self._index} {paddle.device.cuda.get_device_name(self._index)}"

    def free_bytes(self) -> int:
        return int(paddle.cuda.mem_get_info(self._index)[0])

    def event(self) -> Any:
        event = paddle.device.Event(enable_timing=True)
        event.record(_current_stream())
        return event

    def seconds(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1000


def _enter(device: int) -> None:
    """A new thread starts on device 0, where a query would open a context and an event would not fit the stream."""
    private.core.set_cuda_current_device_id(device)
