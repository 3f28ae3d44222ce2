"""How each c10d op spells its arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from rankwatch import ANY, Call


class Spelling(NamedTuple):
    """Positions among the op's arguments."""

    op: str
    group: int
    data: int | None = None
    """The tensors whose size every member knows."""
    reduce_op: int | None = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None


SPELLINGS = {
    "allreduce_": Spelling("all_reduce", 1, data=0, reduce_op=2),
    "allreduce_coalesced_": Spelling("all_reduce", 1, data=0, reduce_op=2),
    "reduce_": Spelling("reduce", 1, data=0, reduce_op=2, root=3),
    "broadcast_": Spelling("broadcast", 1, data=0, root=2),
    "allgather_": Spelling("all_gather", 2, data=0),
    "_allgather_base_": Spelling("all_gather", 2, data=0),
    "allgather_coalesced_": Spelling("all_gather", 2, data=0),
    "allgather_into_tensor_coalesced_": Spelling("all_gather", 2, data=0),
    "gather_": Spelling("gather", 2, data=1, root=3),
    "scatter_": Spelling("scatter", 2, data=0, root=3),
    "reduce_scatter_": Spelling("reduce_scatter", 2, data=1, reduce_op=3),
    "_reduce_scatter_base_": Spelling("reduce_scatter", 2, data=1, reduce_op=3),
    "reduce_scatter_tensor_coalesced_": Spelling("reduce_scatter", 2, data=1, reduce_op=3),
    "alltoall_": Spelling("all_to_all", 2, data=1),
    "alltoall_base_": Spelling("all_to_all", 2, data=1),
    "barrier": Spelling("barrier", 1),
    "monitored_barrier_": Spelling("monitored_barrier", 1),
    "send": Spelling("send", 1, data=0, peer=2, tag=3),
    "recv_": Spelling("recv", 1, data=0, peer=2, tag=3),
    "recv_any_source_": Spelling("recv", 1, data=0, tag=2),
}

# By the number of c10d's RedOpType. The last is a sum whose input each rank may scale as it likes.
_REDUCE_OPS = dict(enumerate(("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "sum")))


def tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, (list, tuple)):
        for item in argument:
            yield from tensors(item)
    else:
        yield argument


def describe(spelling: Spelling, args: Sequence[Any], members: Sequence[int]) -> Call:
    """c10d counts roots and peers within the group. `members` makes them global."""

    def global_rank(position: int | None) -> int:
        return members[args[position]] if position is not None and 0 <= args[position] < len(members) else ANY

    call = Call(spelling.op, root=global_rank(spelling.root), peer=global_rank(spelling.peer))
    if spelling.data is not None and (data := list(tensors(args[spelling.data]))):
        call.dtype = str(data[0].dtype).removeprefix("torch.")
        call.count = sum(tensor.numel() for tensor in data)
    if spelling.reduce_op is not None:
        call.reduce_op = _REDUCE_OPS.get(args[spelling.reduce_op].op(), "other")
    if spelling.tag is not None:
        call.tag = args[spelling.tag]
    if spelling.op == "all_to_all" and members:
        rows_in, rows_out = ((), ()) if isinstance(args[0], list) else (args[4], args[3])
        call.send_splits = _splits(args[1], rows_in, len(members))
        call.recv_splits = _splits(args[0], rows_out, len(members))
    return call


def _splits(data: Any, rows: Sequence[int], size: int) -> tuple[int, ...]:
    if isinstance(data, list):
        return tuple(tensor.numel() for tensor in data)
    row = math.prod(data.shape[1:])
    return tuple(count * row for count in rows) or (data.numel() // size,)
