"""Each request as a job would write it with torch.distributed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from rankwatch.backend import COMPLEX, Request
from rankwatch_torch.backend.connection import GLOO_MAY_ONLY_SUM

# torch 2.13 renamed these two.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def call(group: Any, request: Request) -> Callable[[], object] | None:
    """The call, or None: the API chooses a barrier's device, and not every function takes complex numbers."""
    if request.op == "barrier" or request.dtype in COMPLEX:
        return None
    if request.op == "reduce_scatter" and request.reduce_op != "sum" and GLOO_MAY_ONLY_SUM and request.input.is_cpu:
        return None
    input, output, root = request.input, request.output, request.root
    op = getattr(dist.ReduceOp, (request.reduce_op or "sum").upper())

    def parts(whole: Any) -> list[Any] | None:
        return None if whole is None else list(whole.split_with_sizes([request.count] * group.size()))

    match request.op:
        case "all_reduce":
            return partial(dist.all_reduce, input, op, group)
        case "reduce":
            return partial(dist.reduce, input, op=op, group=group, group_dst=root)
        case "broadcast":
            return partial(dist.broadcast, input, group=group, group_src=root)
        case "all_gather":
            return partial(_ALL_GATHER, output, input, group)
        case "reduce_scatter":
            return partial(_REDUCE_SCATTER, output, input, op, group)
        case "gather":
            return partial(dist.gather, input, parts(output), group=group, group_dst=root)
        case "scatter":
            return partial(dist.scatter, output, parts(input), group=group, group_src=root)
        case "all_to_all":
            splits = (list(request.recv_splits) or None, list(request.send_splits) or None)
            return partial(dist.all_to_all_single, output, input, *splits, group)
        case "send":
            return partial(dist.send, input, group=group, tag=request.tag, group_dst=request.peer)
        case _:
            return partial(dist.recv, output, group=group, tag=request.tag, group_src=request.peer)


def exchange(group: Any, send: Request, recv: Request) -> Callable[[], object] | None:
    """A send and a receive as one batch, or None."""
    if send.dtype in COMPLEX:
        return None
    batch = [
        dist.P2POp(dist.isend, send.input, group=group, tag=send.tag, group_peer=send.peer),
        dist.P2POp(dist.irecv, recv.output, group=group, tag=recv.tag, group_peer=recv.peer),
    ]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(batch)]
