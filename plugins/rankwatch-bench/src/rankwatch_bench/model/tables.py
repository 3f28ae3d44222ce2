"""From the text of nccl-tests, with whatever a launcher and a paste added to it, to its tables."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rankwatch_bench.model import rows
from rankwatch_bench.model.rows import LogRow

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MPIRUN_TAG = re.compile(r"\[[\w@.,-]{1,80}\]<std(?:out|err)>:?")
_NCCL_SAYS = re.compile(r"NCCL (INFO|WARN|version)(.*)")
_COMMUNICATOR = re.compile(r"\brank \d+ n[rR]anks ([1-9]\d{0,6})(?: nNodes \d+ localRanks ([1-9]\d{0,6}))?")

_BANNER = re.compile(r"Collective test starting: ?(\S+)")
_COMMAND = re.compile(r"(?<![\w.-])([a-z_]+)_perf\w* (?:-|\\$)")
_BACKEND = re.compile(r"\bbackend: (\S+) transport: (\S+) clock:")
_SETTINGS = re.compile(r"nThread \d+ nGpus (\d{1,4}) .*maxBytes (\d{1,20}) step: ?(\d{1,20})\((factor|bytes)")
_REDUCED = re.compile(r"Reducing maxBytes to (\d{1,20})")
_DEVICE = re.compile(r"Rank (\d{1,7}) (?:Group (-?\d+) )?(?:Pid \S+ )?on (\S+) device\b(?: (\d+) \[[^]]*\])?(.*)")
_ELLIPSIS = re.compile(r"(?:^|[ #:>[(<])(?:\.\.\.|…|⋮|snip\b)\W{0,9}$")
_HEADER = re.compile(r"\b(?:size count|bytes N) type .*\bbusbw\b.*")
_FOOTER = re.compile(r"Out of bounds values ?: ?(\d{1,20})|Avg bus bandwidth ?:|Collective test concluded")
_FAILURE = re.compile(
    r"\bTest (?:NCCL |CUDA |HIP )?(?:failure|timeout)\b.*|\b(?:NCCL|Cuda) failure .*|Invalid number of GPUs.*"
    r"|Segmentation fault.*|\bexited on signal.*|\*\*\* [^*]* CANCELLED .*"
)


@dataclass(frozen=True)
class ListedDevice:
    """A line of a log's list of devices."""

    rank: int
    group: str | None
    host: str
    number: str | None
    name: str


@dataclass
class Table:
    """One run of nccl-tests, filled in line by line."""

    line: int = 0
    program: str | None = None
    commands: set[str] = field(default_factory=set)
    """The programs that command lines above it name."""
    backend: str = ""
    gpus_of_a_thread: int = 1
    largest: int | None = None
    step: tuple[int, int] = (1, 0)
    """The next size is this one times the first, plus the second."""
    devices: list[ListedDevice] = field(default_factory=list)
    has_more_devices: bool = False
    """An ellipsis ends their list."""
    nccl_ranks: set[int] = field(default_factory=set)
    nccl_per_host: set[int] = field(default_factory=set)
    nccl_warning: str = ""
    columns: list[str] = field(default_factory=list)
    rows: list[LogRow] = field(default_factory=list)
    ended: bool = False
    out_of_bounds: int = 0
    failure: tuple[int, str] | None = None

    @property
    def timing_columns(self) -> list[int]:
        """The places of the `algbw` columns, of which each timing has one."""
        return [place for place, name in enumerate(self.columns) if name == "algbw"]

    @property
    def time_unit(self) -> float:
        """The unit of its times, in seconds. The versions of 2017 and 2018, which start with `bytes`, print ms."""
        return 1e-3 if self.columns[:1] == ["bytes"] else 1e-6


def tables(text: str) -> list[Table]:
    """Every run in the text of a log."""
    reader = _Reader()
    for number, line in rows.unwrapped(text.splitlines()):
        if line := reader.cleaned(line):
            reader.take(number, line)
    return [table for table in reader.found if table.line or table.failure]


class _Reader:
    def __init__(self) -> None:
        self.found = [Table()]
        self._commands: set[str] = set()

    def cleaned(self, line: str) -> str:
        """With single spaces. What NCCL says is noted and taken out, as it writes into the middle of rows."""
        table, line = self.found[-1], _COLOUR.sub("", line)
        if says := _NCCL_SAYS.search(line):
            if not table.rows and (match := _COMMUNICATOR.search(says[2])):
                table.nccl_ranks.add(int(match[1]))
                table.nccl_per_host |= {int(match[2])} if match[2] else set()
            elif says[1] == "WARN":
                table.nccl_warning = says[2].strip()
            line = line[: says.start()] + "?"
        return " ".join(_MPIRUN_TAG.sub(" ", line).replace("|", " ").split())

    def take(self, number: int, line: str) -> None:
        table = self.found[-1]
        if row := rows.parse_start(number, line, [] if table.ended else table.timing_columns):
            (self._start(number, anew=False) if table.ended or not table.line else table).rows.append(row)
        elif table.rows and not table.ended and (row := rows.parse_more(table.rows[-1], line, table.timing_columns)):
            table.rows[-1] = row
        elif match := _FOOTER.search(line):
            table.ended = bool(table.line)
            table.out_of_bounds += int(match[1] or 0)
        elif not self._heading(number, line) and "_perf" in line:
            self._commands.update(_COMMAND.findall(line))
        if match := _FAILURE.search(line):
            table.failure = table.failure or (number, match[0])

    def _heading(self, number: int, line: str) -> bool:
        """A line that cannot follow what the table has already starts the next one."""
        table = self.found[-1]
        has_body = table.columns or table.rows
        if match := _BANNER.search(line):
            self._start(number, anew=table.line).program = match[1]
        elif match := _SETTINGS.search(line):
            table = self._start(number, anew=table.largest is not None or table.devices or has_body)
            table.gpus_of_a_thread, table.largest = int(match[1]) or 1, int(match[2])
            table.step = (int(match[3]), 0) if match[4] == "factor" else (1, int(match[3]))
        elif match := _BACKEND.search(line):
            self._start(number, anew=has_body).backend = f"{match[1]}/{match[2]}"
        elif match := _DEVICE.search(line):
            table = self._start(number, anew=has_body)
            table.devices.append(ListedDevice(int(match[1]), match[2], match[3], match[4], match[5].strip()))
            table.has_more_devices = False
        elif match := _HEADER.search(line):
            self._start(number, anew=has_body).columns = match[0].split()
        elif match := _REDUCED.search(line):
            table.largest = int(match[1])
        elif table.devices and not has_body and (match := _ELLIPSIS.search(line)):
            table.has_more_devices = True
        return bool(match)

    def _start(self, number: int, *, anew: object) -> Table:
        if anew or self.found[-1].ended or self.found[-1].failure:
            self.found.append(Table())
        table = self.found[-1]
        table.line = table.line or number
        table.commands |= self._commands
        self._commands.clear()
        return table
