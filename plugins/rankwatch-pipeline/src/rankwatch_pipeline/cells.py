"""From the text of cells to actions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rankwatch.text import shorten
from rankwatch_pipeline import kinds
from rankwatch_pipeline.errors import BadInput
from rankwatch_pipeline.schedule import Actions, Numbers

MOST_ACTIONS = 4_000_000
MOST_RANKS = 16_384

_MOST_DIGITS = 9
_LONGEST_CELL = 1000
_MOST_NAMED = 20
_DIGITS = "0123456789"
_KINDS = "|".join(sorted(kinds.NAMES, key=len, reverse=True))
_HEAD = re.compile(rf"([0-9]{{1,{_MOST_DIGITS}}})\s*({_KINDS})\s*")
_ACTION = re.compile(rf"(?<![0-9])[0-9]+\s*(?:{_KINDS})")
_OVERLAP = re.compile(rf"\(([^()]*)\)\s*{kinds.OVERLAP}", re.IGNORECASE)
_BAD = -2


class _Memo(dict[str, int]):
    """No two cells are the same, but their halves are: `12SEND_F` and `7`."""

    def __init__(self, decode: Callable[[str], int]) -> None:
        self._decode = decode

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, self._decode(text))

    def of(self, texts: Iterable[str]) -> Numbers:
        return np.fromiter(map(self.__getitem__, texts), np.int64)


def _head(text: str) -> int:
    match = _HEAD.fullmatch(text.upper())
    return int(match[1]) * len(kinds.NAMES) + kinds.NUMBERS[match[2]] if match else _BAD


def _tail(text: str) -> int:
    return _BAD if len(text) > _MOST_DIGITS else int(text) if text else kinds.NONE


def decode(rows: Iterable[tuple[int, Sequence[str]]], name: str) -> tuple[int, Actions]:
    """The number of ranks, and their actions. Each row comes with its number in the file."""
    heads, tails = _Memo(_head), _Memo(_tail)
    parts: list[tuple[Numbers, ...]] = []
    bad_cells: list[str] = []
    total = 0
    for rank, (number, cells) in enumerate(rows):
        steps, words, overlapped = _words(cells)
        total += len(words)
        if total > MOST_ACTIONS or rank >= MOST_RANKS:
            raise BadInput(f"{name} has more than {MOST_ACTIONS:,} actions or {MOST_RANKS:,} ranks")
        starts = [word.rstrip(_DIGITS) for word in words]
        head, microbatch = heads.of(starts), tails.of(map(str.removeprefix, words, starts))
        stage, kind = np.divmod(head, len(kinds.NAMES))
        bad = (head == _BAD) | (microbatch == _BAD) | ((microbatch == kinds.NONE) == (kind < kinds.PER_MICROBATCH))
        bad[overlapped] |= kind[overlapped] >= kinds.COMPUTING
        for column in np.unique(steps[bad])[: _MOST_NAMED + 1].tolist():
            cell = cells[column].strip()
            bad_cells.append(f"{name}, row {number}, column {column + 1}: {shorten(cell, 60)!r} {_why(cell)}")
        if len(bad_cells) > _MOST_NAMED:
            bad_cells[_MOST_NAMED:] = [f"{name} has more such cells"]
            break
        parts.append((np.full(len(words), rank), steps, stage, kind, microbatch))
    if bad_cells or not total:
        raise BadInput("\n".join(bad_cells) or f"{name} holds no action")
    return len(parts), Actions(*map(np.concatenate, zip(*parts, strict=True)))


def _words(cells: Sequence[str]) -> tuple[Numbers, list[str], list[int]]:
    """Each action's step and text, and which of them are parts of an overlap."""
    texts = list(map(str.strip, cells))
    if "(" not in "".join(texts):
        return np.flatnonzero(np.fromiter(map(bool, texts), bool)), list(filter(None, texts)), []
    steps: list[int] = []
    words: list[str] = []
    overlapped: list[int] = []
    for step, text in enumerate(texts):
        if text[:1] == "(" and len(text) <= _LONGEST_CELL and ";" in text and (match := _OVERLAP.fullmatch(text)):
            for part in match[1].split(";"):
                overlapped.append(len(words))
                steps.append(step)
                words.append(part.strip())
        elif text:
            steps.append(step)
            words.append(text)
    return np.array(steps, np.int64), words, overlapped


def _why(cell: str) -> str:
    text = cell[:_LONGEST_CELL].upper()
    if "(" in text or ")" in text or "OVERLAP" in text:
        return f"is no overlap. Write two or more of F, B, I and W, as in (0F3;3B1){kinds.OVERLAP}"
    if len(_ACTION.findall(text)) > 1:
        return "holds several actions. Put a comma between them"
    if re.search(rf"[0-9]{{{_MOST_DIGITS + 1}}}", text):
        return f"has a number of more than {_MOST_DIGITS} digits"
    if match := _HEAD.fullmatch(text.rstrip(_DIGITS)):
        if kinds.NUMBERS[match[2]] < kinds.PER_MICROBATCH:
            return f"lacks its microbatch, as in {match[1]}{match[2]}0"
        return f"takes no microbatch. Write {match[1]}{match[2]}"
    if re.match("RANK|STEP|TIME|SEP=|[#`]", text):
        return "is no action. The file has no headings, labels or comments: its first row is rank 0"
    return "is no action. Write stage, kind and microbatch, as in 0F1, 0B1 or 0SEND_F1"
