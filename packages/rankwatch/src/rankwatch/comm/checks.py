"""Refusing bad arguments before anything is sent."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from rankwatch.errors import InvalidArgument
from rankwatch.interrupts import raised_by_signal_handler

LONGEST_TIMEOUT = 365 * 24 * 3600.0
MOST_TAGS = 32768
"""What MPI guarantees."""

Shape = tuple[int, ...]
Described = tuple[str, str, Shape]
"""Device, dtype and shape."""


def seconds(timeout: object, *, zero: bool = False) -> float:
    """A timeout, given as a number or a timedelta, in seconds. `zero` allows none at all."""
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (number > 0 or (zero and number == 0)):
        raise InvalidArgument(f"timeout={timeout!r} is not a positive number of seconds")
    return min(number, LONGEST_TIMEOUT)


def integer(what: str, value: Any) -> int:
    """An argument as an int. It may be anything with `__index__` but a bool."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError as error:
        if raised_by_signal_handler(error):
            raise
    raise InvalidArgument(f"{what} is {value!r}, and must be an integer")


def rank(what: str, value: Any, size: int, group: object) -> int:
    """A rank within a group of that size."""
    number = value if type(value) is int else integer(what, value)
    if not 0 <= number < size:
        raise InvalidArgument(f"{what} {number} is outside {group}, whose members count from 0 to {size - 1}")
    return number


def members(values: Any, size: int, group: object) -> list[int]:
    """A subgroup's ranks within its parent, ascending."""
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes)):
        raise InvalidArgument(f"a group's members are a list of ranks, not {values!r}")
    found = sorted(rank("rank", value, size, group) for value in values)
    if not found:
        raise InvalidArgument("a group needs at least one member")
    if len(set(found)) < len(found):
        repeated = next(one for one, other in itertools.pairwise(found) if one == other)
        raise InvalidArgument(f"rank {repeated} is listed more than once among the group's members")
    return found


def tag(value: Any) -> int:
    """A message's tag."""
    number = integer("tag", value)
    if not 0 <= number < MOST_TAGS:
        raise InvalidArgument(f"tag {number} is outside 0 to {MOST_TAGS - 1}")
    return number


def alike(op: str, output: Described, input: Described) -> None:
    """Require the same device and dtype of both tensors."""
    for place, what in enumerate(("device", "dtype")):
        if output[place] != input[place]:
            raise InvalidArgument(f"{op}: the output's {what} is {output[place]}, and the input's is {input[place]}")


@functools.lru_cache(maxsize=1024)
def stacked(op: str, name: str, whole: Shape, part: Shape, size: int) -> None:
    """Require `whole` to hold one part for each member: stacked, joined along the first dimension, or flat."""
    joined = (size * part[0], *part[1:]) if part else (size,)
    if whole != joined and whole != (size, *part) and whole != (size * math.prod(part),):
        fitting = " or ".join(map(str, dict.fromkeys([(size, *part), joined])))
        raise InvalidArgument(
            f"{op}: the {name} has shape {tuple(whole)}; {size} parts of shape {tuple(part)} need {fitting}"
        )


def splits(name: str, given: Any, shape: Shape, size: int) -> tuple[int, ...]:
    """An all_to_all's splits in elements, from rows of the first dimension."""
    if not shape:
        raise InvalidArgument(f"all_to_all: the {name} has no dimension to split")
    if given is None:
        if shape[0] % size:
            raise InvalidArgument(f"all_to_all: the {name}'s {shape[0]} rows do not divide among {size} members")
        rows = [shape[0] // size] * size
    elif not isinstance(given, Iterable):
        raise InvalidArgument(f"all_to_all: {name}_splits is {given!r}, and must be a list of row counts")
    else:
        rows = [value if type(value) is int else integer(f"an item of {name}_splits", value) for value in given]
        if len(rows) != size or min(rows) < 0 or sum(rows) != shape[0]:
            raise InvalidArgument(
                f"all_to_all: {name}_splits is {rows}; it needs {size} counts that add up to the {shape[0]} rows"
            )
    row = math.prod(shape[1:])
    return tuple(rows) if row == 1 else tuple(count * row for count in rows)
