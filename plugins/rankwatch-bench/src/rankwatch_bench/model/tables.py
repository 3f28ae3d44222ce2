"""From the text of nccl-tests, with whatever a launcher and a paste added to it, to its tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

# No line of nccl-tests is this long, and the patterns below would crawl on one.
_WIDEST = 1000

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MPIRUN_TAG = re.compile(r"\[[\w@.,-]{1,80}\]<std(?:out|err)>:?")
_NCCL_SAYS = re.compile(
    r"(?<!\S)(?:\S*\[\d{4}-\d\d-\d\d [\d:.]+\] )?\S*(?::\d+:\d+ \[\d+\] (?:\S+ )?)?NCCL (?:INFO|WARN|version).*"
)

_BANNER = re.compile(r"Collective test starting:\s*(\S+)")
_COMMAND = re.compile(r"(?<![\w.-])([a-z_]+)_perf\w*\s+-")
_SETTINGS = re.compile(r"nThread\s+\d+\s+nGpus\s.*maxBytes\s+(\d{1,20})\s+step:\s*(\d{1,20})\((factor|bytes)")
_REDUCED = re.compile(r"Reducing maxBytes to (\d{1,20})")
_DEVICE = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(-?\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\b(?:\s+\d+\s+\[[^]]*\])?(.*)"
)
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\s.*\bbusbw\b.*")
_DTYPE = r"(?:u?int|b?float|half|double|char|bool|complex|f8|fp\d|bf\d)\w*"
_ROW = re.compile(rf"(?<![\w.])(\d{{1,18}})\s+\d{{1,18}}\s+({_DTYPE}|none|-)(?!\S)(.*)")
_NUMBER = r"\d{1,12}(?:\.\d{1,12})?(?:e[+-]\d\d?)?"
_BANDWIDTH = r"\d{1,12}\.\d{1,12}|\d{5,12}"
_CHECK = r"N/A|\?|-|-?nan|inf|\d+(?:(?:\.\d+)?e[+-]\d+)?"
_TIMING = re.compile(rf"({_NUMBER}) ({_BANDWIDTH}) ({_BANDWIDTH}) ({_CHECK})\*?")
_CELL = re.compile(rf"-?{_NUMBER}\*?|N/A")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d{1,20})|Avg bus bandwidth\s*:|Collective test concluded")
_FAILURE = re.compile(
    r"\bTest (?:NCCL |CUDA |HIP )?(?:failure|timeout)\b.*|\b(?:NCCL|Cuda) failure .*|Invalid number of GPUs.*"
    r"|Segmentation fault.*|\bexited on signal.*|\*\*\* .* CANCELLED .*"
)


@dataclass(frozen=True)
class Timing:
    """The cells as printed, since their digits say how far each can be trusted."""

    time: str
    algbw: str
    busbw: str
    check: str


@dataclass(frozen=True)
class Row:
    line: int
    size: int
    dtype: str
    reduce_op: str
    timings: tuple[Timing, ...]
    """Out of place, then in place. Fewer than the header has if the row is broken."""


@dataclass(frozen=True)
class Device:
    rank: int
    group: str | None
    host: str
    name: str


@dataclass
class Table:
    """One run, filled in line by line."""

    line: int = 0
    program: str | None = None
    commands: set[str] = field(default_factory=set)
    """The programs that command lines above it name."""
    largest: int | None = None
    step: tuple[int, int] = (1, 0)
    """The next size is this one times the first, plus the second."""
    devices: list[Device] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    ended: bool = False
    out_of_bounds: int = 0
    failure: tuple[int, str] | None = None

    @property
    def timing_columns(self) -> list[int]:
        return [place for place, name in enumerate(self.columns) if name == "algbw"]

    @property
    def time_unit(self) -> float:
        """In seconds. The versions of 2017 and 2018, whose first column is `bytes`, print milliseconds."""
        return 1e-3 if self.columns[:1] == ["bytes"] else 1e-6


def tables(text: str) -> list[Table]:
    found = [Table()]
    commands: set[str] = set()

    def start(number: int, *, anew: object) -> Table:
        if anew or found[-1].ended or found[-1].failure:
            found.append(Table())
        table = found[-1]
        table.line = table.line or number
        table.commands |= commands
        commands.clear()
        return table

    broken: tuple[int, re.Match[str], list[str]] | None = None
    for number, line in _lines(text):
        table = found[-1]
        if match := _ROW.search(line):
            if table.ended or not table.line:
                table = start(number, anew=False)
            broken = number, match, match[3].split()
        elif broken and (rest := _rest_of_row(line)):
            table.rows.pop()
            broken[2].extend(rest)
        else:
            if match := _BANNER.search(line):
                start(number, anew=table.line).program = match[1]
            elif match := _SETTINGS.search(line):
                table = start(number, anew=table.largest is not None or table.devices or table.columns or table.rows)
                table.largest = int(match[1])
                table.step = (int(match[2]), 0) if match[3] == "factor" else (1, int(match[2]))
            elif match := _DEVICE.search(line):
                table = start(number, anew=table.columns or table.rows)
                table.devices.append(Device(int(match[1]), match[2], match[3], " ".join(match[4].split())))
            elif match := _HEADER.search(line):
                start(number, anew=table.columns or table.rows).columns = match[0].split()
            elif match := _REDUCED.search(line):
                table.largest = int(match[1])
            elif match := _FOOTER.search(line):
                table.ended = bool(table.line)
                table.out_of_bounds += int(match[1] or 0)
            elif match := _FAILURE.search(line):
                table.failure = table.failure or (number, match[0].strip())
            else:
                commands.update(_COMMAND.findall(line))
                continue
            broken = None
            continue
        table.rows.append(row := _row(*broken, table.timing_columns))
        if len(row.timings) >= max(len(table.timing_columns), 1) or len(broken[2]) > _WIDEST:
            broken = None
    return [table for table in found if table.line or table.failure]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.splitlines(), 1):
        line = _COLOUR.sub("", line[:_WIDEST])
        # NCCL writes into the middle of a row, and its host's name runs into the cell before it.
        if "NCCL " in line:
            line = _NCCL_SAYS.sub("?", line)
        line = " ".join(_MPIRUN_TAG.sub(" ", line).replace("|", " ").split())
        if line not in ("", "?"):
            yield number, line


def _rest_of_row(line: str) -> list[str]:
    """The cells of a row that NCCL's output or a narrow window broke, without the launcher's prefix."""
    words = line.split()
    is_cell = [bool(_CELL.fullmatch(word)) for word in words]
    first = is_cell.index(True) if any(is_cell) else len(words)
    return words[first:] if all(is_cell) or sum(is_cell[first : first + 3]) == 3 else []


def _row(number: int, start: re.Match[str], cells: list[str], timing_columns: list[int]) -> Row:
    """Finds the timings by their look, since old versions leave a cell before them blank or out."""
    looks = [_TIMING.fullmatch(" ".join(cells[place : place + 4])) for place in range(len(cells))]
    first = next((place for place, match in enumerate(looks[:4]) if match), len(cells))
    places = [first + column - timing_columns[0] for column in timing_columns] or [first]
    timings = []
    for place in places:
        place += cells[place : place + 1] == ["?"]
        if place >= len(cells) or not (match := looks[place]):
            break
        timings.append(Timing(*match.groups()))
    reduce_op = cells[0] if cells and (cells[0].isalpha() or cells[0] == "?") and cells[0] != "none" else ""
    return Row(number, int(start[1]), start[2], reduce_op, tuple(timings))
