"""The methods of a process group and the C++ ops, and how to read the arguments of each."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from rankwatch import ANY, Call
from rankwatch.record.tracking import split_sizes
from rankwatch_paddle import private


class OpSchema(NamedTuple):
    """What a method or an op does, and the names of its arguments."""

    op: str
    parameters: str
    """In order. `in` or `tensor` holds the data, unless `data` says otherwise."""
    data: str = ""


_CURRENT = {
    "all_reduce": OpSchema("all_reduce", "tensor op"),
    "reduce": OpSchema("reduce", "tensor dst op"),
    "broadcast": OpSchema("broadcast", "tensor src"),
    "all_gather": OpSchema("all_gather", "out in"),
    "all_gather_into_tensor": OpSchema("all_gather", "out in"),
    "all_gather_partial": OpSchema("all_gather", "out in num"),
    "scatter": OpSchema("scatter", "out in src", data="out"),
    "scatter_tensor": OpSchema("scatter", "out in src", data="out"),
    "reduce_scatter": OpSchema("reduce_scatter", "out in op", data="out"),
    "reduce_scatter_tensor": OpSchema("reduce_scatter", "out in op", data="out"),
    "all_to_all": OpSchema("all_to_all", "out in"),
    "all_to_all_tensor": OpSchema("all_to_all", "out in"),
    "all_to_all_single": OpSchema("all_to_all", "out in out_sizes in_sizes"),
    "send": OpSchema("send", "tensor dst"),
    "send_partial": OpSchema("send", "tensor dst num"),
    "recv": OpSchema("recv", "tensor src"),
    "recv_partial": OpSchema("recv", "tensor src num"),
}
METHODS = {
    **_CURRENT,
    **{f"{name}_on_calc_stream": schema for name, schema in _CURRENT.items()},
    "gather": OpSchema("gather", "in out dst"),
    "barrier": OpSchema("barrier", ""),
    "allreduce": OpSchema("all_reduce", "tensor op"),
    "alltoall": OpSchema("all_to_all", "in out"),
    "alltoall_single": OpSchema("all_to_all", "in out in_sizes out_sizes"),
}
OLDER_OVERLOADS = {
    "all_gather": (3, OpSchema("all_gather", "in out")),
    "scatter": (4, OpSchema("scatter", "in out src", data="out")),
}
"""What a call with fewer arguments than that means."""

# `_` is an argument of no interest. An op that makes several calls stands as its first, with no size.
OPERATORS = {
    "all_reduce": OpSchema("all_reduce", "tensor ring_id op"),
    "all_reduce_": OpSchema("all_reduce", "tensor ring_id op"),
    "mp_allreduce_sum": OpSchema("all_reduce", "tensor ring_id"),
    "c_allreduce_sum": OpSchema("all_reduce", "tensor ring_id"),
    "c_allreduce_sum_": OpSchema("all_reduce", "tensor ring_id"),
    "broadcast": OpSchema("broadcast", "tensor ring_id src"),
    "broadcast_": OpSchema("broadcast", "tensor ring_id src"),
    "all_gather": OpSchema("all_gather", "tensor ring_id"),
    "c_concat": OpSchema("all_gather", "tensor _ _ ring_id"),
    "reduce_scatter": OpSchema("reduce_scatter", "in ring_id"),
    "all_to_all": OpSchema("all_to_all", "_ ring_id"),
    "c_softmax_with_cross_entropy": OpSchema("all_reduce", "_ _ _ ring_id"),
    "margin_cross_entropy": OpSchema("all_reduce", "_ _ _ ring_id _ nranks"),
    "class_center_sample": OpSchema("all_reduce", "_ _ _ ring_id _ nranks"),
}
OLDER_OPERATORS = {
    "c_softmax_with_multi_label_cross_entropy": OpSchema("all_reduce", ""),
    "global_scatter": OpSchema("all_to_all", ""),
    "global_gather": OpSchema("all_to_all", ""),
}

_TENSOR, _REDUCE_OP = private.core.eager.Tensor, private.core.ReduceOp
_REDUCE_OPS = dict(enumerate(("sum", "max", "min", "product", "avg")))


@functools.cache
def dtype_name(dtype: object) -> str:
    """The core's name for one of Paddle's dtypes."""
    return str(dtype).removeprefix("paddle.")


def cache_key(args: Sequence[Any]) -> tuple[object, ...] | None:
    """A key that is equal for calls that `describe` cannot tell apart, and cheaper. None where there is none."""
    found: list[object] = []
    for argument in args:
        kind = type(argument)
        if kind is bool or kind is int:
            found.append(argument)
        elif kind is _REDUCE_OP:
            found.append(argument.value)
        elif isinstance(argument, _TENSOR):
            found.append((argument.dtype.value, *argument.shape))
        else:
            return None
    return tuple(found)


def bind(schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, by their names."""
    return dict(zip(schema.parameters.split(), args, strict=False), **kwargs)


def describe(schema: OpSchema, given: Mapping[str, Any], members: Sequence[int], size: int) -> Call:
    """The call in the core's terms. Paddle counts roots and peers within the group, and `members` makes them global."""
    op, call = schema.op, Call(schema.op)
    name = schema.data or ("in" if "in" in given else "tensor")
    if name in given:
        first = given[name][0] if op == "all_to_all" and isinstance(given[name], (list, tuple)) else given[name]
        parts = size if op == "all_gather" or (op == "reduce_scatter" and name == "out") else 1
        call.dtype, call.count = dtype_name(first.dtype), prod(first.shape) // (given.get("num") or 1) * parts
        if "reduce" in op:
            call.reduce_op = _REDUCE_OPS.get(int(given.get("op", 0)), "other")
    rank = int(given.get("src", given.get("dst", given.get("source_rank", ANY))))
    if 0 <= rank < len(members):
        call.root, call.peer = (ANY, members[rank]) if op in ("send", "recv") else (members[rank], ANY)
    if op == "all_to_all" and "out" in given:
        call.send_splits = split_sizes(given["in"], given.get("in_sizes"), size, elements)
        call.recv_splits = split_sizes(given["out"], given.get("out_sizes"), size, elements)
        call.count = sum(call.send_splits) * (size if len(call.send_splits) == 1 else 1)
    return call


def elements(tensor: Any) -> int:
    """How many a tensor has. Its `size` costs far more than its shape."""
    return int(prod(tensor.shape))
