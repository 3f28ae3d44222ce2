"""Which files are dumps, and whose. Only a file's name says which rank wrote it."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.flight_recorder import loading
from rankwatch.flight_recorder.trace import MOST_RANKS, Trace

_RANK = re.compile(r"(?<![a-z])rank[-_ =]?(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_COPY = re.compile(r" \(\d+\)")
_DEEPEST = 3
_CLOCK_ERROR = 600.0


@dataclass
class DumpFiles:
    """The dumps of one job that a folder holds, and the files that were passed over, each with the reason."""

    traces: dict[int, Trace] = field(default_factory=dict)
    """By rank, in order."""
    passed_over: dict[Path, str] = field(default_factory=dict)
    unreadable: set[int] = field(default_factory=set)
    """The ranks that wrote something which cannot be used."""


def read(path: Path) -> DumpFiles | None:
    """The dumps of the first level of folders that has any, as when each host's are in a folder of their own."""
    level, failed = [path] if not path.is_dir() else sorted(path.iterdir()), None
    for _ in range(_DEEPEST):
        found = _read_files([file for file in level if not file.is_dir()])
        if found and found.traces:
            return found
        failed = failed or found
        level = sorted(file for folder in level if folder.is_dir() for file in folder.glob("*"))
    return failed


def _read_files(files: list[Path]) -> DumpFiles | None:
    reasons = {file: _why_unusable(file) for file in files}
    results = loading.load_all([file for file, reason in reasons.items() if not reason])
    found, by_rank = DumpFiles(), dict[int, list[tuple[Path, Trace]]]()
    for file in files:
        result, rank = reasons[file] or results[file], _rank(file)
        if isinstance(result, str):
            found.passed_over[file] = result
        elif rank is not None:
            by_rank.setdefault(rank, []).append((file, result))
    _choose(by_rank, found)
    patterns = {_pattern(file) for own in by_rank.values() for file, _ in own}
    named = {file: rank for file in found.passed_over if (rank := _rank(file)) is not None}
    found.unreadable = {rank for file, rank in named.items() if _pattern(file) in patterns} - found.traces.keys()
    return found if results or any(re.search("trace|dump", file.name) for file in files) else None


def _rank(file: Path) -> int | None:
    name = _COPY.sub("", file.name)
    match = _RANK.search(name) or _LAST_NUMBER.search(name) or _RANK.fullmatch(file.parent.name)
    return int(match[1]) if match and int(match[1]) < MOST_RANKS else None


def _pattern(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name)


def _why_unusable(file: Path) -> str:
    """Why a file is no dump, as far as can be told without loading it."""
    try:
        if _rank(file) is None:
            return "its name holds no rank, as trace_0 does"
        if not file.is_file():
            return "it is not a regular file"
        if file.stat().st_size > loading.LARGEST:
            return f"it is larger than {loading.LARGEST // 2**20} MiB"
        with file.open("rb") as stream:
            start = stream.read(16)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    if start.startswith(loading.PICKLE) or b"{" in start:
        return ""
    return "it is neither a pickle nor a JSON object" if start else "it is empty"


def _choose(by_rank: dict[int, list[tuple[Path, Trace]]], found: DumpFiles) -> None:
    """One dump for each rank, all of one job and one recorder."""
    everything = [pair for own in by_rank.values() for pair in own]
    if any(len({file.parent for file, _ in own}) > 1 for own in by_rank.values()):
        found.passed_over = {
            file.parent: "ranks repeat across folders; pass one job's folder" for file, _ in everything
        }
        return
    on_devices = any(route.backend != "gloo" for _, trace in everything for route in trace.routes)
    starts = [trace.time(0) for _, trace in everything if trace.times]
    began = statistics.median_high(starts) - _CLOCK_ERROR if starts else 0.0
    sizes = Counter(len(trace.members["0"]) for _, trace in everything if "0" in trace.members)
    size = max(sizes, key=lambda size: (sizes[size], size), default=MOST_RANKS)
    for rank, own in sorted(by_rank.items()):
        for file, trace in sorted(own, key=lambda pair: (-sum(pair[1].times[-1:]), -_frames(pair[1]), pair[0])):
            if on_devices and {route.backend for route in trace.routes} == {"gloo"}:
                found.passed_over[file] = "it is gloo's, beside dumps of another backend; analyze those apart"
            elif trace.times and max(trace.written_at, trace.time(-1)) < began:
                found.passed_over[file] = "it was written before the other dumps' first calls, by an earlier job"
            elif rank >= size:
                found.passed_over[file] = f"its name says rank {rank}, and the job has {size} ranks"
            elif found.traces.setdefault(rank, trace) is not trace:
                found.passed_over[file] = f"rank {rank} has another dump that is as recent"


def _frames(trace: Trace) -> int:
    return len(trace.kinds[0].frames) if trace.kinds else 0
