"""The Works of calls on Paddle's NCCL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankwatch.backend import Request, Work
from rankwatch.record.device import Captured, Ordered
from rankwatch_paddle import streams


class NcclWork(Ordered):
    """A call on NCCL's stream. It holds the tensors, as Paddle would reuse an output that is yet to be written."""

    def __init__(self, task: Any, requests: Sequence[Request]) -> None:
        super().__init__(streams.TaskEnd(task))
        self._tensors = [(request.input, request.output) for request in requests]


def nccl_work(task: Any, requests: Sequence[Request]) -> Work:
    """The Work for Paddle's task, or with None for calls on the current stream."""
    if streams.capturing():
        return Captured(task)
    return Ordered(streams.Mark()) if task is None else NcclWork(task, requests)
