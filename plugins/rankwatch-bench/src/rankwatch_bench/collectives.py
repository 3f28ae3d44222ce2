"""The collectives that can be measured, and how other tools spell them."""

from __future__ import annotations

from rankwatch import backend
from rankwatch_bench.errors import BadInput

COLLECTIVES = (*backend.COLLECTIVES, "sendrecv", "send", "barrier")
"""`sendrecv` is a ring in which each rank sends and receives at once, and `send` is one message one way."""

WIDTHS = {dtype: backend.width(dtype) for dtype in backend.DTYPES}
"""The bytes of an element of each dtype that a backend may have."""

_SPELLINGS = {name.replace("_", ""): name for name in COLLECTIVES} | {"recv": "send", "bcast": "broadcast"}


def named(name: str) -> str:
    """The collective that `AllReduce`, `alltoall` or `all_gather_perf` stands for."""
    found = _SPELLINGS.get(name.lower().replace("_", "").replace("-", "").removesuffix("perf"))
    if found is None:
        raise BadInput(f"{name!r} is no collective. Choose from: {', '.join(COLLECTIVES)}")
    return found
