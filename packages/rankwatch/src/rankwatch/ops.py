"""Each op and dtype, described once."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

Flow = Literal["all", "from_root", "to_root", "pairwise", "out", "in", "create", "local"]


class Op(NamedTuple):
    """What is true of an op on every backend."""

    flow: Flow
    """Which way data moves, and so whom a member cannot finish without."""
    agree: tuple[str, ...] = ()
    """The arguments that must be equal on every member."""
    buffers: Literal["in_place", "in_parts"] | None = None
    """Whether a collective has one tensor, or one with a part for each member. None for any other op."""
    passes: int | None = None
    """How many times the other ranks' bytes cross each link. None where the whole buffer crosses it once."""


_DATA = ("dtype", "count")

# `count` is whichever size every member knows: the whole buffer for all_gather and reduce_scatter
# (their parts may be uneven), and one member's part for gather and scatter.
_TABLE: dict[str, Op] = {
    "all_reduce": Op("all", (*_DATA, "reduce_op"), "in_place", passes=2),
    "reduce": Op("to_root", (*_DATA, "reduce_op", "root"), "in_place"),
    "broadcast": Op("from_root", (*_DATA, "root"), "in_place"),
    "all_gather": Op("all", _DATA, "in_parts", passes=1),
    "gather": Op("to_root", (*_DATA, "root"), "in_parts", passes=1),
    "scatter": Op("from_root", (*_DATA, "root"), "in_parts", passes=1),
    "reduce_scatter": Op("all", (*_DATA, "reduce_op"), "in_parts", passes=1),
    "all_to_all": Op("pairwise", (), "in_parts", passes=1),
    "barrier": Op("all"),
    "monitored_barrier": Op("all"),
    "send": Op("out", _DATA),
    "recv": Op("in", _DATA),
    "init": Op("create"),
    "new_group": Op("create"),
    "connect": Op("create"),
    "split": Op("create"),
    "destroy": Op("local"),
}
_OPAQUE = Op("local")

COLLECTIVES = tuple(name for name, op in _TABLE.items() if op.buffers)
"""The collectives that move data."""
OPS = (*COLLECTIVES, "barrier", "send", "recv", "batch")
"""The ops of the collectives API."""
IN_PLACE = tuple(name for name, op in _TABLE.items() if op.buffers == "in_place")
IN_PARTS = tuple(name for name, op in _TABLE.items() if op.buffers == "in_parts")
REDUCING = tuple(name for name, op in _TABLE.items() if "reduce_op" in op.agree)
ROOTED = tuple(name for name, op in _TABLE.items() if "root" in op.agree)

REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
DTYPES = ("bool", *INTEGERS, *FLOATS, *COMPLEX)

TAKES_SHORT_MESSAGES = ("gloo", "mpi")
"""The backends on which a receive's buffer may be larger than the message."""
BYTES = ("uint8", "int8")
"""These pair with a tensor of any dtype, in a call that only copies."""


class Arguments(Protocol):
    """A call of any kind: it has an attribute for each argument that must agree."""

    @property
    def op(self) -> str:
        """The name of the op."""

    @property
    def count(self) -> int:
        """The size that every member knows, in elements."""


def flow(op: str) -> Flow:
    """Which way an op moves data. An op that is not known waits for no one."""
    return _TABLE.get(op, _OPAQUE).flow


def bus_factor(op: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests reckons it."""
    passes = _TABLE.get(op, _OPAQUE).passes
    return 1.0 if passes is None else passes * (ranks - 1) / ranks


def agreed(call: Arguments) -> dict[str, object]:
    """What the other end of this call must have passed too."""
    op = _TABLE.get(call.op, _OPAQUE)
    values: dict[str, object] = {"op": "message" if op.flow in ("in", "out") else call.op}
    for name in op.agree:
        values[name] = getattr(call, name)
    if not call.count and "dtype" in values:
        values["dtype"] = ""  # an empty tensor's type never travels
    return values


def arithmetic_reductions(dtypes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each arithmetic reduce op, those of some dtypes on which gloo and NCCL define it."""
    kinds = {
        "sum": (*INTEGERS, *FLOATS, *COMPLEX),
        "avg": (*FLOATS, *COMPLEX),
        "product": (*INTEGERS, *FLOATS),
        "min": ("bool", *INTEGERS, *FLOATS),
        "max": ("bool", *INTEGERS, *FLOATS),
    }
    return {reduce_op: tuple(dtype for dtype in own if dtype in dtypes) for reduce_op, own in kinds.items()}


def only_copies(op: str) -> bool:
    """Whether an op moves its data without computing on it."""
    agree = _TABLE.get(op, _OPAQUE).agree
    return "dtype" in agree and "reduce_op" not in agree


def may_differ(op: str, dtype: str, backend: str) -> bool:
    """Whether a call can rightly have other arguments than its peers'."""
    return only_copies(op) and (dtype in BYTES or (op == "broadcast" and backend in TAKES_SHORT_MESSAGES))


def comparable_sizes(tensors: Sequence[tuple[str, int]]) -> list[int] | None:
    """The sizes of some dtypes and counts in one unit. None where two are typed, and differently."""
    dtypes = {dtype for dtype, count in tensors if count}
    if len(dtypes.difference(BYTES)) > 1:
        return None
    return [count * (1 if len(dtypes) == 1 else width(dtype)) for dtype, count in tensors]


def width(dtype: str) -> int:
    """The bytes of one element. Each dtype but bool has its bits in its name."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def signature(call: Arguments) -> str:
    """A text that is equal for calls that agree."""
    return "|".join(map(str, agreed(call).values()))
