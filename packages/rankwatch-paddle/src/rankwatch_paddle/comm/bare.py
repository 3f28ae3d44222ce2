"""The calls of Paddle's gloo that are sound as they are, without the lanes' thread and meeting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rankwatch.backend import Request
from rankwatch_paddle import private

_DTYPES = ("uint8", "int8", "int32", "int64", "float32", "float64")


def on_gloo(native: Any, request: Request) -> Callable[[], object] | None:
    """No message is among them: one that is followed by a collective on the same group can hang."""
    group, input, output, root = native.process_group, request.input, request.output, request.root
    if request.op == "barrier":
        return partial(group.barrier)
    if not request.count or request.dtype not in _DTYPES or request.reduce_op == "avg":
        return None
    how = getattr(private.core.ReduceOp, (request.reduce_op or "sum").upper())
    match request.op:
        case "all_reduce":
            return partial(group.all_reduce, input, how, True)
        case "reduce":
            return partial(group.reduce, input, root, how, True)
        case "broadcast":
            return partial(group.broadcast, input, root, True)
        case "all_gather":
            return partial(group.all_gather_into_tensor, output, input, True)
        case "scatter":
            return partial(group.scatter_tensor, output, output if input is None else input, root, True)
        case "gather":
            count, ranks = request.count, range(native.nranks)
            parts = [input.clone() if output is None else output[r * count : (r + 1) * count] for r in ranks]
            return partial(group.gather, input, parts, root, True)
    return None
