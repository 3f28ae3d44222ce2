"""The calls of Paddle's gloo that are sound as a job would write them, without a worker's thread and sockets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle.distributed as dist

from rankwatch.backend import Request

_DTYPES = ("uint8", "int8", "int32", "int64", "float32", "float64")
_REDUCE_OPS = {"": "SUM", "sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX"}


def call(group: Any, request: Request) -> Callable[[], object] | None:
    """The call, or None. Paddle numbers a group's messages and collectives together, so all must make as many."""
    if request.op == "barrier":
        return partial(dist.barrier, group)
    if not request.count or request.dtype not in _DTYPES or request.reduce_op not in _REDUCE_OPS or group.nranks == 1:
        return None
    input, output, other = request.input, request.output, group.ranks[max(request.root, request.peer)]
    op = getattr(dist.ReduceOp, _REDUCE_OPS[request.reduce_op])
    match request.op:
        case "all_reduce":
            return partial(dist.all_reduce, input, op, group)
        case "reduce":
            return partial(dist.reduce, input, other, op, group)
        case "broadcast":
            return partial(dist.broadcast, input, other, group)
        case "all_gather":
            return partial(dist.stream.all_gather, output, input, group)
        case "scatter":
            return partial(dist.stream.scatter, output, output if input is None else input, other, group)
        case "gather":
            count = request.count
            parts = None if output is None else [output[r * count : (r + 1) * count] for r in range(group.nranks)]
            return partial(dist.gather, input, parts, other, group)
        case "send":
            return partial(dist.send, input, other, group)
        case "recv":
            return partial(dist.recv, output, other, group)
    return None
