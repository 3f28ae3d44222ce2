"""Paddle's streams and events. A process has one GPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import paddle

from rankwatch.record import After, Patches, Recorder, Streams, ignoring
from rankwatch.record import device as devices
from rankwatch_paddle import private

_BLOCKING_WAIT = "FLAGS_nccl_blocking_wait"
on_device = devices.only_device


def _current_stream() -> Any:
    with ignoring(TypeError):  # the job has made the CPU its default device, and passes GPU tensors all the same
        return paddle.device.current_stream()
    return paddle.device.current_stream("gpu")


def current(device: Any = None) -> int:
    """The recorder's number for the current stream."""
    return _number(_current_stream())


def _number(stream: Any) -> int:
    return devices.stream_id(int(stream.stream_base.cuda_stream), stream.device.get_device_id())


def waits_block() -> bool:
    """Whether a task's `wait()` blocks the host."""
    return os.environ.get(_BLOCKING_WAIT, "0").lower() in ("1", "true")


def install(recorder: Recorder, patches: Patches) -> None:
    """Observe the waits between streams. Neither of Paddle's two methods for them calls the other."""
    order = Streams(recorder)

    def record(event: Any, stream: Any = None) -> After:
        return _on_a_gpu(stream, lambda number: order.record_event(event, number))

    def wait_event(stream: Any, event: Any) -> After:
        return _on_a_gpu(stream, lambda number: order.wait_event(event, number))

    def wait_stream(waiter: Any, stream: Any) -> After:
        return _on_a_gpu(waiter, lambda number: order.wait_stream(stream, _number(stream), number))

    patches.wrap(paddle.device.Event, "record", recorder.around(record))
    patches.wrap(paddle.device.Stream, "wait_event", recorder.around(wait_event))
    patches.wrap(paddle.device.Stream, "wait_stream", recorder.around(wait_stream))


def _on_a_gpu(stream: Any, tell: Callable[[int], None]) -> After:
    def after(_result: object, error: BaseException | None) -> None:
        with ignoring(AttributeError, TypeError, ValueError):  # another device's stream has no CUDA handle
            if error is None:
                tell(_number(stream or paddle.device.current_stream()))

    return after


def capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return bool(private.core.is_cuda_graph_capturing())


class Mark(devices.Mark):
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


class TaskEnd(devices.Mark):
    """The end of an asynchronous call, on its communicator's stream. Paddle's task holds no tensor."""

    def __init__(self, task: Any) -> None:
        self._device = _current_stream().device.get_device_id()
        self._task = task

    def query(self) -> bool:
        _enter(self._device)
        return bool(private.unrecorded(private.core.task, "is_completed")(self._task))

    def hold_up_current_stream(self) -> None:
        private.unrecorded(private.core.task, "wait")(self._task)


def _enter(device: int) -> None:
    """A new thread starts on device 0, where a query would open a context and an event would not fit the stream."""
    private.core.set_cuda_current_device_id(device)
