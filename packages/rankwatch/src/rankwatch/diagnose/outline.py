"""A source file's outline: all that the rules read of it, and none of its text.

Each line keeps its number, keywords and punctuation. Names, numbers, strings and comments go.
"""

from __future__ import annotations

import contextlib
import io
import keyword
import re
import tokenize
from collections.abc import Container, Iterator

from rankwatch.diagnose import conditions, source

NAME = "___"

_KEPT = {*keyword.kwlist, "match", "case", "type", "SystemExit"}
_QUOTE = re.compile(r"(\w*)('''|\"\"\"|'|\")")

_Position = tuple[int, int]


def of(text: str, kept: Container[int]) -> str:
    """The outline, in which the lines with these numbers stand whole."""
    lines = text.split("\n")
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        if source.parses(text) and source.parses(outline := "\n".join(_outline(text, lines, kept))):
            return outline
    # It must not parse either, or the rules would read more in it than they did in the file.
    return "\n".join(line if number in kept else "" for number, line in enumerate(lines, 1)) + "\n)"


def merge(one: str, other: str) -> str:
    """Two outlines of a file as one, with the whole lines of both."""
    first, second = one.split("\n"), other.split("\n")
    if len(first) != len(second):
        return other
    return "\n".join(
        max(pair, key=lambda line: (NAME not in line, len(line))) for pair in zip(first, second, strict=True)
    )


def _outline(text: str, lines: list[str], kept: Container[int]) -> list[str]:
    lines = lines.copy()
    for (first, start), (last, end), new in reversed(list(_replacements(text))):
        for number, part in zip(range(first, last + 1), new, strict=True):
            if number not in kept:
                line = lines[number - 1]
                lines[number - 1] = line[: start * (number == first)] + part + (line[end:] if number == last else "")
    return [line if number in kept else line.rstrip() for number, line in enumerate(lines, 1)]


def _replacements(text: str) -> Iterator[tuple[_Position, _Position, list[str]]]:
    """Where each token begins and ends, and what stands for it on each of its lines."""
    opened: list[tokenize.TokenInfo] = []  # from Python 3.12 on, an f-string is many tokens
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            opened.append(token)
        elif kind.endswith("STRING_END") or (kind == "STRING" and not opened):
            first = token if kind == "STRING" else opened.pop()
            if not opened:
                yield first.start, token.end, _empty(first, token.end[0])
        elif opened:
            continue
        elif kind == "NAME" and token.string not in _KEPT and not conditions.is_telling(token.string):
            yield token.start, token.end, [NAME]
        elif kind in ("NUMBER", "COMMENT"):
            yield token.start, token.end, ["" if kind == "COMMENT" else "0j" if token.string[-1] in "jJ" else "0."]


def _empty(string: tokenize.TokenInfo, last: int) -> list[str]:
    """An empty string of as many lines."""
    begins, first = _QUOTE.match(string.string), string.start[0]
    assert begins
    prefix, quote = re.sub("[ftFT]", "", begins[1]), begins[2]
    if first == last:
        return [prefix + quote * 2 + " "]  # two in a row would read as three quotes
    between = "\\" if len(quote) == 1 else ""
    return [prefix + quote + between, *[between] * (last - first - 1), quote]
