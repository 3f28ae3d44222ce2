"""What gloo and NCCL can do. It imports no torch."""

from __future__ import annotations

from rankwatch.backend import DTYPES, INTEGERS, OPS, Support, arithmetic_reductions

_DTYPES = tuple(dtype for dtype in DTYPES if dtype != "int16")
_BITWISE = dict.fromkeys(("band", "bor", "bxor"), tuple(dtype for dtype in INTEGERS if dtype in _DTYPES))

SUPPORT = (
    Support("cpu", "gloo", OPS, _DTYPES, {**arithmetic_reductions(_DTYPES), **_BITWISE}, tags=True),
    Support("cuda", "nccl", OPS, _DTYPES, arithmetic_reductions(_DTYPES)),
)
