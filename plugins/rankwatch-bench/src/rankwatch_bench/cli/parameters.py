"""Types of the flags that several commands take."""

from __future__ import annotations

from collections.abc import Callable

import click

from rankwatch_bench import collectives, units
from rankwatch_bench.errors import BadInput


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    """A flag whose error names the flag."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadInput as error:
            self.fail(str(error), param, ctx)


SIZE = Parsed("size", units.parse_size)
COLLECTIVE = Parsed("op", collectives.named)
