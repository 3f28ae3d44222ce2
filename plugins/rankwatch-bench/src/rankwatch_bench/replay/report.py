"""A replay's results, or its verdict, in the terminal and as JSON."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from rankwatch import Verdict, tools
from rankwatch.text import align_columns, numbers, printable
from rankwatch_bench import outputs, units
from rankwatch_bench.replay.results import FORMAT, ReplayResults, ReplayRow

_MOST_ROWS = 40
_MOST_GROUPS = 6
_MOST_NOTES = 12


def show(results: ReplayResults, json: Path | None) -> None:
    """Print the results, and write them as JSON if asked."""
    _say("".join(printable(line) + "\n" for line in _lines(results)), json)
    if json:
        outputs.write_json(json, results)


def show_fault(verdict: Verdict, json: Path | None) -> None:
    """Print the verdict on faulty traces, and write it as JSON if asked."""
    _say(tools.render(verdict) + "Nothing was replayed.\n", json)
    if json:
        outputs.write_json(
            json, {"format": FORMAT, "replayed": {}, "verdict": msgspec.json.decode(tools.render_json(verdict))}
        )


def _say(text: str, json: Path | None) -> None:
    print(text, end="", file=sys.stderr if str(json) == "-" else sys.stdout, flush=True)


def _lines(results: ReplayResults) -> Iterator[str]:
    calls = ", ".join(f"{count:,} {op}" for op, count in results.replayed.items()) or "no call"
    agree = f"The traces of {results.world} ranks agree." if results.world > 1 else "The job had one rank."
    yield f"{agree} Rank 0 makes {calls}."
    groups = [f"{group.name} [{numbers(group.ranks)}]" for group in results.groups]
    yield f"Groups: {', '.join(groups[:_MOST_GROUPS])}{_more(len(groups) - _MOST_GROUPS)}"
    yield from (f"Note: {note}" for note in results.notes[:_MOST_NOTES])
    if results.notes[_MOST_NOTES:]:
        yield f"Note:{_more(len(results.notes) - _MOST_NOTES)}"
    yield ""
    yield from _table(results)
    yield ""
    if results.seconds is not None:
        where = f"{results.backend} ({results.transport}, {results.device})"
        yield f"One pass takes {units.duration(results.seconds)} on {where}: the median of {results.passes}."
    if results.predicted_seconds is not None:
        yield f"The model predicts {units.duration(results.predicted_seconds)}, with no call overlapping another."
        if any(row.extrapolated for row in results.results):
            yield "A ~ marks a time outside what the model has measured."
    if results.dry_run:
        yield "This was a dry run, and no rank was started."


def _table(results: ReplayResults) -> Iterator[str]:
    columns: dict[str, Callable[[ReplayRow], str]] = {
        "op": lambda row: row.collective,
        "size": lambda row: units.size(row.bytes),
        "dtype": lambda row: row.dtype,
        "ranks": lambda row: str(row.ranks),
        "calls": lambda row: f"{row.calls:,}",
    }
    if results.seconds is not None:
        columns |= {"each": lambda row: _time(row.seconds), "total": lambda row: _time(row.total_seconds)}
    if results.predicted_seconds is not None:
        columns["predicted each"] = lambda row: "~" * row.extrapolated + _time(row.predicted_seconds)
    heaviest = sorted(results.results, key=_weight, reverse=True)[:_MOST_ROWS]
    table = [
        list(columns),
        *([cell(row) for cell in columns.values()] for row in sorted(heaviest, key=lambda row: row.kind)),
    ]
    yield from align_columns(table, right=range(1, len(columns)))
    if more := _more(len(results.results) - _MOST_ROWS):
        yield more.lstrip()


def _weight(row: ReplayRow) -> tuple[float, int]:
    return row.total_seconds or (row.predicted_seconds or 0) * row.calls, row.bytes * row.calls


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else units.duration(seconds)


def _more(count: int) -> str:
    return f" and {count:,} more, which --json lists" if count > 0 else ""
