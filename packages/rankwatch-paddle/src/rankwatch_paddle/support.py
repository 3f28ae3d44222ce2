"""What the backend can do on gloo and NCCL. It imports no Paddle."""

from __future__ import annotations

from rankwatch.backend import COMPLEX, DTYPES, FLOATS, INTEGERS, OPS, Support


def _reductions(integers: tuple[str, ...], complex: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    real = (*integers, *FLOATS)
    ordered = dict.fromkeys(("min", "max"), ("bool", *real))
    return {"sum": (*real, *complex), "avg": (*FLOATS, *complex), "product": real, **ordered}


_ON_NCCL = tuple(dtype for dtype in INTEGERS if dtype != "int16")

SUPPORT = (
    Support(
        "cpu", "gloo", OPS, DTYPES, _reductions(INTEGERS, COMPLEX), composed=("reduce_scatter", "all_to_all", "avg")
    ),
    Support(
        "cuda",
        "nccl",
        OPS,
        ("bool", *_ON_NCCL, *FLOATS),
        _reductions(_ON_NCCL, ()),
        composed=("gather", "scatter", "all_to_all"),
        aborts=False,
    ),
)
