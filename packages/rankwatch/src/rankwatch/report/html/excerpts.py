"""The source around the lines that a verdict says to read."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankwatch.diagnose.source import AROUND
from rankwatch.stack import Frame
from rankwatch.verdict import Site

MOST_SITES = 8


class Excerpt(NamedTuple):
    """The lines of one file around sites that lie close together."""

    file: str
    sites: list[Site]
    lines: list[tuple[int, str, bool]]
    """Number, text, and whether it is a site. Empty where the file was not kept."""


class SourceLines:
    """The lines of the sites' files, and of those that the rules have read. It uses no more of a watcher's quota."""

    def __init__(self, sources: Mapping[str, str], sites: Sequence[Site]) -> None:
        self._sources = sources
        self._allowed = {*sources, *(site.file for site in sites[:MOST_SITES])}
        self._lines: dict[str, list[str]] = {}

    def lines(self, file: str) -> list[str]:
        """A file's lines, or none where it was not kept."""
        if file not in self._lines:
            text = self._sources.get(file, "") if file in self._allowed else ""
            self._lines[file] = text.removesuffix("\n").split("\n") if text else []
        return self._lines[file]

    def line(self, frame: Frame) -> str:
        """The text of a frame's line, or nothing."""
        lines = self.lines(frame.file)
        return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""


def build(sites: Sequence[Site], files: SourceLines) -> list[Excerpt]:
    """The excerpts, in the verdict's order. Sites that lie close together share one."""
    near: list[list[Site]] = []
    for site in sites[:MOST_SITES]:
        for others in near:
            if any(site.file == other.file and abs(site.line - other.line) <= 2 * AROUND + 1 for other in others):
                others.append(site)
                break
        else:
            near.append([site])
    return [_excerpt(group, files.lines(group[0].file)) for group in near]


def _excerpt(sites: list[Site], text: list[str]) -> Excerpt:
    marked = {site.line for site in sites}
    shown = range(max(1, min(marked) - AROUND), min(len(text), max(marked) + AROUND) + 1)
    code = textwrap.dedent("\n".join(text[number - 1].expandtabs(4).rstrip() for number in shown)).split("\n")
    return Excerpt(sites[0].file, sites, [(n, line, n in marked) for n, line in zip(shown, code, strict=False)])
