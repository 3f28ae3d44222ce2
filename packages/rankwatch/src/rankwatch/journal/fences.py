"""Turns fences into `CommTask.after`. Journals up to format 3, and what was sent of them, give a device's order so."""

from __future__ import annotations

import heapq
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankwatch.task import CommTask

LAST_FORMAT = 3

Fence = tuple[int, int]
"""A stream, and the index from which the calls that are issued from it run only after the task. Or else zeros."""

_FENCE = struct.Struct("<QQ")


def take(slot: tuple[Any, ...]) -> tuple[tuple[Any, ...], Fence]:
    """Split an old slot into today's, and the fence that lay in the place of its order."""
    *rest, fence, wait_site = slot
    return (*rest, bytes(_FENCE.size), wait_site), _FENCE.unpack(fence)


def upgrade(tasks: Sequence[CommTask], fences: Mapping[int, Fence]) -> list[CommTask]:
    """A rank's tasks, oldest first, with the order that their fences and communicators give to the open ones."""
    upgraded = []
    coming: list[tuple[int, int, tuple[int, ...]]] = []
    # Only the first tasks of each chain are named, which keeps `after` short.
    on_stream: dict[int, tuple[int, ...]] = {}
    on_communicator: dict[object, tuple[int, ...]] = {}
    for task in tasks:
        stream, index = fences[task.index]
        if task.stream and task.is_open:
            while coming and coming[0][0] <= task.index:
                _, fenced, first = heapq.heappop(coming)
                on_stream[fenced] = tuple({*on_stream.get(fenced, ()), *first})
            communicator = task.index if task.batched else (task.group, task.backend, task.peer)
            after = tuple(sorted({*on_stream.get(task.stream, ()), *on_communicator.get(communicator, ())}))
            on_communicator[communicator] = after or (task.index,)
            if stream:
                heapq.heappush(coming, (index, stream, after or (task.index,)))
            task = replace(task, after=after, holds_stream=bool(stream) or not task.is_message)
        elif task.stream and stream and task.is_message:
            task = replace(task, holds_stream=True)
        upgraded.append(task)
    return upgraded
