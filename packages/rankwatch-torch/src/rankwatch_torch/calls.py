"""How each c10d op spells its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

    @property
    def has_splits(self) -> bool:
        return self.op == "all_to_all"


class Facts(NamedTuple):
    """What a call's arguments say, in c10d's own terms. kernels.cpp reads the same."""

    device: torch.device
    dtype: torch.dtype | None
    elements: int
    reduce_op: int
    root: int
    peer: int
    tag: int
    send_splits: tuple[int, ...]
    recv_splits: tuple[int, ...]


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
_NO_SPLITS: tuple[int, ...] = ()


def tensors(argument: Any) -> Sequence[torch.Tensor]:
    """An argument is a tensor, a list of them, or a list of such lists."""
    if not isinstance(argument, list):
        return (argument,)
    return (
        [tensor for inner in argument for tensor in inner] if argument and isinstance(argument[0], list) else argument
    )


def read(spelling: Spelling, args: Sequence[Any], group: Any, device: torch.device) -> Facts:
    _, _, data_at, reduce_op, root, peer, tag = spelling
    data = () if data_at is None else tensors(args[data_at])
    send = recv = _NO_SPLITS
    if spelling.has_splits:
        rows_in, rows_out = ((), ()) if isinstance(args[0], list) else (args[4], args[3])
        send, recv = _splits(args[1], rows_in, group.size()), _splits(args[0], rows_out, group.size())
    return Facts(
        device,
        data[0].dtype if data else None,
        sum(map(torch.Tensor.numel, data)),
        -1 if reduce_op is None else args[reduce_op].op(),
        -1 if root is None else args[root],
        -1 if peer is None else args[peer],
        0 if tag is None else args[tag],
        send,
        recv,
    )


def describe(spelling: Spelling, facts: Facts, members: Sequence[int]) -> Call:
    """c10d counts roots and peers within the group. `members` makes them global."""
    root, peer = (members[rank] if 0 <= rank < len(members) else ANY for rank in (facts.root, facts.peer))
    dtype = "" if facts.dtype is None else str(facts.dtype).removeprefix("torch.")
    reduce_op = "" if facts.reduce_op < 0 else _REDUCE_OPS.get(facts.reduce_op, "other")
    splits = (facts.send_splits, facts.recv_splits) if members else ()
    return Call(spelling.op, dtype, facts.elements, reduce_op, root, peer, facts.tag, *splits)


def addresses(outputs: Any) -> list[int]:
    """Where their storages lie. A functional collective is waited for by its output."""
    return [
        tensor.untyped_storage().data_ptr()
        for tensor in tensors(outputs)
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided
    ]


def _splits(data: Any, rows: Sequence[int], size: int) -> tuple[int, ...]:
    if isinstance(data, list):
        return tuple(tensor.numel() for tensor in data)
    row = math.prod(data.shape[1:])
    return tuple(count * row for count in rows) or (data.numel() // size,)
