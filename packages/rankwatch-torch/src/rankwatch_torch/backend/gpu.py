"""The GPU of a rank that measures."""

from __future__ import annotations

from typing import Any

import torch

from rankwatch.backend import Device


class Gpu(Device):
    """Makes one of this host's GPUs current, and keeps the time on it."""

    def __init__(self, local_rank: int) -> None:
        index = local_rank % torch.cuda.device_count()  # a scheduler may show each rank only its own
        torch.cuda.set_device(index)
        self.name = f"cuda:{index} {torch.cuda.get_device_name(index)}"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def event(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream())
        return event
