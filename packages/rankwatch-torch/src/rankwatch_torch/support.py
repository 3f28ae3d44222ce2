"""What gloo and NCCL can do. It imports no torch."""

from __future__ import annotations

from rankwatch.backend import COMPLEX, FLOATS, INTEGERS, OPS, Support

_INTEGERS = tuple(dtype for dtype in INTEGERS if dtype != "int16")
_REAL = (*_INTEGERS, *FLOATS)
_DTYPES = ("bool", *_REAL, *COMPLEX)
_ARITHMETIC = {
    "sum": (*_REAL, *COMPLEX),
    "avg": (*FLOATS, *COMPLEX),
    "product": _REAL,
    "min": ("bool", *_REAL),
    "max": ("bool", *_REAL),
}
_BITWISE = dict.fromkeys(("band", "bor", "bxor"), _INTEGERS)

SUPPORT = (
    Support("cpu", "gloo", OPS, _DTYPES, {**_ARITHMETIC, **_BITWISE}, tags=True),
    Support("cuda", "nccl", OPS, _DTYPES, _ARITHMETIC),
)
