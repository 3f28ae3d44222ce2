"""Each op, described once."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

Flow = Literal["all", "from_root", "to_root", "pairwise", "out", "in", "create", "local"]


class Op(NamedTuple):
    flow: Flow
    """Which way data moves, and so whom a member cannot finish without."""
    agree: tuple[str, ...] = ()
    """The arguments that must be equal on every member."""


_DATA = ("dtype", "count")

# `count` is whichever size every member knows: the whole buffer for all_gather and reduce_scatter
# (their parts may be uneven), and one member's part for gather and scatter.
OPS: dict[str, Op] = {
    "all_reduce": Op("all", (*_DATA, "reduce_op")),
    "reduce": Op("to_root", (*_DATA, "reduce_op", "root")),
    "broadcast": Op("from_root", (*_DATA, "root")),
    "all_gather": Op("all", _DATA),
    "gather": Op("to_root", (*_DATA, "root")),
    "scatter": Op("from_root", (*_DATA, "root")),
    "reduce_scatter": Op("all", (*_DATA, "reduce_op")),
    "all_to_all": Op("pairwise"),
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

TAKES_SHORT_MESSAGES = ("gloo", "mpi")
"""The backends on which a receive's buffer may be larger than the message."""
BYTES = ("uint8", "int8")
"""These pair with a tensor of any dtype, in a call that only copies."""


class Arguments(Protocol):
    @property
    def op(self) -> str: ...
    @property
    def count(self) -> int: ...


def flow(op: str) -> Flow:
    return OPS.get(op, _OPAQUE).flow


def agreed(call: Arguments) -> dict[str, object]:
    """What the other end of this call must have passed too."""
    op = OPS.get(call.op, _OPAQUE)
    values: dict[str, object] = {"op": "message" if op.flow in ("in", "out") else call.op}
    for name in op.agree:
        values[name] = getattr(call, name)
    if not call.count and "dtype" in values:
        values["dtype"] = ""  # an empty tensor's type never travels
    return values


def only_copies(op: str) -> bool:
    agree = OPS.get(op, _OPAQUE).agree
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
    return "|".join(map(str, agreed(call).values()))
