"""What a model is, whether fitted or a user's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from rankwatch_bench.errors import BadInput


class NotMeasured(BadInput):
    """The model has nothing on this collective."""


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one call."""

    seconds: float
    extrapolated: tuple[str, ...] = ()
    """Why the time lies outside what was measured, in words."""
    guessed: bool = False
    """Nothing like it was measured, such as NVLink alone for a question about two hosts. It may be severalfold off."""


@runtime_checkable
class Model(Protocol):
    """Any object that has the method `predict`.

    class Wire:
        def predict(self, collective, ranks, size, ranks_per_host=None):
            return Prediction(20e-6 + size / 25e9)
    """

    def predict(self, collective: str, ranks: int, size: int, ranks_per_host: int | None = None) -> Prediction:
        """The time of one call. `size` is the whole buffer in bytes, as nccl-tests counts it."""
