"""What the backend can do on gloo and NCCL. It imports no Paddle."""

from __future__ import annotations

from rankwatch.backend import COMPLEX, DTYPES, OPS, Support, arithmetic_reductions

_ON_NCCL = tuple(dtype for dtype in DTYPES if dtype not in ("int16", *COMPLEX))
_GLOO_LACKS = ("reduce_scatter", "all_to_all", "avg")
_AS_MESSAGES = ("gather", "scatter", "all_to_all")

SUPPORT = (
    Support("cpu", "gloo", OPS, DTYPES, arithmetic_reductions(DTYPES), composed=_GLOO_LACKS),
    Support("cuda", "nccl", OPS, _ON_NCCL, arithmetic_reductions(_ON_NCCL), composed=_AS_MESSAGES, aborts=False),
)
