"""Labels, such as the training step, that the job puts on its tasks."""

from __future__ import annotations

import array
import functools
import json
import numbers
from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.errors import InvalidArgument
from rankwatch.redaction import mask
from rankwatch.task import Label

_MOST_BYTES = 200
_masked = functools.lru_cache(maxsize=64)(mask)


class Labels(NamedTuple):
    """The labels in force, and the bytes that the journal stores of them."""

    values: Mapping[str, Label]
    packed: bytes


current = Labels({}, b"")
"""For the whole process: backward and its collectives may run on another thread than the loop that labels them."""
changes = array.array("Q", [0])
"""Counts the changes of `current`, for the compiled writer, which reads this without the GIL."""


class Labelled:
    """What `label` returns. As a context manager, it puts back the values that these labels had."""

    def __init__(self, before: Mapping[str, Label | None]) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        label(**self._before)


def label(**labels: Label | None) -> Labelled:
    """Put labels on this process's later tasks. None removes one.

    rankwatch.label(step=step)
    with rankwatch.label(phase="eval"):
        ...
    """
    global current
    before = current.values
    values = {name: _plain(name, value) for name, value in {**before, **labels}.items() if value is not None}
    packed = json.dumps(values, separators=(",", ":")).encode() if values else b""
    if len(packed) > _MOST_BYTES:
        raise InvalidArgument(f"the labels {', '.join(values)} take {len(packed)} bytes; the limit is {_MOST_BYTES}")
    current = Labels(values, packed)
    changes[0] += 1
    return Labelled({name: before.get(name) for name in labels})


def _plain(name: str, value: object) -> Label:
    if isinstance(value, (str, bool)):
        return _masked(value) if isinstance(value, str) else value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if abs(float(value)) < float("inf") else str(value)  # JSON has no inf or nan
    raise InvalidArgument(f"the label {name} is a {type(value).__name__}; pass a number or a string")
