"""What each rank puts in, and what must come out: small whole numbers, whose result is exact in any dtype and order."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy

PERIOD = 4093
"""A prime, so that a part which lands at the wrong offset shows."""
_CHUNK = 256 * PERIOD
_MOST_TERMS = 6
"""At each index so many ranks give other than 0 to a sum, or other than 1 to a product. Both then fit an int8."""
_ROUNDING = {"bfloat16": 2**-5, "float16": 2**-8}
_REDUCE = {
    "sum": numpy.add,
    "avg": numpy.add,
    "product": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
    "band": numpy.bitwise_and,
    "bor": numpy.bitwise_or,
    "bxor": numpy.bitwise_xor,
}


class Values(NamedTuple):
    """The inputs and expected outputs of one kind of call."""

    dtype: str
    reduce_op: str
    ranks: int

    def period(self, rank: int) -> Any:
        """The values that repeat for as long as a rank's input is."""
        noise = numpy.random.default_rng(rank).integers(1, 128, PERIOD)
        has_turn = (numpy.arange(PERIOD) + rank) % -(-self.ranks // _MOST_TERMS) == 0
        if self.dtype == "bool":
            noise = noise % 2
        elif self.reduce_op in ("sum", "avg"):
            noise = (noise % 20 + 1) * has_turn
        elif self.reduce_op == "product":
            noise = noise % 2 * has_turn + 1
        return noise * (1 + 2j) if "complex" in self.dtype and self.reduce_op != "product" else noise

    def array(self, rank: int, count: int) -> Any:
        """A rank's input of `count` elements."""
        return numpy.resize(self.period(rank).astype("float32" if self.dtype == "bfloat16" else self.dtype), count)

    def wrong(self, collective: str, rank: int, root: int, source: int, output: Any) -> int:
        """The elements of a rank's output that are not what they must be. `source` sent it, if it is a message."""
        wrong = 0
        for found, period, offset in self._parts(collective, rank, root, source, output):
            expected = numpy.resize(numpy.roll(period, -offset), min(len(found), _CHUNK))
            for start in range(0, len(found), _CHUNK):
                chunk = found[start : start + _CHUNK]
                wrong += len(chunk) - int(numpy.count_nonzero(self._agree(chunk, expected[: len(chunk)])))
        return wrong

    def _parts(self, op: str, rank: int, root: int, source: int, output: Any) -> Iterator[tuple[Any, Any, int]]:
        """Each part of the output, with its period and its offset in that."""
        if op in ("all_gather", "gather", "all_to_all"):
            for giver, part in enumerate(numpy.split(output, self.ranks)):
                yield part, self.period(giver), rank * len(part) if op == "all_to_all" else 0
        elif op != "reduce" or rank == root:
            period = _reduced(self) if self.reduce_op else self.period(source if op == "recv" else root)
            yield output, period, rank * len(output) if op in ("scatter", "reduce_scatter") else 0

    def _agree(self, found: Any, expected: Any) -> Any:
        if self.reduce_op != "avg":
            return found == (expected != 0 if self.dtype == "bool" else expected)
        if "int" in self.dtype:
            return abs(found - expected) < 1
        return abs(found - expected) <= abs(expected) * _ROUNDING.get(self.dtype, 1e-5)


@functools.lru_cache(maxsize=1)
def _reduced(values: Values) -> Any:
    total = functools.reduce(_REDUCE[values.reduce_op], map(values.period, range(values.ranks)))
    return total / values.ranks if values.reduce_op == "avg" else total
