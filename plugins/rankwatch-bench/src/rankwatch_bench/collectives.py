"""The collectives by name, and how their bandwidth is reckoned. Sizes and factors are those of nccl-tests."""

from __future__ import annotations

from rankwatch_bench.errors import BadInput

# How many times the bytes of the other ranks cross each link; None where the whole buffer crosses it once.
_PASSES = {
    "all_reduce": 2,
    "reduce": None,
    "broadcast": None,
    "all_gather": 1,
    "gather": 1,
    "scatter": 1,
    "reduce_scatter": 1,
    "all_to_all": 1,
    "sendrecv": None,
    "send": None,
    "barrier": None,
}
COLLECTIVES = tuple(_PASSES)
"""`sendrecv` is a ring in which each rank sends and receives at once, and `send` is one message one way."""

WIDTHS = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(("int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "float32"), 4),
    **dict.fromkeys(("int64", "float64", "complex64"), 8),
    "complex128": 16,
}
"""The bytes of an element."""
IN_PLACE = ("all_reduce", "reduce", "broadcast")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
IN_PARTS = ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all")

_SPELLINGS = {name.replace("_", ""): name for name in COLLECTIVES} | {"recv": "send", "bcast": "broadcast"}


def named(name: str) -> str:
    """The collective that `AllReduce`, `alltoall` or `all_gather_perf` stands for."""
    found = _SPELLINGS.get(name.lower().replace("_", "").replace("-", "").removesuffix("perf"))
    if found is None:
        raise BadInput(f"{name!r} is no collective. Choose from: {', '.join(COLLECTIVES)}")
    return found


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    passes = _PASSES[collective]
    return 1.0 if passes is None else passes * (ranks - 1) / ranks
