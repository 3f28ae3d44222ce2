"""What a reader is given, and what it gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rankwatch_bench.errors import BadInput

_SPELLINGS = {"half": "float16", "float": "float32", "double": "float64", "prod": "product"}


def canonical(name: str) -> str:
    """A dtype or reduce op under the name that `rankwatch bench` uses. nccl-tests uses those of C."""
    return _SPELLINGS.get(name.lower(), name.lower())


@dataclass(frozen=True)
class MeasuredSweep:
    """One run of one collective over sizes."""

    source: str
    collective: str
    ranks: int
    ranks_per_host: int | None
    points: tuple[tuple[int, float], ...]
    """Bytes and seconds, as they came. A size may repeat."""
    dtype: str = ""
    reduce_op: str = ""
    backend: str = ""
    hardware: str = ""
    line: int = 0
    """Where its table starts in a log."""


@dataclass(frozen=True)
class FitOptions:
    """The flags of `rankwatch model fit`. The first three fill in what a file does not say."""

    collective: str | None = None
    ranks: int | None = None
    ranks_per_host: int | None = None
    in_place: bool = False
    partial: bool = False
    warn: Callable[[str], None] = lambda _: None

    def unfinished(self, problem: str, *, has_rows: bool) -> None:
        """Refuses a run that failed or was cut off, unless what it finished was asked for."""
        if not self.partial:
            raise BadInput(f"{problem}. Run it again" + ", or pass --partial to use what it finished" * has_rows)
        self.warn(problem)
