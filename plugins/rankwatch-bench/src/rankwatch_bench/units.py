"""Sizes and times as people write them."""

from __future__ import annotations

import re

from rankwatch_bench.errors import BadInput

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d{1,2})?) ?(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)
_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    """The bytes of a size such as `64M`. The prefixes are powers of 1,024, as in nccl-tests."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise BadInput(f"{text!r} is no size. Write bytes, or a number with K, M, G or T, such as 64M")
    return int(float(match[1]) * 1024 ** (_PREFIXES.index(match[2].upper()) + 1 if match[2] else 0))


def size(count: float) -> str:
    """A number of bytes as text, such as `1.5 MiB`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.4g} {_PREFIXES[power - 1] + 'i' if power else ''}B"


def duration(seconds: float) -> str:
    """A time as text, such as `12.3 ms`."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
