"""Which file holds which rank's trace. Only its name tells."""

from __future__ import annotations

import re
from pathlib import Path

from rankwatch_bench.errors import BadInput

OF_A_RUN = {"run.json", "verdict.json"}

_ENDING = re.compile(r"\.(json|json\.gz|gz)$", re.IGNORECASE)
_RANK = re.compile(r"rank[-_. ]?(\d{1,7})(?!\d)", re.IGNORECASE | re.ASCII)
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,7})\D*$", re.ASCII)


def by_rank(path: Path) -> dict[int, Path]:
    """Each rank's file, by the number after `rank` in its name or else the last. Files with none are left alone."""
    try:
        files = [path] if path.is_file() else [file for file in sorted(path.iterdir()) if _may_be_trace(file)]
    except OSError as error:
        raise BadInput(f"--trace-path {path}: {error.strerror}") from error
    if {file.name for file in files} >= OF_A_RUN and not any(_RANK.search(f.name) for f in files):
        raise BadInput(f"--trace-path {path} is a run folder. Pass --trace-type journal")
    found: dict[int, Path] = {}
    pattern = _RANK if any(_RANK.search(file.name) for file in files) else _LAST_NUMBER
    for file in files:
        if match := pattern.search(_stem(file)):
            first = found.setdefault(int(match[1]), file)
            if _stem(first) != _stem(file):
                raise BadInput(
                    f"{first} and {file.name} are both traces of rank {int(match[1])}; keep one in the folder"
                )
    if len(files) == 1 and pattern is not _RANK:
        return {0: files[0]}
    if not found:
        raise BadInput(f"--trace-path {path} holds no execution trace: no file is named like rank-0.json or .json.gz")
    return dict(sorted(found.items()))


def _may_be_trace(file: Path) -> bool:
    return not file.name.startswith(".") and bool(_ENDING.search(file.name)) and not file.is_dir()


def _stem(file: Path) -> str:
    return _ENDING.sub("", file.name)
