"""Each op, described once."""

from __future__ import annotations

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


def signature(call: Arguments) -> str:
    return "|".join(map(str, agreed(call).values()))
