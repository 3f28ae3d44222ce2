"""The GPU of a rank that measures."""

from __future__ import annotations

import os
from typing import Any

import paddle

from rankwatch.backend import Device


class Gpu(Device):
    """Makes one of this host's GPUs current, and keeps the time on it."""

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
        event.record(paddle.device.current_stream())
        return event
