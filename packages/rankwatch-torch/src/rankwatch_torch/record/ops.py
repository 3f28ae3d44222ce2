"""c10d's ops, and how to read the arguments of each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rankwatch import ANY, Call
from rankwatch.record.tracking import MutedThreads, split_sizes
from rankwatch_torch import private


class OpSchema(NamedTuple):
    """What an op does, and the positions of its arguments. -1 stands for one that it lacks."""

    op: str
    is_known: bool
    group: int
    data: int = -1
    """The tensors whose size every member knows."""
    reduce_op: int = -1
    root: int = -1
    peer: int = -1
    tag: int = -1
    async_op: int = -1

    @property
    def has_splits(self) -> bool:
        """Whether each member may get another size."""
        return self.op == "all_to_all"


class OpArguments(NamedTuple):
    """What a call's arguments say, in c10d's own terms. compiled/arguments.h reads the same."""

    device: torch.device
    dtype: torch.dtype | None
    elements: int
    reduce_op: int
    root: int
    peer: int
    tag: int
    is_async: bool
    send_splits: tuple[int, ...]
    recv_splits: tuple[int, ...]


# Each op's name in the core, and the positions of its group and its data.
_KNOWN = {
    "allreduce_": ("all_reduce", 1, 0),
    "allreduce_coalesced_": ("all_reduce", 1, 0),
    "reduce_": ("reduce", 1, 0),
    "broadcast_": ("broadcast", 1, 0),
    "allgather_": ("all_gather", 2, 0),
    "_allgather_base_": ("all_gather", 2, 0),
    "allgather_coalesced_": ("all_gather", 2, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 2, 0),
    "gather_": ("gather", 2, 1),
    "gather_into_tensor_": ("gather", 2, 1),
    "scatter_": ("scatter", 2, 0),
    "reduce_scatter_": ("reduce_scatter", 2, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 2, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 2, 1),
    "alltoall_": ("all_to_all", 2, 1),
    "alltoall_base_": ("all_to_all", 2, 1),
    "barrier": ("barrier", 1, -1),
    "monitored_barrier_": ("monitored_barrier", 1, -1),
    "send": ("send", 1, 0),
    "recv_": ("recv", 1, 0),
    "recv_any_source_": ("recv", 1, 0),
}
_SEND_NOTHING = ("check_for_nan",)
_NAMED = (("reduce_op",), ("root_rank",), ("src", "dst"), ("tag",), ("async_op",))

# By the number of c10d's RedOpType. The last is a sum whose input each rank may scale as it likes.
_REDUCE_OPS = dict(enumerate(("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "sum")))
_NO_SPLITS: tuple[int, ...] = ()

estimating = MutedThreads()
"""The threads on which Inductor asks NCCL how long calls would take. Those have real tensors, and are never sent."""


@functools.cache
def schemas() -> dict[str, OpSchema]:
    """Every `c10d::` op of this torch that may communicate."""
    found = private.op_arguments("c10d")
    return {name: _schema(name, arguments) for name, arguments in found.items() if name not in _SEND_NOTHING}


def _schema(name: str, arguments: Sequence[str]) -> OpSchema:
    def position(*names: str) -> int:
        return next((place for place, argument in enumerate(arguments) if argument in names), -1)

    op, group, data = _KNOWN.get(name, ("", None, -1))
    if group != position("process_group"):
        return OpSchema(f"c10d::{name}", False, position("process_group"))
    return OpSchema(op, True, group, data, *(position(*names) for names in _NAMED))


def tensors(argument: Any) -> Sequence[torch.Tensor]:
    """The tensors in an argument, which may be one, a list of them, or a list of such lists."""
    if isinstance(argument, (list, tuple)):
        return [tensor for item in argument for tensor in tensors(item)]
    return (argument,) if isinstance(argument, torch.Tensor) else ()


def read(schema: OpSchema, args: Sequence[Any], group: Any) -> OpArguments | None:
    """Read a call's arguments, which lack trailing defaults. Meta and fake tensors send nothing, and give None."""
    data = tensors(args[schema.data]) if schema.data >= 0 else ()
    first = next(iter(data or tensors(args)), None)
    if private.is_fake(first) if first is not None else schema.is_known:
        return None
    send = recv = _NO_SPLITS
    if schema.has_splits:
        rows_in, rows_out = ((), ()) if isinstance(args[0], list) else (args[4], args[3])
        send = split_sizes(args[1], rows_in, group.size(), torch.Tensor.numel)
        recv = split_sizes(args[0], rows_out, group.size(), torch.Tensor.numel)
    return OpArguments(
        torch.device("cpu") if first is None else first.device,
        data[0].dtype if data else None,
        sum(map(torch.Tensor.numel, data)),
        private.reduce_op_number(args[schema.reduce_op]) if schema.reduce_op >= 0 else -1,
        args[schema.root] if schema.root >= 0 else -1,
        args[schema.peer] if schema.peer >= 0 else -1,
        args[schema.tag] if schema.tag >= 0 else 0,
        args[schema.async_op] if 0 <= schema.async_op < len(args) else True,
        send,
        recv,
    )


def describe(schema: OpSchema, given: OpArguments, members: Sequence[int]) -> Call:
    """The call in the core's terms. c10d counts roots and peers within the group, and `members` makes them global."""
    root, peer = (members[rank] if 0 <= rank < len(members) else ANY for rank in (given.root, given.peer))
    dtype = "" if given.dtype is None else str(given.dtype).removeprefix("torch.")
    reduce_op = "" if given.reduce_op < 0 else _REDUCE_OPS.get(given.reduce_op, "other")
    splits = (given.send_splits, given.recv_splits) if members else ()
    return Call(schema.op, dtype, given.elements, reduce_op, root, peer, given.tag, *splits)


def addresses(outputs: Any) -> list[int]:
    """Where the storages of some tensors lie. A functional collective is waited for by its output."""
    return [
        tensor.untyped_storage().data_ptr()
        for tensor in tensors(outputs)
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided
    ]
