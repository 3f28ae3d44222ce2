"""The model file: writer and reader side by side."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import msgspec

from rankwatch_bench import outputs
from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.errors import BadInput
from rankwatch_bench.model import files
from rankwatch_bench.model.curve import LARGEST_SIZE, LONGEST, MOST_RANKS, SHORTEST, Curve
from rankwatch_bench.model.fitted import Fitted

FORMAT = 1
MOST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class _Version:
    format: int


@dataclass(frozen=True)
class _File:
    format: int
    curves: tuple[Curve, ...]


def write(model: Fitted, path: Path) -> None:
    """Write a model file, with a line for each curve."""
    curves = b",\n".join(b"  " + msgspec.json.format(msgspec.json.encode(curve), indent=0) for curve in model.curves)
    content = b'{"format": %d, "curves": [\n%s\n]}\n' % (FORMAT, curves)
    if len(content) > MOST_BYTES:
        raise BadInput(f"{path} would be larger than a model may be, {MOST_BYTES >> 20} MiB. Fit fewer sizes")
    outputs.write(path, content, "model")


def read(path: Path) -> Fitted:
    """Read a model file. It raises BadInput for a damaged one."""
    text = files.read_text(str(path), MOST_BYTES)
    try:
        version = msgspec.json.decode(text, type=_Version, strict=False).format
        curves = msgspec.json.decode(text, type=_File, strict=False).curves if version == FORMAT else ()
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is no model ({error}). `rankwatch model fit` makes one from measurements") from error
    if version != FORMAT:
        raise BadInput(f"{path} has model format {version}, and this rankwatch-bench reads {FORMAT}. Upgrade it")
    layouts = set()
    for place, curve in enumerate(curves):
        layout = curve.collective, curve.ranks, curve.ranks_per_host
        if flaw := "repeats an earlier one's ranks" if layout in layouts else _flaw(curve):
            raise BadInput(f"{path} is damaged: curve {place + 1} {flaw}")
        layouts.add(layout)
    return Fitted(curves)


def _flaw(curve: Curve) -> str | None:
    if curve.collective not in COLLECTIVES:
        return f"is of {curve.collective[:40]!r}, which is no collective"
    if not 1 <= (1 if curve.ranks_per_host is None else curve.ranks_per_host) <= curve.ranks <= MOST_RANKS:
        return f"has {curve.ranks} ranks with {curve.ranks_per_host} per host"
    if not curve.points:
        return "has no points"
    if any(left >= right for (left, _), (right, _) in pairwise(curve.points)):
        return "has sizes that do not rise"
    sizes = range(1) if curve.collective == "barrier" else range(1, LARGEST_SIZE + 1)
    for size, seconds in curve.points:
        if size not in sizes or not SHORTEST <= seconds <= LONGEST:
            return f"has {size} bytes in {seconds} s, which cannot be"
    return None
