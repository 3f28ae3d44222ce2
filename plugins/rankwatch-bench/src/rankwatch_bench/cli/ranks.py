"""The flags of the commands that run ranks."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rankwatch_bench.cli.parameters import Parsed
from rankwatch_bench.errors import BadInput

Command = TypeVar("Command", bound=Callable[..., Any])

_MOST_PROCESSES = 256
_MOST_RANKS = 1 << 20
_SPAN = re.compile(r"\s*([0-9]{1,7})(?:\s*-\s*([0-9]{1,7}))?\s*")


def members(text: str) -> tuple[int, ...]:
    """The ranks of a list such as `0,2,4-7`, ascending."""
    found: set[int] = set()
    for part in text.strip(" []").split(","):
        span = _SPAN.fullmatch(part)
        if span is None or not int(span[1]) <= int(span[2] or span[1]) < _MOST_RANKS:
            raise BadInput(f"{text!r} is no list of ranks, such as 0,2,4-7")
        found.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(found))


def above(least: float) -> Parsed:
    """The type of a finite number of at least `least`. click's own range lets nan through."""

    def parse(text: str) -> float:
        number: float = click.FLOAT(text)
        if not least <= number < math.inf:
            raise BadInput(f"{text} is not a number of at least {least:g}")
        return number

    return Parsed("number", parse)


MEMBERS = Parsed("ranks", members)
FILE = click.Path(readable=False, path_type=Path)

_OPTIONS = (
    click.option("--backend", metavar="NAME", help="torch, paddle, mpi or another. Needed if several are installed."),
    click.option(
        "--nproc",
        type=click.IntRange(1, _MOST_PROCESSES),
        metavar="N",
        help="Start N ranks here. Without it, this is one rank of the launcher that started it.",
    ),
    click.option("--device", metavar="TYPE", help="cpu or cuda.  [default: a GPU, if there is one]"),
    click.option("-T", "--timeout", type=above(0.001), default=300.0, show_default=True, help="Seconds for a call."),
    click.option(
        "--progress/--no-progress", default=lambda: sys.stderr.isatty(), help="A bar.  [default: on a terminal]"
    ),
    click.option("--json", type=FILE, metavar="FILE", help="Write the results there; - is standard output."),
)


def options(command: Command) -> Command:
    """Add the flags that every command which runs ranks has."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
