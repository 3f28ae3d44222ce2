"""Wording that rules, reports and warnings share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

_MOST_RUNS = 8


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def numbers(ranks: Iterable[int]) -> str:
    """`0, 2-7`"""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else [str(rank) for rank in run]
    return ", ".join(parts if len(parts) <= _MOST_RUNS else [*parts[:_MOST_RUNS], "..."])


def ranks(members: Iterable[int], singular: str = "", plural: str = "") -> str:
    """`rank 1 waits`, `ranks 0, 2-7 wait`"""
    unique = set(members)
    noun, verb = ("rank", singular) if len(unique) == 1 else ("ranks", plural)
    return f"{noun} {numbers(unique)} {verb}".rstrip()


def spell_labels(labels: Mapping[str, object]) -> str:
    """` [step=3, phase=eval]`, or nothing."""
    return f" [{', '.join(f'{name}={value}' for name, value in labels.items())}]" if labels else ""


def names(noun: str, values: Sequence[str], most: int = 4) -> str:
    """`hosts a, b, c, d and 12 more`"""
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return f"{noun}{'s' * (len(values) != 1)} {', '.join(values[:most])}{more}"
